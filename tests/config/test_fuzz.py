"""Whatever is loaded, nothing but ConfigError escapes, and what is accepted can be written out."""

import copy
import os
import random

import pytest
import yaml

from optzero.core.errors import ConfigError
from optzero.core.registry import registry
from optzero.optimizer.modular import Spec

pytestmark = pytest.mark.filterwarnings("ignore::optzero.core.errors.ChainWarning")

ROUNDS = int(os.environ.get("OPTZERO_FUZZ_ROUNDS", 600))
SEED = """\
lr: 3e-4
weight_decay: &decay 0.01
betas: [0.9, "${nodes.core.beta2}"]
chain:
  - {ClipNorm: 1.0}
  - Split: {match: {role: hidden}, then: [core, WeightDecay], otherwise: sum}
nodes:
  core: {<<: {type: Adam}, beta2: 0.95}
  sum: {type: Sum, inputs: [[core], 2, {HeavyBall: {momentum: *decay}}]}
groups:
  - {match: {name: "*.bias"}, weight_decay: 0, nodes: {core: {eps: 1e-6}}}
"""
SCRAPS = [
    *b"[]{}:,-?&*!|>'\"%#\\\t\n\r .~0\x00\xff".replace(b"", b"/").split(b"/"),
    *(b"${", b"<<: ", b"*decay", b"!!int ", b"---\n", b"\\U99999999", b"\xef\xbb\xbf", b"9" * 5000),
]
VALUES = [
    *(None, True, 0, -1, 2, 0.5, 1e308, 10**400, float("nan"), float("inf"), b"x", {1}),
    *(
        "",
        "x",
        "1e-3",
        "1e999",
        "1.2.3e4",
        "${lr}",
        "${",
        "${..}",
        "???",
        "core",
        "LR",
        "tanh",
        "adam",
    ),
    *([], [[]], [None], [1, 2], ["Adam"], {}, {"type": "Adam"}, {"Adam": None}, {"LR": 2}, {1: 2}),
]
KEYS = [
    "lr",
    "eps",
    "betas",
    "momentum",
    "chain",
    "nodes",
    "groups",
    "match",
    "preset",
    "type",
    "seed",
    "compile",
    "LR",
    "core",
]


def survives(make):
    try:
        spec = make()
    except ConfigError as error:
        assert error.faults
        return False
    assert Spec(**spec.keywords) == spec
    return True


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def test_damaged_files(load):
    draw, outcomes = random.Random(0), set()
    for _ in range(ROUNDS):
        content = bytearray(SEED.encode())
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.choice([0, 1, 6])] = draw.choice(SCRAPS)
        outcomes.add(survives(lambda content=content: load(bytes(content))))
    assert outcomes == {True, False}


def test_damaged_data():
    draw, outcomes = random.Random(0), set()
    seed, nodes = yaml.safe_load(SEED), list(registry.values())
    for _ in range(2 * ROUNDS):
        node = draw.choice(nodes)
        data = copy.deepcopy(draw.choice([seed, node.example]))
        for _ in range(draw.randint(1, 2)):
            value = copy.deepcopy(draw.choice(VALUES))
            holder, key = draw.choice(list(places(data)))
            if draw.random() < 0.3 and node.model_fields:
                table = {node.__name__: {draw.choice(list(node.model_fields)): value}}
                data |= draw.choice([{"nodes": table}, {"groups": [{"match": {}, "nodes": table}]}])
            elif isinstance(holder, dict) and draw.random() < 0.4:
                holder[draw.choice(KEYS)] = value
            else:
                holder[key] = value
        outcomes.add(survives(lambda data=data: Spec.load(data)))
    assert outcomes == {True, False}
