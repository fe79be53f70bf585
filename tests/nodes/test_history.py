"""History, grafting and the loss."""

import io

import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.pinned import LOSS, G, P, close, each_tensor, norm, on_vector, steps

E = np.exp(G) - 1.2  # What `SHIFTED` makes of the gradient: other sizes, and some other signs.
SHIFTED = ("Exp", {"Sub": 1.2})


def last(rows, first):
    return np.vstack([np.full(rows.shape[1], first), rows[:-1]])


def graft(direction, magnitude, measure=norm):
    return direction * measure(magnitude) / measure(direction)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Previous", E[[0, 0, 1, 2, 3, 4]]),
        ({"Previous": 2}, E[[0, 0, 0, 1, 2, 3]]),
        ({"Previous": 4}, E[[0, 0, 0, 0, 0, 1]]),
        ("LastDifference", E - last(E, 0)),
        ("LastGradDifference", G - last(G, 0)),
        ("LastProduct", E * last(E, 1)),
        ("LastRatio", E / last(E, 1)),
        ({"LastRatio": "prev"}, last(E, 1) / E),
        ("LastAbsoluteRatio", abs(E / last(E, 1))),
        ({"LastAbsoluteRatio": "prev"}, abs(last(E, 1) / E)),
        ("GradSign", abs(E) * np.sign(G)),
        ("UpdateSign", abs(G) * np.sign(E)),
        ("GraftToGrad", graft(E, G)),
        ({"GraftToGrad": {"tensorwise": True}}, each_tensor(graft, E, G)),
        ("GraftGradToUpdate", graft(G, E)),
        ("GraftToParams", graft(E, P)),
        ({"Graft": {"direction": "Sign", "magnitude": "Grad"}}, each_tensor(graft, np.sign(E), G)),
        ({"Graft": {"direction": "Grad", "tensorwise": False}}, graft(G, E)),
        ({"Graft": {"magnitude": 3, "tensorwise": False}}, 3 * E / norm(E)),
        ({"Relative": 0.5}, E * np.maximum(abs(P), 0.5)),
        ({"FillLoss": 2}, 2 * LOSS),
        ({"MulByLoss": 2}, E * 5),
        ({"DivByLoss": -2}, E / 5),
        ({"MulByLoss": {"min_value": 4}}, E * 4),
        ({"DivByLoss": {"alpha": 0.1, "min_value": 0.5}}, E * 2),
        ("SaveBest", E),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else str(value),
)
def test_value(entry, expected):
    close(steps(*SHIFTED, entry), expected)


@pytest.mark.parametrize(
    ("ord", "measure"),
    [
        (1, lambda rows: norm(rows, 1)),
        (np.inf, lambda rows: norm(rows, np.inf)),
        ("mad", lambda rows: abs(rows).mean(-1)),
        ("std", lambda rows: rows.std(-1)),
        ("var", lambda rows: rows.var(-1)),
        ("sum", lambda rows: rows.sum(-1)),
    ],
)
def test_a_graft_has_the_size_of_its_target_by_any_measure(ord, measure):
    close(measure(steps(*SHIFTED, n.GraftToGrad(ord=ord))), measure(G))


def test_graft_to_params_moves_zero_weights():
    close(on_vector("GraftToParams", grads=[[3, 4]]), [[0.6e-4, 0.8e-4]])


def test_last_param_difference():
    param = torch.tensor(8.0, requires_grad=True)
    optimizer, visited = optzero.build([param], chain=["LastParamDifference"], lr=0.5), []
    for _ in range(3):
        optimizer.step(param.square)
        visited.append(param.item())
    assert visited == [8 - 8 / 2, 4 - (4 - 8) / 2, 6 - (6 - 4) / 2]


def test_ratios_with_a_zero_denominator():
    grads = [[0, 0], [3, 0]]
    close(on_vector("LastRatio", grads=grads), [[0, 0], [1, 1]])
    close(on_vector({"LastRatio": "prev"}, grads=grads), [[1, 1], [0, 1]])
    close(on_vector(n.LastAbsoluteRatio(eps=0.5), grads=grads), [[0, 0], [6, 0]])


def test_a_nan_passes_through_previous_once():
    found = on_vector({"Previous": 3}, grads=[[1], [np.nan], [3], [4], [5], [6], [7], [8]])
    np.testing.assert_array_equal(found[:, 0], [1, 1, 1, 1, np.nan, 3, 4, 5])


@pytest.mark.parametrize("distribution", ["normal", "uniform", "sphere", "rademacher"])
def test_noise_sign(distribution):
    grads = np.random.default_rng(1).normal(size=(1, 20_000))
    found = on_vector(n.NoiseSign(distribution, variance=9), grads=grads)
    assert (np.sign(found) == np.sign(grads)).all()
    assert np.mean(found**2) == pytest.approx(9, rel=0.04)  # Four standard errors, at most.


def diverging(dtype=torch.float64, **config):
    param = torch.tensor([1 / 3, 2 / 3], dtype=dtype, requires_grad=True)
    return param, optzero.build([param], chain=["SaveBest", "Sign"], lr=0.25, **config)


@pytest.mark.parametrize(
    ("dtype", "config"),
    [(torch.float64, {}), (torch.float32, {"state_dtype": "bfloat16"}), (torch.bfloat16, {})],
)
def test_save_best_survives_a_checkpoint_and_restores_exactly(dtype, config):
    param, optimizer = diverging(dtype, **config)
    visited = []
    for loss in [3.0, 1.0, np.nan, -np.inf, 2.0]:
        visited.append(param.detach().clone())
        param.grad = torch.ones_like(param)
        optimizer.step(lambda loss=loss: loss)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    param, optimizer = diverging(dtype, **config)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    assert optimizer.node("SaveBest").best_loss == 1
    optimizer.node("SaveBest").restore()
    assert torch.equal(param, visited[1])


def test_restoring_before_any_step_changes_nothing():
    param, optimizer = diverging()
    with pytest.raises(RuntimeError, match="SaveBest has nothing to restore"):
        optimizer.node("SaveBest").restore()
    assert param.tolist() == [1 / 3, 2 / 3]


@pytest.mark.filterwarnings("error")
def test_save_best_may_stand_ahead_of_a_homotopy():
    close(steps("SaveBest", "LogHomotopy", loss=4), G / 4)
