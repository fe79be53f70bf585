"""The commands and the file in docs/drop-in.md, tried on the Lightning app's config."""

import re
import shlex
import shutil
from itertools import product
from pathlib import Path

import hydra
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.utils import instantiate

import optzero
from tests.hosts.apps.regression import BASE, CONF, compose, network

MANUAL = (Path(__file__).parents[2] / "docs/drop-in.md").read_text(encoding="utf-8")


def swept(word):
    override = OverridesParser.create().parse_override(word)
    if not override.is_sweep_override():
        return [word]
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


@pytest.mark.filterwarnings("error::optzero.ChainWarning")
@pytest.mark.parametrize("command", re.findall(r"^python train.py (.*)$", MANUAL, re.MULTILINE))
def test_each_command_makes_a_chain(command):
    words = [word for word in shlex.split(command) if word != "-m"]
    for overrides in product(*map(swept, words)):
        cfg, preset = compose("inline", *overrides), overrides[0].partition("=")[2]
        optimizer = instantiate(cfg.model.optimizer)(params=network())
        own = [node for node in optzero.Spec(preset=preset).keywords["chain"] if node != "head"]
        assert optimizer.spec.keywords["chain"] == own


def test_the_own_chain_as_a_default(tmp_path):
    conf = shutil.copytree(CONF, tmp_path / "conf")
    (conf / "optzero").mkdir()
    (conf / "optzero/careful.yaml").write_text(
        re.search(r"```yaml\n(_target_.*?)```", MANUAL, re.S)[1]
    )
    default = re.search(r"`(- optzero@.*?)`", MANUAL)[1]
    (conf / "app.yaml").write_text(f"defaults:\n- inline\n- _self_\n{default}\n")
    with hydra.initialize_config_dir(str(conf), **BASE):
        optimizer = instantiate(hydra.compose("app").model.optimizer)(params=network())
    assert optimizer.spec.keywords["chain"][0] == "ClipNorm"
