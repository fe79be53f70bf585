"""Curve fits under `minimize`: units, robust losses and error bars."""

import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit

import optzero
from scripts.benchmarks.solvers.fits import cases

T = np.linspace(0, 4, 40)
CLEAN = 2 * np.exp(-1.3 * T) + 0.5
NOISY = CLEAN + np.random.default_rng(0).normal(0, 0.05, 40) + (np.arange(40) % 13 == 5)
LM = {"preset": "levenberg_marquardt"}


def variable(values=(1.0, 1.0, 0.0), dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def misfit(b, data=NOISY):
    t, y = (torch.tensor(values, dtype=b[0].dtype) for values in (T, data))
    return b[0] * torch.exp(-b[1] * t) + b[2] - y


def peer(data=NOISY, **options):
    def jacobian(t, a, k, c):
        return np.stack([np.exp(-k * t), -a * t * np.exp(-k * t), np.ones_like(t)], 1)

    options |= dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15) | {"method": "trf", "jac": jacobian}
    return curve_fit(lambda t, a, k, c: a * np.exp(-k * t) + c, T, data, [1, 1, 0], **options)


@pytest.mark.parametrize("preset", ["levenberg_marquardt", "lbfgs", "trust_newton"])
@pytest.mark.parametrize("data", [CLEAN, NOISY], ids=["clean", "noisy"])
@pytest.mark.parametrize(
    ("unit", "dtype"),
    [(u, torch.float64) for u in (1e-9, 1e-6, 1, 1e6, 1e9)]
    + [(u, torch.float32) for u in (1e-6, 1e6)],
)
def test_a_fit_converges_on_the_answer_in_any_units(unit, dtype, data, preset):
    b = variable(dtype=dtype)
    result = optzero.minimize(lambda: misfit(b, data) * unit, [b], preset=preset)
    assert result.converged
    assert b.tolist() == pytest.approx(peer(data)[0], rel=1e-6 if dtype is torch.float64 else 2e-3)


def test_a_tiny_loss_is_not_convergence_unless_gtol_says_so():
    b = variable()
    assert optzero.minimize(lambda: misfit(b) * 1e-6, [b], gtol=1e-8).steps == 0
    assert optzero.minimize(lambda: (misfit(b) * 1e-6).square().sum(), [b]).converged
    assert b.tolist() == pytest.approx(peer()[0], rel=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_fit_with_a_wrong_jacobian_has_stalled(unit):
    b = variable()
    result = optzero.minimize(lambda: misfit(2 * b.detach() - b) * unit, [b], **LM)
    assert result.reason == "stalled"


@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
@pytest.mark.parametrize("upper", [np.inf, 1.1])
def test_parameters_and_errors_are_those_of_curve_fit(loss, upper):
    b, options = variable(), {"loss": loss, "f_scale": 0.2}
    bounds = [-5, -5, -5], [5, upper, 5]
    result = optzero.minimize(lambda: misfit(b), [b], bounds=[bounds], **LM, **options)
    expected, covariance = peer(bounds=bounds, **options)
    assert result.converged
    np.testing.assert_allclose(b.detach(), expected, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-5)
    np.testing.assert_allclose(result.stderr, np.sqrt(covariance.diagonal()), rtol=1e-5)


@pytest.mark.slow
def test_bounded_and_robust_fits_reach_the_minimum_of_least_squares():
    for case in cases("ringing"):
        assert case.ours()[1].loss == pytest.approx(2 * case.scipy().cost, rel=1e-8)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_loss_takes_zero_residuals_and_any_chain(loss):
    b = variable((2.0, 1.0, 0.5))
    assert optzero.minimize(lambda: misfit(b, CLEAN), [b], preset="newton", loss=loss).converged
    assert b.tolist() == pytest.approx([2, 1.3, 0.5])


def test_errors_describe_the_end_of_the_run_in_the_order_given():
    a, rest = variable(1.0), variable((1.0, 0.0))
    groups = [{"match": {"min_ndim": 1}, "weight_decay": 0}]
    result = optzero.minimize(lambda: misfit([a, *rest]), [a, rest], groups=groups)
    a.data.fill_(7)
    (height, rate, _), covariance = peer()
    np.testing.assert_allclose(result.jacobian[:, 1], -height * T * np.exp(-rate * T), rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-6)
    assert a.item() == 7 and a.grad is None
    assert torch.equal(pickle.loads(pickle.dumps(result)).stderr, result.stderr)


@pytest.mark.parametrize("way", ["frozen", "pinned"])
def test_a_fixed_parameter_has_no_error_and_takes_no_degree_of_freedom(way):
    b, c = variable((1.0, 1.0)), variable(0.5).requires_grad_(way == "pinned")
    bounds = [None, (0.5, 0.5) if way == "pinned" else None]
    result = optzero.minimize(lambda: misfit([*b, c]), [b, c], bounds=bounds, **LM)
    covariance = curve_fit(lambda t, a, k: a * np.exp(-k * t) + 0.5, T, NOISY, [1, 1])[1]
    np.testing.assert_allclose(result.stderr, [*np.sqrt(covariance.diagonal()), 0], rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda b: misfit([b[0] * b[3], b[1], b[2]]), r"not determine b\[0\], b\[3\]:"),
        (
            lambda b: misfit([b[0], b[1], b[2] + 1e6 * b[3]], CLEAN),
            r"not determine b\[2\], b\[3\]:",
        ),
        (lambda b: misfit(b), r"not determine b\[3\]:"),
        (lambda b: b - 2, "no degree of freedom"),
    ],
)
def test_a_singular_jacobian_gives_infinite_errors_and_a_warning(model, message, dtype):
    b = variable((1.0, 1.0, 0.0, 1e-6), dtype)
    result = optzero.minimize(lambda: model(b), {"b": b}, **LM)
    with pytest.warns(optzero.ChainWarning, match=message):
        assert result.stderr.isposinf().all()


def test_units_of_the_parameters_do_not_make_a_jacobian_singular():
    units = torch.tensor([1e-12, 1, 1e12], dtype=torch.float64)
    expected, covariance = peer()
    b = (torch.tensor(expected) / units).requires_grad_()
    result = optzero.minimize(lambda: misfit(b * units), [b], max_steps=0)
    np.testing.assert_allclose(result.stderr * units, np.sqrt(covariance.diagonal()), rtol=1e-6)


def test_errors_and_robust_losses_need_the_same_residuals():
    b, data = variable(), NOISY.copy()
    result = optzero.minimize(lambda: misfit(b, data), [b], **LM)
    data += 1
    with pytest.raises(RuntimeError, match="before changing its data"):
        _ = result.stderr
    with pytest.raises(RuntimeError, match="needs residuals"):
        _ = optzero.minimize(lambda: misfit(b).square().sum(), [b]).stderr
    with pytest.raises(RuntimeError, match="The loss huber needs residuals"):
        optzero.minimize(lambda: misfit(b).square().sum(), [b], loss="huber")


@pytest.mark.parametrize("preset", ["levenberg_marquardt", "lbfgs", "newton"])
def test_complex_residuals_count_by_their_squared_moduli(preset):
    rng = np.random.default_rng(1)
    matrix, data = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((9, 2), (9,)))
    stacked, target = (np.concatenate([z.real, z.imag]) for z in (matrix, data))
    expected, (squares,) = np.linalg.lstsq(stacked, target, rcond=None)[:2]
    b = variable((0.0, 0.0))

    def closure():
        return (torch.tensor(matrix) @ (b + 0j) - torch.tensor(data)).conj()

    result = optzero.minimize(closure, [b], preset=preset)
    assert [*b.tolist(), result.loss] == pytest.approx([*expected, squares])
    np.testing.assert_allclose(result.covariance, np.linalg.inv(stacked.T @ stacked) * squares / 16)
    with pytest.raises(RuntimeError, match="needs a real loss"):
        optzero.minimize(lambda: closure().sum(), [b])


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize("preset", ["lbfgs", "trust_newton", "newton_cg"])
def test_a_result_of_one_entry_is_the_loss(preset, shape):
    x = variable([0.0])
    result = optzero.minimize(lambda: ((x - 2) ** 2 - 3).view(shape), [x], preset=preset)
    assert result.converged and (x.item(), result.loss) == pytest.approx((2, -3))


@pytest.mark.parametrize("options", [{"preset": "levenberg_marquardt"}, {"loss": "soft_l1"}])
def test_it_is_one_residual_where_only_residuals_will_do(options):
    x = variable([0.0])
    assert optzero.minimize(lambda: (x - 2) ** 2 - 3, [x], **options).converged
    assert abs(x.item() - 2) == pytest.approx(3**0.5)
