"""`minimize` under bounds, and its budgets."""

import math
import time

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn

import optzero
from scripts.benchmarks.solvers.bounded import compare
from scripts.benchmarks.solvers.boxed import CLASSICS

LOWER, UPPER = np.array([-2, -np.inf, 0.2, 0.1, -1]), np.array([0.8, 2, np.inf, 0.1, 3])
START = [-3.0, 1.0, 0.2, 0.5, 1.0]


def variable(values=(-1.2, 1.0), dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def residuals(x):
    return torch.cat([3 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def loss(x):
    return residuals(x).square().sum()


CENTRAL = {"NewtonCG": {"hvp_method": "central", "h": 1e-5}}
MODELS = ["LBFGS", "LSR1", "BFGS", "Newton", "NewtonCG", "GaussNewton"]
RULES = ["StrongWolfe", "Backtracking", "TrustCG", "Dogleg", "LevenbergMarquardt"]
CHAINS = [[model, rule] for model in MODELS for rule in RULES] + [
    ["Newton", "CubicRegularization"],
    ["GaussNewton", {"LevenbergMarquardt": {"scale": True}}],
    ["HagerZhang", {"StrongWolfe": {"c2": 0.1, "initial": "quadratic"}}],
    ["NystromPCG", "StrongWolfe"],
    [CENTRAL, "TrustCG"],
    ["LogHomotopy", "LBFGS", "StrongWolfe"],
    ["BarzilaiBorwein"],
    ["FISTA"],
]


@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_every_pairing_ends_where_scipy_does_and_never_looks_outside(chain):
    x = variable(START)

    def closure():
        assert ((x.detach().numpy() >= LOWER) & (x.detach().numpy() <= UPPER)).all()
        return residuals(x)

    result = optzero.minimize(closure, [x], chain, bounds=[(LOWER, UPPER)], gtol=1e-6)
    expected = scipy.optimize.minimize(
        lambda point: loss(torch.tensor(point)).item(),
        x.detach().numpy() + 0.05,
        bounds=scipy.optimize.Bounds(LOWER, UPPER),
        options={"ftol": 0, "gtol": 1e-9},
    )
    assert result.reason == "gtol"
    assert x.tolist() == pytest.approx(expected.x, abs=1e-5)
    assert x[3] == 0.1


@pytest.mark.parametrize("preset", ["lbfgs", "levenberg_marquardt", "trust_newton", "newton_cg"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_box_is_the_same_as_bounds(preset, dtype):
    x, y, config = (
        variable(START, dtype),
        variable(START, dtype),
        optzero.Spec(preset=preset).to_dict(),
    )
    given = optzero.minimize(lambda: residuals(x), [x], config, bounds=(-0.6, 0.7))
    config["chain"].append({"Box": {"lower": -0.6, "upper": 0.7}})
    boxed = optzero.minimize(lambda: residuals(y), [y], config)
    assert given.converged and given == boxed and torch.equal(x, y)
    assert -0.6 <= x[0].item() < -0.6 + torch.finfo(dtype).eps


def test_the_gradient_that_counts_is_the_projected_one():
    x = variable([5.0, -5.0])
    result = optzero.minimize(lambda: (x[0] - 3) ** 2 + x[1], [x], bounds=[(0, 1)])
    assert (result.reason, result.steps, result.gradient_norm, x.tolist()) == ("gtol", 0, 0, [1, 0])


def test_bounds_follow_the_order_given_and_outlast_the_run():
    model = nn.Linear(2, 1)

    def closure():
        return (model.weight - 9).square().sum() + (model.bias - 9).square().sum()

    groups = [{"match": {"name": "bias"}, "weight_decay": 0}]
    bounds = [(None, torch.tensor([1.0, 2.0])), (None, 3)]
    result = optzero.minimize(closure, model, preset="sgd", lr=0.1, groups=groups, bounds=bounds)
    result.optimizer.zero_grad()
    result.optimizer.step(closure)
    assert (result.reason, model.weight.tolist(), model.bias.tolist()) == ("gtol", [[1, 2]], [3])


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([None, (1, 0)], r"for bias, no number lies between lower \(1\) and upper \(0\)"),
        ([([0, 2], 1), None], r"for weight, no number .* at index \[1\]"),
        ([(torch.zeros(3), None), None], r"for weight, lower has shape \(3,\)"),
        ([None, (None, math.nan)], "for bias, upper holds a NaN"),
        ([None, ("low", 1)], "for bias, lower must be a number"),
        ((0, 1), r"for weight, expected \(lower, upper\)"),
        ([(0, 1)] * 3, r"for each parameter tensor \(weight, bias\)"),
    ],
)
def test_bad_bounds_name_the_parameter_and_move_nothing(bounds, message):
    model = nn.Linear(2, 1)
    before = model.weight.clone()
    with pytest.raises(optzero.ConfigError, match=message):
        optzero.minimize(lambda: model(torch.ones(2)).sum(), model, bounds=bounds)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("chain", [["NewtonNewton"], ["FISTA", "Simplex"]])
def test_a_chain_that_cannot_honour_bounds_is_refused(chain):
    with pytest.raises(optzero.ConfigError, match="`bounds`"):
        optzero.minimize(lambda: 0, [variable()], chain, bounds=(0, 1))


@pytest.mark.slow
def test_lbfgs_is_level_with_scipy_on_the_classics():
    assert compare("lbfgs", CLASSICS)


@pytest.mark.parametrize("preset", ["lbfgs", "adam", "levenberg_marquardt"])
@pytest.mark.parametrize("budget", [1, 2, 5])
def test_max_evals_is_never_exceeded(preset, budget):
    x, calls = variable(), []
    result = optzero.minimize(
        lambda: calls.append(0) or residuals(x) * 3, [x], preset=preset, max_evals=budget
    )
    assert (result.reason, result.converged) == ("max_evals", False)
    assert result.evaluations == len(calls) == budget
    assert result.loss == pytest.approx(9 * loss(x).item(), rel=1e-12)


def test_max_seconds_ends_a_run(monkeypatch):
    x, calls = variable(), []
    monkeypatch.setattr(time, "monotonic", lambda: len(calls))
    result = optzero.minimize(lambda: calls.append(0) or loss(x), [x], max_seconds=5.5)
    assert (result.reason, len(calls), result.loss) == ("max_seconds", 6, loss(x).item())


@pytest.mark.parametrize("way", ["returns", "raises", "watches"])
def test_the_callback_sees_every_step_and_can_end_the_run(way):
    x, seen = variable(), []

    def callback(result):
        seen.append((result.steps, result.reason))
        assert result.loss == loss(x).item()
        if result.steps == 3 and way == "raises":
            raise StopIteration
        return result.steps == 3 and way == "returns"

    result = optzero.minimize(lambda: loss(x), [x], callback=callback)
    assert [steps for steps, _ in seen] == list(range(1, result.steps + 1))
    ending = (result.reason, seen[-1][1], result.steps > 3)
    assert ending == (
        ("gtol", "gtol", True) if way == "watches" else ("callback", "running", False)
    )


def test_the_progress_bar_goes_to_standard_error(capsys):
    x = variable()
    result = optzero.minimize(lambda: loss(x), [x], progress=True, max_steps=3)
    out, err = capsys.readouterr()
    assert not out and "3/3" in err and f"{result.loss:.6g}" in err


@pytest.mark.parametrize(
    "bad",
    [{"max_evals": 0}, {"max_seconds": -1}, {"loss": "hubert"}, {"f_scale": 0}, {"callback": 1}],
)
def test_bad_options_are_named(bad):
    with pytest.raises(optzero.ConfigError, match=next(iter(bad))):
        optzero.minimize(lambda: 0, [variable()], **bad)


def test_the_default_steps_reach_the_last_turn_of_a_switch():
    x = variable()
    result = optzero.minimize(
        lambda: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [x], preset="adam_then_lbfgs"
    )
    assert result.converged and result.steps > 500
    assert x.tolist() == pytest.approx([1, 1], abs=1e-7)


@pytest.mark.parametrize(
    "bounds", [([0, 0], [10, 10]), ((0, 1), (10, 20)), [[0, 1], [5, 10]], [(0, 0), (10, 10)]]
)
def test_bounds_that_curve_fit_would_read_otherwise_are_refused_with_both_readings(bounds):
    (a, b), (c, d) = bounds
    with pytest.raises(optzero.ConfigError) as error:
        optzero.minimize(lambda: 0, [variable(1.0), variable(1.0)], bounds=bounds)
    assert f"within ({a}, {b})" in str(error.value)
    assert f"bounds=[({a}, {c}), ({b}, {d})]" in str(error.value)


@pytest.mark.parametrize(
    "bounds", [[(0, 1), (5, 10)], ((0, 5), (1, 4)), [(0, 0), (5, 10)], [[0, 1], [0, 2]]]
)
def test_pairs_that_leave_no_doubt_are_taken(bounds):
    x, y = variable(0.0), variable(0.0)
    optzero.minimize(lambda: -x - y, [x, y], bounds=bounds)
    assert [x.item(), y.item()] == [upper for _, upper in bounds]


@pytest.mark.parametrize("preset", ["levenberg_marquardt", "lbfgs", "bfgs", "trust_newton"])
@pytest.mark.parametrize(
    ("start", "slope", "upper"),
    [(1, -0.3, False), (1, -0.3, True), (0, -0.3, False), (0, 0.3, False), (0, 0.3, True)],
)
def test_a_bound_on_which_the_derivative_is_infinite(preset, start, slope, upper):
    """The best line `sqrt(u) t + b` is the data's own, or if that falls, level at their mean."""
    t = torch.linspace(0, 1, 20, dtype=torch.float64)
    x = variable([1.0 - start if upper else start, 2.0])
    under_root = (lambda: 1 - x[0]) if upper else (lambda: x[0])
    bounds = [(None, torch.tensor([1, math.inf]))] if upper else [(0, None)]
    result = optzero.minimize(
        lambda: under_root().sqrt() * t + x[1] - (1 + slope * t), [x], preset=preset, bounds=bounds
    )
    expected = [0, 0.85] if slope < 0 else [0.09, 1]
    assert [under_root().item(), x[1].item()] == pytest.approx(expected, abs=1e-6)
    assert result.converged


@pytest.mark.parametrize("preset", ["levenberg_marquardt", "lbfgs"])
def test_a_bound_on_which_the_derivative_is_infinite_in_float32(preset):
    t, x = torch.linspace(0, 1, 20), torch.tensor([1.0, 2.0], requires_grad=True)
    result = optzero.minimize(
        lambda: x[0].sqrt() * t + x[1] - (1 - 0.3 * t), [x], preset=preset, bounds=[(0, None)]
    )
    assert result.converged and x.tolist() == pytest.approx([0, 0.85], abs=1e-4)


def test_a_minimum_just_inside_an_ordinary_bound_is_not_taken_for_one_on_it():
    x = torch.ones(1, requires_grad=True)
    loss = lambda: 1 + (x / 1e-7 - 1).square().sum() ** 2 * 1e-12  # noqa: E731
    optzero.minimize(loss, [x], preset="trust_newton", bounds=[(0, None)], gtol=1e-9)
    assert x.item() == pytest.approx(1e-7, rel=0.1)


def test_lbfgs_steps_as_if_the_variables_that_rest_on_bounds_were_not_there():
    """Their gradients change with the others, which must not count as curvature."""
    torch.manual_seed(0)
    matrix = torch.randn(12, 8, dtype=torch.float64)
    x, free = variable([0.0] * 8), variable([0.0] * 5)
    lower = torch.tensor([-math.inf] * 5 + [0] * 3)
    optzero.minimize(
        lambda: (matrix @ x - 1).square().sum() + 1e3 * x[5:].sum(),
        [x],
        bounds=[(lower, None)],
        max_steps=4,
    )
    optzero.minimize(lambda: (matrix[:, :5] @ free - 1).square().sum(), [free], max_steps=4)
    assert x.tolist() == pytest.approx([*free.tolist(), 0, 0, 0], abs=1e-12)
