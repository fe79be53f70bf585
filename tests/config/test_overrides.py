import re

import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from optzero import nodes as n
from optzero.config.load.overrides import parse
from optzero.config.load.sources import load as load_document
from optzero.core.errors import ConfigError
from optzero.optimizer.modular import Spec

CONFLICTS = [
    "{lr: 1, eps: 0.1, chain: [Adam], nodes: {Adam: {eps: 0.2}}}",
    "{lr: 1, betas: [0.5, 0.6], chain: [{Adam: {beta2: 0.7}}]}",
    "{lr: 1, weight_decay: 0.1, chain: [{WeightDecay: 0.2}]}",
    "{lr: 1, chain: [{ClipNorm: 1}], nodes: {ClipNorm: 2}}",
    "{lr: 1, chain: [{Sum: {inputs: [Adam]}}], nodes: {Sum: {inputs: [Rprop]}}}",
    "{lr: 1, chain: [Adam, {LR: 0.5}]}",
]


def composed(folder, text, *overrides):
    (folder / "experiment.yaml").write_text(f"optimizer: {text}")
    with initialize_config_dir(str(folder), version_base=None):
        return compose("experiment", list(overrides))


def remedies(error):
    return re.findall(r"'(~[\w.]+|[\w.]+=null)'", str(error))


@pytest.mark.parametrize("text", CONFLICTS)
def test_each_override_that_a_conflict_prints_resolves_it_here_and_in_hydra(
    load, refusal, tmp_path, text
):
    own = remedies(refusal(text))
    with pytest.raises(ConfigError) as caught:
        Spec.load(composed(tmp_path, text).optimizer)
    hydras = remedies(caught.value)
    assert len(own) == len(hydras) == 2
    resolved = [Spec.load(composed(tmp_path, text, remedy).optimizer) for remedy in hydras]
    assert resolved[0] != resolved[1]
    if "LR" not in text:
        assert [load(text, **parse([remedy])) for remedy in own] == resolved


def test_a_field_left_behind_by_a_changed_type_says_how_to_remove_it(tmp_path):
    text = "{lr: 1, chain: [core], nodes: {core: {type: HeavyBall, momentum: 0.5}}}"
    change = "optimizer.nodes.core.type=Adam"
    config = composed(tmp_path, text, change).optimizer
    with pytest.raises(ConfigError, match="optimizer.nodes.core.momentum: Adam has no") as caught:
        Spec.load(config)
    [remedy] = remedies(caught.value)
    mended = Spec.load(composed(tmp_path, text, change, remedy).optimizer)
    assert isinstance(mended._blueprint.chain[0], n.Adam)
    with pytest.raises(InstantiationException, match=f"'{remedy}'"):
        instantiate(config, _target_="optzero.Spec")


@pytest.mark.parametrize(
    "override",
    [
        "lr=5e-4",
        "chain.0=null",
        "chain=[Adam,ClipNorm]",
        "nodes.ClipNorm=null",
        "++nodes.Adam.beta1=0.8",
        "++nodes.Adam={beta1:0.8,eps:1e-3}",
        "+betas=[0.5,0.95]",
        "~nodes.Adam.beta2",
        "groups.0.lr=3",
        "~groups",
    ],
)
def test_an_override_means_what_it_does_in_hydra(load, tmp_path, override):
    text = """{chain: [{ClipNorm: 1}, ClipNorm, Adam], groups: [{match: {max_ndim: 1}, lr: 2}],
      lr: 1, nodes: {Adam: {beta2: 0.95}, ClipNorm: {max_norm: 1}}}"""
    in_hydra = re.sub(r"^([+~]*)", r"\1optimizer.", override)
    expected = Spec.load(composed(tmp_path, text, in_hydra), key="optimizer")
    assert load(text, **parse([override])) == expected != load(text)


def test_an_override_is_followed_by_interpolations_and_merges_into_them(load):
    text = """
        shared: {Adam: {beta1: 0.5}}
        opt: {lr: 1, eps: '${.lr}', chain: [Adam], nodes: '${shared}'}
    """
    spec = load(text, key="opt", lr=0.25, nodes={"Adam": {"beta2": 0.75}})
    assert spec._blueprint.chain[0] == n.Adam(beta1=0.5, beta2=0.75, eps=0.25)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("lr=fast", "c.yaml  lr: expected a valid number, not 'fast'."),
        ("chain.2=null", "chain: is a list of 1"),
        ("~eps", "no such key"),
        ("nodes.ClipNorm.ord=1", "holds 2, which would be lost"),
        ("lr", "not an override"),
        ("chain=[Adam", "not an override: no viable alternative"),
        ("betas=0.9,0.99", "is a sweep. Give one value, or a list in brackets"),
        ("chain=" + "[" * 101, "over the limit"),
    ],
)
def test_bad_overrides(load, override, expected):
    with pytest.raises(ConfigError, match=re.escape(expected)):
        load("{lr: 1, chain: [ClipNorm], nodes: {ClipNorm: 2}}", **parse([override]))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("{a:1,b:${c}}", {"a": 1, "b": "${c}"}),
        ("'a,b'", "a,b"),
        ("{name:*.bias}", {"name": "*.bias"}),
        ("{a:1, b: '${c}'}", {"a": 1, "b": "${c}"}),
        ("'a,b:c'", "a,b:c"),
        ("[Adam,{ClipNorm: 1.0}]", ["Adam", {"ClipNorm": 1.0}]),
        ("[no, false, 'false', null, 3e-4]", ["no", False, "false", None, 0.0003]),
    ],
)
def test_an_override_takes_hydras_spellings(text, value):
    assert parse([f"key={text}"]) == {"key": value}


@pytest.mark.parametrize("text", [r"\${x}", r"a\\${x}", r"\\\${x}${x}", r"a\b${x}", "<${y}>"])
def test_escapes_mean_what_they_do_in_omegaconf(text):
    config = {"x": 1, "y": r"\${x}", "o": {"chain": [], "name": text}}
    assert load_document(config, "o", {}).data["name"] == OmegaConf.create(config).o.name
