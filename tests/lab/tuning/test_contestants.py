"""What a contestant's overrides give the app, as Hydra composes them."""

import random

import hydra
import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.utils import instantiate

from optzero.lab.training.ledger import OWN
from optzero.lab.tuning.contestants import gather
from optzero.lab.tuning.host import Host, as_override
from tests.lab.tuned.app import BASE

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}


@pytest.fixture
def enter():
    def call(*names, own=ADAMW):
        ConfigStore.instance().store(name := f"tuned_{id(own)}", {"opt": own})
        return gather(names, Host.find(lambda more: hydra.compose(name, more), "opt"))

    with hydra.initialize(config_path=None, **BASE):
        yield call


def built(contestant, params, **settings):
    overrides = contestant.overrides(contestant.variant(settings))
    return instantiate(contestant.host.compose(overrides).opt, params, _convert_="all")


def test_the_override_is_the_preset_and_what_differs(enter):
    found = enter("adamw", "soap")
    assert list(found) == [OWN, "soap"]

    def written(name, **settings):
        return " ".join(found[name].overrides(found[name].variant(settings)))

    assert written(OWN, lr=0.004) == "opt.lr=0.004"
    assert written("soap", lr=1e-3) == "+optzero/keep@opt=soap"
    assert written("soap", lr=0.004, weight_decay=0.3, **{"SOAP.beta1": 0.8}) == (
        "+optzero/keep@opt=soap opt.lr=0.004 opt.weight_decay=0.3 ++opt.nodes.SOAP.beta1=0.8"
    )
    assert written(OWN, **{"lr": 1e-3, "Adam.beta2": 0.99}) == (
        "+optzero/keep@opt=adamw opt.betas=[0.9,0.99]"
    )


def test_a_setting_that_keep_would_take_for_the_apps_still_reaches_the_preset(enter):
    """The app's betas are those asked for, and `optzero/keep` does not hand the app's on."""
    muon = enter("muon", own=ADAMW | {"betas": [0.8, 0.95]})["muon"]
    optimizer = built(muon, torch.nn.Linear(2, 2), **{"lr": 1e-3, "Adam.beta1": 0.8})
    assert tuple(optimizer.param_groups[0]["betas"]) == (0.8, 0.95)


def test_what_the_validator_or_the_linter_dislikes_is_not_run(enter):
    found = enter("schedule_free_adamw")
    free = found["schedule_free_adamw"]
    assert free.variant({"lr": 0.1, "Adam.beta1": 0.3})["betas"][0] == 0.3
    assert free.variant({"lr": 0.1, "Adam.beta1": 0.9}) is None  # A momentum that acts twice.
    assert free.variant({"lr": 0.1, "Adam.beta1": 1.5}) is None
    assert free.variant({"lr": 0.1, "clip": 1}) is None  # A search of format 1 may have tried it.


def test_the_fields_of_the_reference_are_not_searched_as_the_presets(enter):
    betas = [each.name for each in enter("soap")["soap"].dimensions if each.matches("*.beta*")]
    assert betas == ["SOAP.beta1", "SOAP.beta2"]


@pytest.mark.parametrize("nodes", [{}, {"nodes": {"EMA": 0.0}}], ids=["by_keep", "written"])
def test_contestants_run_under_the_schedule_of_the_apps_own_chain(enter, nodes):
    own = {"_target_": "optzero.Optimizer", "lr": 0.1, "chain": ["EMA", "Sign"], **nodes}
    own |= {"total_steps": 4, "schedules": {"lr": {"warmup": 2}}}
    sgd = enter("sgd", own=own)["sgd"]
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.full([1], 7.0)
    optimizer = built(sgd, [weight], lr=0.2)
    for _ in range(4):
        optimizer.step()
    assert weight.item() == pytest.approx(-0.2 * (0.5 + 1 + 1 + 1))  # Steps as long as Sign's.


def test_overrides_say_what_was_meant():
    draw = random.Random(0)
    texts = ["".join(draw.choices("a1 ,'\"\\*[]{}=:-é", k=draw.randint(0, 6))) for _ in range(200)]
    values = [*texts, "true", "1e3", None, False, 1e-5, -2, {"a": [{"b": "*.bias"}, 0.5]}]
    parser = OverridesParser.create()
    assert [parser.parse_override(f"k={as_override(v)}").value() for v in values] == values
