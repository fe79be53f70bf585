"""`minimize`: where it ends, why, and at what cost."""

import gc
import math

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import optzero
from scripts.benchmarks.solvers.mgh import PROBLEMS
from scripts.benchmarks.solvers.unconstrained import run_ours, run_scipy


def variable(values=(-1.2, 1.0), dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def residuals(x):
    return torch.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def loss(x):
    return residuals(x).square().sum()


def closures(x):
    def never_zeroes():
        value = loss(x)
        value.backward()
        return value

    def ordinary():
        x.grad = None
        return never_zeroes()

    def flagged(backward=True):
        return ordinary() if backward else loss(x)

    def by_hand():
        point = x.detach().numpy()
        x.grad = torch.tensor(scipy.optimize.rosen_der(point))
        return scipy.optimize.rosen(point)

    def in_place():
        point = x.detach().numpy()
        x.grad.copy_(torch.tensor(scipy.optimize.rosen_der(point)))
        return scipy.optimize.rosen(point)

    forms = [never_zeroes, ordinary, flagged, by_hand, in_place]
    plain = {"loss": lambda: loss(x), "residuals": lambda: residuals(x)}
    return plain | {form.__name__: form for form in forms}


@pytest.mark.parametrize("form", closures(None))
def test_every_form_of_closure_is_called_once_per_point(form):
    x, seen = variable(), []
    x.grad = before = torch.tensor([7.0, 7.0], dtype=torch.float64)
    inner = closures(x)[form]

    def closure(**flag):
        seen.append(tuple(x.tolist()))
        return inner(**flag)

    given = (lambda backward=True: closure(backward=backward)) if form == "flagged" else closure
    result = optzero.minimize(given, [x])
    assert x.tolist() == pytest.approx([1, 1], abs=1e-7)
    assert (result.reason, result.converged) == ("gtol", True)
    assert result.stops == {"StrongWolfe": "wolfe"}
    assert result.evaluations == len(seen) == len(set(seen))
    assert x.grad is before
    assert before.tolist() == [7, 7]


@pytest.mark.parametrize("preset", ["lbfgs", "adam", "trust_newton", "levenberg_marquardt"])
def test_it_takes_the_steps_of_a_plain_loop_and_describes_where_they_end(preset):
    x, z = variable(), variable()
    result = optzero.minimize(lambda: residuals(x), [x], preset=preset, max_steps=5)
    opt = optzero.build([z], preset=preset)
    for _ in range(5):
        opt.step(lambda: residuals(z))
    point = z.detach().numpy()
    assert x.tolist() == z.tolist()
    assert (result.reason, result.steps, result.converged) == ("max_steps", 5, False)
    assert result.loss == pytest.approx(scipy.optimize.rosen(point))
    assert result.gradient_norm == pytest.approx(np.abs(scipy.optimize.rosen_der(point)).max())
    assert result.evaluations == opt.evaluations + (1 if preset == "adam" else -4)


@pytest.mark.parametrize(
    ("tolerance", "steps"),
    # Each step halves x, from 1. The gradient is 2x, and the loss 1 + x² falls by 3x².
    [({"gtol": 0.1}, 5), ({"ftol": 0.01}, 5), ({"xtol": 0.1}, 7), ({"gtol": 2}, 0)],
)
def test_tolerances(tolerance, steps):
    x = variable(1.0)
    result = optzero.minimize(lambda: 1 + x**2, [x], chain=["LR"], lr=0.25, **tolerance)
    assert (result.reason, result.steps, x.item()) == (*tolerance, steps, 0.5**steps)


def test_a_step_into_nan_is_undone():
    x = variable(1.0)
    result = optzero.minimize(lambda: x.sqrt(), [x], chain=["LR"], lr=1.5)
    assert (result.reason, result.loss, x.item()) == ("non_finite", 0.5, 0.25)
    result = optzero.minimize(lambda: (-x).sqrt(), [x])
    assert (result.reason, result.steps, x.item()) == ("non_finite", 0, 0.25)


def test_float32_stalls_at_its_precision_instead_of_using_all_its_steps():
    x = variable((1.0, 3.0), torch.float32)
    result = optzero.minimize(lambda: (x**2 - 2).square().sum(), [x])
    assert (result.reason, result.converged) == ("stalled", False)
    assert x.abs().tolist() == pytest.approx([math.sqrt(2)] * 2, rel=3e-7)
    assert result.evaluations < 60


def test_a_dead_end_is_tried_twice():
    x = variable(1.0)
    result = optzero.minimize(lambda: 1e-20 * x, [x], ["Backtracking"], gtol=0)
    assert (result.reason, result.steps, result.evaluations) == ("stalled", 2, 1)


def test_a_failed_search_is_not_convergence():
    x = variable(1.0)
    result = optzero.minimize(lambda: 2 * x.detach() - x - 1, [x], ftol=0.1, xtol=0.1)
    assert (result.reason, x.item()) == ("stalled", 1)


def test_a_chain_that_estimates_gradients_needs_no_autograd():
    x = variable((1.0, 2.0))
    result = optzero.minimize(
        lambda: float((x.detach() - 3).square().sum()), [x], ["FDM", "BFGS", "StrongWolfe"]
    )
    assert x.tolist() == pytest.approx([3, 3], abs=1e-6)
    assert result.gradient_norm is None


def test_the_optimizer_goes_on_with_another_closure():
    x = variable(1.0)
    result = optzero.minimize(lambda: x**2, [x])
    assert result.optimizer.step(lambda: (x - 5) ** 2).item() == 25
    assert x.item() > 0


def test_an_error_leaves_the_last_accepted_point():
    x, calls = variable(1.0), iter(range(2))

    def closure():
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return x**2

    with pytest.raises(KeyboardInterrupt):
        optzero.minimize(closure, [x], chain=["Backtracking"], lr=0.25)
    assert x.item() == 0.5


@pytest.mark.parametrize(
    "bad", [{"gtol": -1}, {"ftol": math.nan}, {"xtol": "1e-3"}, {"max_steps": 2.5}, {"tol": 1e-3}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(optzero.ConfigError, match=next(iter(bad))):
        optzero.minimize(lambda: 0, [variable()], **bad)


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="closure first"):
        optzero.minimize(torch.nn.Linear(1, 1), lambda: 0)


@pytest.mark.parametrize("model", ["LBFGS", "LSR1", "BFGS", "SR1", "SSBroyden"])
@pytest.mark.parametrize(
    "rule", ["StrongWolfe", "TrustCG", "Dogleg", "LevenbergMarquardt", "CubicRegularization"]
)
@pytest.mark.slow
def test_any_curvature_pairs_with_any_step_rule(model, rule):
    x = variable((-0.5, 0.5))
    result = optzero.minimize(lambda: loss(x), [x], [model, rule], gtol=1e-6)
    assert result.reason == "gtol"
    assert x.tolist() == pytest.approx([1, 1], abs=1e-5)


@pytest.mark.slow
def test_lbfgs_reaches_the_published_minima_as_cheaply_as_scipy():
    runs = [(run_ours(problem, "lbfgs"), run_scipy(problem, "L-BFGS-B")) for problem in PROBLEMS]
    assert [ours.problem.name for ours, _ in runs if not ours.solved] == []
    ratios = [ours.evaluations / theirs.evaluations for ours, theirs in runs if theirs.solved]
    assert np.exp(np.log(ratios).mean()) <= 1.05


@pytest.mark.parametrize("preset", ["adam", "lbfgs", "levenberg_marquardt"])
@pytest.mark.parametrize("slip", ["no requires_grad", "another tensor", "a float"])
def test_a_loss_with_no_gradient_is_not_convergence(preset, slip):
    x = torch.ones(2, requires_grad=slip != "no requires_grad")
    given = x.detach().clone().requires_grad_() if slip == "another tensor" else x
    given.grad = torch.ones(2)
    closure = (lambda: x.sum().item()) if slip == "a float" else (lambda: x * x)
    with pytest.raises(RuntimeError, match="gives no gradient|does not depend on any"):
        optzero.minimize(closure, [given], preset=preset)


@pytest.mark.parametrize("start", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("overall", "own"), [(0, 2), (2, 0), (2, 6)])
def test_the_tolerances_see_a_groups_own_penalty(start, overall, own):
    x = variable([start])
    groups = [{"params": [x], "weight_decay": own}]
    result = optzero.minimize(lambda: ((x - 1) ** 2).sum(), groups, weight_decay=overall)
    assert (result.reason, x.item()) == ("gtol", pytest.approx(2 / (2 + own)))


def test_a_nested_penalty_is_refused_unless_it_is_zero():
    x = variable()
    chain = [{"Switch": {"modules": [["L2Penalty", "LBFGS", "StrongWolfe"]] * 2, "steps": 3}}]
    with pytest.raises(optzero.ConfigError, match="Move it to the start of the whole chain"):
        optzero.minimize(lambda: loss(x), [x], chain=chain, weight_decay=2)
    assert x.tolist() == [-1.2, 1]
    assert optzero.minimize(lambda: loss(x), [x], chain=chain).converged


def test_a_rejected_step_keeps_exact_hessians_of_a_returned_loss():
    x = variable()
    chain = [{"Newton": {"hvp_method": "autograd"}}, {"TrustCG": {"max_evals": 1}}]
    assert optzero.minimize(lambda: loss(x), [x], chain=chain).converged
    assert x.tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("preset", ["lbfgs", "adam", "levenberg_marquardt"])
def test_a_closure_that_draws_has_new_numbers_at_each_step_as_in_a_plain_loop(preset):
    def noisy(x):
        return torch.randn(4, 8, dtype=x.dtype) @ x - 1

    x, z = variable([0.0] * 8), variable([0.0] * 8)
    torch.manual_seed(0)
    result = optzero.minimize(lambda: noisy(x), [x], preset=preset, max_steps=12)
    next_draw = torch.randn(3)
    torch.manual_seed(0)
    opt = optzero.build([z], preset=preset)
    for _ in range(12):
        opt.step(lambda: noisy(z))
    assert (result.reason, x.tolist()) == ("max_steps", z.tolist())
    assert result.loss == pytest.approx(noisy(z).square().sum().item())
    assert torch.equal(torch.randn(3), next_draw)


@pytest.mark.parametrize("preset", ["lbfgs", "newton_cg", "levenberg_marquardt"])
def test_the_parameters_are_freed_without_the_collector(preset):
    def minimized():
        x = torch.ones(5, requires_grad=True)
        optzero.minimize(lambda: (x - 2) ** 2, [x], preset=preset, max_steps=3, max_seconds=99)
        return StorageWeakRef(x.untyped_storage())

    minimized()  # Imports that are made at the first call may keep its frames.
    gc.disable()
    try:
        assert minimized().expired()
    finally:
        gc.enable()
