"""Joins the launches of single parameters into one launch, whose kernel reads them all in place."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.space import Tensors
from optzero.core.state import Measure
from optzero.engine.distributed.sharding import folded
from optzero.engine.fused import kernels
from optzero.engine.fused.blocks import Block, BlockState, Rows, Slots
from optzero.engine.fused.codegen.layout import Grid
from optzero.engine.fused.compiled import Argument, Call, Kernel, Picked, build, reaches
from optzero.engine.fused.launches import Group, Launch
from optzero.engine.fused.passes import POSITION, SHIFT, Pause
from optzero.engine.fused.reductions import nothing
from optzero.engine.lists import flattened, grouped
from optzero.engine.state import dither
from optzero.engine.state.rounding import ROUNDING
from optzero.engine.torch_compat import copy_all
from optzero.linalg.memory import empty

_MOST_COPIED = 2**20  # Entries that a CPU copies at once. With more, it takes the tensors in turn.
_dtype = attrgetter("dtype")


def joined(launches: Sequence[Launch]) -> list[Launch]:
    """The launches, with those that one kernel can serve made into one.

    They may differ in their parameter group, their float settings and their step counts.
    """
    kinds = {group: _kind(group) for group in {own.group for own in launches} if group.tabled}
    if not kinds:
        return list(launches)
    tabled = (own for own in launches if own.group.tabled)
    tables = grouped(tabled, lambda own: (kinds[own.group], *map(type, own.block.weights)))
    return [*(own for own in launches if not own.group.tabled), *map(Table, tables)]


def _kind(group: Group) -> Hashable:
    first, state = group.first, group.blocks[0].state
    slots = *map(tuple, state.slots), *state.scalars, *map(_dtype, state.tensors())
    dtypes = first.dtype, first.info.tensor.dtype, first.owner.dtype
    return group.constants, slots, dtypes, first.device, first.sharding, not state.noise_starts


class _Loaded(NamedTuple):
    inputs: Mapping[str, Any]
    loss: Tensor | None
    last: bool
    weights: bool


class Table(Launch):
    """One launch in place of `launches`, which have a parameter each. They run if no kernel can."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        # Outputs lie one after another, so those that would misalign the next ones come last.
        self._launches = sorted(launches, key=lambda own: own.block.whole_sizes[0] % 4 != 0)
        self._blocks = blocks = [launch.block for launch in self._launches]
        scalars = {
            (node, f"{name} {place}"): slot
            for place, own in enumerate(blocks)
            for (node, name), slot in own.state.scalars.items()
        }
        block = Block(
            [own.members[0] for own in blocks],
            [own.params[0] for own in blocks],
            BlockState([], scalars, None, blocks[0].state.noise_starts),
            [weights for own in blocks for weights in own.weights],
        )
        first = self._launches[0]
        super().__init__(first.group, block, first.coefficients, first._shared, first._dither)
        plain = all(type(slot) is Tensor for own in blocks for slot in own.state.tensors())
        plain = plain and (not block.weights or reaches(block.weights, block.sizes, block.device))
        self._compiles = plain and block.size > 0
        self._may_split = (
            block.device.type == "cpu" and len(blocks) > 1 and block.size > _MOST_COPIED
        )
        self._grid = Grid(block.sizes, block.device)
        places: dict[Any, int] = {}
        self._places = [places.setdefault(own.coefficients, len(places)) for own in self._launches]
        self._coefficients = list(places)
        self._state: list[Argument] | None = None
        self._calls: dict[Hashable, Call | None] = {}
        self._loaded: _Loaded | None = None
        self.scalars = {
            key: torch.empty_like(own, dtype=block.dtype, device=block.device)
            for key, own in self._shared.items()
        }

    def on_rows(self, updates: Tensors) -> list[Launch]:
        sparse = [own for own in self._launches if updates[own.block.members[0]].is_sparse]  # type: ignore[union-attr]
        if not sparse:
            return [self]
        dense = [own for own in self._launches if own not in sparse]
        return [*joined(dense), *(RowsTable(own, updates) for own in sparse)]

    def load(
        self, inputs: Mapping[str, Tensors], loss: Tensor | None, last: bool, weights: bool
    ) -> None:
        self._loaded = _Loaded(inputs, loss, last, weights)

    def run(self, totals: Sequence[Tensor], pause: Pause | None) -> list[Any]:
        block, loaded, self._loaded = self.block, self._loaded, None
        assert loaded is not None
        if self._may_split and self._entries_to_copy(loaded) > _MOST_COPIED:
            return self._in_turn(self._singles, loaded, totals, pause)
        streams = self._gathered(loaded) if self._compiles else None
        call = streams and self._call_on(streams, totals, loaded.last)
        if not (streams and call):
            return self._without_kernel(loaded, totals, pause)

        count, out = len(self._grid.sizes), []
        if "out" in streams:
            out = [empty((block.size,), block.dtype, block.device)]
            streams["out"] = self._divided(out[0])
        for key, own in self.scalars.items():
            own.copy_(self._shared[key])
        if self.group.rings or self._state is None:
            self._state = self._state_arguments()
        arguments = [*self._state, *streams.values()]
        for own in totals:
            arguments.append((own.T if own.ndim == 2 else own).contiguous().expand(count, -1))
        numbers = [call.kernel.numbers(own.group.fields, own.values) for own in self._coefficients]
        results = call.run(numbers, arguments)

        if isinstance(pause, Measure):
            return [self._grid.measured(results, pause.kind == "max", pause.tensorwise)]
        if pause is None and block.weights and not self._flat_weights:
            pairs = zip(block.weights, streams["param"], strict=True)
            copy_all(*zip(*(pair for pair in pairs if pair[0] is not pair[1]), strict=True))
        return results or out

    def _entries_to_copy(self, loaded: _Loaded) -> int:
        """How many entries a kernel cannot read where they lie, for their strides or dtype."""
        block, count = self.block, 0
        for parts in (block.weights, *map(self._own, loaded.inputs.values())):
            mixed = len(set(map(_dtype, parts))) > 1
            for own, size in zip(parts, block.sizes, strict=False):
                count += size * (not own.is_contiguous() or (mixed and own.dtype != block.dtype))
        return count

    def _own(self, tensors: Sequence[Any]) -> list[Tensor]:
        return list(map(tensors.__getitem__, self.block.members))

    def _divided(self, flat: Tensor) -> Argument:
        return list(flat.split_with_sizes(self.block.sizes))

    def _state_arguments(self) -> list[Argument]:
        slots = (flattened(self._slots(launch)) for launch in self._launches)
        return list(zip(*slots, strict=True))

    def _gathered(self, loaded: _Loaded) -> dict[str, Argument] | None:
        """The streams of a pass, or None if a kernel cannot reach them all.

        A tensor that is not contiguous is copied.
        """
        block, streams = self.block, dict[str, Argument]()
        for name, tensors in loaded.inputs.items():
            parts = self._own(tensors)
            if not reaches(parts, block.sizes, block.device):
                return None
            if len(set(map(_dtype, parts))) > 1:
                parts = [part.to(block.dtype) for part in parts]
            streams[name] = list(map(Tensor.contiguous, parts))
        if loaded.weights:
            streams["param"] = self._flat_weights or list(map(Tensor.contiguous, block.weights))
            if self._rounding:
                streams[ROUNDING] = self._rounding
        return self._completed(streams, loaded)

    def _completed(self, streams: dict[str, Argument], loaded: _Loaded) -> dict[str, Argument]:
        """Adds the loss, the noise, and a place for the output."""
        block, count = self.block, len(self._grid.sizes)
        if loaded.last and not loaded.weights:
            streams["out"] = [torch.empty(0, dtype=block.dtype, device=block.device)]
        if loaded.loss is not None:
            streams["loss"] = loaded.loss.to(block.device, block.dtype).expand(count)
        if loaded.last and self._dither:
            streams[SHIFT] = self._dither.shift(block.device).expand(count)
            streams[POSITION] = self._noise_starts
        return streams

    def _call_on(
        self, streams: Mapping[str, Argument], totals: Sequence[Tensor], last: bool
    ) -> Call | None:
        key = (last, len(totals), *streams, *[own[0].dtype for own in streams.values()])
        if key not in self._calls:
            kernel = self._kernel(key, streams, totals, last)
            self._calls[key] = Call(kernel, self._grid, self._places) if kernel else None
        return self._calls[key]

    def _kernel(
        self, key: Hashable, streams: Mapping[str, Argument], totals: Sequence[Tensor], last: bool
    ) -> Kernel | None:
        group = self.group
        if key not in group.kernels:
            first = {
                name: own[0] if isinstance(own, Tensor) else own[0].view(-1)
                for name, own in streams.items()
            }
            slots = self._slots(self._launches[0])
            whole = [own[:, 0] if own.ndim == 2 else own for own in totals]
            group.kernels[key] = kernels.kernel_for(self._pass(slots, first, whole), last, build)
        kernel: Kernel | None = group.kernels[key]
        return kernel

    def _slots(self, launch: Launch) -> Slots:
        """The slots of one parameter for this step."""
        state = launch.block.state
        own = {key: values[0] for key, values in state.scalars.items()}
        return launch.arranged(state.slots, {**own, **self.scalars})

    def _without_kernel(
        self, loaded: _Loaded, totals: Sequence[Tensor], pause: Pause | None
    ) -> list[Any]:
        return self._in_turn(self._launches, loaded, totals, pause)

    def _in_turn(
        self, each: Sequence[Launch], loaded: _Loaded, totals: Sequence[Tensor], pause: Pause | None
    ) -> list[Any]:
        """What `run` gives, from a launch for each parameter."""
        results = []
        for place, launch in enumerate(each):
            launch.load(*loaded)
            its = [own[:, place] if own.ndim == 2 else own for own in totals]
            results.append(launch.run(its, pause))
            for key, value in launch.scalars.items() if launch.block.size else ():
                self.scalars[key].copy_(value)
        if isinstance(pause, Measure) and pause.tensorwise:
            pairs = zip(results, self._blocks, strict=True)
            found = [
                folded(own or [nothing(pause, block)], pause.kind == "max") for own, block in pairs
            ]
            return [torch.stack([own.view(-1) for own in found], 1)]
        return [piece for own in results for piece in own]

    @cached_property
    def _singles(self) -> list[Launch]:
        return [Table([own]) for own in self._launches]

    @cached_property
    def _flat_weights(self) -> tuple[Tensor, ...]:
        """The weights, if a kernel can write to them all where they lie."""
        weights = self.block.weights
        return tuple(weights) if all(map(Tensor.is_contiguous, weights)) else ()

    @cached_property
    def _rounding(self) -> tuple[Tensor, ...]:
        return tuple(own for block in self._blocks if (own := block.state.rounding) is not None)

    @cached_property
    def _noise_starts(self) -> Tensor:
        starts = [start for own in self._blocks for start in own.state.noise_starts or ()]
        return dither.positions(starts, self.block.device)


class RowsTable(Table):
    """The launch of a parameter whose update is sparse. Each row of that counts as a tensor.

    An accelerator runs it eagerly, on copies of the rows, since the host does not know which they
    are.
    """

    def __init__(self, launch: Launch, updates: Tensors) -> None:
        super().__init__([launch])
        update = updates[launch.block.members[0]]
        assert update is not None
        self._updates, self._rows = updates, update.indices()[0]
        self._width = math.prod(update.shape[1:])
        if update.is_cpu:  # Torch does not check a sparse tensor's indices, and nor can a kernel.
            outside = self._rows[(self._rows < 0) | (self._rows >= len(update))]
            if len(outside):
                raise IndexError(
                    f"{launch.block.params[0].name} has {len(update)} rows, and its sparse "
                    f"gradient has row {int(outside[0])}. Correct that gradient's indices."
                )
        self.block = Rows(self.block, update)
        self._grid = Grid([self._width] * len(self._rows), update.device)
        in_place = bool(self._flat_weights or not self.block.weights)
        self._compiles &= update.is_cpu and in_place and self.block.size > 0

    def _picked(self, whole: Tensor) -> Picked:
        return Picked(whole.view(-1, self._width), self._rows.numpy())

    def _divided(self, flat: Tensor) -> Argument:
        return flat.view(-1, self._width)

    def _state_arguments(self) -> list[Argument]:
        return list(map(self._picked, flattened(self._slots(self._launches[0]))))

    def _gathered(self, loaded: _Loaded) -> dict[str, Argument] | None:
        block, streams = self.block, dict[str, Argument]()
        for name, tensors in loaded.inputs.items():
            own = tensors[block.members[0]]
            sparse = own.is_sparse
            values, sizes = (own.values(), block.sizes) if sparse else (own, self._blocks[0].sizes)
            if not (reaches([values], sizes, block.device) and values.is_contiguous()):
                return None
            streams[name] = self._divided(values) if sparse else self._picked(values)
        if loaded.weights:
            streams["param"] = self._picked(block.weights[0])
            if self._rounding:
                streams[ROUNDING] = self._picked(self._rounding[0])
        return self._completed(streams, loaded)

    def _without_kernel(
        self, loaded: _Loaded, totals: Sequence[Tensor], pause: Pause | None
    ) -> list[Any]:
        [launch] = self._launches[0].on_rows(self._updates)
        launch.load(*loaded)
        return launch.run(totals, pause)

    @cached_property
    def _noise_starts(self) -> Tensor:
        [start] = self._blocks[0].state.noise_starts or ()
        return (start + self._width * torch.arange(len(self._rows), device="cpu")).int()
