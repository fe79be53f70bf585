"""What one pretended rank holds and sends. Its accelerator is `meta`, so no CPU tensor passes."""

import pytest
import torch
from torch import nn

import optzero
from optzero.core.node import Trait, any_has
from optzero.engine.distributed.grid import Grid
from optzero.engine.distributed.owners import ACCELERATOR_BUCKET
from scripts.benchmarks.ledger import Ledger, pretended, shard, state_bytes
from scripts.benchmarks.models import module
from scripts.benchmarks.sharding import PRESETS, build, count, equal_layers, on_meta
from tests.engine.presets import POINTWISE_PRESETS

pytestmark = pytest.mark.slow

NODES = [n for n in dict.fromkeys(optzero.registry.values()) if n.__module__.startswith("optzero.")]
EXAMPLES = {node.__name__: node.example for node in NODES}
EXAMPLES |= {"int8": {"preset": "soap_muon", "state_dtype": "int8"}}
# NCCL has no 16-bit integers, and takes the maximum of booleans for their sum.
NCCL_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64}
NCCL_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@pytest.fixture
def mesh():
    with pretended(1, 4) as mesh:
        yield mesh


def small():
    return nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 4), nn.Linear(4, 2))


def counts(mesh, preset, layers, width):
    model = shard(on_meta(lambda: equal_layers(layers, width)), mesh)
    return count(model, build(model, preset), steps=1)


def refused_by_nccl(ledger):
    return [
        collective
        for collective in ledger.collectives
        for dtype, device, contiguous in collective.buffers
        if not (dtype in NCCL_DTYPES and device == "meta" and contiguous)
    ]


@pytest.mark.parametrize("preset", [*PRESETS, "lamb"])
def test_a_rank_holds_its_share_and_sends_its_shard_twice(mesh, preset):
    own = counts(mesh, preset, 24, 512)
    assert own.state <= 1.3 * state_bytes(build(on_meta(equal_layers), preset)) / 4
    assert own.traffic <= 2.5 * own.shard
    assert own.collectives <= (8 if preset != "adamw" else 0)


@pytest.mark.parametrize("preset", ["muon", "soap", "lamb"])
def test_collectives_do_not_grow_with_layers(mesh, preset):
    few, many = (counts(mesh, preset, layers, 2048).collectives for layers in (4, 12))
    assert few == many > 0


def test_temporaries_are_one_shard_and_some_buckets(mesh):
    own = counts(mesh, "muon", 64, 8192)
    assert own.shard == 16 * 4 * ACCELERATOR_BUCKET
    assert own.temporaries <= own.shard + 5 * 4 * ACCELERATOR_BUCKET


def test_nccl_would_accept_every_collective(mesh):
    made = set()
    for name, config in EXAMPLES.items():
        model = shard(on_meta(small), mesh)
        try:
            optimizer = optzero.build(model, config)
        except optzero.ConfigError:
            continue
        if any_has(optimizer.spec._blueprint.chain, Trait.PROBES):
            continue  # This model cannot run.
        with Ledger() as ledger:
            optimizer.step(lambda: torch.tensor(1.0))
            optimizer.state_dict()
        assert not refused_by_nccl(ledger), name
        made |= {collective.name for collective in ledger.collectives}
    assert made == {"c10d::allreduce_", "c10d::alltoall_base_"}


@pytest.mark.parametrize("preset", ["adamw", "lamb", "prodigy", "muon", "soap", "galore"])
def test_offloaded_shards_keep_their_state_on_the_cpu_and_meet_on_the_accelerator(mesh, preset):
    model = shard(on_meta(small), mesh, "cpu")
    optimizer = optzero.build(model, preset=preset)
    with Ledger() as ledger:
        optimizer.step()
        saved = optimizer.state_dict()["state"]
        optimizer.step()
    assert not refused_by_nccl(ledger) and bool(ledger.collectives) == (preset != "adamw")
    held = [t for state in (saved, optimizer.state) for own in state.values() for t in own.values()]
    assert {tensor.device.type for tensor in held} == {"cpu"}


MUONS = ["muon", "normuon", "polar_normuon", "adamuon", "muon_hyperball", "scion"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("preset", [*POINTWISE_PRESETS, *MUONS])
def test_a_step_makes_the_host_wait_for_nothing(mesh, preset, sharded, monkeypatch):
    """Reading a value from `meta` raises. So does asking the other ranks, which reads one."""
    model = shard(on_meta(small), mesh) if sharded else module("8 tensors", "meta", torch.float32)
    optimizer = optzero.build(model, preset=preset)
    with Ledger():  # The first step may look at the layout.
        optimizer.step()
    monkeypatch.delattr(Grid, "largest")
    optimizer.step()
