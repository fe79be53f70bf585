"""`optzero/keep` changes the method and leaves the host's settings, in hosts of every shape."""

import logging
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class, instantiate

import optzero
from optzero.config.resolve.routes import needs_lr
from optzero.core.node import WORDS, Trait, any_has, walk, word_value
from tests.hosts.apps.regression import BASE, network

MANUAL = (Path(__file__).parents[2] / "docs/hydra.md").read_text(encoding="utf-8")
HOST = """
training: {lr: 2e-4}
train:
  optimizer:
    _target_: apex.optimizers.FusedAdam
    _partial_: true
    lr: ${training.lr}
    weight_decay: 0.07
    betas: [0.85, 0.98]
    eps: 1e-7
    momentum: 0.8
"""


def composed(*overrides, text=HOST):
    Path("app.yaml").write_text(text)
    with hydra.initialize_config_dir(str(Path.cwd()), **BASE):
        return hydra.compose("app", list(overrides))


def built(*overrides, **options):
    model = network()
    return instantiate(composed(*overrides, **options).train.optimizer)(model.parameters())


@pytest.mark.filterwarnings("ignore:.*no node in the chain takes")
@pytest.mark.slow
@pytest.mark.parametrize("preset", optzero.presets)
def test_every_preset_takes_what_it_can_use(preset):
    own = optzero.Spec(preset=preset)._blueprint
    optimizer = built(f"+optzero/keep@train.optimizer={preset}", "training.lr=5e-4")
    sizes_itself = not needs_lr(own.chain) or preset in ("adadelta", "adam_then_lbfgs")
    assert optimizer.param_groups[0]["lr"] == (1 if sizes_itself else 5e-4)
    chain = optimizer.spec._blueprint.chain
    for (_, node), (_, default) in zip(walk(chain, False), walk(own.chain, False), strict=True):
        assert type(node) is type(default)
        expected = dict(zip(WORDS, [0.07, (0.85, 0.98), 1e-7, 0.8], strict=True))
        if "betas" in node.words:
            betas = word_value(default, "betas")
            first = betas[0] if any_has(chain, Trait.MODES) else 0.85
            expected["betas"] = (first, 0.98, *betas[2:])
        assert {w: word_value(node, w) for w in node.words} == {w: expected[w] for w in node.words}
    assert optzero.Spec.load(optimizer.spec.to_dict()) == optimizer.spec


@pytest.mark.filterwarnings("error::optzero.ChainWarning")
@pytest.mark.slow
@pytest.mark.parametrize("preset", optzero.presets)
def test_where_the_host_says_nothing_the_preset_holds(preset):
    text = "train: {optimizer: {_target_: torch.optim.Adam, _partial_: true}}"
    optimizer = built(f"+optzero/keep@train.optimizer={preset}", text=text)
    assert optimizer.spec == optzero.Spec(preset=preset)


@pytest.mark.filterwarnings("ignore:.*no node in the chain takes")
def test_the_correction_of_mars_follows_the_first_beta():
    assert built("+optzero/keep@train.optimizer=mars").spec._blueprint.chain[0].beta == 0.85


@pytest.mark.filterwarnings("ignore:.*no node in the chain takes")
@pytest.mark.parametrize(("group", "shown"), [("optzero", "0.001"), ("optzero/keep", "0.1")])
def test_the_log_shows_the_rate_in_use(group, shown, caplog):
    with caplog.at_level(logging.INFO, "optzero"):
        built(f"+{group}@train.optimizer=adamw", "training.lr=0.1")
    assert f"lr={shown}," in caplog.messages[-1]


LEFT = {"adam_w_mode": True, "ns_steps": 5, "amsgrad": True, "beta3": 0.1, "etas": [1, 2]}
LEFT |= {"momentum_decay": 0.1, "weight_decouple": True, "lr_decay": 0, "cautious": True}


def test_the_old_optimizers_keys_are_dropped_with_one_warning():
    with pytest.warns(optzero.LintWarning, match=".*".join(LEFT)) as caught:
        spec = optzero.Spec(preset="adamw", unknown_keys="warn", **LEFT)
    assert len(caught) == 1 and spec == optzero.Spec(preset="adamw")


@pytest.mark.parametrize(
    "key", ["weight_decy", "LR", "learning_rate", "beta", "esp", "chian", "node", "maximize"]
)
def test_a_slip_stays_an_error(key):
    with pytest.raises(optzero.ConfigError, match=f"^{key}: "):
        optzero.Spec(preset="adamw", unknown_keys="warn", **{key: True})


@pytest.mark.filterwarnings("ignore:.*no node in the chain takes")
@pytest.mark.parametrize("convert", ["none", "all"])
def test_the_override_in_an_error_can_be_pasted(convert):
    text = f"{HOST}    adam_w_mode: true\n    _convert_: {convert}\n"
    cfg = composed("+optzero@train.optimizer=adamw", text=text)
    with pytest.raises(optzero.ConfigError) as caught:
        instantiate(cfg.train.optimizer)(network())
    [remedy] = re.findall("'(~.*?)'", str(caught.value))
    assert built("+optzero@train.optimizer=adamw", remedy, text=text).defaults["lr"] == 1e-3


def manual_overrides(script):
    return shlex.split(re.search(rf"^python {script} (.*)$", MANUAL, re.MULTILINE)[1])


@dataclass
class AdamConfig:
    _target_: str = "torch.optim.Adam"
    lr: float = 2e-4
    amsgrad: bool = False


@dataclass
class Config:
    optimizer: AdamConfig = field(default_factory=AdamConfig)


def test_the_manuals_way_for_a_dataclass():
    ConfigStore.instance().store("structured_host", Config)
    with hydra.initialize(None, **BASE):
        cfg = hydra.compose("structured_host", manual_overrides("structured.py"))
    optimizer = instantiate(cfg.optimizer, network())
    assert optimizer.spec == optzero.Spec(preset="soap", lr=2e-4)


def test_the_manuals_way_for_a_class_name_and_params():
    text = "optimizer: {class_name: torch.optim.Adam, params: {lr: 2e-4}}"
    cfg = composed(*manual_overrides("by_name.py"), text=text).optimizer
    optimizer = get_class(cfg.class_name)(network().parameters(), **cfg.params)
    assert optimizer.spec == optzero.Spec(preset="soap", lr=2e-4)
