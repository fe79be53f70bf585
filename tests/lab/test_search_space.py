import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from optzero.config.load.presets import preset, preset_names
from optzero.core.errors import ConfigError
from optzero.core.registry import registry
from optzero.lab.hydra_app.search_space import search_space
from optzero.lab.training.settings import Settings
from optzero.optimizer.modular import Spec

pytestmark = pytest.mark.filterwarnings("ignore::optzero.core.errors.ChainWarning")


def space(config, search=("*",), axes=()):
    settings = Settings.model_construct(optimizer=config, search=list(search))
    parsed = OverridesParser.create().parse_overrides(search_space(settings, list(axes)))
    return {each.key_or_group.removeprefix("optimizer."): each.value() for each in parsed}


def test_lr_is_searched_around_the_configs_own():
    [interval] = space({"lr": 0.03, "chain": ["Adam"]}, ["lr"]).values()
    assert (interval.start, interval.end, interval.tags) == (0.001, 0.9, {"log"})


def test_counts_are_searched_as_whole_numbers():
    [interval] = space({"chain": ["LBFGS"]}, ["*.history_size"]).values()
    assert (type(interval.start), type(interval.end)) == (int, int)


@pytest.mark.parametrize(
    ("config", "pattern", "keys"),
    [
        ({"chain": ["Adam"]}, "Adam.beta?", ["nodes.Adam.beta1", "nodes.Adam.beta2"]),
        ({"chain": ["Adam"], "betas": [0.9, 0.99]}, "Adam.beta2", ["betas.1"]),
        ({"chain": [{"adam": {"beta1": 0.8}}]}, "Adam.beta1", ["chain.0.adam.beta1"]),
        ({"chain": [{"ClipNorm": 1}]}, "*.max_norm", ["chain.0.ClipNorm"]),
        ({"chain": ["ClipNorm"], "nodes": {"clip_norm": 1}}, "*.max_norm", ["nodes.clip_norm"]),
        ({"chain": ["a"], "nodes": {"a": {"type": "Adam"}}}, "a.beta1", ["nodes.a.beta1"]),
        ({"chain": [{"Shampoo": {"inner": "Adam"}}]}, "*.beta1", ["nodes.Adam.beta1"]),
        ({"preset": "adamw"}, "weight_decay", ["nodes.WeightDecay.weight_decay"]),
    ],
)
def test_a_field_is_searched_where_the_config_writes_it(config, pattern, keys):
    assert list(space(config, [pattern])) == keys


def test_what_the_user_sets_is_not_searched():
    axes = [["optimizer=adam"], ["++optimizer.lr=0.1"], ["optimizer.nodes.Adam.beta1=0.5"]]
    assert list(space({"chain": ["Adam"]}, ["lr", "*.beta?"], axes)) == ["nodes.Adam.beta2"]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ConfigError, match="Did you mean Adam.beta1"):
        space({"chain": ["Adam"]}, ["Adam.betta1"])


@pytest.mark.parametrize(
    "config",
    [pytest.param(preset(name).data, id=name) for name in preset_names()]
    + [pytest.param(registry[name].example, id=name) for name in registry],
)
@pytest.mark.slow
def test_both_ends_of_every_range_are_valid_and_differ(config):
    for key, interval in space(config).items():
        specs = []
        for end in (interval.start, interval.end):
            changed = OmegaConf.create(config)
            OmegaConf.update(changed, key, end, force_add=True)
            specs.append(Spec.load(changed))
        assert specs[0] != specs[1], key
