"""The flat pieces on which a fused stage runs.

A block is one large parameter, or a bucket into which several small ones are copied. A large block
is run in tiles, so that its temporaries stay small.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.space import Tensors
from optzero.engine.fused.buckets import Bucket, Scratch, sizes_for
from optzero.engine.fused.passes import POSITION
from optzero.engine.stages.stage import each_operand
from optzero.engine.state import codes, dither
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import copy_all

Slots = Sequence[Mapping[str, Any]]
"""For each node, its slots by name: flat tensors, or for a ring a tuple of them."""

_KERNEL_TILE = 2**30  # A kernel may index with 32 bits.


class Shared(NamedTuple):
    """A slot of one number for all parameters, and what it held when the step began."""

    stored: Tensor
    before: Tensor


class Kept(NamedTuple):
    """A block's state. Slots that are one number go by their node's index and their name."""

    slots: Slots
    """With one entry for each element, or under a name with `SCALE` for each block of codes."""
    scalars: Mapping[tuple[int, str], Tensor]
    """With one entry for each parameter."""
    shared: Mapping[tuple[int, str], Shared]
    rounding: Tensor | None
    starts: Sequence[int] | None
    """Where each parameter's noise starts, if anything here is rounded stochastically."""


class Block:
    """One large parameter or a bucket of small ones, with their slots as flat tensors."""

    def __init__(
        self, members: list[int], params: Sequence[Param], kept: Kept, scratch: Scratch
    ) -> None:
        self.members = members
        self.params = params
        self.kept = kept
        self.absent: Sequence[int] = ()
        """The places in a bucket of the parameters that sit this step out."""
        self.copied = len(members) > 1
        """Whether its inputs are copies, which must be used before the next block's are made."""
        self.dtype, self.device = params[0].dtype, params[0].device
        self.sizes = [param.size for param in params]
        self.size = sum(self.sizes)
        self.coded = any(name.endswith(codes.SCALE) for own in kept.slots for name in own)
        self.has_scalars = bool(kept.scalars or kept.shared)
        self._whole_sizes = [math.prod(param.whole_shape) for param in params]
        self.whole_size = sum(self._whole_sizes)
        """The size over all ranks, by which they all divide it into the same jobs."""
        self._pick: Callable[[Tensors], Any] = itemgetter(*members)
        self._scratch = scratch
        self._buckets: dict[str, Bucket] = {}
        self._tiles: dict[int, list[tuple[int, Slots, dict[str, Tensor]]]] = {}
        self._alone: dict[int, Block] = {}

    @property
    def whole_sizes(self) -> list[int]:
        """The sizes, over all ranks, of the parameters that take part in this step."""
        absent = set(self.absent)
        return [size for place, size in enumerate(self._whole_sizes) if place not in absent]

    def gather(self, name: str, tensors: Tensors) -> Tensor:
        """The block's tensors of one input, as one flat tensor: a view if possible, else a copy."""
        parts = self._pick(tensors)
        if len(self.members) == 1:
            if parts.device != self.device:  # A kernel does not check this, and would crash.
                raise RuntimeError(
                    f"{self.params[0].name} is on {self.device}, and its {name} on {parts.device}. "
                    "After moving a parameter, set its grad to None and run backward again."
                )
            if not parts.is_contiguous():
                parts, self.copied = parts.contiguous(), True
            flat: Tensor = parts.view(-1)
            return flat
        if self.absent:
            like = next(part for part in parts if part is not None)
            parts = list(parts)
            for place in self.absent:
                parts[place] = self._scratch.zeros(self.params[place].shape, like)
        if name not in self._buckets:
            dtype = parts[0].dtype if name == "param" else self.dtype
            flat = self._scratch[name, dtype, self.device][: self.size]
            self._buckets[name] = Bucket(flat, self.shaped(flat))
        return self._buckets[name].filled(parts)

    def scatter(self, flat: Tensor, params: Sequence[Tensor]) -> None:
        """Copies updated parameters back from the result of `gather`, unless that was a view."""
        parts = self._pick(params)
        if len(self.members) == 1:
            if self.copied and not parts.is_contiguous():
                parts.copy_(flat.view(parts.shape))
            return
        views = self._buckets["param"].views
        if self.absent:
            parts, views = list(parts), list(views)
            for place in reversed(self.absent):
                del parts[place], views[place]
        copy_all(parts, views)

    def shaped(self, flat: Tensor) -> list[Tensor]:
        """A flat tensor of the block's size, as one view for each parameter."""
        parts = flat.split_with_sizes(self.sizes)
        return [part.view(param.shape) for part, param in zip(parts, self.params, strict=True)]

    def spread(self, values: Tensor) -> Tensor:
        """From one entry for each parameter, along the last axis, to one for each element."""
        return values.index_select(-1, self._places)

    def tiles(
        self, streams: dict[str, Tensor], compiled: bool, noisy: bool
    ) -> Iterator[tuple[Slots, dict[str, Tensor]]]:
        """For each tile, its part of the slots and of the flat inputs."""
        size = sizes_for(self.device).tile
        if compiled:  # Encoding needs a block's largest entry, and so stores what it encodes.
            size = 2 * size if self.coded else _KERNEL_TILE
        if size < min(self.size, _KERNEL_TILE) and self.device.type == "cpu":
            size *= min(torch.get_num_threads() ** 2, 16)  # More threads need longer calls to pay.
        tiles = self._tiles.get(size) or self._tiles.setdefault(size, self._cut(size))
        if len(tiles) == 1:
            yield self.kept.slots, streams | tiles[0][2] if noisy else streams
            return
        sizes = [length for length, _, _ in tiles]
        pieces = {name: flat.split_with_sizes(sizes) for name, flat in streams.items() if flat.ndim}
        for index, (_, slots, position) in enumerate(tiles):
            own = {name: parts[index] for name, parts in pieces.items()}
            yield slots, streams | own | (position if noisy else {})

    def _cut(self, size: int) -> list[tuple[int, Slots, dict[str, Tensor]]]:
        """Each tile's size, its slots, and the stream that says where its noise starts."""
        pieces = [slice(0, self.size)]
        if len(self.members) == 1:
            size = codes.BLOCK * math.ceil(size / codes.BLOCK) if self.coded else size
            pieces = [
                slice(start, min(start + size, part.stop))
                for part in (codes.pieces(self.size) if self.coded else pieces)
                for start in range(part.start, part.stop, size)
            ]
        return [(p.stop - p.start, _cut(self.kept.slots, p), self._position(p)) for p in pieces]

    def _position(self, piece: slice) -> dict[str, Tensor]:
        if self.kept.starts is None:
            return {}
        if len(self.members) == 1:
            return {POSITION: dither.positions(self.kept.starts[0] + piece.start, self.device)}
        starts = [start - own for start, own in zip(self.kept.starts, self._offsets, strict=False)]
        return {POSITION: self.spread(dither.positions(starts, self.device))}

    def alone(self, place: int) -> "Block":
        """One parameter of a bucket as a block of its own, on views of the bucket's state."""
        if place not in self._alone:
            kept, one = self.kept, slice(place, place + 1)
            piece = slice(self._offsets[place], self._offsets[place + 1])
            own = Kept(
                _cut(kept.slots, piece),
                {key: stored[one] for key, stored in kept.scalars.items()},
                kept.shared,
                None if kept.rounding is None else kept.rounding[piece],
                kept.starts and kept.starts[one],
            )
            self._alone[place] = Block(self.members[one], self.params[one], own, self._scratch)
        return self._alone[place]

    @cached_property
    def state(self) -> list[Tensor]:
        """Every tensor that holds state of this block's parameters alone."""
        slots = [slot for own in self.kept.slots for slot in own.values()]
        flat = [part for slot in slots for part in (slot if isinstance(slot, tuple) else [slot])]
        rounding = [] if self.kept.rounding is None else [self.kept.rounding]
        return [*flat, *self.kept.scalars.values(), *rounding]

    def with_scalars(self, slots: Slots) -> Slots:
        """A tile's slots, with a copy of each `scalar` slot: every tile must see the old value."""
        if not self.has_scalars:
            return slots
        filled = [dict(own) for own in slots]
        for (node, name), stored in self.kept.scalars.items():
            alone = len(self.members) == 1
            filled[node][name] = stored[0].clone() if alone else self.spread(stored)
        for (node, name), shared in self.kept.shared.items():
            filled[node][name] = shared.before.to(self.device, self.dtype, copy=True)
        return filled

    def keep(self, slots: Slots) -> None:
        """Stores the copies of `with_scalars`, once the last pass has updated them."""
        for (node, name), stored in self.kept.scalars.items():
            value = slots[node][name]
            if len(self.members) > 1:
                ends = (self.lengths.cumsum(0) - 1).clamp_(min=0)
                value = value[ends].where(self.lengths > 0, stored)
            stored.copy_(value)
        for (node, name), shared in self.kept.shared.items():
            shared.stored.copy_(slots[node][name])

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor(self.sizes, device=self.device)

    @cached_property
    def whole_lengths(self) -> Tensor:
        return torch.tensor(self._whole_sizes, device=self.device)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(self.sizes)]

    @cached_property
    def _places(self) -> Tensor:
        """For each element, the place of its parameter."""
        return torch.repeat_interleave(self.lengths.int(), output_size=self.size)


def _cut(slots: Slots, piece: slice) -> Slots:
    def cut(name: str, slot: Any) -> Any:
        part = codes.scales_for(piece) if name.endswith(codes.SCALE) else piece
        return each_operand(slot, itemgetter(part))

    return [{name: cut(name, slot) for name, slot in own.items()} for own in slots]
