"""Runs fused pointwise nodes on one tile of flat tensors.

A measure, such as a norm, needs every parameter before the nodes can go on. So they are first run
as far as that measure, on copies of the slots, and then again from the start with the total known.
Running again costs less memory traffic than storing the update in between, and no temporary memory.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.node import Trait, label
from optzero.core.state import PointwiseState, ProximalState, Reduction, State
from optzero.engine.stages.stage import each_operand
from optzero.engine.state import codes, dither, rounding
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.rounding import ROUNDING, Rounding, Stepped, subtract
from optzero.engine.torch_compat import write_count

POSITION, SHIFT = "noise position", "noise shift"
"""The streams whose sum is where a tile's noise starts, if anything is rounded stochastically."""


@dataclass(frozen=True, eq=False)
class FusedNode:
    """One node of a fused stage, with its position in the stage's lists of nodes and slots.

    Each operand is a list of fused nodes, a number, or the name of an input that was computed
    outside.
    """

    index: int
    site: Site
    operands: Mapping[str, Any]
    state_type: type[PointwiseState | ProximalState] = PointwiseState
    lands: bool = False
    """Whether the update is subtracted ahead of this node, which then gets the new parameters."""
    called: frozenset[str] = frozenset()
    """The operands that the node gets as functions."""


class Measure(NamedTuple):
    """A reduction over all parameters, or each one, of `count` tensors at once."""

    kind: Reduction
    count: int  # type: ignore[assignment]
    tensorwise: bool


Pause = Measure | str
"""What ends a pass early: a measure, or the call of a chain that runs outside, by its name."""


class _Paused(Exception):
    """Ends a pass at the first pause whose result is not yet known."""

    def __init__(self, pause: Pause, tensors: Sequence[Tensor]) -> None:
        self.pause = pause
        self.tensors = tensors


@dataclass(slots=True)
class Tile:
    """A piece of the flattened parameters, with all that the nodes need to run on it."""

    nodes: Sequence[Any]
    coefficients: Sequence[Mapping[str, Any]]
    slots: Sequence[Mapping[str, Any]]
    """Like `nodes` and `coefficients`, one entry for each `FusedNode.index`."""
    streams: Mapping[str, Tensor]
    """The flat inputs and outputs by name: `update`, and perhaps `param`, `grad` or `out`."""
    totals: Sequence[Tensor]
    """The results of the measures that earlier passes have completed."""
    dtype: torch.dtype
    narrow: bool
    """Whether any slot or stream is stored in another dtype than the computation's."""
    lazy: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    _dry: bool = False
    _measured: int = 0
    _stepped: Stepped | None = None
    _noise: Tensor | None = None

    def finish(self, fused: Sequence[FusedNode]) -> None:
        """The last pass: updates the slots, and writes `out` or subtracts from `param`."""
        streams = self.streams
        if SHIFT in streams:
            start = streams[POSITION] + streams[SHIFT]
            self._noise = dither.noise(streams["update"].shape[0], start)
        update, way = self._start(fused), Rounding(streams.get(ROUNDING), self._noise)
        if "out" in streams:
            streams["out"].copy_(update)
        elif self._stepped is not None:
            self._stepped.store(update, streams["param"], way)
        else:
            subtract(streams["param"], update, way)

    def measure(
        self,
        fused: Sequence[FusedNode],
        lengths: Tensor | None = None,
        present: Tensor | None = None,
    ) -> Tensor:
        """This tile's partial result of the next measure, or its argument to the next call.

        With `lengths`, each parameter has a result. `present` marks the entries that count.
        """
        found = self.next_pause(fused)
        assert found is not None
        tensors = [tensor.to(self.dtype) for tensor in found.tensors]
        if isinstance(found.pause, str):
            return tensors[0]
        kind = "max" if found.pause.kind == "max" else "sum"
        if present is not None:
            tensors = [part.where(present, -torch.inf if kind == "max" else 0) for part in tensors]
        if lengths is None:
            return torch.stack([getattr(tensor, kind)() for tensor in tensors])
        return torch.stack(
            [torch.segment_reduce(tensor, kind, lengths=lengths, unsafe=True) for tensor in tensors]
        )

    def next_pause(self, fused: Sequence[FusedNode]) -> _Paused | None:
        """Runs, changing no state, up to the first pause whose result is not known."""
        self._dry = True
        try:
            self._start(fused)
        except _Paused as found:
            return found.with_traceback(None)  # Its frames hold the tile's temporaries.
        return None

    def _start(self, fused: Sequence[FusedNode]) -> Tensor:
        self._measured = 0
        streams = self.streams
        if self.narrow:
            inputs = streams.keys() - {ROUNDING, POSITION, SHIFT, "out"}
            streams = {name: streams[name].to(self.dtype) for name in streams if name in inputs}
        if "grad" not in streams and not self.lazy:  # The update is still the gradient.
            streams = {**streams, "grad": streams["update"]}
        return self._run(fused, streams, streams["update"])

    def _run(
        self, fused: Sequence[FusedNode], streams: Mapping[str, Tensor], update: Tensor
    ) -> Tensor:
        for entry in fused:
            if entry.lands and not self.lazy:
                way = Rounding(self.streams.get(ROUNDING))
                self._stepped = Stepped.of(self.streams["param"], update, way)
                update = self._stepped.value
            stored = slots = self.slots[entry.index]
            if self._dry or self.narrow:
                slots = self._working(stored)
            values = {**streams, **slots, **self.coefficients[entry.index]}
            for name, operand in entry.operands.items():
                if name in entry.called:
                    values[name] = partial(self._output, streams, operand)
                else:
                    output = partial(self._output, streams, update=update)
                    values[name] = each_operand(operand, output)
            state = entry.state_type(values, slots, self.lazy, self._reduce)
            node = self.nodes[entry.index]
            result = _tried(node, update, state) if self.lazy else node.apply(update, state)
            if self.narrow and not self._dry:
                self._store(stored, slots)
            update = result
        return update

    def _output(
        self, streams: Mapping[str, Tensor], operand: str | list[FusedNode], update: Tensor
    ) -> Tensor:
        if not isinstance(operand, str):
            return self._run(operand, streams, update)
        if operand not in streams:
            raise _Paused(operand, [update])
        return streams[operand]

    def _working(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The slots in the dtype of the computation; and in a pass that changes nothing, copies."""

        def wide(slot: Tensor, scales: Tensor | None) -> Tensor:
            if scales is not None:
                return codes.decoded(slot, scales).to(self.dtype)
            return slot.to(self.dtype if slot.is_floating_point() else slot.dtype, copy=self._dry)

        working: dict[str, Any] = {}
        for name, slot in stored.items():
            scales = stored.get(name + codes.SCALE)
            if isinstance(slot, tuple) and not name.endswith(codes.SCALE):
                working[name] = tuple(map(wide, slot, scales or repeat(None)))
            elif not name.endswith(codes.SCALE):
                working[name] = wide(slot, scales)
        return working

    def _store(self, stored: Mapping[str, Any], working: Mapping[str, Any]) -> None:
        """Rounds slots that were widened for the computation back into their storage."""

        def store(slot: Tensor, values: Tensor, scales: Tensor | None) -> None:
            if scales is not None:
                for target, new in zip(
                    (slot, scales), codes.encoded(values, self._noise), strict=True
                ):
                    target.copy_(new)
            elif values is not slot:
                rounding.store(slot, values, self._noise)

        for name, values in working.items():
            slot, scales = stored[name], stored.get(name + codes.SCALE)
            if isinstance(slot, tuple):
                list(map(store, slot, values, scales or repeat(None)))
            else:
                store(slot, values, scales)

    def _reduce(self, kind: Reduction, tensors: Sequence[Tensor], tensorwise: bool) -> Any:
        if self._measured == len(self.totals):
            raise _Paused(Measure(kind, len(tensors), tensorwise), tensors)
        self._measured += 1
        total = self.totals[self._measured - 1]
        return [total[index] for index in range(len(tensors))]


def _tried(node: Any, update: Tensor, state: State) -> Tensor:
    """Calls `apply`, and checks its result. Only `try_out` pays for these checks."""
    version = write_count(update)
    result = node.apply(update, state)
    if not (isinstance(result, Tensor) and result.ndim == 1 and result.dtype == update.dtype):
        raise TypeError(
            f"{label(node)}.apply must return a tensor with the shape and dtype of its "
            f"input, not {result!r}."
        )
    if write_count(update) != version:
        raise TypeError(
            f"{label(node)}.apply writes to its input, which may be `.grad` or another node's "
            "state. Return a new tensor: `update * 2`, not `update.mul_(2)`."
        )
    return result


class Needs(NamedTuple):
    """Which of `grad`, `param` and `loss` some fused nodes read, and where their passes end."""

    reads: frozenset[str]
    pauses: tuple[Pause, ...]


def try_out(fused: Sequence[FusedNode], tile: Tile) -> Needs:
    """Finds out what the nodes need, by running them on a tile of two dummy elements."""
    reads: set[str] = set()
    pauses: list[Pause] = []
    sample = tile.streams["update"]

    def reader(name: str) -> Callable[[], Tensor]:
        def read() -> Tensor:
            reads.add(name)
            return sample[0] if name == "loss" else sample

        return read

    tile.lazy = {name: reader(name) for name in ("grad", "param", "loss")}
    while found := tile.next_pause(fused):
        pauses.append(found.pause)
        if isinstance(found.pause, str):
            tile.streams = {**tile.streams, found.pause: sample}
        else:
            tile.totals = [*tile.totals, sample.new_ones(found.pause.count)]
    if "loss" in reads and not any(node.has(Trait.LOSS) for node in tile.nodes):
        names = ", ".join(label(node) for node in tile.nodes)
        raise ConfigError(f"One of {names} reads the loss, so it must declare Trait.LOSS.")
    return Needs(frozenset(reads), tuple(pauses))
