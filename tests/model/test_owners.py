"""Bare tensors train as their model does, and matrix nodes see each weight as its layer does."""

import copy
import gc
import logging

import pytest
import torch
from torch import nn

import optzero
from optzero.core.node import Trait
from optzero.model import owners
from tests.model.mixture import Conv1D, Experts, Mixture, train

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")

BY_NAME = {"preset": "adamw", "groups": [{"match": {"name": "mix.*"}, "lr": 0.1}]}
BY_MODULE = {"preset": "adamw", "groups": [{"match": {"module": "Conv1D"}, "lr": 0.1}]}
MATRIX_NODES = [
    node for node in dict.fromkeys(optzero.registry.values()) if Trait.MATRICES in node.traits
]


def hidden(params, **options):
    rules = [{"match": {"role": "hidden"}, "lr": 0.5}]
    groups = optzero.build(params, preset="sgd", groups=rules, **options).param_groups
    return {param for group in groups if group["lr"] == 0.5 for param in group["params"]}


def regrouped(model):
    params = list(model.parameters())[::-1]
    return [{"params": params[::2]}, {"params": params[1::2]}]


class Each(list):
    """One optimizer for each parameter."""

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    def step(self):
        for optimizer in self:
            optimizer.step()


@pytest.mark.parametrize(
    "config", [BY_NAME, BY_MODULE, *({"preset": p} for p in ("muon", "shampoo", "galore"))], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda spec, model: spec(model.parameters()),
        lambda spec, model: spec(model.named_parameters()),
        lambda spec, model: spec(regrouped(model)),
        lambda spec, model: Each(spec([param]) for param in model.parameters()),
    ],
)
def test_any_way_of_passing_trains_as_the_model_does(make, config):
    spec, model = optzero.Spec.load(config), Mixture().double()
    twin = copy.deepcopy(model)  # Alive, and so there to be mistaken for it.
    expected = train(twin, spec(twin), range(3))
    torch.testing.assert_close(train(model, make(spec, model), range(3)), expected)


def test_one_of_several_networks_has_its_own_head_and_names():
    gan = nn.ModuleDict({"generator": Mixture(), "critic": Mixture()})
    net = gan["generator"]
    assert hidden(net.parameters()) == {net.widen.weight, net.experts.up, net.mix.weight}
    assert optzero.build(net.parameters(), BY_NAME).param_groups[1]["params"] == [net.mix.weight]


@pytest.mark.parametrize("glob", ["mix.*", "net.mix.*"])
def test_names_count_from_a_wrapper_or_from_what_it_wraps(glob):
    wrapper = nn.ModuleDict({"net": Mixture()})
    rules = [{"match": {"name": glob}, "lr": 0.1}]
    optimizer = optzero.build(wrapper.parameters(), preset="adamw", groups=rules)
    assert optimizer.param_groups[1]["params"] == [wrapper["net"].mix.weight]


def test_a_model_that_gains_a_parent_is_found_again():
    body = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    assert not hidden([body[1].weight])
    whole = nn.Sequential(body, nn.Linear(3, 2))
    assert hidden([whole[0][1].weight]) == {body[1].weight}


def test_the_search_is_made_once_and_only_when_needed(monkeypatch):
    searches, search = [], owners._search
    monkeypatch.setattr(owners, "_search", lambda: searches.append(search()))
    model = Mixture()
    optzero.build(model.parameters(), preset="adamw")
    optzero.build(model, preset="muon")
    optzero.build(model.parameters(), preset="muon", model=model)
    assert not searches
    for param in model.parameters():
        optzero.build([param], preset="muon")
    assert len(searches) == 1


def test_a_model_that_cannot_be_found_draws_a_warning_whose_remedy_works():
    model = Mixture()
    gc.freeze()
    try:
        with pytest.warns(optzero.ChainWarning, match="Roles are guessed.*`model=`"):
            hidden(model.parameters())
        with pytest.warns(optzero.ChainWarning, match="gc.freeze"):
            optzero.build(model.parameters(), preset="soap")
        assert hidden(model.parameters(), model=model) == hidden(model)
    finally:
        gc.unfreeze()
    with pytest.raises(ValueError, match="None of the parameters belongs"):
        hidden(model.parameters(), model=Mixture())


def test_an_added_group_is_known_too():
    model = Mixture()
    rules = [{"match": {"role": ["head", "embedding"]}, "lr": 0.5}]
    optimizer = optzero.build(model.out.parameters(), preset="sgd", groups=rules)
    optimizer.add_param_group({"params": [model.tokens.weight, model.mix.weight]})
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 1e-3, 0.5]
    assert optimizer.param_groups[2]["params"] == [model.tokens.weight]


def test_a_search_leaves_the_statistics_of_a_found_model_alone():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    x = torch.randn(8, 2)
    optimizer = optzero.build(model.parameters(), preset="lbfgs")
    optimizer.step(lambda: model(x).square().mean())
    assert optimizer.evaluations > 1 and model[1].num_batches_tracked == 1


def stepped(node, params, grads):
    """`grads` has, for each step, one gradient for each parameter."""
    optimizer = optzero.build(params, node.example)
    for step in grads:
        for param, grad in zip(optimizer.param_groups[0]["params"], step, strict=True):
            param.grad = grad.clone()
        optimizer.step()


@pytest.mark.parametrize("node", MATRIX_NODES, ids=lambda node: node.__name__)
def test_a_transposed_weight_moves_as_a_linear_layers_does(node):
    layer, grads = Conv1D(6, 3).double(), torch.randn(4, 1, 6, 3, dtype=torch.float64)
    plain = layer.weight.detach().T.clone().requires_grad_()
    stepped(node, layer, grads)
    stepped(node, [plain], grads.mT)
    torch.testing.assert_close(layer.weight.T, plain)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("node", MATRIX_NODES, ids=lambda node: node.__name__)
def test_experts_move_as_separate_matrices_do(node, transposed):
    layer, grads = Experts().double(), torch.randn(4, 3, 4, 6, dtype=torch.float64)
    layer.is_transposed = transposed
    upright = (lambda x: x.mT) if transposed else (lambda x: x)
    apart = [matrix.clone().requires_grad_() for matrix in upright(layer.up.detach())]
    stepped(node, layer, grads[:, None])
    stepped(node, apart, upright(grads))
    if Trait.RANDOM in node.traits:  # Separate parameters draw other noise.
        state = optzero.build(layer, node.example).state[layer.up]
        assert {key.partition("/")[0] for key in state} == {"0", "1", "2"}
    else:
        torch.testing.assert_close(upright(layer.up), torch.stack(apart))


def test_every_build_logs_one_line(caplog):
    model = Mixture()
    with caplog.at_level(logging.INFO, "optzero"):
        optzero.build(model.parameters(), preset="muon", lr=0.02)
    assert caplog.messages == [
        "[Split(3 tensors: [NAG, Orthogonalize]; 2 tensors: [Adam]), WeightDecay, LR] "
        "on 5 tensors, lr=0.02, weight_decay=0.1"
    ]


def test_a_frozen_average_does_not_take_the_heads_place():
    model = nn.Module()
    model.net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model.ema = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).requires_grad_(False)
    rule = {"match": {"role": "head"}, "lr": 0.5}
    optimizer = optzero.build(model.parameters(), preset="adamw", groups=[rule])
    assert set(optimizer.param_groups[1]["params"]) == {model.net[1].weight, model.ema[1].weight}
