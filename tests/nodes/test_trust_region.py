"""Trust regions over every curvature, and least squares, against SciPy and closed forms."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

import optzero
from optzero import nodes as n

REGIONS = ["TrustCG", "Dogleg", "LevenbergMarquardt", "CubicRegularization"]
EACH_REGION = pytest.mark.parametrize("region", REGIONS)


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def variables(*values):
    return tensor(values).requires_grad_()


def valley(x):
    """Rosenbrock's function, as residuals."""
    return torch.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def stepped(x, chain, loss, steps=1, lr=1.0):
    optimizer = optzero.Modular([x], *chain, lr=lr)
    for _ in range(steps):
        optimizer.step(lambda: loss(x))
    return optimizer


@EACH_REGION
@pytest.mark.parametrize(
    "curvature", ["Newton", "NewtonCG", "GaussNewton", "BFGS", "SR1", "LBFGS", "LSR1"]
)
@pytest.mark.slow
def test_every_pair_solves_rosenbrock(curvature, region):
    x = variables(-1.2, 1)
    result = optzero.minimize(
        lambda: valley(x), [x], chain=[curvature, region], lr=1, max_steps=200
    )
    assert result.reason == "gtol"
    assert_close(x.detach(), tensor([1, 1]))


@EACH_REGION
@pytest.mark.filterwarnings("ignore:Hessian products come from differences")
def test_gradients_set_by_hand(region):
    x = variables(-1.2, 1)

    def closure():
        x.grad = tensor(scipy.optimize.rosen_der(x.detach().numpy()))
        return scipy.optimize.rosen(x.detach().numpy())

    assert optzero.minimize(closure, [x], chain=["Newton", region], lr=1).reason == "gtol"
    assert_close(x.detach(), tensor([1, 1]))


@pytest.mark.parametrize(("region", "method"), [("TrustCG", "trust-ncg"), ("Dogleg", "dogleg")])
@pytest.mark.parametrize("radius", [0.5, 2, 9])
def test_first_step_is_scipys(region, method, radius):
    # A small loss, since SciPy solves loosely where the gradient is large.
    matrix, start = 1e-9 * np.array([[9.0, 1], [1, 1]]), np.array([1.0, -4])
    expected = scipy.optimize.minimize(
        lambda x: x @ matrix @ x / 2,
        start,
        method=method,
        jac=lambda x: matrix @ x,
        hess=lambda x: matrix,
        options={"maxiter": 1, "initial_trust_radius": radius, "gtol": 0},
    )
    x = variables(*start)
    stepped(x, ["Newton", {region: radius}], lambda x: x @ tensor(matrix) @ x / 2)
    assert_close(x.detach(), tensor(expected.x))


def test_exact_steps_in_closed_form():
    x = variables(1.2, 1)  # The gradient is (1.2, 4), and with λ = 1 the step is (0.6, 0.8).
    stepped(x, ["Newton", n.LevenbergMarquardt(1)], lambda x: x**2 @ tensor([0.5, 2]))
    assert_close(x.detach(), tensor([0.6, 0.2]))
    x = variables(6)  # σ is 6/3², and s + σs² = 6.
    stepped(x, ["Newton", n.CubicRegularization(3)], lambda x: x @ x / 2)
    assert 6 - x.item() == pytest.approx(0.75 * (17**0.5 - 1))


@EACH_REGION
def test_radius_starts_at_lr_times_its_field_and_grows_to_its_limit(region):
    x = variables(0)
    stepped(x, ["Newton", {region: {"radius": 3, "max_radius": 10}}], torch.sum, steps=4, lr=0.1)
    assert x.item() == pytest.approx(-0.1 * (3 + 6 + 10 + 10))


@EACH_REGION
def test_lr_of_zero_takes_no_step(region):
    x = variables(-1.2, 1)
    assert stepped(x, ["Newton", region], valley, lr=0).stops == {region: "no_step"}
    assert x.tolist() == [-1.2, 1]


@EACH_REGION
def test_evaluation_limit_holds_and_the_next_step_goes_on(region):
    x = variables(30)
    chain = ["Newton", {region: {"radius": 1e4, "max_evals": 2}}]
    optimizer = stepped(x, chain, lambda x: (1 + x @ x).sqrt())
    assert (optimizer.evaluations, optimizer.stops, x.item()) == (3, {region: "max_evals"}, 30)
    for _ in range(20):
        optimizer.step(lambda: (1 + x @ x).sqrt())
    assert x.item() == pytest.approx(0, abs=1e-8)


@EACH_REGION
@pytest.mark.parametrize("outside", [torch.nan, torch.inf, -torch.inf])
def test_trial_that_is_not_finite_is_rejected(region, outside):
    x = variables(5)  # Newton's step leads to -15.
    stepped(x, ["Newton", {region: 100}], lambda x: (x - x.log()).where(x > 0, outside).sum(), 20)
    assert x.item() == pytest.approx(1)


@EACH_REGION
def test_trial_whose_gradient_is_not_finite_is_rejected(region):
    x = variables(4)
    stepped(x, ["Newton", {region: 8}], lambda x: (x * (x > 0)).sqrt().sum())
    assert 0 < x.item() < 4


@EACH_REGION
def test_loss_that_is_not_finite_stops_by_name(region):
    x = variables(-1)
    assert stepped(x, ["Newton", region], lambda x: x.log().sum()).stops == {region: "non_finite"}
    assert x.item() == -1


@EACH_REGION
def test_hessian_that_is_not_finite_is_left_behind(region):
    x = variables(0)
    stepped(x, ["Newton", region], lambda x: (x**1.5 - 3 * x).sum(), steps=12)
    assert x.item() == pytest.approx(4)


@EACH_REGION
@pytest.mark.parametrize(("size", "weight"), [(1e20, 1), (1, 1e-100), (1, 1e100)])
@pytest.mark.slow
def test_any_scale_of_variables_and_loss(region, size, weight):
    x = variables(3 * size)
    optimizer = stepped(
        x, ["Newton", {region: 1}], lambda x: weight * (x - size).square().sum(), 70
    )
    assert x.item() == pytest.approx(size)
    assert optimizer.stops[region] in ("stationary", "rounding")


@EACH_REGION
def test_gradient_falls_below_what_the_loss_can_resolve(region):
    x = variables(1)
    stepped(x, ["Newton", region], lambda x: 1e12 + (x.exp() - x).sum(), steps=12)
    assert x.item() == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("region", REGIONS[2:])
def test_exact_regions_leave_a_saddle(region):
    x = variables(0, 0)
    stepped(x, ["Newton", region], lambda x: x[0] ** 2 + (x[1] ** 2 - 4) ** 2, steps=12)
    assert_close(x.detach().abs(), tensor([0, 2]))


def test_scaling_makes_units_irrelevant():
    units, chain = tensor([1e-4, 1e5]), ["GaussNewton", n.LevenbergMarquardt(scale=True)]
    plain, scaled = variables(-1.2, 1), variables(-1.2e-4, 1e5)
    stepped(plain, chain, valley, steps=3)
    stepped(scaled, chain, lambda x: valley(x / units), steps=3)
    assert plain[0] > -1
    assert_close(scaled / units, plain)


@pytest.mark.parametrize("shape", [(30, 3), (5, 4), (2, 5)])
@pytest.mark.parametrize("reg", [0, 0.5])
@pytest.mark.parametrize(
    "after", [[], [n.TrustCG(100, tol=1e-12)], [n.Dogleg(100)], [n.LevenbergMarquardt(100)]]
)
def test_gauss_newton_solves_linear_least_squares(shape, reg, after):
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=shape), rng.normal(size=shape[0])
    matrix[:, 1] = matrix[:, 0]
    x = variables(*[0] * shape[1])
    stepped(x, [n.GaussNewton(reg=reg), *after], lambda x: tensor(matrix) @ x - tensor(target))
    damped = np.vstack([matrix, reg**0.5 * np.eye(shape[1])])
    expected = np.linalg.lstsq(damped, np.pad(target, (0, shape[1])), rcond=None)[0]
    assert_close(x.detach(), tensor(expected))


TIMES = torch.linspace(0, 4, 40, dtype=torch.float64)
SIGNAL = 2 * (-1.3 * TIMES).exp() + 0.5 + 0.02 * (37 * TIMES).sin()


def decay(b, exp=torch.exp):
    return b[0] * exp(-b[1] * TIMES) + b[2] - SIGNAL


def fitted(residual):
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    fit = scipy.optimize.least_squares(lambda b: residual(tensor(b)), [1, 1, 0], "3-point", **tight)
    return tensor(fit.x)


@pytest.mark.parametrize(
    "preset", ["levenberg_marquardt", "trust_newton", "newton", "newton_cg", "newton_solver"]
)
@pytest.mark.parametrize("weight_decay", [0, 0.5])
def test_presets_fit_a_curve_as_scipy_does(preset, weight_decay):
    b = variables(1, 1, 0)
    assert optzero.minimize(
        lambda: decay(b), [b], preset=preset, weight_decay=weight_decay
    ).converged
    expected = fitted(lambda b: torch.cat([decay(b), (weight_decay / 2) ** 0.5 * b]))
    assert_close(b.detach(), expected)


class ExpInNumPy(torch.autograd.Function):
    """As simulators are wrapped: autograd cannot follow its backward pass."""

    @staticmethod
    def forward(ctx, x):
        ctx.result = np.exp(x.detach().numpy())
        return torch.tensor(ctx.result)

    @staticmethod
    def backward(ctx, grad):
        return torch.tensor(grad.detach().numpy() * ctx.result)


@pytest.mark.parametrize("region", ["LevenbergMarquardt", "TrustCG"])
def test_residuals_with_a_hand_written_backward_pass(region):
    b = variables(1, 1, 0)
    stepped(b, ["GaussNewton", region], lambda b: decay(b, ExpInNumPy.apply), steps=12)
    assert_close(b.detach(), fitted(decay))


@pytest.mark.parametrize("curvature", ["NewtonCG", "GaussNewton"])
def test_trust_cg_forms_no_matrix(curvature):
    x = torch.zeros(200_000, dtype=torch.float64, requires_grad=True)  # A matrix takes 320 GB.
    optimizer = stepped(x, [curvature, n.TrustCG(1e3)], lambda x: x - 1)
    assert_close(x.detach(), torch.ones_like(x))
    assert optimizer.node("TrustCG").hessian_products == 2  # One to solve, one to predict.


def test_dense_regions_refuse_a_large_problem_and_least_squares_need_residuals():
    x = torch.zeros(20_000, requires_grad=True)
    for chain in (["NewtonCG", "Dogleg"], ["GaussNewton", "LevenbergMarquardt"]):
        with pytest.raises(optzero.ConfigError, match="20,000 by 20,000.*TrustCG"):
            stepped(x, chain, lambda x: x - 1)
    with pytest.raises(RuntimeError, match="needs residuals"):
        stepped(x, ["GaussNewton"], torch.sum)
    assert not x.any()
