"""The table through which a kernel reaches any number of tensors.

It has a row of 64-bit integers for each tensor: the first of its programs, its size, whether all
its addresses are aligned, those addresses, and last the step's numbers. A program works on `SPAN`
entries of one tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from optzero.engine.devices import uploaded
from optzero.engine.fused.codegen.body import Body, Language, Value
from optzero.engine.state.codes import BLOCK

ROWS = 32
SPAN = ROWS * BLOCK
HEAD = 3
"""The columns ahead of the addresses."""


class Column(NamedTuple):
    """A column of addresses.

    Its `role` says what they hold a number for: `entries`, `scales` for each row, `partial` for
    each program, `scalar` for the tensor, or `total` for each quantity of a measure.
    """

    role: str
    dtype: torch.dtype
    length: int = 1
    """How many numbers a total has."""


class Load(NamedTuple):
    """Gives a name to what a column's address holds; if that is a total, to one of its numbers."""

    name: str
    column: int
    place: int


class Listing:
    """What a kernel loads, computes and stores, for a pass that takes numbers and `arguments`."""

    def __init__(
        self,
        language: Language,
        graph: fx.Graph,
        arguments: Sequence[Column],
        dtype: torch.dtype,
        count: int,
    ) -> None:
        numbers = [Value(f"n{index}", dtype) for index in range(count)]
        held = [
            [Value(f"x{index}_{at}", column.dtype) for at in range(column.length)]
            for index, column in enumerate(arguments)
        ]
        pairs = zip(held, arguments, strict=True)
        given = (own if column.role == "total" else own[0] for own, column in pairs)
        body = Body(language, graph, [numbers, *given])

        changed = {index: own[0] for index, own in enumerate(held) if own[0].name != f"x{index}_0"}
        self.replaced = [index for index in changed if arguments[index].role == "scalar"]
        """The arguments that are changed scalars. All programs must see the old value, so the new
        one is an output. These outputs come first."""
        outputs = [("scalar", changed.pop(index)) for index in self.replaced]
        for result in body.results:
            if isinstance(result, list):
                outputs += [("partial", own) for own in result]
            else:
                outputs.append(("entries", result))
        self.overwrites = bool(changed)
        changed |= {index: value for index, (_, value) in enumerate(outputs, len(arguments))}

        self.dtype, self.count, self.lines = dtype, count, body.lines
        self.columns = [*arguments, *(Column(role, value.dtype) for role, value in outputs)]
        """Those of the pass's arguments, and then those of its outputs."""
        self.stores = {index: body.cast(value, value.dtype) for index, value in changed.items()}
        """The name of the value that is stored in each of some columns."""
        self.loads = [
            Load(f"x{index}_{at}", index, at)
            for index, column in enumerate(arguments)
            for at in range(column.length)
            if f"x{index}_{at}" in body.read
        ]
        self.numbers = {own.name: at for at, own in enumerate(numbers) if own.name in body.read}
        self.width = HEAD + len(self.columns) + math.ceil(count * dtype.itemsize / 8)

    @property
    def accessed(self) -> list[int]:
        """The columns that it loads from or stores to."""
        return sorted({*self.stores, *(load.column for load in self.loads)})


class Grid:
    """The programs that work on tensors of some sizes."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.device, self.entries = device, sum(sizes)
        self.sizes = np.array(sizes, dtype=np.int64)
        self.programs = -(-self.sizes // SPAN)
        self.first = self.programs.cumsum() - self.programs
        self.count = int(self.programs.sum())
        each = np.ones_like(self.sizes)
        self.shares = {"scalar": each, "partial": self.programs, "entries": self.sizes}
        """For each role of an output, how many numbers each tensor has of it."""

    def measured(self, parts: Sequence[Tensor], largest: bool, tensorwise: bool) -> Tensor:
        """From each program's part of some quantities to their totals, or to each tensor's."""
        kind = "max" if largest else "sum"
        totals = [
            self._by_tensor(own, kind) if tensorwise else getattr(own, kind)() for own in parts
        ]
        return totals[0][None] if len(totals) == 1 else torch.stack(totals)

    def _by_tensor(self, parts: Tensor, kind: str) -> Tensor:
        wide = parts.double() if parts.is_cpu else parts  # A CPU adds them up one after another.
        return torch.segment_reduce(wide, kind, lengths=self._lengths, unsafe=True).to(parts.dtype)

    @cached_property
    def _lengths(self) -> Tensor:
        return uploaded(torch.from_numpy(self.programs), self.device)


Launcher = Callable[[Grid, np.ndarray], Callable[[], object]]
"""A compiled kernel. Given a table, it gives the function that runs on what that then holds."""
