"""The flat pieces of memory on which fused nodes run.

A block is one large parameter, or a bucket into which several small ones are copied. A large block
is run in tiles, so that its temporaries stay small.
"""

import ctypes
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, compress, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.space import Tensors
from optzero.engine.devices import uploaded
from optzero.engine.lists import each_operand, flattened
from optzero.engine.state import codes, dither
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import copy_all


class Sizes(NamedTuple):
    """Limits on the pieces, in entries."""

    small: int  # Copying a tensor of up to this size costs less than a call of its own.
    bucket: int
    tile: int  # The eager path's temporaries for one tile should stay in cache.


CPU = Sizes(small=2**14, bucket=2**17, tile=2**17)
ACCELERATOR = Sizes(small=2**21, bucket=2**23, tile=2**23)

_SHORTEST_RUN = 4

Slots = Sequence[Mapping[str, Any]]
"""For each node, its slots by name: flat tensors, or for a ring a tuple of them."""

Scalars = Mapping[tuple[int, str], Tensor]
"""Slots that are single numbers, by the index of their node and their name."""


def sizes_for(device: torch.device) -> Sizes:
    return CPU if device.type == "cpu" else ACCELERATOR


class BlockState(NamedTuple):
    """The optimizer's state for the parameters of a block."""

    slots: Slots
    """With one value for each entry, or under a name with `SCALE` for each block of codes."""
    scalars: Scalars
    """With one value for each parameter."""
    rounding: Tensor | None
    """The weights' rounding errors, under compensated rounding."""
    noise_starts: Sequence[int] | None
    """Where each parameter's noise starts, if anything here is rounded stochastically."""

    def tensors(self) -> list[Tensor]:
        rounding = [] if self.rounding is None else [self.rounding]
        return [*flattened(self.slots), *self.scalars.values(), *rounding]


class Tile(NamedTuple):
    """The part of a block that is run at once."""

    entries: slice
    size: int
    slots: Slots
    noise_start: Tensor | None


class Block:
    """One parameter, which is read and written where it lies if it is contiguous.

    `members` has its index in the stage. `weights` has its tensor, if the stage writes to that.
    """

    def __init__(
        self,
        members: Sequence[int],
        params: Sequence[Param],
        state: BlockState,
        weights: Sequence[Tensor],
    ) -> None:
        self.members, self.params, self.state, self.weights = members, params, state, weights
        self.dtype, self.device = params[0].dtype, params[0].device
        self.sizes = [param.size for param in params]
        self.size = sum(self.sizes)
        self.whole_sizes = [param.whole_size for param in params]
        self.coded = any(name.endswith(codes.SCALE) for own in state.slots for name in own)
        self.copied = False
        """Whether it runs on copies, which should be used before the next block's are made."""

    def gather(self, name: str, tensors: Tensors) -> Tensor:
        """The block's part of one input, such as the gradients, as a flat tensor."""
        tensor = tensors[self.members[0]]
        assert tensor is not None
        if tensor.device != self.device:
            raise RuntimeError(
                f"{self.params[0].name} is on {self.device}, and its {name} on {tensor.device}. "
                "After moving a parameter, set its grad to None and run backward again."
            )
        if not tensor.is_contiguous():
            self.copied = True
        return tensor.ravel()

    def gather_weights(self) -> Tensor:
        """The weights as a flat tensor, which `store` copies back if it is no view."""
        if self._flat_weights is not None:
            return self._flat_weights
        self.copied = True
        return self.weights[0].ravel()

    def store(self, weights: Tensor | None, scalars: Scalars) -> None:
        """Writes back what the last pass has changed in copies."""
        if weights is not None and weights is not self._flat_weights:
            self.weights[0].copy_(weights.view(self.params[0].shape))

    def shaped(self, flat: Tensor) -> list[Tensor]:
        """A flat tensor of the block's size, as one view for each parameter."""
        parts = zip(flat.split_with_sizes(self.sizes), self.params, strict=True)
        return [part if len(own.shape) == 1 else part.view(own.shape) for part, own in parts]

    def scalars(self, tile: Tile) -> Scalars:
        """The `scalar` slots for a tile. Each must see the old values, so only the last writes."""
        if tile.entries.stop == self.size:
            return self._scalars
        return {key: value.clone() for key, value in self._scalars.items()}

    def noise_start(self, tile: Tile) -> Tensor | None:
        """Where the noise of stochastic rounding starts for a tile, if it needs any."""
        return tile.noise_start

    @cached_property
    def tiles(self) -> list[Tile]:
        return list(map(self._tile, self._pieces()))

    @cached_property
    def whole_lengths(self) -> Tensor:
        return uploaded(torch.tensor(self.whole_sizes, device="cpu"), self.device)

    def _pieces(self) -> list[slice]:
        size = sizes_for(self.device).tile
        if self.device.type == "cpu":
            size *= min(torch.get_num_threads() ** 2, 16)  # More threads need longer calls to pay.
        size = codes.BLOCK * math.ceil(size / codes.BLOCK) if self.coded else size
        return [
            slice(start, min(start + size, part.stop))
            for part in (codes.pieces(self.size) if self.coded else [slice(0, self.size)])
            for start in range(part.start, part.stop, size)
        ]

    def _tile(self, entries: slice) -> Tile:
        starts = self.state.noise_starts
        start = dither.positions(starts[0] + entries.start, self.device) if starts else None
        slots = _cut(self.state.slots, entries)
        if entries.stop - entries.start == self.size:
            for (index, name), value in self._scalars.items():
                slots[index][name] = value
        return Tile(entries, entries.stop - entries.start, slots, start)

    @cached_property
    def _flat_weights(self) -> Tensor | None:
        return self.weights[0].view(-1) if self.weights[0].is_contiguous() else None

    @cached_property
    def _scalars(self) -> Scalars:
        return {key: values[0] for key, values in self.state.scalars.items()}


class Scratch:
    """Buffers that all the buckets of a stage use in turn, one for each input."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._made: dict[Hashable, Tensor] = {}

    def buffer(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (key := (name, dtype, device)) not in self._made:
            self._made[key] = torch.zeros(self._size, dtype=dtype, device=device)
        return self._made[key]

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """What stands in for a tensor that is absent from a bucket. Nobody writes to it."""
        if (key := (shape, like.dtype, like.device)) not in self._made:
            self._made[key] = like.new_zeros(shape)
        return self._made[key]


class Bucket(Block):
    """Several small parameters, whose inputs are copied into flat buffers. It is one tile.

    Those that have no gradient keep their places and run along, so that the layout never changes.
    """

    def __init__(
        self,
        members: Sequence[int],
        params: Sequence[Param],
        state: BlockState,
        weights: Sequence[Tensor],
        scratch: Scratch,
    ) -> None:
        super().__init__(members, params, state, weights)
        self.copied = True
        self.present = [True] * len(members)
        """Which of the parameters take part in the steps of the present plan."""
        self.has_gaps = False
        self._offsets = [0, *accumulate(self.sizes)]
        self._pick = itemgetter(*members)
        self._scratch = scratch
        self._buffers: dict[str, _Buffer] = {}
        self._alone: dict[int, Block] = {}

    def admit(self, present: list[bool]) -> None:
        self.present, self.has_gaps = present, not all(present)

    def gather(self, name: str, tensors: Tensors) -> Tensor:
        parts = self._pick(tensors)
        if self.has_gaps:
            like = next(part for part in parts if part is not None)
            parts = [
                part if present else self._scratch.zeros(param.shape, like)
                for part, present, param in zip(parts, self.present, self.params, strict=True)
            ]
        return (self._buffers.get(name) or self._buffer(name, self.dtype)).filled(parts)

    def gather_weights(self) -> Tensor:
        buffer = self._buffers.get("param") or self._buffer("param", self.weights[0].dtype)
        self._copy(*self._mirror)
        return buffer.flat

    def store(self, weights: Tensor | None, scalars: Scalars) -> None:
        if weights is not None:
            self._copy(*self._mirror[::-1])
        for key, stored in self.state.scalars.items():
            new = scalars[key].index_select(0, self._ends)
            stored.copy_(new if all(self.sizes) else new.where(self.lengths > 0, stored))

    def scalars(self, tile: Tile) -> Scalars:
        return {key: self.per_entry(values) for key, values in self.state.scalars.items()}

    def noise_start(self, tile: Tile) -> Tensor | None:
        return None if tile.noise_start is None else self.per_entry(tile.noise_start)

    def per_entry(self, values: Tensor) -> Tensor:
        """From one value for each parameter, along the last axis, to one for each entry."""
        return values.repeat_interleave(self.lengths, -1, output_size=self.size)

    def alone(self, place: int) -> Block:
        """One of the parameters as a block of its own, on views of the bucket's state."""
        if place not in self._alone:
            state, one = self.state, slice(place, place + 1)
            entries = slice(self._offsets[place], self._offsets[place + 1])
            own = BlockState(
                _cut(state.slots, entries),
                {key: values[one] for key, values in state.scalars.items()},
                None if state.rounding is None else state.rounding[entries],
                state.noise_starts and state.noise_starts[one],
            )
            self._alone[place] = Block(self.members[one], self.params[one], own, self.weights[one])
        return self._alone[place]

    @cached_property
    def lengths(self) -> Tensor:
        return uploaded(torch.tensor(self.sizes, dtype=torch.int32, device="cpu"), self.device)

    @cached_property
    def _ends(self) -> Tensor:
        """The index of each parameter's last entry."""
        return (self.lengths.cumsum(0) - 1).clamp_(min=0)

    def _pieces(self) -> list[slice]:
        return [slice(0, self.size)] if self.size else []

    def _tile(self, entries: slice) -> Tile:
        pairs = zip(self.state.noise_starts or (), self._offsets, strict=False)
        starts = [start - offset for start, offset in pairs]
        noise = dither.positions(starts, self.device) if starts else None
        return Tile(entries, self.size, self.state.slots, noise)

    def _buffer(self, name: str, dtype: torch.dtype) -> "_Buffer":
        flat = self._scratch.buffer(name, dtype, self.device)[: self.size]
        self._buffers[name] = _Buffer(flat, self.shaped(flat))
        return self._buffers[name]

    @cached_property
    def _mirror(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """The weights' places in their buffer, and the weights: as plain memory, if they are."""
        views, weights = self._buffers["param"].views, self.weights
        if all(type(own) is Tensor and own.is_cpu and own.is_contiguous() for own in weights):
            return list(map(_memory, views)), list(map(_memory, weights))
        return views, weights

    def _copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        if self.has_gaps:
            targets, sources = (list(compress(own, self.present)) for own in (targets, sources))
        if type(targets[0]) is memoryview:
            for target, source in zip(targets, sources, strict=True):
                target[:] = source
        else:
            copy_all(targets, sources)


class _Buffer:
    """A bucket's flat tensor for one input, and each parameter's view of it.

    A CPU concatenates tensors in half the time in which it copies them one by one. That takes a
    run of tensors whose shapes differ in the first axis alone.
    """

    def __init__(self, flat: Tensor, views: list[Tensor]) -> None:
        self.flat, self.views = flat, views
        self._runs: list[tuple[slice, Tensor]] = []
        self._is_rest: list[bool] = []
        for _, found in groupby(views, lambda view: (view.shape[1:], view.ndim)):
            run, start = list(found), len(self._is_rest)
            first = run[0]
            joins = flat.is_cpu and len(run) >= _SHORTEST_RUN and first.ndim and first.numel()
            if joins:
                joined = first.as_strided((sum(map(len, run)), *first.shape[1:]), first.stride())
                self._runs.append((slice(start, start + len(run)), joined))
            self._is_rest += [not joins] * len(run)
        self._rest = list(compress(views, self._is_rest))

    def filled(self, parts: Sequence[Tensor]) -> Tensor:
        for run, joined in self._runs:
            torch.cat(parts[run], out=joined)  # type: ignore[arg-type]
        if self._rest:
            copy_all(self._rest, list(compress(parts, self._is_rest)) if self._runs else parts)
        return self.flat


class Rows(Block):
    """Those rows of a table that a sparse gradient has. It runs on copies of them."""

    def __init__(self, table: Block, update: Tensor) -> None:
        self._table, self._indices = table, update.indices()[0]
        slots, _, rounding, starts = table.state
        state = BlockState(
            [{name: each_operand(s, self._take) for name, s in own.items()} for own in slots],
            {},
            None if rounding is None else self._take(rounding),
            starts,
        )
        rows = replace(table.params[0], shape=tuple(update.values().shape))
        super().__init__(table.members, [rows], state, table.weights)
        self.copied = True

    def gather(self, name: str, tensors: Tensors) -> Tensor:
        whole = tensors[self.members[0]]
        assert whole is not None
        return whole.values().ravel() if whole.is_sparse else self._take(whole)

    def gather_weights(self) -> Tensor:
        return self._take(self.weights[0])

    def store(self, weights: Tensor | None, scalars: Scalars) -> None:
        pairs = list(zip(self._table.state.tensors(), self.state.tensors(), strict=True))
        for whole, rows in pairs + ([] if weights is None else [(self.weights[0], weights)]):
            self._by_rows(whole).index_copy_(0, self._indices, rows.view(self.params[0].shape))

    def shaped(self, flat: Tensor) -> list[Tensor]:
        parts = self._indices[None], flat.view(self.params[0].shape), self._table.params[0].shape
        return [torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False)]

    def _by_rows(self, whole: Tensor) -> Tensor:
        return whole.view(self._table.params[0].shape)

    def _take(self, whole: Tensor) -> Tensor:
        return self._by_rows(whole).index_select(0, self._indices).ravel()


def _cut(slots: Slots, entries: slice) -> list[dict[str, Any]]:
    def cut(name: str, slot: Any) -> Any:
        part = codes.scales_for(entries) if name.endswith(codes.SCALE) else entries
        return each_operand(slot, itemgetter(part))

    return [{name: cut(name, slot) for name, slot in own.items()} for own in slots]


def _memory(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which Python copies in a tenth of torch's time.

    They are valid while the tensor stays where it is, which `Engine.stale` checks at each step.
    `Tensor.numpy` would do too, but it forbids resizing the tensor's storage for good.
    """
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
