"""Parameters that are DTensors, of which each rank holds a shard."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optzero.engine.torch_compat import local_shard, with_local_shard


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and nobody can hold one without having imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return local_shard(tensor) if is_sharded(tensor) else tensor


def unsharded(tensor: Any) -> Tensor:
    """The whole of a tensor. If it is a DTensor, all ranks must call this."""
    sharding = sharding_of(tensor)
    return sharding.gather(local(tensor), tuple(tensor.shape)) if sharding else tensor


@dataclass(frozen=True)
class Sharding:
    """How a DTensor is laid out over its mesh."""

    mesh: Any
    placements: tuple[Any, ...]

    @property
    def is_first(self) -> bool:
        """Whether this rank has the first shard, which is never the only empty one."""
        pairs = zip(self.placements, self.mesh.get_coordinate(), strict=True)
        return all(placement.is_replicate() or not at for placement, at in pairs)

    def wrap(self, part: Tensor, shape: tuple[int, ...]) -> Any:
        """The DTensor of this whole shape whose local shard is `part`."""
        from torch.distributed.tensor import DTensor

        stride = torch.empty(shape, device="meta").stride()
        layout = {"shape": torch.Size(shape), "stride": stride}
        like = DTensor.from_local(part.to("meta"), self.mesh, self.placements, **layout)  # type: ignore[arg-type]
        return with_local_shard(like, _with_own_storage(part))

    def gather(self, part: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The whole tensor, from each rank's shard. All ranks must call this."""
        # Collectives run on the mesh's device, though a shard may be offloaded to the CPU.
        whole: Tensor = self.wrap(part.to(self.mesh.device_type).contiguous(), shape).full_tensor()
        return whole.to(part.device)

    def part_of(self, tensor: Tensor) -> Tensor:
        """This rank's part of a DTensor, or of a plain tensor that every rank holds whole."""
        from torch.distributed.tensor import DTensor, Replicate

        device = tensor.device
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if tensor.placements != self.placements:
            shard = local(tensor).to(self.mesh.device_type)  # It may be offloaded to the CPU.
            tensor = with_local_shard(tensor, shard).redistribute(self.mesh, self.placements)
        return local(tensor).to(device)

    def reduce(self, partial: Tensor, largest: bool = False) -> Tensor:
        """The sum, or the maximum, of a value over the ranks that hold different shards."""
        total = partial.to(self.mesh.device_type, copy=True).contiguous()
        for axis, placement in enumerate(self.placements):
            if not placement.is_replicate():
                op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
                dist.all_reduce(total, op, self.mesh.get_group(axis))
        return total.to(partial.device)


def over_ranks(parts: Iterable[tuple[Sharding | None, Tensor]], largest: bool = False) -> Tensor:
    """The sum, or the maximum, of values that were each found on one shard, over all shards.

    It takes one collective for each layout, and copies on several ranks count once.
    """
    alike: dict[Sharding | None, list[Tensor]] = {}
    for sharding, part in parts:
        alike.setdefault(sharding, []).append(part)
    totals = [(sharding, folded(own, largest)) for sharding, own in alike.items()]
    return folded([own.reduce(total, largest) if own else total for own, total in totals], largest)


def folded(parts: Sequence[Tensor], largest: bool) -> Tensor:
    """The sum, or the maximum, of tensors of one shape, on the first one's device."""
    if len(parts) == 1:
        return parts[0]
    stack = torch.stack([part.to(parts[0].device) for part in parts])
    return stack.amax(0) if largest else stack.sum(0)


def _with_own_storage(view: Tensor) -> Tensor:
    """A view of a bucket, on a storage that is just its slice of the bucket's memory.

    A DTensor around a view with an offset cannot be pickled or copied.
    """
    if view.is_meta or not view.storage_offset() or not view.is_contiguous():
        return view
    if not view.numel():
        return view.new_empty(view.shape)
    start = view.storage_offset() * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def sharding_of(tensor: Any) -> Sharding | None:
    return Sharding(tensor.device_mesh, tuple(tensor.placements)) if is_sharded(tensor) else None
