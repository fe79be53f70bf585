"""The engine's record of a parameter: a real one, or one that exists inside a projection."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from optzero.core.selector import ParamInfo
from optzero.core.slots import Slot
from optzero.engine.distributed import Sharding, local, sharding_of
from optzero.engine.distributed.grid import Grid

SHARED = "shared."
"""Starts the keys of state that belongs to no one parameter."""


@dataclass(frozen=True, eq=False)
class Param:
    """A tensor that a chain updates, and where its state is kept."""

    info: ParamInfo
    name: str
    index: int
    """The position of the real parameter in `param_groups`, which seeds random nodes."""
    shape: tuple[int, ...]
    """The shape of this rank's shard."""
    dtype: torch.dtype
    """The dtype in which updates are computed."""
    state_dtype: torch.dtype
    device: torch.device
    groups: tuple[int, ...]
    """The index of its parameter group. A vector of many parameters may have several."""
    owner: Tensor
    """The real parameter under which `optimizer.state` keeps its slots."""
    prefix: str = ""
    """What the keys of those slots start with."""
    sharding: Sharding | None = None
    eight_bit: bool = False
    """Whether pointwise nodes keep its slots in 8 bits. `state_dtype` is then that of the rest."""

    @classmethod
    def real(
        cls, info: ParamInfo, index: int, group: int, state_dtype: torch.dtype | None
    ) -> "Param":
        """The record of one of the optimizer's own parameters."""
        tensor = info.tensor
        wide = torch.promote_types(tensor.dtype.to_real(), torch.float32)
        eight_bit = state_dtype is torch.int8
        if eight_bit or state_dtype is torch.float16:  # In float16, squared gradients underflow.
            state_dtype = torch.bfloat16
        return cls(
            info=info,
            name=info.names[0] if info.names else f"parameter {index}",
            index=index,
            shape=real_shape(local(tensor)),
            dtype=torch.promote_types(wide, state_dtype or wide),
            state_dtype=state_dtype or wide,
            device=tensor.device,
            groups=(group,),
            owner=tensor,
            sharding=sharding_of(tensor),
            eight_bit=eight_bit,
        )

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape over all ranks."""
        return real_shape(self.info.tensor)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def whole_size(self) -> int:
        return math.prod(self.whole_shape)

    @property
    def holds_whole_rows(self) -> bool:
        """Whether only its first axis is divided among ranks, if any is."""
        placements = self.sharding.placements if self.sharding else ()
        return all(place.is_replicate() or getattr(place, "dim", None) == 0 for place in placements)

    @cached_property
    def has_empty_shards(self) -> bool:
        """Whether some rank may hold none of its entries."""
        if (grid := Grid.of(self.sharding)) is None:
            return False
        boxes = grid.boxes(self.whole_shape, self.sharding)
        return boxes is None or not boxes[grid.places[-1]].size

    def dtype_of(self, slot: Slot) -> torch.dtype:
        """The dtype in which a slot is stored, unless it is in codes."""
        if slot.dtype or slot.shape is not None or slot.exact:
            return slot.dtype or self.dtype
        like_weights = self.eight_bit and slot.holds_position and self.owner.dtype.itemsize > 2
        return self.dtype if like_weights else self.state_dtype

    def derived(self, shape: tuple[int, ...], prefix: str) -> "Param":
        """The record of a tensor made from this one, such as a projection.

        Its state is kept under the same parameter, and `prefix` sets its keys apart.
        """
        stand_in = torch.empty(shape, dtype=self.dtype, device="meta")
        info = replace(self.info, tensor=stand_in, stacked=False, transposed=False)
        return replace(self, info=info, shape=shape, prefix=self.prefix + prefix)


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    """A complex parameter is updated as a real one with a last axis of 2, as in torch.optim."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
