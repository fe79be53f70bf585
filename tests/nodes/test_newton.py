"""Newton's solvers, against closed forms, dense algebra and torchzero."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import optzero
from optzero import nodes as n

RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(5, 5)))[0]
A = torch.tensor(BASIS * [1, 2, 3, 5, 8] @ BASIS.T)
START = torch.tensor(RNG.normal(size=5))
EYE = torch.eye(5, dtype=torch.float64)

SOLVERS = {
    "Newton": {},
    "NewtonCG": {"tol": 1e-12},
    "NystromPCG": {"tol": 1e-12, "rank": 2},
    "NewtonSolver": {"tol": 1e-22, "maxiter": 100},
    "ScipyNewtonCG": {"kwargs": {"rtol": 1e-12}},
}
EACH_SOLVER = pytest.mark.parametrize("name", SOLVERS)


def solver(name, **fields):
    return optzero.registry[name](**SOLVERS[name] | fields)


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def quadratic(x):
    return x @ A @ x / 2


def quartic(x):
    return quadratic(x) + (x**4).sum() / 4 + (x[0] * x[1]).sin()


class Run:
    """A chain at work under torch's ordinary closure."""

    def __init__(self, *chain, loss=quadratic, start=START, lr=1.0):
        self.x, self.loss = tensor(start).clone().requires_grad_(), loss
        self.optimizer = optzero.Modular([self.x], *chain, lr=lr)

    def closure(self):
        self.optimizer.zero_grad()
        loss = self.loss(self.x)
        loss.backward()
        return loss

    def step(self):
        before = self.x.detach().clone()
        self.optimizer.step(self.closure)
        return before - self.x.detach()

    def products(self, name):
        return self.optimizer.node(name).hessian_products


@EACH_SOLVER
@pytest.mark.parametrize("method", ["auto", "autograd", "forward", "central"])
def test_quadratic_is_solved_in_one_step(name, method):
    run = Run(solver(name, hvp_method=method))
    assert_close(run.step(), START)
    assert run.products(name) >= 5


@pytest.mark.parametrize(
    ("name", "fields"),
    [("NewtonSolver", {"maxiter": 20}), ("ScipyNewtonCG", {}), ("NewtonNewton", {})],
)
def test_default_tolerances_are_met_in_one_step(name, fields):
    run = Run({name: fields})
    run.step()
    # NewtonSolver's `tol` bounds the square of the gradient that is left.
    assert (A @ run.x).square().sum() <= 1e-3 * (A @ START).square().sum()
    assert run.optimizer.stops[name] == "converged"


@EACH_SOLVER
def test_right_hand_side_is_the_update_after_inner(name):
    run = Run(n.Sign(), solver(name, inner=n.Exp()))
    assert_close(run.step(), torch.linalg.solve(A, (A @ START).sign().exp()))


@EACH_SOLVER
def test_small_gradients_still_step(name):
    assert_close(Run(solver(name), start=START * 1e-30).step() * 1e30, START)


@pytest.mark.parametrize("name", sorted(SOLVERS.keys() - {"ScipyNewtonCG"}))
def test_reg_shifts_the_hessian(name):
    assert_close(Run(solver(name, reg=2)).step(), torch.linalg.solve(A + 2 * EYE, A @ START))


@EACH_SOLVER
def test_gradients_set_by_hand(name):
    run = Run(solver(name))

    def closure():
        run.x.grad = A @ run.x.detach()
        return float(quadratic(run.x.detach()))

    with pytest.warns(optzero.ChainWarning, match="differences"):
        run.optimizer.step(closure)
    assert_close(run.x.detach(), 0 * START)


@pytest.mark.parametrize("name", sorted(SOLVERS.keys() - {"Newton"}))
def test_products_are_counted(name):
    run = Run(solver(name, hvp_method="forward"))
    run.step()
    assert run.products(name) == run.optimizer.evaluations - 1


@pytest.mark.parametrize(
    ("fields", "iterations"), [({}, [5, 5]), ({"maxiter": 2, "maxiter1": 7}, [7, 2])]
)
@pytest.mark.parametrize("warm", [False, True])
def test_solver_chain_descends_the_mean_squared_residual(fields, iterations, warm):
    run = Run(n.NewtonSolver(n.StepSize(0.02), tol=None, warm_start=warm, **fields), lr=0.1)
    x = 0 * START
    for count in iterations:
        gradient, x = A @ run.x.detach(), x * warm
        for _ in range(count):
            x = x - 0.02 * 2 / 5 * A @ (A @ x - gradient)
        assert_close(run.step(), 0.1 * x)
        assert run.optimizer.stops == {"NewtonSolver": "max_iterations"}


@pytest.mark.parametrize(("reset", "expected"), [(False, 0.2 * 1.5), (True, 0.2)])
def test_solver_keeps_its_state_unless_reset(reset, expected):
    chain = [n.HeavyBall(momentum=0.5), n.StepSize(0.1)]
    node = n.NewtonSolver(chain, warm_start=False, reset_solver=reset)
    run = Run(n.Ones(), node, loss=lambda x: x @ x / 2, start=[1])
    assert [run.step().item(), run.step().item()] == pytest.approx([0.2, expected])


@pytest.mark.parametrize(
    "name", ["bicg", "bicgstab", "cg", "cgs", "gmres", "lgmres", "minres", "qmr", "tfqmr"]
)
def test_every_scipy_solver(name):
    assert_close(Run(n.ScipyNewtonCG(name, kwargs={"rtol": "1e-10"})).step(), START)


@pytest.mark.parametrize("name", ["bicgstab", "cg", "gcrotmk"])
def test_scipy_breakdown_is_reported_and_not_applied(name):
    run = Run(n.ScipyNewtonCG(name), loss=lambda x: x.sum())
    with pytest.warns(optzero.ChainWarning, match="broke down"):
        assert not run.step().any()
    assert run.optimizer.stops == {"ScipyNewtonCG": "breakdown"}


def test_scipy_keywords_are_checked_when_built():
    with pytest.raises(optzero.ConfigError, match="kwargs.*'rtoll'.*linalg.gcrotmk"):
        n.ScipyNewtonCG(kwargs={"rtoll": 1e-3})


def saddle(x):
    return (4 * x[0] ** 2 - x[1] ** 2) / 2


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (n.Newton(), [1, -2]),
        (n.Newton(indefinite="keep"), [1, 2]),
        (n.NewtonCG(), [4 / 3, -2 / 3]),  # The model's lowest point along the gradient (4, -2).
        (n.NewtonCG("minres"), [12 / 13, -6 / 13]),  # The smallest residual along it.
        (n.NewtonCG("minres", truncate=False), [1, 2]),
    ],
)
def test_negative_curvature(node, expected):
    assert_close(Run(node, loss=saddle, start=[1, 2]).step(), tensor(expected))


@pytest.mark.parametrize("name", ["Newton", "NewtonCG", "NystromPCG"])
def test_with_no_curvature_the_step_is_the_gradient(name):
    assert_close(Run(name, loss=lambda x: x @ START).step(), START)


def test_singular_hessian_gives_the_shortest_step():
    run = Run("Newton", loss=lambda x: (x @ START) ** 2, start=EYE[0])
    assert_close(run.step(), START * START[0] / (START @ START))
    assert run.optimizer.stops == {"Newton": "singular"}


def test_sketch_saves_products_where_the_spectrum_falls():
    spectrum = 1 + 1e6 / torch.arange(1, 301, dtype=torch.float64) ** 4
    runs = {
        node: Run(node, loss=lambda x: x @ (spectrum * x), start=1 / spectrum)
        for node in ("NewtonCG", "NystromPCG")
    }
    for run in runs.values():
        run.step()
        assert (spectrum * run.x).norm() <= 1e-6 * 300**0.5
    assert runs["NystromPCG"].products("NystromPCG") < runs["NewtonCG"].products("NewtonCG")


def test_field_that_a_trust_region_overrules_draws_a_warning():
    with pytest.warns(optzero.ChainWarning, match="NewtonCG.tol has no effect"):
        Run(n.NewtonCG(tol=0.1), "TrustCG").step()


def nested_systems(loss, x, reg):
    """NewtonNewton's second matrix and right-hand side, by forward-mode differentiation."""
    shift = reg * torch.eye(len(x), dtype=x.dtype)

    def newton(x):
        return (torch.func.hessian(loss)(x) + shift).inverse() @ torch.func.grad(loss)(x)

    return torch.func.jacfwd(newton)(x) + shift, newton(x)


@pytest.mark.parametrize("vectorize", [False, True])
def test_newton_newton_solves_with_a_jacobian_that_is_not_symmetric(vectorize):
    matrix, target = nested_systems(quartic, START, 0.1)
    assert (matrix - matrix.T).abs().max() > 0.01
    run = Run(n.Sign(), n.NewtonNewton(reg=0.1, vectorize=vectorize), loss=quartic)
    assert_close(run.step(), torch.linalg.solve(matrix, target))


def test_newton_newton_maps_singular_values_or_eigenvalues():
    matrix, target = nested_systems(quartic, START, 0)
    left, singular, right = np.linalg.svd(matrix.numpy())
    step = Run(n.NewtonNewton(reg=0, eigval_fn="sqrt"), loss=quartic).step()
    assert_close(step, torch.linalg.solve(tensor(left * singular**0.5 @ right), target))
    step = Run(n.NewtonNewton(order=2, reg=0, eigval_fn="abs"), loss=saddle, start=[1, 2]).step()
    assert_close(step, tensor([1, -2]))


@pytest.mark.parametrize(("order", "expected"), [(2, 1), (3, 3), (4, 3)])
def test_newton_newton_with_one_variable(order, expected):
    """Newton's step on x⁴ is x/3, and Newton's method finds that function's root at once."""
    run = Run(n.NewtonNewton(order=order, reg=0), loss=lambda x: (x**4).sum(), start=[3])
    assert run.step().item() == pytest.approx(expected)


def test_newton_newton_searches_negative_curvature():
    node = n.NewtonNewton(order=2, reg=0, search_negative=True)
    run = Run(node, loss=lambda x: x**2 @ tensor([1, -1, -3]), start=[1, 1, -1])
    assert_close(run.step(), tensor([0, -2, 6]) / 2)


@pytest.mark.parametrize("row", [[1, 1], [0.1, 0.3], [0.7, -1.3], [3, 1e-3]])
def test_newton_newton_solves_a_singular_system_by_least_squares(row):
    row, start = tensor(row), tensor([1, 3])
    run = Run(n.NewtonNewton(reg=0), loss=lambda x: (row @ x) ** 2, start=[1, 3])
    assert_close(run.step(), row * (row @ start) / (row @ row))


def test_newton_newton_does_not_take_bad_scaling_for_singularity():
    run = Run(n.NewtonNewton(reg=0), loss=lambda x: x[0] ** 2 + 1e-30 * x[1] ** 2, start=[1, 3])
    assert_close(run.step(), tensor([1, 3]))


def test_newton_newton_offers_the_product_of_its_matrices():
    class Probe(optzero.core.kinds.Search):
        traits = n.TrustCG.traits

        def apply(self, update, state):
            return state.curvature @ START

    expected = torch.func.hessian(quartic)(START) @ nested_systems(quartic, START, 0)[0]
    assert_close(Run(n.NewtonNewton(reg=0), Probe(), loss=quartic).step(), expected @ START)


def test_newton_newton_says_what_to_use_without_a_graph():
    run = Run("NewtonNewton")

    def closure():
        run.x.grad = A @ run.x.detach()
        return 1.0

    with pytest.raises(RuntimeError, match="NewtonNewton needs exact .* by hand. Use Newton"):
        run.optimizer.step(closure)


def test_random_products_are_held_between_refreshes():
    diagonal = tensor([1, 2, 3, 4, 5])
    node = n.RandomHvp(distribution="rademacher", zHz=True, update_freq=2, n_samples=3)
    run = Run(node, loss=lambda x: x.exp() @ diagonal)
    first = run.step()
    assert_close(first, diagonal * START.exp())
    assert_close(run.step(), first)
    assert_close(run.step(), diagonal * (START - 2 * first).exp())
    assert run.products("RandomHvp") == 6


def test_random_product_is_the_hessian_times_a_draw():
    draw = torch.linalg.solve(A, Run(n.RandomHvp(distribution="rademacher")).step())
    assert_close(draw.abs(), torch.ones_like(draw))


def test_hpu_estimate_is_the_product_with_the_last_direction():
    run = Run("HpuEstimate")
    assert not run.step().any()
    run.x.data += 3 * EYE[0] + 4 * EYE[1]
    assert_close(run.step(), 0.6 * A[0] + 0.8 * A[1])
    run = Run("HpuEstimate")
    run.step()
    run.loss = lambda x: quadratic(x) + 1e-8 * x.sum()
    assert_close(run.step(), torch.ones_like(START), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("NewtonNewton", {"order": 2}), ("NewtonNewton", {}), ("ScipyNewtonCG", {})],
)
def test_agrees_with_torchzero(name, fields):
    tz = pytest.importorskip("torchzero")
    x = START.clone().requires_grad_()
    peer = tz.Optimizer([x], getattr(tz.m.experimental, name)(**fields))

    def closure(backward=True):
        loss = quartic(x)
        if backward:
            peer.zero_grad()
            loss.backward()
        return loss

    peer.step(closure)
    assert_close(Run(optzero.registry[name](**fields), loss=quartic).step(), START - x.detach())


def test_hpu_estimate_agrees_with_torchzero_after_the_first_step():
    tz = pytest.importorskip("torchzero")
    x, run = START.clone().requires_grad_(), Run("HpuEstimate", loss=quartic)
    peer = tz.Optimizer([x], tz.m.HpuEstimate())
    steps = []
    for point in (START, START.cos(), START.sin()):
        x.data.copy_(point)
        run.x.data.copy_(point)
        x.grad = torch.func.grad(quartic)(point)
        peer.step()
        steps.append((run.step(), point - x.detach()))
    for ours, theirs in steps[1:]:
        assert_close(ours, theirs)
