"""`lr_like` on ranks, in compiled kernels and on a large model."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import optzero
from scripts.benchmarks import models
from scripts.benchmarks.ledger import Ledger, pretended, shard, state_bytes
from tests.engine.ranks import mesh, spawn, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("lr_like"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

PRESETS = ["lion", "lamb", "muon", "soap_muon", "galore", "schedule_free_adamw"]


def config(preset):
    return {"preset": preset, "lr": 0.01, "lr_like": "adamw"}


def network():
    """One matrix is larger than its sample and shards unevenly. The last leaves a rank nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 36), nn.Tanh(), nn.Linear(36, 37), nn.Tanh(), nn.Linear(37, 1)]
    return nn.Sequential(*layers).double()


def train(model, optimizer, steps=range(5)):
    for step in steps:
        data = torch.randn(64, 4, generator=torch.Generator().manual_seed(step)).double()
        optimizer.zero_grad()
        (model(data[:, :3]) - data[:, 3:]).square().mean().backward()
        optimizer.step()
    return weights(model)


def alone(preset, **extras):
    model = network()
    return train(model, optzero.build(model, config(preset), **extras))


def fsdp2(preset, folder=None, **options):
    model = fully_shard(network(), mesh=mesh(shard=dist.get_world_size()), **options)
    optimizer = optzero.build(model, config(preset))
    train(model, optimizer, range(3))
    if folder:
        saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.save(saved, checkpoint_id=folder / preset)
    return train(model, optimizer, range(3, 5))


def zero():
    model = DistributedDataParallel(network())
    made = ZeroRedundancyOptimizer(model.parameters(), optzero.Optimizer, **config("lion"))
    return train(model, made)


def fsdp1():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    return train(model, optzero.build(model.parameters(), config("lion")))


def cases(folder):
    by_columns = {
        "shard_placement_fn": lambda p: Shard(p.ndim - 1) if p.shape[-1] % 2 == 0 else None
    }
    found = {preset: partial(fsdp2, preset, folder) for preset in PRESETS}
    return found | {"zero": zero, "fsdp1": fsdp1, "columns": partial(fsdp2, "lion", **by_columns)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def found(folder):
    return spawn(cases, 2, folder)


@pytest.mark.parametrize("preset", PRESETS)
def test_shards_take_the_steps_of_one_process_and_resume_in_one(found, folder, preset):
    expected = alone(preset)
    for own in found[preset]:
        torch.testing.assert_close(own, expected)
    model = network()
    optimizer = optzero.build(model, config(preset))
    saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder / preset)
    set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    torch.testing.assert_close(train(model, optimizer, range(3, 5)), expected)


@pytest.mark.parametrize("case", ["zero", "columns"])
def test_other_ways_to_divide_the_model_take_them_too(found, case):
    for own in found[case]:
        torch.testing.assert_close(own, alone("lion"))


def test_flat_shards_match_each_piece_by_itself(found):
    start = weights(network())
    first, second = found["fsdp1"]
    assert torch.equal(first, second)
    assert float((first - start).norm() / (alone("lion") - start).norm()) == pytest.approx(1, 0.05)


def test_compiled_kernels_take_the_eager_steps():
    torch.testing.assert_close(alone("lion", compile=True), alone("lion"))


@pytest.mark.parametrize("preset", ["lion", "muon", "soap_muon", "galore"])
def test_it_adds_one_collective(preset):
    counts = []
    with pretended(1, 4) as ranks:
        for like in (None, "adamw"):
            optimizer = optzero.build(
                shard(network().to("meta"), ranks), preset=preset, lr_like=like
            )
            with Ledger() as ledger:
                optimizer.step()
            counts.append(len(ledger.collectives))
    assert counts[1] == counts[0] + 1


@pytest.mark.parametrize("preset", ["lion", "muon"])
def test_it_reads_nothing_back_and_keeps_a_hundredth_of_adamws_state(preset):
    model = models.module("transformer", "meta", torch.float32)  # Reading a value would raise.
    plain, matched = (
        optzero.build(model, preset=preset, lr_like=like, compile=False) for like in (None, "adamw")
    )
    matched.step()
    adamws = 2 * sum(param.nbytes for param in model.parameters())
    assert 0 < state_bytes(matched) - state_bytes(plain) <= 0.01 * adamws
