"""Writes the Triton kernel of a traced pass. Each program finds its tensor's row by bisection."""

from collections.abc import Sequence
from textwrap import indent

import torch

from optzero.engine.fused.codegen.body import Language, Line
from optzero.engine.fused.codegen.layout import HEAD, ROWS, SPAN, Column, Listing
from optzero.engine.state.codes import BLOCK

ALIGNMENT = 16
"""The bytes of the widest load."""

# Triton's own `maximum` drops NaN, and in float32 its `/` and `sqrt` are approximate.
_PRELUDE = """
@triton.jit
def add(a, b):
    return a + b

@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)

@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)

@triton.jit
def divide(a, b):
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b

@triton.jit
def sign(a):
    return (a > 0).to(a.dtype) - (a < 0).to(a.dtype)

@triton.jit
def root(a):
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
"""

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


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch.", "tl.")


class Triton(Language):
    words = {"where": "tl.where", "abs": "tl.abs", "math": "libdevice."}

    def number(self, value: float, dtype: torch.dtype) -> str:
        number = f"float('{float(value)}')" if dtype.is_floating_point else int(value)
        return f"tl.full((), {number}, {type_name(dtype)})"

    def converted(self, expression: str, dtype: torch.dtype) -> str:
        return f"{expression}.to({type_name(dtype)})"

    def reinterpreted(self, expression: str, dtype: torch.dtype) -> str:
        return f"{expression}.to({type_name(dtype)}, bitcast=True)"


def write(listing: Listing) -> str:
    """The text of a module with the kernel `optzero_pass`."""
    columns, numbers = listing.columns, f"tl.pointer_type({type_name(listing.dtype)})"
    loads = [(index, f"{name} = {_load(columns[index], at)}") for name, index, at in listing.loads]
    stores = [(index, _store(columns[index], name)) for index, name in listing.stores.items()]
    lines = [
        *(_address(index, columns[index]) for index in listing.accessed),
        f"numbers = (row + {HEAD + len(columns)}).to({numbers})",
        *(f"{name} = tl.load(numbers + {at})" for name, at in listing.numbers.items()),
        *_accesses(loads, columns),
        *map(_assignment, listing.lines),
        # The thread that stores an entry need not be the one that has loaded it.
        *["tl.debug_barrier()"] * listing.overwrites,
        *_accesses(stores, columns),
    ]
    body = indent("\n".join(lines), "    ")
    sizes = {"width": listing.width, "span": SPAN, "rows": ROWS, "block": BLOCK}
    return _PRELUDE + _KERNEL.format(body=body, **sizes)


def _assignment(line: Line) -> str:
    if line.fold is None:
        return f"{line.name} = {line.expression}"
    function, neutral, by_rows = line.fold
    rows = f"tl.reduce(tl.where(inside, {line.expression}, {neutral}), 1, {function})"
    return f"{line.name} = " + (
        f"{rows}[:, None]" if by_rows else f"tl.reduce({rows}, 0, {function})"
    )


def _load(column: Column, at: int) -> str:
    rest = f" + {at}" if column.role in ("scalar", "total") else "{mask}"
    return f"tl.load({{place}}{rest})" + " != 0" * (column.dtype is torch.bool)


def _store(column: Column, name: str) -> str:
    return f"tl.store({{place}}, {name}{'.to(tl.int8)' * (column.dtype is torch.bool)}{{mask}})"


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
