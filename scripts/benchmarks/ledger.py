"""Counts the collectives and the temporaries of a step, on real ranks or on pretended ones."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optzero.engine.distributed import Sharding
from optzero.engine.distributed.grid import Grid

aten = torch.ops.aten


class Collective(NamedTuple):
    name: str
    buffers: list[tuple[torch.dtype, str, bool]]
    """Each tensor's dtype and type of device, and whether it is contiguous."""
    nbytes: int
    """Of the larger of what goes in and what comes out."""


class Ledger(TorchDispatchMode):
    """Sees each operation in its block. `peak` is of the memory that those have allocated.

    Tensors on `meta` have no values, so a node that asks for one is told 0, and finds no fault.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.collectives: list[Collective] = []
        self.peak = self._live = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on shards.
        kwargs, given = kwargs or {}, _tensors(args, kwargs)
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is aten.nonzero.default and args[0].is_meta:
            return torch.empty(0, args[0].ndim, dtype=torch.int64)
        if op is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            args = (torch.ones_like(args[0], device="cpu"),)
        if op is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]
        result = op(*args, **kwargs)
        made = _tensors(result)
        if "c10d" in op.namespace and "wait" not in op.name() and "wrap" not in op.name():
            buffers = [(t.dtype, t.device.type, t.is_contiguous()) for t in given]
            largest = max(tensor.nbytes for tensor in given + made)
            self.collectives.append(Collective(op.name(), buffers, largest))
        old = [tensor.untyped_storage() for tensor in given]
        for storage in {tensor.untyped_storage() for tensor in made}.difference(old):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self.peak = max(self.peak, self._live)


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """What this rank holds."""
    held = [tensor for own in optimizer.state.values() for tensor in own.values()]
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in held)


@contextmanager
def pretended(rank: int, size: int) -> Iterator[DeviceMesh]:
    """Makes this process one rank of many whose accelerator is `meta`. Nothing is sent."""
    real, generator = Grid.largest, torch.Generator

    def unopposed(grid: Grid, values: Sequence[int]) -> Tensor:
        real(grid, values)
        return torch.tensor(values)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        with (
            patch.object(Grid, "largest", unopposed),
            patch.object(torch, "Generator", lambda device: generator()),  # `meta` has none.
            # From torch 2.14 on, DTensor asks the accelerator's module, which `meta` lacks.
            patch("torch.distributed.device_mesh._MeshEnv.num_devices_per_host", return_value=1),
        ):
            # DTensor's caches would otherwise take it for the mesh of an earlier rank.
            yield DeviceMesh("meta", list(range(size)), mesh_dim_names=(f"seen by {rank}",))
    finally:
        dist.destroy_process_group()


def shard(model: nn.Module, mesh: DeviceMesh, device: str = "meta") -> nn.Module:
    """Gives a model the parameters and gradients that FSDP2 would, with its shards on `device`."""
    rows, rank = Sharding(mesh, (Shard(0),)), mesh.get_local_rank()
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            chunks = param.chunk(mesh.size())
            own = chunks[rank] if rank < len(chunks) else param[:0]
            data, grad = (rows.wrap(torch.ones_like(own, device=device), param.shape) for _ in "dg")
            module.register_parameter(name, new := nn.Parameter(data))
            new.grad = grad
    return model
