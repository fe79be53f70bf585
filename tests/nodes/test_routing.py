import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.pinned import G, close, norm, on_vector, steps, steps_of

MATRIX = np.arange(11) < 6
FILLS = [{"Fill": 1}, {"Fill": 2}, {"Fill": 3}]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"then": "Sign", "otherwise": "Abs"}, np.where(MATRIX, np.sign(G), abs(G))),
        ({"then": "Sign"}, np.where(MATRIX, np.sign(G), G)),
        ({"otherwise": "Abs"}, np.where(MATRIX, G, abs(G))),
        ({"match": {"min_ndim": 5}, "then": "LBFGS", "otherwise": "Abs"}, abs(G)),
        ({"match": {"max_ndim": 5}, "then": "Abs", "otherwise": "LBFGS"}, abs(G)),
        ({"match": lambda param: param.numel() < 6, "then": "Zeros"}, G * MATRIX),
        ({"then": ["LR", "Abs"]}, np.where(MATRIX, abs(G), G)),
    ],
)
def test_split(settings, expected):
    close(steps({"Split": {"match": {"min_ndim": 2}} | settings}, lr=0.5), expected / 2)


def test_a_branch_measures_its_own_parameters_only():
    unit = n.Graft(magnitude=1, tensorwise=False)
    found = steps(n.Split(match={"min_ndim": 2}, then=unit, otherwise=unit))
    close(found, np.hstack([G[:, :6] / norm(G[:, :6]), G[:, 6:] / norm(G[:, 6:])]))


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        ("Alternate", 1, "123123123"),
        ("Alternate", 2, "112233112"),
        ("Alternate", [2, 1, 3], "112333112"),
        ("Switch", 2, "112233333"),
        ("Switch", [1, 3], "122233333"),
    ],
)
def test_turns(name, turns, expected):
    found = on_vector({name: {"modules": FILLS, "steps": turns}}, grads=[[1.0]] * 9)
    assert found[:, 0].tolist() == list(map(int, expected))


def test_a_waiting_chain_does_not_advance():
    found = steps({"Alternate": ["Adam", "Zeros"]})
    close(found[::2], steps_of(lambda params: torch.optim.Adam(params, lr=1), G[::2]))


def test_switch_resumes_before_its_turn_ends():
    def make(params):
        return optzero.build(params, chain=[{"Switch": {"modules": FILLS, "steps": 3}}], lr=1)

    param = torch.zeros(1, requires_grad=True)
    param.grad, visited = torch.ones(1), []
    optimizer = make([param])
    for step in range(5):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), make([param])
            optimizer.load_state_dict(saved)
        optimizer.step()
        visited.append(param.item())
    assert visited == [-1, -2, -3, -5, -7]


def test_evaluation_mode_follows_the_current_chain():
    def averaged(chain):
        param = torch.ones(3, dtype=torch.float64, requires_grad=True)
        optimizer = optzero.build([param], chain=chain, lr=0.1)
        for row in G[:3]:
            param.grad = torch.tensor(row[:3])
            optimizer.step()
        trained = param.detach().clone()
        optimizer.eval()
        assert not torch.equal(param, trained)
        return param.detach().numpy()

    switch = {"Switch": {"modules": ["ScheduleFree", "Sign"], "steps": 3}}
    close(averaged([switch]), averaged(["ScheduleFree"]))


@pytest.mark.parametrize(
    ("name", "turns", "message"),
    [
        ("Switch", [1, 2, 3], "each chain but the last, which makes 2, not 3"),
        ("Alternate", [1, 2], "each chain, which makes 3, not 2"),
        ("Alternate", [1, 0, 2], "0 is not in"),
    ],
)
def test_steps_must_fit_the_chains(name, turns, message):
    with pytest.raises(optzero.ConfigError, match=message):
        steps({name: {"modules": FILLS, "steps": turns}})
