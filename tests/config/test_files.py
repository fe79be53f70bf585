"""Configs as people really save them."""

import json
import sys
import time

import pytest
import yaml
from omegaconf import OmegaConf

from optzero.config.load.reader import read_text
from optzero.config.load.sources import load as load_document
from optzero.core.errors import ConfigError
from optzero.optimizer.modular import Spec

CLEAN = """\
# Für später
lr: 0.001
chain:
  - Adam
  - WeightDecay
nodes:
  Adam: {beta1: 0.5, beta2: 0.75}
  WeightDecay: 0.25
"""
DATA = yaml.safe_load(CLEAN)


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "  \n\n")),
        *(
            CLEAN.replace("0.001", lr)
            for lr in ("1E-3", "'0.001'", '"1e-3"', "+.001", "!!float 1e-3")
        ),
        f"%YAML 1.1\n---\n{CLEAN}...\n---\n",
        json.dumps(DATA, separators=(",", ":")),
        json.dumps(DATA, indent="\t"),
        CLEAN.replace("chain:", "chain: !!python/tuple"),
        CLEAN.replace("0.001", "${oc.env:OPTZERO_NO_SUCH_VARIABLE,0.001}"),
    ],
    ids=range(18),
)
def test_other_spellings_of_a_file_give_the_same_optimizer(load, content):
    assert load(content) == Spec(**DATA)


EXPERIMENT = """\
defaults: [_self_]
started: ${now:%H}
data: ???
rate: 1e-3
low: &low {beta1: 0.5, beta2: 0.1}
high: &high {beta2: 0.75, beta1: 0.9}
model:
  optimizer: ${tuned}
tuned:
  lr: ${rate}
  chain: [Adam, WeightDecay]
  nodes:
    Adam:
      <<: [*low, *high]
      beta2: ${high.beta2}
    WeightDecay: 0.25
"""


def test_a_key_points_into_a_whole_experiment(load, refusal):
    assert load(EXPERIMENT, key="model.optimizer") == Spec(**DATA)
    assert "the optimizer is at tuned. Pass that as `key`" in refusal(EXPERIMENT)
    assert "no model.optimiser. Did you mean optimizer?" in refusal(
        EXPERIMENT, key="model.optimiser"
    )
    bad = EXPERIMENT.replace("beta1: 0.5", "beta1: 5")
    assert refusal(bad, key="tuned").startswith("c.yaml:5  tuned.nodes.Adam.beta1: 5 is not")


def test_values_and_interpolations_read_as_in_omegaconf(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTZERO_TEST", "12")
    text = """
        scalars: [1, -2, 1_000, 1e3, 1.E-2, 0.5, .inf, -.inf, yes, Off, ~, null, '1', 1e, a b, y]
        which: two
        table: {two: [a, {b: 2}], near: '${.two[1].b}', far: '${..which}'}
        nested: ${table.${which}.0}
        through: ${copy.two.1.b}
        copy: ${table}
        text: x${table.near}-${which}
        env: ['${oc.env:OPTZERO_TEST}', '${oc.decode:${oc.env:OPTZERO_TEST}}']
        select: ['${oc.select:nothing,3}', '${oc.select:which,3}', '${oc.select:nothing}']
        quoted: ["${oc.select:'which',3}", "${oc.env:'OPTZERO_TEST',1}", "${oc.decode:'[1, a]'}"]
        defaults: ['${oc.select:nothing,{a: [1, "}"]}}', '${oc.select:nothing,${table.two}}']
    """
    expected = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    assert repr(load_document(read_text(text).data, None, {}).data) == repr(expected)


def test_stored_spellings_that_omegaconf_or_another_parser_would_refuse(load):
    text = """
        rates: [1, 0.001]
        stage: 1
        low: &low {beta1: 0.5}
        high: &high {beta1: 0.9, beta2: 0.75}
        optimizer:
          lr: ${rates.${stage}}
          eps: ${oc.env:OPTZERO_NO_SUCH_VARIABLE,~}
          betas: ${oc.env:OPTZERO_NO_SUCH_VARIABLE,}
          buckets: ${oc.select:nothing,no}
          chain: [{Adam:}, {WeightDecay:{weight_decay: 0.25}}]
          nodes:
            Adam:
              <<: *low
              <<: *high
    """
    assert load(text, key="optimizer") == Spec(**DATA, buckets=False)


def test_lr_is_the_same_float_from_a_file_an_override_and_pyyaml(load, refusal):
    text = "lr: 5e-4\nchain: [Adam]"
    specs = [load(text), load("[Adam]", lr="5e-4"), Spec.load(yaml.safe_load(text))]
    assert [spec._blueprint.lr for spec in specs] == [0.0005] * 3
    assert [spec.keywords["lr"] for spec in specs] == [0.0005] * 3
    assert (
        refusal("lr: fast\nchain: [Adam]") == "c.yaml:1  lr: expected a valid number, not 'fast'."
    )


def test_an_integer_may_have_an_exponent_or_a_leading_zero(load):
    assert Spec.load(yaml.safe_load("{lr: 1, chain: [], seed: 1e3}"))._blueprint.seed == 1000
    assert load("{lr: 1, chain: [], seed: 010}")._blueprint.seed == 10


@pytest.mark.parametrize(
    ("rest", "line", "expected"),
    [
        ("nodes:\n\tAdam: {}", 3, "does not allow a tab"),
        ("lr: 1\nseed: 2\nlr: 1", 4, "lr: this key is given twice, here and on line 2"),
        ("lr: 0,001", 2, "decimal point"),
        ("nodes: {Adam: {beta1: 0,9}}", 2, "decimal point"),
        ("lr: true", 2, "lr: True is a boolean"),
        ("lr: .nan", 2, "lr: expected a finite number"),
        ("lr: NaN", 2, "lr: expected a finite number"),
        ("eps: None", 2, "YAML writes None as null"),
        ("lr: ???", 2, "must be given"),
        ("lr: ${rate}", 2, "the config has no rate"),
        ("lr: ${rate", 2, "not of the form"),
        ("lr: ${oc.env:OPTZERO_NO_SUCH_VARIABLE,0,001}", 2, "decimal point"),
        ("lr: ${oc.decode:0,001}", 2, "too many arguments"),
        ("lr: ${lr}", 2, "refers to itself"),
        ("nodes: {Adam: '${nodes}'}", 2, "refers to itself"),
        ("lr: ${oc.env:OPTZERO_NO_SUCH_VARIABLE}", 2, "is not set"),
        ("nodes: &a {Adam: *a}", 2, "needs an anchor"),
        ("groups:\n- match: {name: *.bias}", 3, "Put a glob in quotes"),
        ("nodes:\n\u00a0\u00a0Adam: {}", 3, "U+00A0"),
        ("lr:\u00a01\nseed: 2", 2, "U+00A0"),
        ("// Tuned.\nlr: 1", 2, "starts with #"),
        ("```", 2, "Markdown"),
        ("lr: 1\n---\nlr: 2", 3, "a second document"),
        ("lr: [1\nseed: 2", 3, "on line 2"),
        ("lr: 1\x00", 2, "control character"),
        ("defaults: [base]", 2, "Only Hydra"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause_and_the_line(refusal, rest, line, expected):
    message = refusal(f"chain: [Adam]\n{rest}")
    assert message.startswith(f"c.yaml:{line}  ")
    assert expected in message


def test_files_with_no_config_in_them(refusal, tmp_path):
    assert "c.yaml:1  the file is empty" in refusal("")
    assert "c.yaml:1  the file is empty" in refusal("# Nothing yet.\n")
    assert "expected a mapping" in refusal("Adam")
    assert "Save the file as UTF-8" in refusal("chain: [Adäm]".encode("cp1252"))
    for source, cause in [("gone.yaml", "No such file"), (tmp_path, "directory"), (3, "a path")]:
        with pytest.raises(ConfigError, match=cause):
            Spec.load(source)
    with pytest.raises(ConfigError, match="Did you mean preset='adam'"):
        Spec.load("adam")


def doubling(line, first):
    return "\n".join([first, *(line.format(i + 1, i) for i in range(40))])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 1_000_001, "1,000,000 bytes"),
        ("chain: " + "[" * 500, "100 levels"),
        (doubling("a{0}: &a{0} [*a{1}, *a{1}]", "a0: &a0 x"), "20,000 values"),
        (doubling("a{0}: ['${{a{1}}}', '${{a{1}}}']", "a0: x"), "20,000 values"),
        (doubling("a{0}: ${{a{1}}}${{a{1}}}", "a0: " + "x" * 99), "10,000 characters"),
        (doubling("a{0}: ${{a{1}}}${{a{1}}}", "a0: ''"), "20,000 values"),
        ("lr: " + "${" * 3000 + "a" + "}" * 3000, "100 brackets"),
        ("lr: " + "${a}" * 200_000, "10,000 characters"),
        ("chain: [" + "Adam," * 1001 + "]", "1,000 nodes"),
        (
            doubling(" a{0}: {{type: Sum, inputs: [a{1}, a{1}]}}", "chain: a15\nnodes:"),
            "1,000 nodes",
        ),
        (doubling(" a{0}: {{type: Sum, inputs: [a{1}]}}", "chain: a30\nnodes:"), "20 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_limits_refuse_quickly(refusal, text, expected):
    start = time.process_time()
    assert expected in refusal(text)
    assert time.process_time() - start < 3


def test_python_data_that_contains_itself_is_refused():
    chain = []
    chain.append(chain)
    with pytest.raises(ConfigError, match="contain itself"):
        Spec(chain=chain)


@pytest.mark.parametrize(
    "rest",
    [
        "lr: !!python/object/apply:colorsys.rgb_to_hsv [0, 0, 0]",
        "lr: ${optzero_test:1}",
        r"lr: ${oc.decode:'\${optzero_test:1}'}",
        "lr: ${${oc.select:a,optzero_test}:1}",
        "preset: colorsys",
        "groups: [{match: colorsys.rgb_to_hsv}]",
        "groups: [{match: {_target_: colorsys.rgb_to_hsv}}]",
        "nodes: {a: {type: colorsys.rgb_to_hsv}}",
    ],
)
def test_a_config_is_never_evaluated_and_imports_nothing(refusal, monkeypatch, rest):
    calls = []
    OmegaConf.register_new_resolver("optzero_test", calls.append, replace=True)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert refusal(f"chain: [Adam]\n{rest}").startswith("c.yaml:2")
    OmegaConf.clear_resolver("optzero_test")
    assert not calls
    assert "colorsys" not in sys.modules


def test_a_blank_value_draws_a_warning(doubts):
    (doubt,) = doubts("preset: adamw\ngroups:\n- match: {max_ndim: 1}\n  weight_decay:")
    assert doubt.startswith("c.yaml:4  groups.0.weight_decay: nothing follows")
