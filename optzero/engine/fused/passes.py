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
from optzero.core.state import Measure, PointwiseState, ProximalState, Reduction, State
from optzero.engine.lists import each_operand
from optzero.engine.state import codes, dither, rounding
from optzero.engine.state.rounding import ROUNDING, Rounding, Stepped, subtract
from optzero.engine.torch_compat import write_count
from optzero.engine.watch import is_clip

POSITION, SHIFT = "noise position", "noise shift"
"""The streams whose sum is where a tile's noise starts, if anything is rounded stochastically."""

_NO_INPUTS = (ROUNDING, POSITION, SHIFT, "out")


@dataclass(frozen=True, eq=False)
class FusedNode:
    """One node of a fused stage, with its position in the stage's lists of nodes and slots.

    Each operand is a list of fused nodes, a number, or the name of an input that was computed
    outside.
    """

    index: int
    operands: Mapping[str, Any]
    state_type: type[PointwiseState | ProximalState] = PointwiseState
    lands: bool = False
    """Whether the update is subtracted ahead of this node, which then gets the new parameters."""
    called: frozenset[str] = frozenset()
    """The operands that the node gets as functions."""


Pause = Measure | str
"""What ends a pass early: a measure, or the call of a chain that runs outside, by its name."""


class _Paused(Exception):
    """Ends a pass at the first pause whose result is not yet known."""

    def __init__(self, pause: Pause, tensors: Sequence[Tensor]) -> None:
        self.pause = pause
        self.tensors = tensors


@dataclass(slots=True)
class Pass:
    """One run of fused nodes over one tile."""

    fused: Sequence[FusedNode]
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
    _lazy: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    _dry: bool = False
    _measured: int = 0
    _stepped: Stepped | None = None
    _subtracted: Any = None
    _ran: dict[int, tuple[Tensor, Tensor]] | None = None  # Each node's input and output.
    _noise: Tensor | None = None

    def finish(self) -> None:
        """The last pass: updates the slots, and writes `out` or subtracts from `param`."""
        streams = self.streams
        if SHIFT in streams:
            start = streams[POSITION] + streams[SHIFT]
            self._noise = dither.noise(streams["update"].shape[0], start)
        update = self._start()
        if "out" in streams:
            streams["out"].copy_(update)
            return
        way = Rounding(streams.get(ROUNDING), self._noise)
        if self._stepped is None:
            subtract(streams["param"], update, way)
        else:
            self._stepped.store(update, streams["param"], way)

    def measure(self, lengths: Tensor | None = None, present: Tensor | None = None) -> Tensor:
        """This tile's partial result of the next measure, or its argument to the next call.

        It changes no state. With `lengths`, each parameter has a result. `present` marks the
        entries that count. If nothing is left to pause for, it measures what a monitor shows.
        """
        self._dry, self._ran = True, {}
        try:
            tensors = self._rehearsed(self._start())
            pause: Pause = Measure("sum", len(tensors), tensorwise=True)
        except _Paused as found:
            pause, tensors = found.pause, [tensor.to(self.dtype) for tensor in found.tensors]
        if isinstance(pause, str):
            return tensors[0].clone()  # It may be a buffer that the next bucket overwrites.
        kind = "max" if pause.kind == "max" else "sum"
        if present is not None:
            tensors = [part.where(present, -torch.inf if kind == "max" else 0) for part in tensors]
        if lengths is None:
            return torch.stack([getattr(tensor, kind)() for tensor in tensors])
        return torch.stack(
            [torch.segment_reduce(tensor, kind, lengths=lengths, unsafe=True) for tensor in tensors]
        )

    def _rehearsed(self, result: Tensor) -> list[Tensor]:
        """The squares that `rehearsal.py` reads. A total that no measure has taken scales them."""
        ran, indices = self._ran or {}, range(len(self.nodes))
        rows = [ran[index][1] if index in ran else torch.zeros_like(result) for index in indices]
        clips = (index for index in indices if is_clip(self.nodes[index]))
        rows += [rows[index] - ran[index][0] if index in ran else rows[index] for index in clips]
        if self._stepped is not None:
            rows.append(self._subtracted + (self._stepped.value - result))
        rows = rows or [result]
        if len(self.totals) > self._measured:
            rows = [row * self.totals[-1][0] for row in rows]
        return [row.square() for row in rows]

    def _start(self) -> Tensor:
        streams = self.streams
        if self.narrow:
            streams = {n: own.to(self.dtype) for n, own in streams.items() if n not in _NO_INPUTS}
        if "grad" not in streams:  # The update is still the gradient.
            streams = {**streams, "grad": streams["update"]}
        return self._run(self.fused, streams, streams["update"])

    def _run(
        self, fused: Sequence[FusedNode], streams: Mapping[str, Tensor], update: Tensor
    ) -> Tensor:
        for entry in fused:
            index = entry.index
            if entry.lands:
                update = self._land(update)
            stored = slots = self.slots[index]
            if slots and (self._dry or self.narrow):
                slots = self._working(stored)
            values = {**streams, **slots, **self.coefficients[index]}
            if entry.operands:
                values |= self._operands(entry, streams, update)
            state = entry.state_type(values, slots, self._lazy, self._reduce)
            given, update = update, self.nodes[index].apply(update, state)
            if self._ran is not None:
                self._ran[index] = given, update
            if slots is not stored and not self._dry:
                self._store(stored, slots)
        return update

    def _land(self, update: Tensor) -> Tensor:
        """The new parameters, not yet stored."""
        way = Rounding(self.streams.get(ROUNDING))
        self._stepped, self._subtracted = Stepped.of(self.streams["param"], update, way), update
        return self._stepped.value

    def _operands(
        self, entry: FusedNode, streams: Mapping[str, Tensor], update: Tensor
    ) -> dict[str, Any]:
        return {
            name: partial(self._output, streams, operand)
            if name in entry.called
            else each_operand(operand, partial(self._output, streams, update=update))
            for name, operand in entry.operands.items()
        }

    def _output(
        self, streams: Mapping[str, Tensor], operand: str | list[FusedNode], update: Tensor
    ) -> Tensor:
        if not isinstance(operand, str):
            return self._run(operand, streams, update)
        return streams[operand] if operand in streams else self._pause(operand, [update])

    def _reduce(self, kind: Reduction, tensors: Sequence[Tensor], tensorwise: bool) -> Any:
        if self._measured == len(self.totals):
            return self._pause(Measure(kind, len(tensors), tensorwise), tensors)
        self._measured += 1
        total = self.totals[self._measured - 1]
        return [total[index] for index in range(len(tensors))]

    def _pause(self, pause: Pause, tensors: Sequence[Tensor]) -> Any:
        raise _Paused(pause, tensors)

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


class Needs(NamedTuple):
    """Which of `grad`, `param` and `loss` some fused nodes read, and where their passes end."""

    reads: frozenset[str]
    pauses: tuple[Pause, ...]


class Trial(Pass):
    """A pass over two dummy entries, which finds out what the nodes need and checks results."""

    def needs(self) -> Needs:
        nodes, sample, reads = self.nodes, self.streams["update"], set()

        def read(name: str) -> Tensor:
            reads.add(name)
            return sample[0] if name == "loss" else sample

        self._lazy = {name: partial(read, name) for name in ("grad", "param", "loss")}
        self._pauses: list[Pause] = []
        self._dry, self.nodes = True, list(map(_Checked, nodes))
        self._run(self.fused, self.streams, sample)
        if "loss" in reads and not any(node.has(Trait.LOSS) for node in nodes):
            names = ", ".join(map(label, nodes))
            raise ConfigError(f"One of {names} reads the loss, so it must declare Trait.LOSS.")
        return Needs(frozenset(reads), tuple(self._pauses))

    def _land(self, update: Tensor) -> Tensor:
        return update

    def _pause(self, pause: Pause, tensors: Sequence[Tensor]) -> Any:
        sample = self.streams["update"]
        if isinstance(pause, Measure):
            self._pauses.append(pause)
            return list(sample.new_ones(pause.count))
        self._pauses += [] if pause in self._pauses else [pause]
        return sample


class _Checked(NamedTuple):
    """A node whose `apply` is held to the rules."""

    node: Any

    def apply(self, update: Tensor, state: State) -> Tensor:
        version, name = write_count(update), label(self.node)
        result = self.node.apply(update, state)
        if not (isinstance(result, Tensor) and result.ndim == 1 and result.dtype == update.dtype):
            raise TypeError(
                f"{name}.apply must return a tensor with the shape and dtype of its input, not "
                f"{result!r}."
            )
        if write_count(update) != version:
            raise TypeError(
                f"{name}.apply writes to its input, which may be `.grad` or another node's "
                "state. Return a new tensor: `update * 2`, not `update.mul_(2)`."
            )
        return result
