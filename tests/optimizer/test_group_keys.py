"""A key of torch's in a group dict has torch's effect, or is refused."""

import pytest
import torch
from torch import nn, optim

import optzero
from tests.optimizer.test_edits import step, weight

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")

NESTEROV = {"chain": ["WeightDecay", "NAG"], "lr": 1e-3}
CLIPPED = {"preset": "adam", "prepend": [{"ClipNorm": 1e9}]}
TAKEN = [
    ({"preset": "rmsprop"}, optim.RMSprop, {"alpha": 0.5, "centered": True}),
    ({"preset": "adadelta"}, optim.Adadelta, {"rho": 0.5}),
    ({"preset": "adagrad"}, optim.Adagrad, {"lr_decay": 0.5}),
    ({"preset": "nadam"}, optim.NAdam, {"momentum_decay": 0.5}),
    ({"preset": "rprop"}, optim.Rprop, {"etas": (0.1, 2.0)}),
    ({"preset": "adamw"}, optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.5)}),
    ({"preset": "sgd"}, optim.SGD, {"momentum": 0.5, "dampening": 0.5, "nesterov": False}),
    (NESTEROV, optim.SGD, {"momentum": 0.5, "nesterov": True}),
    ({"preset": "adamw"}, optim.AdamW, {"decoupled_weight_decay": True}),
    (CLIPPED, optim.Adam, {"weight_decay": 0.5, "decoupled_weight_decay": False}),
]


def same_steps(ours, theirs, seeds):
    for seed in seeds:
        step(ours, seed), step(theirs, seed)
    found, expected = ([group["params"] for group in each.param_groups] for each in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-8)


def groups(keys):
    first, second = (weight(5, dtype=torch.float64) for _ in range(2))
    return [{"params": [first], **keys}, {"params": [second]}]


@pytest.mark.parametrize(("config", "kind", "keys"), TAKEN, ids=str)
def test_it_takes_torchs_steps_also_after_a_load(config, kind, keys):
    momentum = {"momentum": 0} if kind is optim.SGD else {}
    ours, theirs = optzero.build(groups(keys), config, **momentum), kind(groups(keys))
    same_steps(ours, theirs, range(3))
    ours.load_state_dict(ours.state_dict())
    same_steps(ours, theirs, range(3, 6))


def test_it_can_be_written_after_the_build_and_then_changed():
    ours, theirs = optzero.build(groups({}), preset="rmsprop"), optim.RMSprop(groups({}))
    for alpha in (0.5, 0.25):
        ours.param_groups[0]["alpha"] = theirs.param_groups[0]["alpha"] = alpha
        same_steps(ours, theirs, range(2))


def test_the_configs_groups_beat_it():
    rules = [{"match": {"max_ndim": 1}, "nodes": {"RMSprop": {"beta": 0.25}}}]
    whole = [{"params": nn.Linear(2, 2).parameters(), "alpha": 0.5}]
    found = optzero.build(whole, preset="rmsprop", groups=rules).hyperparameters()
    assert [values["RMSprop.beta"] for values in found] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("config", "keys", "remedy"),
    [
        ({"preset": "sgd"}, {"momentum": 0.5, "nesterov": True}, "NAG"),
        (NESTEROV, {"nesterov": False}, "HeavyBall"),
        ({"preset": "adamw"}, {"decoupled_weight_decay": False}, "ends the chain"),
        (CLIPPED, {"weight_decay": 0.5, "decoupled_weight_decay": True}, "ends the chain"),
        ({"chain": ["Negate"], "lr": 1}, {"maximize": False}, "Negate"),
        ({"preset": "rprop"}, {"etas": 0.5}, "pair"),
    ],
)
def test_one_that_needs_other_nodes_is_refused_whenever_it_comes(config, keys, remedy):
    with pytest.raises(optzero.ConfigError, match=remedy):
        optzero.build(groups(keys), config)
    optimizer = optzero.build(groups({}), config)
    with pytest.raises(optzero.ConfigError, match=remedy):
        optimizer.add_param_group(groups(keys)[0])
    optimizer.param_groups[1].update(keys)
    with pytest.raises(optzero.ConfigError, match=remedy):
        step(optimizer)


@pytest.mark.parametrize("key", ["rho", "nesterov"])
def test_one_that_no_node_has_draws_a_warning(key):
    with pytest.warns(optzero.LintWarning, match=f"sets {key}, but no node"):
        optzero.build(groups({key: 0.5}), preset="adamw")


def test_the_field_of_lr_is_the_rate_of_a_new_group_and_is_refused_later():
    ours = optzero.build(groups({"nodes": {"LR": {"lr": 0.5}}}), preset="adamw")
    same_steps(ours, optim.AdamW(groups({"lr": 0.5})), range(2))
    ours.param_groups[1]["nodes"] = {"LR": {"lr": 0.25}}
    with pytest.raises(optzero.ConfigError, match=r"param_groups\[1\]\['lr'\] = 0.25"):
        step(ours)
