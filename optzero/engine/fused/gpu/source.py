"""Writes the Triton kernel of a traced pass.

The kernel takes a table of 64-bit integers with a row for each tensor: the first of its programs,
its size, whether all its addresses are aligned, those addresses, and last the step's numbers. Each
program finds its row by bisection, and works on `SPAN` entries of that tensor.
"""

import math
from collections.abc import Sequence
from textwrap import indent
from typing import NamedTuple

import torch
from torch import fx

from optzero.engine.fused.gpu.formulas import PRELUDE, ROWS, Body, Value, type_name
from optzero.engine.state.codes import BLOCK

SPAN = ROWS * BLOCK
ALIGNMENT = 16
"""The bytes of the widest load."""
HEAD = 3
"""The columns ahead of the addresses."""

_KERNEL = """
@triton.jit(do_not_specialize=["count"])
def optzero_pass(table, count):
    program = tl.program_id(0)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * {width}) <= program
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * {width}
    piece = program - tl.load(row)
    start = piece * {span}
    left = tl.minimum(tl.load(row + 1) - start, {span}).to(tl.int32)
    whole = (left == {span}) & (tl.load(row + 2) != 0)
    rows = tl.arange(0, {rows})[:, None]
    entry = rows * {block} + tl.arange(0, {block})[None, :]
    inside = entry < left
{body}
"""

# For each role of an address: what a program adds to it, what each of its entries adds, and a mask.
_ACCESS = {
    "entries": ("start", " + entry", ", mask=inside"),
    "scales": (f"piece * {ROWS}", " + rows", f", mask=rows * {BLOCK} < left"),
    "scalar": ("0", "", ", mask=piece == 0"),
    "total": ("0", "", ""),
    "partial": ("piece", "", ""),
}


class Column(NamedTuple):
    """A column of addresses."""

    role: str
    dtype: torch.dtype
    length: int = 1
    """How many numbers a total has."""


class Source(NamedTuple):
    """A kernel's text, and what its table must hold."""

    text: str
    columns: list[Column]
    """Those of the pass's arguments, and then those of its outputs."""
    replaced: list[int]
    """The arguments that are changed scalars. All programs must see the old value, so the new one
    is an output. These outputs come first."""
    width: int


def write(graph: fx.Graph, arguments: Sequence[Column], dtype: torch.dtype, count: int) -> Source:
    """The kernel of a pass that takes `count` numbers of a dtype, and then `arguments`."""
    held = [
        [Value(f"x{index}_{at}", column.dtype) for at in range(column.length)]
        for index, column in enumerate(arguments)
    ]
    pairs = zip(held, arguments, strict=True)
    given = (own if column.role in ("scalar", "total") else own[0] for own, column in pairs)
    body = Body(graph, [[Value(f"n{index}", dtype) for index in range(count)], *given])

    stored = {index: own[0] for index, own in enumerate(held) if own[0].name != f"x{index}_0"}
    replaced = [index for index in stored if arguments[index].role == "scalar"]
    outputs = [("scalar", stored.pop(index)) for index in replaced]
    for result in body.results:
        if isinstance(result, list):
            outputs += [("partial", own) for own in result]
        else:
            outputs.append(("entries", result))
    columns = [*arguments, *(Column(role, value.dtype) for role, value in outputs)]
    # The thread that stores an entry need not be the one that has loaded it.
    barrier = ["tl.debug_barrier()"] if stored else []
    stored |= {index: value for index, (_, value) in enumerate(outputs, len(arguments))}

    stores = [
        (index, f"tl.store({{place}}, {body.cast(value, _in_memory(value.dtype))}{{mask}})")
        for index, value in stored.items()
    ]
    loads = [
        (index, f"x{index}_{at} = {_load(column, at)}")
        for index, column in enumerate(arguments)
        for at in range(column.length)
        if f"x{index}_{at}" in body.read
    ]
    lines = [
        *(_address(index, columns[index]) for index in sorted(dict(loads + stores))),
        f"numbers = (row + {HEAD + len(columns)}).to(tl.pointer_type({type_name(dtype)}))",
        *(f"n{i} = tl.load(numbers + {i})" for i in range(count) if f"n{i}" in body.read),
        *_accesses(loads, columns),
        *body.lines,
        *barrier,
        *_accesses(stores, columns),
    ]
    width = HEAD + len(columns) + math.ceil(count * dtype.itemsize / 8)
    text = _KERNEL.format(
        body=indent("\n".join(lines), "    "), width=width, span=SPAN, rows=ROWS, block=BLOCK
    )
    return Source(PRELUDE + text, columns, replaced, width)


def _load(column: Column, at: int) -> str:
    rest = f" + {at}" if column.role in ("scalar", "total") else "{mask}"
    return f"tl.load({{place}}{rest})" + " != 0" * (column.dtype is torch.bool)


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if dtype is torch.bool else dtype


def _address(index: int, column: Column) -> str:
    pointer = f"tl.pointer_type({type_name(_in_memory(column.dtype))})"
    return f"p{index} = tl.load(row + {HEAD + index}).to({pointer}) + {_ACCESS[column.role][0]}"


def _accesses(accesses: Sequence[tuple[int, str]], columns: Sequence[Column]) -> list[str]:
    """Loads or stores. Entries move in vectors, but for a tensor's tail and a misaligned tensor.

    Only these lines differ between the two cases, so results do not depend on where a tensor lies.
    """
    lines, vectors, singly = [], [], []
    for index, line in accesses:
        _, within, mask = _ACCESS[columns[index].role]
        place = f"p{index}{within}"
        if columns[index].role == "entries":
            vectors.append(line.format(place=f"tl.multiple_of({place}, [1, {ALIGNMENT}])", mask=""))
            singly.append(line.format(place=place, mask=mask))
        else:
            lines.append(line.format(place=place, mask=mask))
    if vectors:
        lines += ["if whole:", *(f"    {line}" for line in vectors)]
        lines += ["else:", *(f"    {line}" for line in singly)]
    return lines
