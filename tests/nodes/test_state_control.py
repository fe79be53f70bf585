"""Restart and LazyRows."""

from functools import partial

import numpy as np
import pytest
import torch

import optzero
from tests.nodes.matrices import close, gradients, outputs


@pytest.mark.parametrize(
    "inner",
    ["NAdam", {"Averaging": 2}, "SOAP", {"Eigenbasis": "Adam"}, {"VectorProjection": "Adam"}],
)
def test_after_a_restart_a_chain_is_a_fresh_one(inner):
    grads = gradients((3, 3), 9)
    found = outputs({"Restart": {"modules": [inner], "every": 3}}, grads)
    close(found, np.concatenate([outputs(inner, part) for part in np.split(grads, 3)]))


def test_a_restart_leaves_the_other_nodes_alone():
    grads = gradients((3,), 4)
    found = outputs({"Sum": ["Accumulate", [{"Restart": {"modules": "NAG", "every": 1}}]]}, grads)
    close(found, grads.cumsum(0) + 1.9 * grads)


def test_a_rise_of_the_loss_restarts():
    x = torch.zeros((), dtype=torch.float64, requires_grad=True)
    node = {"Restart": {"modules": "Accumulate", "when": "loss_rises"}}
    optimizer, points = optzero.build([x], chain=[node], lr=1), []
    for loss in (5, 4, 3, 4, 2):
        optimizer.step(lambda loss=loss: x - x.detach() + loss)
        points.append(-x.item())
    assert np.diff([0, *points]).tolist() == [1, 2, 3, 1, 2]


def test_a_restart_needs_an_occasion():
    with pytest.raises(optzero.ConfigError, match="nothing says when"):
        optzero.nodes.Restart(modules="Adam")


@pytest.mark.filterwarnings("error")
def test_sparse_adam_is_torchs():
    """But for `eps`, which torch's sparse Adam alone adds before the bias correction."""

    def trained(make):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 3, sparse=True, dtype=torch.float64)
        optimizer = make(list(table.parameters()), lr=0.1, eps=1e-30)
        for rows in torch.randint(8, (12, 3)):
            optimizer.zero_grad()
            table(rows).sin().sum().backward()
            optimizer.step()
        return table.weight.detach()

    close(trained(partial(optzero.build, preset="sparse_adam")), trained(torch.optim.SparseAdam))


def test_an_absent_row_does_not_decay():
    weight = torch.ones(2, 2, requires_grad=True)
    weight.grad = torch.tensor([[0.0, 0.0], [0.0, 1.0]])
    optzero.build([weight], chain=[{"LazyRows": "WeightDecay"}], lr=1, weight_decay=0.5).step()
    assert weight.tolist() == [[1, 1], [0.5, -0.5]]


def test_lazy_rows_refuses_a_node_that_mixes_rows():
    with pytest.raises(optzero.ConfigError, match="Orthogonalize is not pointwise"):
        optzero.nodes.LazyRows(["NAG", "Orthogonalize"])


LAZY = {"LazyRows": ["Adam", "WeightDecay"]}
ROUTES = {
    "alone": ([LAZY], True),
    "split": ([{"Split": {"match": {"min_ndim": 2}, "then": LAZY, "otherwise": "Lion"}}], True),
    "with a ring": ([{"LazyRows": [{"Averaging": 2}, "WeightDecay"]}, {"StepSize": 0.5}], True),
    "with a norm": ([{"LazyRows": ["Adam", "Normalize", "WeightDecay"]}], False),
    "decay outside": ([{"LazyRows": "Adam"}, "WeightDecay"], False),
    "momentum ahead": (["EMA", LAZY], False),
    "bounded": ([LAZY, {"Box": {"lower": -1}}], False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_a_sparse_gradient_stays_sparse_and_gives_what_a_dense_one_does(route, dtype, monkeypatch):
    chain, stays_sparse = ROUTES[route]
    torch.manual_seed(0)
    start, ends = torch.randn(600, 32).to(dtype), []
    lookups = [[5, 9, 5, 0], [], [599, 9], [7]]
    grads = [
        torch.sparse_coo_tensor([rows], torch.randn(len(rows), 32), start.shape, dtype=dtype)
        for rows in lookups
    ]
    grads[-1] *= 0  # As for padding.
    dense, densified, to_dense = [grad.to_dense() for grad in grads], [], torch.Tensor.to_dense
    monkeypatch.setattr(
        torch.Tensor, "to_dense", lambda grad: densified.append(grad.is_sparse) or to_dense(grad)
    )
    for given in (dense, grads):
        table, bias = start.clone().requires_grad_(), torch.zeros(3, requires_grad=True)
        optimizer = optzero.build([bias, table], chain=chain, lr=0.01, weight_decay=0.1)
        for table.grad in given:
            bias.grad = torch.ones(3)
            optimizer.step()
        ends.append([table, bias, optimizer.state_dict()["state"]])
    torch.testing.assert_close(ends[1], ends[0])
    assert any(densified) != stays_sparse
    assert not torch.equal(table, start)
