"""Writes the C++ kernel of a traced pass, as plain loops that the compiler runs in vectors.

Each line goes into the outermost loop that it can: that over programs, over a program's rows, or
over a row's entries. A line that needs the total of a row waits for a further such loop, and so
does one at the end of a long chain of steps.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.resources import files

import torch

from optzero.engine.fused.codegen.body import Language, Line
from optzero.engine.fused.codegen.formulas import BINARY, UNARY
from optzero.engine.fused.codegen.layout import HEAD, SPAN, Listing
from optzero.engine.state.codes import BLOCK

_KERNEL = """
extern "C" void optzero_pass(int64 program, int64 end, const int64* row) {{
  for (; program < end; ++program) {{
    while ((program - row[0]) * {span} >= row[1]) row += {width};
    const int64 piece = program - row[0], start = piece * {span};
    const int64 left = minimum<int64>(row[1] - start, {span});
{before}
    auto run = [&](int64 first, int64 count) __attribute__((always_inline)) {{
{rows}
    }};
    for (int64 first = 0; first + {block} <= left; first += {block}) run(first, {block});
    if (left % {block}) run(left - left % {block}, left % {block});
{after}
  }}
}}
"""
# Addresses are counted in 64 bits, and noise from `entry` in 32, which is quicker in vectors.
_LOOP = """{ int32 entry = first;
VECTORS for (int64 lane = 0; lane < count; ++lane, ++entry) {"""

# For each role of an address: what a program adds to it, and the index of a value from there.
_ACCESS = {
    "entries": ("start", "first + lane"),
    "scales": (f"start / {BLOCK}", f"first / {BLOCK}"),
    "scalar": ("0", "0"),
    "partial": ("piece", "0"),
}
_NO_VECTOR_FORM = ("ceil", "copysign", "floor", "fmod", "rint", "trunc")  # In glibc.
_CACHE_LINE = 64
_DEEPEST = 10  # A processor cannot overlap the turns of a loop whose steps make a longer chain.

# The places of lines, in their order. Odd ones from `_ROW` on are in the loop over rows, and each
# even one after them is a loop over entries.
_PROGRAM, _ROW, _ENTRY, _LAST = 0, 1, 2, 2**20
_NAME = re.compile(r"\b(?:v\d+|x\d+_\d+|entry)\b")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Cpp(Language):
    words = {"where": "where", "abs": "absolute", "math": "math_"}

    def number(self, value: float, dtype: torch.dtype) -> str:
        if not dtype.is_floating_point:
            return self.converted(str(int(value)), dtype)
        text = repr(float(value)).replace("inf", "__builtin_inf()")
        return self.converted(text.replace("nan", '__builtin_nan("")'), dtype)

    def converted(self, expression: str, dtype: torch.dtype) -> str:
        return f"to<{type_name(dtype)}>({expression})"

    def reinterpreted(self, expression: str, dtype: torch.dtype) -> str:
        return f"bits<{type_name(dtype)}>({expression})"


def write(listing: Listing) -> str:
    """The text of a file with the kernel `optzero_pass`."""
    loops, columns = _Loops(), listing.columns
    for index in listing.accessed:
        role, dtype, _ = columns[index]
        stored = "uint8" if dtype is torch.bool else type_name(dtype)  # No vector loads a bool.
        offset = _ACCESS[role][0] if role in _ACCESS else 0
        loops.put(_PROGRAM, f"auto p{index} = ({stored}*)row[{HEAD + index}] + {offset};")
        for at in range(0, BLOCK * dtype.itemsize, _CACHE_LINE) if role == "entries" else ():
            loops.put(_ROW, f"fetch_ahead(p{index} + first, {at});")
    numbers = f"(({type_name(listing.dtype)}*)(row + {HEAD + len(columns)}))"
    for name, at in listing.numbers.items():
        loops.add(Line(name, listing.dtype, f"{numbers}[{at}]", None))
    for name, index, at in listing.loads:
        role, dtype, _ = columns[index]
        place = _ACCESS[role][1] if role in _ACCESS else at
        earliest = {"scales": _ROW, "entries": _ENTRY}.get(role, _PROGRAM)
        loops.add(Line(name, dtype, f"p{index}[{place}]", None), earliest)
    for line in listing.lines:
        loops.add(line)
    last = loops.last_over_entries
    places = {"entries": last, "scales": last + 1, "scalar": _LAST, "partial": _LAST}
    for index, name in listing.stores.items():
        role = columns[index].role
        once = "if (piece == 0) " * (role == "scalar")
        loops.put(places[role], f"{once}p{index}[{_ACCESS[role][1]}] = {name};")
    sizes = {"width": listing.width, "span": SPAN, "block": BLOCK}
    return _prelude() + _KERNEL.format(**loops.texts(), **sizes)


def _prelude() -> str:
    lines = [files(__package__).joinpath("prelude.h").read_text()]
    for macro, names in {"UNARY": f"{UNARY} rint", "BINARY": f"{BINARY} pow"}.items():
        for name in names.split():
            lines.append(f"{macro}({name}, {'' if name in _NO_VECTOR_FORM else 'FOR_VECTORS'})")
    return "\n".join(lines)


class _Loops:
    """Statements, sorted into their places."""

    def __init__(self) -> None:
        self._statements: dict[int, list[str]] = defaultdict(list)
        self._places = {"entry": _ENTRY}
        self._types: dict[str, str] = {}
        self._depths: dict[str, int] = {}  # How many steps of its own loop lead to a value.
        self._kept: list[str] = []  # The values that a later loop reads.

    @property
    def last_over_entries(self) -> int:
        last = max(place for place in self._places.values() if place != _LAST)
        return last + last % 2

    def add(self, line: Line, earliest: int = _PROGRAM) -> None:
        """Computes a value as early as those that it uses are known."""
        name, kind, expression, fold = line.name, type_name(line.dtype), line.expression, line.fold
        names = _NAME.findall(expression)
        used = [self._places[own] for own in names]
        place = max([earliest, *used])
        if fold or any(map(_is_over_entries, used)):
            place = max(_ENTRY, place + place % 2)
            depths = (self._depths.get(own, 0) for own in names if self._places[own] == place)
            self._depths[name] = max(depths, default=0) + (expression not in names)
            if self._depths[name] > _DEEPEST:
                place, self._depths[name] = place + 2, 1
        if fold is None:
            self.put(place, f"const {kind} {name} = {expression};")
        elif fold.by_rows:
            self.put(place - 1, f"{kind} {name} = {fold.neutral};")
            self.put(place, f"{name} = {fold.function}({name}, {expression});")
            place += 1
        else:  # A total for each lane, so that the result is the same for any width of vectors.
            lanes = f"lanes_{name}"
            self.put(_PROGRAM, f"{kind} {lanes}[{BLOCK}];")
            self.put(_PROGRAM, f"for (auto& own : {lanes}) own = {fold.neutral};")
            self.put(place, f"{lanes}[lane] = {fold.function}({lanes}[lane], {expression});")
            for half in (BLOCK >> shift for shift in range(1, BLOCK.bit_length())):
                folded = f"{lanes}[at] = {fold.function}({lanes}[at], {lanes}[at + {half}]);"
                self.put(_LAST, f"for (int64 at = 0; at < {half}; ++at) {folded}")
            self.put(_LAST, f"const {kind} {name} = {lanes}[0];")
            place = _LAST
        self._places[name], self._types[name] = place, kind

    def put(self, place: int, statement: str) -> None:
        """Adds a statement. What it uses of an earlier loop over entries is kept in an array."""

        def reached(found: re.Match[str]) -> str:
            name = found[0]
            earlier = self._places.get(name, place)
            if name == "entry" or earlier == place or not _is_over_entries(earlier):
                return name
            if name not in self._kept:
                self._kept.append(name)
                self._statements[earlier].append(f"kept_{name}[lane] = {name};")
            return f"to<{self._types[name]}>(kept_{name}[lane])"

        self._statements[place].append(_NAME.sub(reached, statement))

    def texts(self) -> dict[str, str]:
        """The parts of the kernel's text."""
        parts: dict[str, Iterable[str]] = {
            "before": self._statements[_PROGRAM],
            "rows": self._rows(),
            "after": self._statements[_LAST],
        }
        return {name: "\n".join(lines) for name, lines in parts.items()}

    def _rows(self) -> Iterator[str]:
        for name in self._kept:  # No vector loads a bool.
            yield f"{self._types[name].replace('bool', 'int32')} kept_{name}[{BLOCK}];"
        for place in sorted(self._statements.keys() - {_PROGRAM, _LAST}):
            own = self._statements[place]
            yield from [_LOOP, *own, "}}"] if _is_over_entries(place) else own


def _is_over_entries(place: int) -> bool:
    return place % 2 == 0 and place not in (_PROGRAM, _LAST)
