"""Runs many cases in one set of gloo ranks on loopback, and keeps what each rank found."""

import gc
import multiprocessing
import os
import traceback
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import optzero


class Found:
    """Each case's results, by rank. A case that raised fails only the test that asks for it."""

    def __init__(self, by_rank):
        self.by_rank = by_rank

    def __getitem__(self, case):
        outcomes = [own[case] for own in self.by_rank]
        for rank, (_, error) in enumerate(outcomes):
            if error:
                pytest.fail(f"On rank {rank}: {error}", pytrace=False)
        return [result for result, _ in outcomes]


def spawn(cases, size, folder):
    """Each rank calls `cases(folder)`, and then each function in the dict that it gives."""
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # Imported once for all.
    launch = torch.multiprocessing.start_processes
    launch(_one_rank, (cases, size, folder), size, start_method="forkserver")
    return Found([torch.load(folder / f"{rank}.pt") for rank in range(size)])


def _one_rank(rank, cases, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", optzero.CompileWarning)
    store = dist.FileStore(str(folder / "store"), size)
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
    found = {}
    for case, run in cases(folder).items():
        gc.freeze()  # Or each search for a model would look through all of torch.
        try:
            found[case] = run(), None
        except Exception as error:
            if "gloo" in str(error):  # The ranks are out of step, so no later case can run.
                raise RuntimeError(f"In {case}, after {traceback.format_exc()}") from None
            found[case] = None, traceback.format_exc()
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def weights(model):
    """All of a model's parameters as one vector, however it is wrapped."""
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    with FullyShardedDataParallel.summon_full_params(model) if is_fsdp1 else nullcontext():
        return torch.cat([whole(param.detach()).flatten() for param in model.parameters()])
