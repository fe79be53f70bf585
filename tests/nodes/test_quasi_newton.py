"""Quasi-Newton methods, conjugate gradients and step-size rules, against their definitions."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.optimize
import torch
import torchzero as tz
from numpy.testing import assert_allclose

import optzero
from optzero import nodes as n
from optzero.core.kinds import Search
from optzero.core.node import Trait
from optzero.core.state import State
from optzero.nodes.quasi_newton.secant import first_scale

SIZE = 5
RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(SIZE, SIZE)))[0]
HESSIAN = BASIS * np.logspace(-1, 1, SIZE) @ BASIS.T
START = RNG.normal(size=SIZE)
# Points that owe nothing to the optimizer, and the gradients there of a convex function.
POINTS = RNG.normal(size=(9, SIZE))
GRADS = POINTS @ HESSIAN + 0.1 * POINTS**3
PAIRS = list(zip(np.diff(POINTS, axis=0), np.diff(GRADS, axis=0), strict=True))
EYE = np.eye(SIZE)
DENSE = ["BFGS", "DFP", "SSBFGS", "SSBroyden", "SR1"]
MODELS = ["LBFGS", "LSR1", *DENSE]
CONJUGATE = ["FletcherReeves", "PolakRibiere", "HestenesStiefel", "DaiYuan", "HagerZhang"]


def outputs(node, points=POINTS, grads=GRADS, dtype=torch.float64):
    """What a node makes of each gradient, when the parameters are put at each point."""
    x = torch.zeros(len(points[0]), dtype=dtype, requires_grad=True)
    opt, found = optzero.Modular([x], node, lr=1.0), []
    for point, grad in zip(points, grads, strict=True):
        point = torch.tensor(point, dtype=dtype)
        x.data.copy_(point)
        x.grad = torch.tensor(grad, dtype=dtype)
        opt.step()
        found.append((point - x.detach()).numpy())
    return np.array(found)


def updated(name, h, s, y):
    """One update of the inverse Hessian, as the textbooks and Urbán et al. write it."""
    sy, hy = s @ y, h @ y
    if name == "SR1":
        return h + np.outer(s - hy, s - hy) / ((s - hy) @ y)
    if name == "BFGS":
        left = EYE - np.outer(s, y) / sy
        return left @ h @ left.T + np.outer(s, s) / sy
    b, k = s @ np.linalg.solve(h, s) / sy, y @ hy / sy
    phi, tau = (0, 1) if name == "DFP" else (1, min(1, 1 / b))
    if name == "SSBroyden":
        a = b * k - 1
        rho = min(1, k * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        power = abs(sigma) ** (1 / (1 - SIZE))
        tau = min(tau * power, sigma) if theta <= 0 else tau * min(power, 1 / theta)
        phi = (1 - theta) / (1 + a * theta)
    v = np.sqrt(y @ hy) * (s / sy - hy / (y @ hy))
    return (h - np.outer(hy, hy) / (y @ hy) + phi * np.outer(v, v)) / tau + np.outer(s, s) / sy


def inverse(name, pairs, history=3):
    limited = name.startswith("L")
    s, y = pairs[-1 if limited else 0]
    h = EYE * (s @ y) / (y @ y) / (2 if name.endswith("SR1") else 1)
    for s, y in pairs[-history:] if limited else pairs:
        h = updated(name.removeprefix("L"), h, s, y)
    return h


def model(name):
    return {name: {"history_size": 3}} if name.startswith("L") else name


def bowl(x):
    return x @ torch.tensor(HESSIAN) @ x / 2 + 0.025 * x.pow(4).sum()


def path(make, loss=bowl, steps=6):
    x = torch.tensor(START, requires_grad=True)
    opt, points = make([x]), [START]

    def closure(backward=True):
        x.grad, value = None, loss(x)
        if backward:
            value.backward()
        return value

    for _ in range(steps):
        opt.step(closure)
        points.append(x.detach().numpy().copy())
    return np.array(points)


@pytest.mark.parametrize("name", MODELS)
def test_directions_follow_the_formulas(name):
    expected = [inverse(name, PAIRS[:k]) @ GRADS[k] for k in range(1, len(GRADS))]
    assert_allclose(outputs(model(name))[1:], expected, rtol=1e-8)


@pytest.mark.parametrize("name", ["SSBFGS", "SSBroyden"])
def test_self_scaling_along_its_own_steps_needs_no_solve(name, monkeypatch):
    monkeypatch.delattr(torch.linalg, "solve_ex")
    points = path(lambda params: optzero.Modular(params, name, lr=0.7))
    grads = points @ HESSIAN + 0.1 * points**3
    pairs = list(zip(np.diff(points, axis=0), np.diff(grads, axis=0), strict=True))
    assert_allclose(-pairs[-1][0], 0.7 * inverse(name, pairs[:-1]) @ grads[-2], rtol=1e-8)


@pytest.mark.parametrize("name", ["BFGS", "SR1"])
def test_unscaled_updates_are_scipys(name):
    peer = getattr(scipy.optimize, name)(init_scale=1.0)
    peer.initialize(SIZE, "inv_hess")
    for s, y in PAIRS:
        peer.update(s, y)
    assert_allclose(outputs({name: {"scale_first": False}})[-1], peer.dot(GRADS[-1]), rtol=1e-9)


def test_lbfgs_has_the_trajectory_of_torch():
    ours = path(lambda params: optzero.Modular(params, n.LBFGS(3), lr=1.0), steps=10)
    theirs = path(lambda params: torch.optim.LBFGS(params, max_iter=1, history_size=3), steps=10)
    assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize("name", ["LBFGS", "BFGS", "DFP", "PolyakStepSize"])
def test_trajectories_are_torchzeros(name):
    fields = {} if name == "PolyakStepSize" else {"scale_first": True}
    theirs = path(lambda params: tz.Optimizer(params, getattr(tz.m, name)(**fields)))
    assert_allclose(path(lambda params: optzero.Modular(params, name, lr=1.0)), theirs, rtol=1e-7)


@pytest.mark.parametrize("name", CONJUGATE)
def test_conjugate_trajectories_are_torchzeros(name):
    def gentle(x):  # torchzero neither scales a large first step nor restarts an uphill one.
        return bowl(x) / 100

    peer = getattr(tz.m, name)(restart_interval=None)
    theirs = path(lambda params: tz.Optimizer(params, peer, tz.m.LR(9)), gentle, steps=2)
    ours = path(lambda params: optzero.Modular(params, name, lr=9), gentle, steps=2)
    assert_allclose(ours, theirs, rtol=1e-7)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [0, 2, 8])
def test_curvature_is_the_inverse_of_the_model(name, count):
    seen = []

    class Spy(Search):
        traits = Trait.USES_CURVATURE

        def apply(self, update, state):
            offered = state.curvature
            seen.append((offered @ update, offered.solve(update), offered.matrix.clone()))
            return update

    outputs([model(name), Spy()], POINTS[: count + 1], GRADS[: count + 1])
    h = inverse(name, PAIRS[:count]) if count else EYE
    product, solved, matrix = seen[-1]
    assert_allclose(solved, h @ GRADS[count], rtol=1e-8)
    assert_allclose(product, np.linalg.solve(h, GRADS[count]), rtol=1e-8)
    assert_allclose(matrix, np.linalg.inv(h), rtol=1e-8)


@pytest.mark.parametrize("name", [*MODELS, *CONJUGATE, "BarzilaiBorwein"])
@pytest.mark.parametrize(
    ("grad", "step"),
    [([3, -1], [0.75, -0.25]), ([0.3, -0.1], [0.3, -0.1]), ([3e38, -3e38], [0.5, -0.5])],
)
def test_the_first_step_is_scaled(name, grad, step):
    assert_allclose(outputs(name, [[0, 0]], [grad], torch.float32)[0], step, rtol=1e-5)


def test_the_first_step_keeps_an_entry_of_epsilon():
    # Only a coarse dtype brings the floor within reach of a small vector.
    assert first_scale(torch.ones(1000, dtype=torch.bfloat16), State({})) == 2**-7


@pytest.mark.parametrize("name", ["LBFGS", "BFGS", "DFP", "SSBFGS", "SSBroyden"])
def test_a_pair_with_negative_curvature_is_skipped(name):
    s, y = PAIRS[2]
    points = np.cumsum([POINTS[0], PAIRS[0][0], s, PAIRS[1][0]], axis=0)
    grads = np.cumsum([GRADS[0], PAIRS[0][1], -y, PAIRS[1][1]], axis=0)
    assert_allclose(outputs(name, points, grads)[-1], inverse(name, PAIRS[:2]) @ grads[-1])


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_that_is_not_finite_leaves_no_trace(name):
    grads = GRADS[:6].copy()
    grads[3] = np.nan
    expected = inverse(name, [*PAIRS[:2], PAIRS[4]]) @ GRADS[5]
    assert_allclose(outputs(name, POINTS[:6], grads)[-1], expected, rtol=1e-8)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_that_went_nowhere_restarts_the_model(name):
    order = [0, 1, 2, 3, 4, 4, 5, 6]
    found = outputs(model(name), POINTS[order], GRADS[order])
    assert_allclose(found[5:], outputs(model(name), POINTS[4:7], GRADS[4:7]), rtol=1e-12)


@pytest.mark.parametrize("name", [*MODELS, *CONJUGATE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_stepping_on_at_a_minimum_stays_there(name, dtype):
    x = torch.tensor([1.0, -2.0], dtype=dtype, requires_grad=True)
    opt = optzero.build([x], optzero.registry[name].example)
    for _ in range(40):
        opt.step(lambda: x[0] ** 2 + 3 * x[1] ** 2)
    assert x.abs().max() < 1e-12


@pytest.mark.parametrize("name", [*MODELS, *CONJUGATE])
def test_exact_searches_finish_a_quadratic_in_as_many_steps_as_variables(name):
    chain = [name, n.StrongWolfe(c1=1e-12, c2=1e-10)]
    points = path(
        lambda params: optzero.Modular(params, chain),
        lambda x: x @ torch.tensor(HESSIAN) @ x / 2,
        steps=SIZE + (name == "LSR1"),
    )
    assert np.abs(points[-1]).max() < 1e-7 < np.abs(points[SIZE - 1]).max()


BETAS = {
    "FletcherReeves": lambda g, old, y, d: g @ g / (old @ old),
    "PolakRibiere": lambda g, old, y, d: max(0, g @ y / (old @ old)),
    "HestenesStiefel": lambda g, old, y, d: g @ y / (d @ y),
    "DaiYuan": lambda g, old, y, d: g @ g / (d @ y),
    "HagerZhang": lambda g, old, y, d: max(
        (y - 2 * d * (y @ y) / (d @ y)) @ g / (d @ y),
        -1 / (np.linalg.norm(d) * min(0.01, np.linalg.norm(old))),
    ),
}


@pytest.mark.parametrize("name", CONJUGATE)
@pytest.mark.parametrize("overlap", [None, 0.5])
def test_conjugate_directions_follow_the_papers(name, overlap):
    expected = [-GRADS[0]]
    for old, g in pairwise(GRADS):
        d = -g + BETAS[name](g, old, g - old, expected[-1]) * expected[-1]
        restart = d @ g >= 0 or (overlap and abs(g @ old) >= overlap * g @ g)
        expected.append(-g if restart else d)
    assert_allclose(-outputs({name: {"restart_overlap": overlap}})[1:], expected[1:], rtol=1e-10)


@pytest.mark.parametrize(("formula", "size"), [("long", 0.4), ("short", 5 / 17), ("geometric", 0)])
def test_barzilai_borwein_sizes(formula, size):
    # s = (1, 1) and y = (1, 4); then s = (1, 0) and y = (-2, 0), which bends the wrong way.
    found = outputs(
        {"BarzilaiBorwein": formula}, [[0, 0], [1, 1], [2, 1]], [[0, 0], [1, 4], [-1, 4]]
    )
    size = size or (2 / 17) ** 0.5
    assert_allclose(found[1:], [[size, 4 * size], [-0.5, 2]])


@pytest.mark.parametrize(
    ("fields", "end", "stops"),
    [
        ({}, 1.5, {}),
        ({"f_star": 3.0}, 2.0, {}),
        ({"max_size": 0.1}, 2.4, {}),
        ({"f_star": 10.0}, 3.0, {"PolyakStepSize": "reached_f_star"}),
    ],
)
def test_polyak_steps_to_where_the_tangent_meets_the_target(fields, end, stops):
    x = torch.tensor(3.0, requires_grad=True)
    opt = optzero.Modular([x], n.PolyakStepSize(**fields), lr=1.0)
    opt.step(lambda: x**2)
    assert (x.item(), opt.stops) == (pytest.approx(end), stops)


def test_a_new_group_restarts_lbfgs_with_a_warning():
    x, z = (torch.tensor([3.0, 1.0], requires_grad=True) for _ in range(2))
    opt = optzero.Modular([x], "LBFGS", lr=1.0)
    for _ in range(2):
        opt.step(lambda: x.pow(4).sum())
    assert opt.node("LBFGS").pairs == 1
    with pytest.warns(optzero.ChainWarning, match="LBFGS restarts"):
        opt.add_param_group({"params": [z]})
    opt.step(lambda: x.pow(4).sum() + z.sum())
    assert opt.node("LBFGS").pairs == 0


@pytest.mark.parametrize("name", DENSE)
def test_a_dense_method_names_its_alternative(name):
    with pytest.raises(optzero.ConfigError, match="LSR1" if name == "SR1" else "LBFGS"):
        optzero.Modular([torch.zeros(10_001, requires_grad=True)], name)
