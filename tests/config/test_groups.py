import pytest
from pydantic import Field

from optzero.core import slots
from optzero.core.errors import ConfigError
from optzero.core.kinds import PerTensor, WholeVector
from optzero.core.selector import Selector
from optzero.optimizer.modular import Spec


class Buffered(PerTensor):
    limit: int = Field(5000, description="Longer axes get no factor.")
    start: float = Field(0.0, description="What the factors start at.")

    def declare(self, shape):
        sizes = [size for size in shape if size <= self.limit]
        return {f"factor{i}": slots.full(self.start, (n, n)) for i, n in enumerate(sizes)}


class Whole(WholeVector):
    eps: float = Field(0.5, description="Torch's eps.")
    words = {"eps": "eps"}


def grouped(chain, **group):
    return Spec(lr=0.1, chain=chain, groups=[{"match": {"max_ndim": 1}, **group}])


def test_a_group_holds_validated_values_by_label(load):
    spec = load("""
        lr: 0.1
        chain: [clip_norm, core, WeightDecay]
        nodes: {core: {type: Adam}, ClipNorm: 1}
        groups:
          - null
          - match: {role: vector}
            betas: [0.5, '6e-1']
            eps: null
            nodes: {core: {beta1: '1e-1'}, weight_decay: 0.5, LR: 0.2}
    """)
    [rule] = spec._blueprint.groups
    assert rule.match == Selector(role=["vector"])
    assert rule.words == {"betas": (0.5, 0.6), "lr": 0.2}
    assert rule.nodes == {"core": {"beta1": 0.1}, "WeightDecay": {"weight_decay": 0.5}}
    assert Spec(**spec.keywords) == spec


PROJECTED = [{"VectorProjection": {"modules": ["Adam"]}}]


@pytest.mark.parametrize(
    ("chain", "group"),
    [
        ([Buffered()], {"nodes": {"Buffered": {"start": 1.0}}}),
        (["LBFGS"], {"lr": 0.5}),
        (["LBFGS", "StrongWolfe"], {"lr": 0.1}),
        ([Whole()], {"eps": 0.5}),
        (PROJECTED, {"lr": 0.5}),
    ],
)
def test_what_a_group_may_set(chain, group):
    [rule] = grouped(chain, **group)._blueprint.groups
    assert {**rule.words, "nodes": rule.nodes} == {"nodes": {}, **group}


@pytest.mark.parametrize(
    ("chain", "group", "expected"),
    [
        ([Buffered()], {"nodes": {"Buffered": {"limit": 6000}}}, "limit: .* shapes the state"),
        (["LBFGS"], {"nodes": {"LBFGS": {"history_size": 3}}}, "all parameters at once"),
        ([Whole()], {"eps": 0.25}, "groups.0.eps: .* all parameters at once"),
        (["LBFGS", "StrongWolfe"], {"lr": 0.5}, "groups.0.lr: .* lr for StrongWolfe"),
        (PROJECTED, {"betas": [0.5, 0.999]}, "beta1 for Adam, .* inside VectorProjection"),
        ([{"VectorProjection": ["Adam", "LR"]}], {"lr": 0.5}, "lr for LR"),
        (["Shampoo"], {"nodes": {"Shampoo": {"inner": "Adam"}}}, "which nodes run"),
        (["Adam"], {"nodes": {"Adam": None}}, "cannot switch a node off"),
        (["Adam"], {"nodes": {"Adm": {}}}, "Did you mean Adam"),
        (["Adam"], {"nodes": {"Adam": {"beta1": 2}}}, "groups.0.nodes.Adam.beta1: 2 is not in"),
        (["Adam"], {"betas": [0.5, 2]}, "groups.0.betas: 2.0 is not in"),
        (["Adam"], {"weight_decay": 0.5}, "groups.0.weight_decay: no node"),
        (["Adam"], {"seed": 1}, "a group has no such key"),
        (["Adam"], {"match": None}, "expected a selector"),
    ],
)
def test_what_a_group_may_not_set(chain, group, expected):
    with pytest.raises(ConfigError, match=expected):
        grouped(chain, **group)
