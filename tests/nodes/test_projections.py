import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.pinned import SHAPES, G, P, close, each_tensor, norm, steps
from tests.nodes.streams import flat, split

REARRANGEMENTS = [
    ("VectorProjection", {}),
    ("TensorizeProjection", {"max_side": 3}),
    ("BlockPartition", {"max_size": 3}),
    ("BlockPartition", {"max_size": 5}),
    ("BlockPartition", {"max_size": 2, "batched": True}),
]


@pytest.mark.parametrize(("name", "settings"), REARRANGEMENTS)
@pytest.mark.parametrize(
    ("chain", "shown"),
    [
        (["Adam", "Previous", {"ClipNorm": 1}], {}),
        (["Adam", "GradSign"], {"project_grad": True}),
        (["Adam", "GraftToGrad", {"WeightDecay": 0.3}], {"project_params": True}),
    ],
)
def test_a_pointwise_chain_is_the_same_inside(name, settings, chain, shown):
    inside = {name: {"modules": chain} | settings | shown}
    close(steps("Exp", {"Sub": 1.2}, inside, lr=0.1), steps("Exp", {"Sub": 1.2}, *chain, lr=0.1))


@pytest.mark.parametrize(
    ("name", "settings", "shapes", "expected"),
    [
        ("VectorProjection", {}, [(2, 3), (), (0,), (4,)], [(11,)]),
        ("TensorizeProjection", {"max_side": 11}, [(2, 3), (5,)], [(11,)]),
        ("TensorizeProjection", {"max_side": 10}, [(2, 3), (5,)], [(4, 4)]),
        ("TensorizeProjection", {"max_side": 3}, [(11,)], [(3, 3, 3)]),
        ("TensorizeProjection", {"max_side": 5}, [(125,)], [(5, 5, 5)]),
        ("TensorizeProjection", {"max_side": 5}, [(126,)], [(4, 4, 4, 4)]),
        ("TensorizeProjection", {"max_side": 7}, [(64,)], [(4, 4, 4)]),
        ("BlockPartition", {"max_size": 4}, [(2, 2), (2, 5)], [(2, 2), (4,), (4,), (2,)]),
        ("BlockPartition", {"max_size": 9}, [(2, 5)], [(5,), (5,)]),
        ("BlockPartition", {"max_size": 4, "batched": True}, [(3,), (2, 5)], [(3,), (3, 4)]),
    ],
)
def test_the_chain_sees_the_entries_in_order_then_zeros(name, settings, shapes, expected):
    seen = []
    look = n.UnaryLambda(lambda us: seen.extend(us) or us)
    entries = np.arange(1.0, sum(map(np.prod, shapes)) + 1)
    inside = {name: {"modules": look} | settings}
    close(steps(inside, grads=[entries], start=0 * entries, shapes=shapes), entries)
    assert [tensor.shape for tensor in seen] == expected
    assert np.trim_zeros(flat(seen), "b").tolist() == entries.tolist()


def test_without_project_update_the_chain_starts_from_the_gradient():
    close(
        steps("Abs", n.VectorProjection("Exp", project_update=False, project_grad=True)), np.exp(G)
    )


@pytest.mark.parametrize(
    ("inner", "flag"), [("Grad", "project_grad"), ("Params", "project_params")]
)
def test_what_is_not_projected_is_refused(inner, flag):
    with pytest.raises(optzero.ConfigError, match=f"Set its {flag} to true"):
        steps({"VectorProjection": inner})


@pytest.mark.parametrize(("name", "settings"), REARRANGEMENTS)
def test_newton_inside_solves_a_quadratic(name, settings):
    params = [tensor.requires_grad_() for tensor in split(P, SHAPES)]
    hessian, minimum = torch.tensor(G.T @ G + np.eye(11)), torch.tensor(G[0])

    def closure():
        error = torch.cat([param.reshape(-1) for param in params]) - minimum
        return error @ hessian @ error / 2

    modules = [{"ScipyNewtonCG": {"solver": "cg", "kwargs": {"rtol": 1e-12}}}, "StrongWolfe"]
    inside = {name: {"modules": modules, "project_params": True} | settings}
    optzero.build(params, chain=[inside]).step(closure)
    np.testing.assert_allclose(flat(params), G[0], atol=1e-9)


def test_each_tensor_takes_its_new_norm():
    close(
        steps({"TensorNormsProjection": {"modules": {"Pow": 2}}}),
        each_tensor(lambda g: g * norm(g), G),
    )


def test_the_norms_of_parameters_and_gradients():
    inside = n.TensorNormsProjection(n.Sum(["Params", "Grad"]), project_params=True)
    expected = each_tensor(lambda e, g, p: e / norm(e) * (norm(g) + norm(p)), np.exp(G), G, P)
    close(steps("Exp", inside), expected)


@pytest.mark.parametrize("inner", ["Ones", "Reciprocal"])
def test_a_zero_tensor_stays_zero(inner):
    found = steps({"TensorNormsProjection": inner}, grads=[[0] * 6 + [0.6, 0, 0.8, 0, -1]])
    close(found, [[0] * 6 + [0.6, 0, 0.8, 0, -1]])


def test_newton_on_the_norms_finds_the_best_length_for_each_tensor():
    params = [tensor.requires_grad_() for tensor in split(P, SHAPES)]
    hessian = G.T @ G + np.eye(11)

    def closure():
        x = torch.cat([param.reshape(-1) for param in params])
        return x @ torch.tensor(hessian) @ x / 2

    inside = n.TensorNormsProjection([n.NewtonNewton(order=2, reg=0)], project_params=True)
    optzero.Modular(params, inside, lr=1).step(closure)
    grad = hessian @ P
    basis = (grad * (np.array([0] * 6 + [1] * 4 + [2]) == np.arange(3)[:, None])).T
    close(flat(params), P - basis @ np.linalg.solve(basis.T @ hessian @ basis, basis.T @ grad))


def test_a_projection_without_a_basis_yet_rests_though_it_never_turns():
    class Late(n.VectorProjection):
        def has_basis(self, state):
            return state.step > 1

    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.tensor([1.0, 2.0])
    optimizer = optzero.Modular([weight], Late([n.HeavyBall(momentum=0.5)]), lr=1.0)
    optimizer.step()
    assert weight.tolist() == [0, 0]
    optimizer.step()
    assert weight.tolist() == [-1, -2]
