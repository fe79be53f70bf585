import pytest
import torch

import optzero
from optzero import nodes as n
from optzero.core.kinds import WholeVector
from optzero.core.node import Trait
from tests.nodes.pinned import G, close, steps

START = torch.tensor([-1.2, 1.0], dtype=torch.float64)
V = torch.tensor([0.3, -0.7], dtype=torch.float64)


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def loss(x):
    return rosenbrock(x) / 10


def seen_after(homotopies, function, style="returns", method="autograd"):
    """Value, gradient and product with V that the next node sees: here, and a step of V away."""
    seen = []

    class Probe(WholeVector):
        traits = Trait.HESSIAN

        def apply(self, update, state):
            for at in (state.objective, state.objective.moved(V)):
                seen.append((at.loss, at.gradient, at.hessian(method, 1e-6) @ V))
            return update

    x = START.clone().requires_grad_()

    def closure():
        x.grad, value = None, function(x)
        if style == "backward":
            value.backward()
        return value

    returned = optzero.Modular([x], *homotopies, Probe(), lr=1).step(closure)
    assert returned == function(START)
    torch.testing.assert_close(START - x, seen[0][1])
    return seen


@pytest.mark.parametrize(
    ("style", "method"), [("returns", "autograd"), ("backward", "autograd"), ("returns", "central")]
)
@pytest.mark.parametrize(
    ("homotopies", "shift", "transform"),
    [
        ([n.SquareHomotopy()], 0, lambda f: f**2),
        ([n.SquareHomotopy()], -9, lambda f: -(f**2)),
        ([n.SqrtHomotopy()], 0, lambda f: (f + 1e-12) ** 0.5),
        ([n.ExpHomotopy()], 0, torch.exp),
        ([n.LogHomotopy()], 0, lambda f: torch.log(f + 1e-12)),
        ([n.LambdaHomotopy("log1p")], 0, torch.log1p),
        ([n.LambdaHomotopy(lambda f: f.mul_(3))], 0, lambda f: 3 * f),
        ([n.FixedLossHomotopy(3)], 0, lambda f: 3 * f / 2.42),
        ([n.FixedLossHomotopy(3)], -9, lambda f: 3 * f / 6.58),
        ([n.LogHomotopy(), n.SquareHomotopy()], 0, lambda f: torch.log(f + 1e-12) ** 2),
    ],
)
def test_value_gradient_and_curvature_are_autograds(homotopies, shift, transform, style, method):
    seen = seen_after(homotopies, lambda x: loss(x) + shift, style, method)

    def changed(x):
        return transform(loss(x) + shift)

    for found, x in zip(seen, (START, START - V), strict=True):
        value, product = torch.autograd.functional.hvp(changed, x, V)
        expected = value, torch.autograd.functional.jacobian(changed, x), product
        rtol = 1e-6 if method == "central" else 1e-11
        torch.testing.assert_close(found, expected, rtol=rtol, atol=0)


def test_a_gradient_computed_before_the_step_is_transformed():
    x = START.clone().requires_grad_()
    value = loss(x)
    value.backward()
    grad = x.grad.clone()
    optzero.build([x], chain=["LogHomotopy"], lr=1).step(lambda: value)
    torch.testing.assert_close(START - x, grad / 2.42)
    assert torch.equal(x.grad, grad)


def test_a_gradient_that_an_earlier_node_has_read_is_transformed():
    with pytest.warns(optzero.ChainWarning, match="not the update that GradSign"):
        close(steps("GradSign", "LogHomotopy", {"Add": "Grad"}, loss=4), G + G / 4)


@pytest.mark.parametrize(
    ("entry", "value", "name"),
    [
        ("LogHomotopy", -1, "LogHomotopy"),
        ("LogHomotopy", -1e-12, "LogHomotopy"),
        ("SqrtHomotopy", -1, "SqrtHomotopy"),
        ("ExpHomotopy", 1000, "ExpHomotopy"),
        ({"LambdaHomotopy": "sqrt"}, 0, "LambdaHomotopy"),
    ],
)
def test_a_loss_outside_the_domain_is_an_error_that_moves_nothing(entry, value, name):
    x = START.clone().requires_grad_()
    optimizer = optzero.build([x], chain=[entry], lr=1)
    with pytest.raises(ValueError, match=f"{name} is not defined at a loss of {value:g}"):
        optimizer.step(lambda: (x - START).sum() + value)
    assert torch.equal(x, START)


@pytest.mark.parametrize("fn", [torch.detach, torch.Tensor.item, lambda f: f.expand(2)])
def test_a_function_that_autograd_cannot_follow_is_an_error(fn):
    with pytest.raises(TypeError, match="LambdaHomotopy needs a function"):
        steps(n.LambdaHomotopy(fn))


@pytest.mark.parametrize("name", ["SqrtHomotopy", "LogHomotopy", "FixedLossHomotopy"])
def test_a_loss_of_zero_is_in_the_domain(name):
    close(steps(name, loss=0, grads=0 * G), 0)


@pytest.mark.parametrize("search", ["Backtracking", "StrongWolfe"])
@pytest.mark.parametrize("homotopy", ["LogHomotopy", "SqrtHomotopy", {"LambdaHomotopy": "log"}])
def test_a_trial_point_outside_the_domain_is_rejected(homotopy, search):
    x, tried = torch.ones((), dtype=torch.float64, requires_grad=True), []

    def closure():
        tried.append(x.item())
        return x.clamp(min=0) if isinstance(homotopy, dict) else x * 1  # log(0) is -inf.

    optzero.build([x], chain=[homotopy, search], lr=10).step(closure)
    assert min(tried) < 0 < x.item() < 1


def test_newton_in_a_projection_of_a_homotopy_from_yaml(tmp_path):
    config = tmp_path / "log_newton.yaml"
    config.write_text(
        "chain: [LogHomotopy, "
        "{VectorProjection: {modules: [NewtonSolver, StrongWolfe], project_params: true}}]"
    )
    x = [value.clone().requires_grad_() for value in START]
    result = optzero.minimize(lambda: rosenbrock(x) + 1, x, config, max_steps=200, gtol=1e-6)
    assert result.converged
    assert result.loss == pytest.approx(1, abs=1e-10)
    assert [value.item() for value in x] == pytest.approx([1, 1], abs=1e-5)
