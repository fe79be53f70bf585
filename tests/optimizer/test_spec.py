import copy
import io
import json
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf

from optzero import LintWarning, Spec, build
from optzero import nodes as n
from optzero.core.errors import ConfigError
from optzero.core.kinds import Pointwise

CONFIG = {
    "lr": 0.1,
    "weight_decay": 0.5,
    "betas": [0.5, 0.75],
    "chain": ["core", "WeightDecay"],
    "nodes": {"core": {"type": "Adam", "eps": 0.25}},
}


class Unlisted(Pointwise):
    pass


def weights():
    return torch.nn.Parameter(torch.ones(2, dtype=torch.float64))


def stepped(optimizer, *params):
    for param in params:
        param.grad = torch.full_like(param, 0.25)
    optimizer.step()
    return [param[0].item() for param in params]


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_keywords_are_a_plain_copy():
    spec = Spec(**OmegaConf.create(CONFIG))
    assert json.loads(json.dumps(spec.keywords)) == spec.to_dict() == CONFIG
    spec.keywords["chain"].clear()
    assert spec.keywords == CONFIG


def test_equality_is_of_the_optimizer():
    spec = Spec(lr=0.1, eps=0.5, chain=["adam"])
    assert {spec} == {Spec(chain=[n.Adam(eps=0.5, beta1=0.9), n.LR(0.1)])}
    assert spec != Spec(lr=0.1, chain=["Adam"])
    assert spec != Spec(lr=0.1, eps=0.5, chain=["Adam"], seed=1)


def test_uses_of_one_type_that_differ_survive_a_file(tmp_path):
    inner = n.Sum(inputs=[n.ClipNorm(1, ord=float("inf")), 2])
    spec = Spec(lr=0.1, chain=[n.Sum(inputs=[inner, n.ClipNorm(2, ord=float("inf"))])])
    for text in (spec.to_yaml(), json.dumps(spec.to_dict(), allow_nan=False)):
        (tmp_path / "c").write_text(text)
        assert Spec.load(tmp_path / "c") == spec


@pytest.mark.parametrize(
    "again",
    [copy.deepcopy, lambda spec: pickle.loads(pickle.dumps(spec)), saved_and_loaded, Spec.load],
)
def test_a_warning_is_given_once_and_from_the_callers_line(again):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spec = Spec(lr=0.1, weight_decay=0.1, chain=["LR", "WeightDecay"])
        twin = again(spec)
        twin([weights()])
        twin([weights()], lr=0.2)
    assert twin == spec
    assert [(each.category, each.filename) for each in caught] == [(LintWarning, __file__)]


def test_unregistered_things_stay_objects_and_no_file_takes_them():
    for config, path in [
        ({"chain": [Unlisted()]}, "chain.0: Unlisted"),
        ({"chain": [], "groups": [{"match": torch.is_complex}]}, "groups.0.match: is_complex"),
    ]:
        spec = Spec(lr=0.1, **config)
        assert Spec(**spec.keywords) == copy.deepcopy(spec) == spec
        for write in (spec.to_dict, spec.to_yaml):
            with pytest.raises(ConfigError, match=f"{path} is not registered"):
                write()


def test_a_call_takes_overrides_as_a_partial_does():
    # Adam's first step is g / (g + eps), and the decay adds weight_decay * 1.
    spec, a, b = Spec(**CONFIG), weights(), weights()
    assert stepped(spec(params=[a]), a) == pytest.approx([1 - 0.1 * (0.5 + 0.5)])
    assert stepped(spec([b], lr=0.2, eps=0.75), b) == pytest.approx([1 - 0.2 * (0.25 + 0.5)])
    assert spec == Spec(**CONFIG)


def test_a_branch_of_a_large_config_leaves_nothing_of_omegaconf_in_a_checkpoint():
    whole = OmegaConf.create({"rate": 0.1, "data": "???", "optimizer": CONFIG | {"lr": "${rate}"}})
    param = weights()
    optimizer = build([param], whole.optimizer)
    assert stepped(optimizer, param) == pytest.approx([0.9])
    assert tuple(saved_and_loaded(optimizer.state_dict())["param_groups"][0]["betas"]) == (
        0.5,
        0.75,
    )


@pytest.mark.parametrize("target", ["optzero.Spec", "optzero.Optimizer"])
def test_hydra_instantiates_it_for_group_dicts(target):
    config, a, b = OmegaConf.create(CONFIG | {"_target_": target}), weights(), weights()
    groups = [{"params": [a]}, {"params": [b], "weight_decay": 0}]
    if target == "optzero.Spec":
        optimizer = instantiate(config)(params=groups)
    else:
        optimizer = instantiate(config, params=groups)
    assert stepped(optimizer, a, b) == pytest.approx([0.9, 0.95])


def test_omegaconfs_faults_become_config_errors():
    for value, cause in [("???", "must be given"), ("${nowhere}", "nowhere")]:
        with pytest.raises(ConfigError, match=f"opt.lr: .*{cause}"):
            Spec.load(OmegaConf.create({"opt": CONFIG | {"lr": value}}), key="opt")


@pytest.mark.slow
def test_making_one_imports_nothing_heavy():
    code = (
        "import sys, optzero; optzero.Spec(preset='adamw');"
        "print(sorted({'hydra', 'omegaconf', 'rich', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
