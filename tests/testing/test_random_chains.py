"""Random valid chains, containers included, survive YAML, resume exactly and ignore buckets."""

import random

import pytest
import torch
import yaml

import optzero
from optzero.core.kinds import PerTensor, Pointwise
from optzero.core.node import Trait, child_fields
from optzero.testing import promises
from optzero.testing.problem import Run

pytestmark = pytest.mark.filterwarnings("ignore::optzero.ChainWarning")

# These are not finite for some finite inputs, by their definitions. Any other NaN is a fault.
PARTIAL = {"Sqrt", "Reciprocal", "Exp"}

LEAVES = [
    node.__name__
    for node in dict.fromkeys(optzero.registry.values())
    if issubclass(node, Pointwise | PerTensor)
    and not any(field.is_required() for field in node.model_fields.values())
    and not child_fields(node)
    and Trait.USES_LR not in node.traits
    and node.__name__ not in PARTIAL
]


def chain(rng, depth):
    return [entry(rng, depth) for _ in range(rng.randint(1, 3))]


def entry(rng, depth):
    if depth == 0 or rng.random() < 0.55:
        return rng.choice(LEAVES)
    a, b = chain(rng, depth - 1), chain(rng, depth - 1)
    return rng.choice(
        [
            {"Sum": [a, b, 0.1]},
            {"Graft": {"direction": a, "magnitude": b}},
            {"Adagrad": {"inner": a}},
            {"Split": {"match": {"min_ndim": 2}, "then": a, "otherwise": b}},
            {"Switch": {"modules": [a, b], "steps": 2}},
            {"Alternate": {"modules": [a, b]}},
            {"VectorProjection": {"modules": a, "project_params": True}},
            {"BlockPartition": {"modules": a, "max_size": 5, "project_params": True}},
        ]
    )


def diverges(spec, steps):
    """A chain may feed on its own steps until they overflow. Short of that, all is finite."""
    run = Run.of(spec)
    for _ in range(steps):
        point = run.advance(1).point
        assert point.isfinite().all(), spec
        if point.abs().max() > 1e15:
            return True
    return False


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_chain(seed):
    rng = random.Random(seed)
    drawn = (optzero.Spec(chain=chain(rng, 2), lr=0.01, seed=seed) for _ in range(3))
    spec = next(spec for spec in drawn if not diverges(spec, 6))
    point = Run.of(spec).advance(6).point
    again = optzero.Spec.load(yaml.safe_load(spec.to_yaml()))
    assert again == spec and torch.equal(Run.of(again).advance(6).point, point)
    promises.resuming(spec)
    promises.buckets(spec)


@pytest.mark.parametrize("first", LEAVES)
@pytest.mark.slow
def test_what_one_node_gives_is_safe_for_others(first):
    seconds = random.Random(first).sample(LEAVES, 6)
    outcomes = [diverges(optzero.Spec(chain=[first, second], lr=0.01), 4) for second in seconds]
    assert not all(outcomes)
