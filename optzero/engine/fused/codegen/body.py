"""Translates the operations of a traced pass into lines, each of which computes one value.

A kernel works on rows of `BLOCK` entries, so a row is one block of 8-bit codes. Each value is a
single number, a number for each row, or one for each entry. Reshaping between the flat and the
blocked form therefore changes nothing.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from optzero.engine.fused.codegen.formulas import CONSTANTS, formula_of
from optzero.engine.state.codes import BLOCK
from optzero.engine.state.rounding import LOW_PRECISION

TRACED_SIZE = 2**20
"""The entries of a traced pass. A value's size shows whether it has a number for each of them."""

_LONGEST = 600  # In lines. A compiler's time grows faster than their number.
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {*LOW_PRECISION, torch.float32, torch.float64}
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isinf", "isnan", "signbit")
_ON_BITS = ("and", "or", "not")
_REDUCTIONS = {"sum": "add", "max": "maximum", "amax": "maximum", "amin": "minimum"}
_VIEWS = ("alias", "detach", "expand", "lift_fresh", "squeeze", "unsafe_view", "unsqueeze", "view")
_COPIES = ("clone", "copy", "lift_fresh_copy", "to_copy")
_FILLS = {"ones": 1} | dict.fromkeys(["zero", "zeros", "empty", "fill", "full", "scalar_tensor"], 0)


class Unsupported(Exception):
    """The fault lies with these nodes, so others may still compile."""


@dataclass
class Value:
    """A tensor of the trace. Its views share this object, and writing to it changes `name`."""

    name: str
    dtype: torch.dtype


class Fold(NamedTuple):
    """A reduction: of each row, or of all a program's entries as its part of a measure."""

    function: str
    neutral: str
    by_rows: bool


class Line(NamedTuple):
    """Gives a name to an expression; or with a `fold`, to the total of that expression."""

    name: str
    dtype: torch.dtype
    expression: str
    fold: Fold | None


class Language(ABC):
    """How a kernel's language writes what the formulas do not."""

    words: Mapping[str, str]
    """Its spelling of `where`, `abs` and `math`."""

    @abstractmethod
    def number(self, value: float, dtype: torch.dtype) -> str:
        """A constant, in a dtype that is no 16-bit float."""

    @abstractmethod
    def converted(self, expression: str, dtype: torch.dtype) -> str:
        """A value in another dtype. A 16-bit float comes from float32, and goes to it."""

    @abstractmethod
    def reinterpreted(self, expression: str, dtype: torch.dtype) -> str:
        """A value's bits, read as another dtype."""


class Body:
    """The lines that compute a traced pass, from the values of its arguments.

    An argument that is a short vector, such as the numbers, is a list of values. The lines may use
    `start` and `entry`, whose sum is an entry's place in its tensor.
    """

    def __init__(
        self, language: Language, graph: fx.Graph, arguments: Sequence[Value | list[Value]]
    ) -> None:
        self._language = language
        self.lines: list[Line] = []
        self.read: set[str] = set()
        """The names of the values that the lines use."""
        *nodes, output = graph.nodes
        self._values: dict[fx.Node, Any] = dict(zip(nodes, arguments, strict=False))
        for node in nodes[len(arguments) :]:
            if node.args[:1] == (nodes[0],):  # One of the numbers, which was put in after tracing.
                node.meta["val"] = nodes[0].meta["val"][0]
            if node.op == "get_attr":
                self._values[node] = self._constant(getattr(graph.owning_module, node.target))
            elif isinstance(node.meta.get("val"), torch.Tensor | tuple | list):  # Others are sizes.
                self._values[node] = self._translate(node)
        self.results: list[Value | list[Value]] = [self._values[n] for n in output.args[0]]

    def cast(self, value: Any, dtype: torch.dtype) -> str:
        """An expression for a value, or for a Python number, in a dtype."""
        if lacking := {dtype, getattr(value, "dtype", dtype)} - _DTYPES:
            raise Unsupported(f"There is no kernel for {lacking.pop()}.")
        if isinstance(value, int | float):
            wide = torch.float32 if dtype in LOW_PRECISION else dtype
            number = bool(value) if dtype is torch.bool else value
            value = Value(self._language.number(number, wide), wide)
        if not isinstance(value, Value):
            raise Unsupported("In a kernel, `apply` can use neither a tensor's size nor a stack.")
        self.read.add(value.name)
        name, ends = value.name, (value.dtype, dtype)
        if value.dtype is dtype:
            return name
        if torch.float32 not in ends and any(end in LOW_PRECISION for end in ends):
            name = self._language.converted(name, torch.float32)
        return f"({name} != 0)" if dtype is torch.bool else self._language.converted(name, dtype)

    def _assigned(self, expression: str, dtype: torch.dtype, fold: Fold | None = None) -> Value:
        if len(self.lines) == _LONGEST:
            raise Unsupported(f"It has over {_LONGEST} operations, which take too long to compile.")
        self.lines.append(Line(f"v{len(self.lines)}", dtype, expression, fold))
        return Value(self.lines[-1].name, dtype)

    def _constant(self, tensor: torch.Tensor) -> Value:
        if tensor.numel() != 1:
            raise Unsupported("In a kernel, a constant tensor must be a single number.")
        return self._assigned(self.cast(tensor.item(), tensor.dtype), tensor.dtype)

    def _translate(self, node: fx.Node) -> Any:
        name, found = getattr(node.target, "__name__", "").partition(".")[0], None
        module: Any = node.graph.owning_module
        given = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
        if given and isinstance(node.meta["val"], torch.Tensor):
            named = {("self" if key == "input" else key): own for key, own in given.kwargs.items()}
            named.pop("out", None)
            found = self._operation(node, name.strip("_"), named)
        if found is None:
            raise Unsupported(f"There is no kernel for its operation {node.target}.")
        if "out" in node.kwargs or (name.endswith("_") and not name.startswith("__")):
            changed = self._values[cast(fx.Node, node.kwargs.get("out", node.args[0]))]
            changed.name = found.name
            return changed
        return found

    def _operation(self, node: fx.Node, name: str, named: dict[str, Any]) -> Any:
        """The result of an operation, or None if it has no translation."""
        result, dtype = node.meta["val"], node.meta["val"].dtype
        values: Any = fx.node.map_arg(named, self._values.get)
        own, language = values.get("self"), self._language
        if name == "select" and isinstance(own, list):
            return own[named["index"]]
        if name == "stack":
            return list(values["tensors"]) if _feeds(node, "output") else None
        if not _is_held(result):
            return None
        if name == "view" and "dtype" in named:
            return self._assigned(language.reinterpreted(self.cast(own, own.dtype), dtype), dtype)
        if name in _VIEWS or (name == "slice" and result.shape == _fake(named["self"]).shape):
            return own
        if name in _COPIES:
            return self._assigned(self.cast(values.get("src", own), dtype), dtype)
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            stated = (values[key] for key in ("fill_value", "value", "s") if key in values)
            return self._assigned(self.cast(next(stated, _FILLS[fill]), dtype), dtype)
        if name == "arange" and "start" not in named and int(result.numel()) == TRACED_SIZE:
            terms = (language.converted(term, dtype) for term in ("start", "entry"))
            return self._assigned(" + ".join(terms), dtype)
        if name in _REDUCTIONS and "other" not in named:
            return self._reduced(node, name, own, named)
        return self._computed(name, named, values, dtype)

    def _reduced(self, node: fx.Node, name: str, own: Value, named: dict[str, Any]) -> Value | None:
        """The total of each row; or that of the whole program, as its part of a measure."""
        source, dtype = _fake(named["self"]), node.meta["val"].dtype
        by_rows = source.ndim == 2 and named.get("dim") in ([1], [-1])
        if int(source.numel()) != TRACED_SIZE or not (by_rows or _feeds(node, "stack")):
            return None
        highest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
        neutral = {"sum": 0, "amin": highest}.get(name, -highest)
        fold = Fold(_REDUCTIONS[name], self.cast(neutral, dtype), by_rows)
        return self._assigned(self.cast(own, dtype), dtype, fold)

    def _computed(
        self, name: str, named: dict[str, Any], values: dict[str, Any], dtype: torch.dtype
    ) -> Value | None:
        """The result of one of the formulas, computed in the dtype that torch would use."""
        formula = formula_of(name, named)
        fields = set(re.findall(r"{(\w+)}", formula))
        used = [key for key in named if key in fields]
        missing = fields - {*used, *CONSTANTS, *self._language.words}
        options = named.keys() - {*used, "alpha", "exponent", "rounding_mode"}
        if not formula or missing or any(named[key] is not None for key in options):
            return None
        wide = dtype
        if name not in ("where", "masked_fill") and not name.startswith("logical"):
            fakes = [_fake(named[key]) for key in used if named[key] is not None]
            wide = reduce(
                torch.promote_types, map(partial(torch.result_type, fakes[0]), fakes), wide
            )
        wide = torch.float32 if wide in LOW_PRECISION else wide
        # In one bit, Triton's sums wrap around, and true is negative.
        wide = torch.int32 if wide is torch.bool and not name.endswith(_ON_BITS) else wide
        if fields & {"math", "inf"} and not wide.is_floating_point:
            return None
        if name == "nan_to_num":
            limits = {"nan": 0, "posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
            values = {**values, **{key: own for key, own in limits.items() if named[key] is None}}
        masks = ("condition", "mask")
        terms = {key: self.cast(values[key], torch.bool if key in masks else wide) for key in used}
        terms |= {key: self.cast(own, wide) for key, own in CONSTANTS.items() if key in fields}
        text = formula.format(**terms, **self._language.words)
        value = self._assigned(text, torch.bool if name in _TESTS else wide)
        return value if value.dtype is dtype else self._assigned(self.cast(value, dtype), dtype)


def _fake(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


def _feeds(node: fx.Node, name: str) -> bool:
    return all(user.name.startswith(name) for user in node.users)


def _is_held(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor has one of the shapes that a program holds."""
    rows, shape = TRACED_SIZE // BLOCK, tuple(map(int, tensor.shape))
    return shape in ((), (1,), (TRACED_SIZE,), (rows,), (rows, 1), (rows, BLOCK))
