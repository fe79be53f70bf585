"""Heads, stacks and the parameters that do not decay, in models whose names do not tell."""

import pytest
import torch
from torch import nn
from torch.nn import Linear

import optzero
from tests.model.agent import agent, bare, holding


def mlp(*sizes):
    return nn.Sequential(*map(Linear, sizes, sizes[1:]))


def selected(model, role, passed=None):
    groups = [{"match": {"role": role}, "lr": 2}]
    optimizer = optzero.build(passed or model, chain=[], lr=1, groups=groups)
    chosen = {p for group in optimizer.param_groups if group["lr"] == 2 for p in group["params"]}
    named = model.named_parameters()
    return {name.removesuffix(".weight") for name, p in named if p in chosen and p.ndim > 1}


@pytest.mark.parametrize(
    ("layers", "heads"),
    [
        (
            {"trunk": mlp(4, 16, 16), "actor": Linear(16, 3), "critic": Linear(16, 1)},
            "actor critic",
        ),
        ({"q": mlp(4, 16, 16, 2), "pi": mlp(4, 16, 16, 3)}, "q.2 pi.2"),
        ({"rnn": nn.LSTM(4, 16), "mean": Linear(16, 3), "std": Linear(16, 3)}, "mean std"),
        ({"f": Linear(4, 16), "gain": mlp(16, 8, 6), "value": mlp(16, 8, 1)}, "gain.1 value.1"),
        ({"f": Linear(4, 16), "t": nn.ModuleList([Linear(16, 3), Linear(16, 5)])}, "t.0 t.1"),
        ({"a": Linear(16, 16), "b": Linear(16, 16), "c": Linear(16, 3)}, "c"),
        ({"a": Linear(4, 16), "qkv": Linear(16, 48), "out": Linear(16, 3)}, "out"),
        ({"e": Linear(20, 16), "mu": Linear(16, 3), "sd": Linear(16, 3), "d": Linear(3, 20)}, "d"),
    ],
)
def test_each_layer_that_gives_outputs_is_a_head(layers, heads):
    assert selected(holding(**layers), "head") == set(heads.split())


def test_state_space_weights_are_no_matrices_and_a_router_is_no_head():
    assert selected(agent(), "hidden") == {"stem", "moe.w1", "moe.w2", "moe.gate"}
    assert selected(agent(), "no_decay") == {"mixer.A_log"}


@pytest.mark.parametrize("name", ["moe", "ffn"])
@pytest.mark.parametrize("sides", [(8, 32), (32, 8)])
def test_experts_are_known_by_their_router_whichever_way_they_are_stored(name, sides):
    torch.manual_seed(0)
    experts = holding(w1=bare(3, *sides), w2=bare(3, *sides[::-1]), gate=Linear(8, 3))
    model = holding(**{name: experts}, out=Linear(8, 2)).double()
    widening, before = experts.w1, experts.w1.detach().clone()
    widening.grad = torch.randn_like(widening)
    optzero.build(model, chain=[{"Orthogonalize": "svd"}], lr=1).step()
    left, _, right = torch.linalg.svd(widening.grad, full_matrices=False)
    torch.testing.assert_close(before - widening, left @ right * (32 / 8) ** 0.5)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: holding(net=m), nn.DataParallel])
@pytest.mark.parametrize("whole", [True, False])
def test_what_a_model_spares_from_decay_is_selected(wrap, whole):
    inner = holding(grid=bare(5, 8), scales=bare(2, 8), layer=holding(rel=bare(4, 4), w=bare(8, 8)))
    inner.no_weight_decay, inner.no_weight_decay_keywords = lambda: {"grid"}, lambda: {"rel"}
    inner.scales._no_weight_decay = True
    model = wrap(inner)
    found = selected(model, "no_decay", None if whole else model.parameters())
    assert {name.rpartition(".")[2] for name in found} == {"grid", "scales", "rel"}
