"""Translates the operations of a traced pass into lines of Triton.

A program of the kernel holds `ROWS` rows of `BLOCK` entries, so a row is one block of 8-bit codes.
Each value is a single number, a number for each row, or one for each entry. Reshaping between the
flat and the blocked form therefore changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from optzero.engine.fused.kernels import TRACED_SIZE, Unsupported
from optzero.engine.state.codes import BLOCK
from optzero.engine.state.rounding import LOW_PRECISION

ROWS = 32

_UNARY = (
    "acos asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2 sin "
    "sinh tan tanh trunc"
)
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "mul": "*"}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_SIGNS |= {"left_shift": "<<", "right_shift": ">>"}

# By torch's name without `bitwise_` or `logical_`. Arguments have the names of torch's schema.
_FORMULAS = {
    **{name: f"libdevice.{name}({{self}})" for name in _UNARY.split()},
    **{name: f"libdevice.{name}({{self}}, {{other}})" for name in ("atan2", "copysign", "hypot")},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _SIGNS.items()},
    "abs": "tl.abs({self})",
    "add": "{self} + {alpha} * {other}",
    "addcdiv": "{self} + {value} * divide({tensor1}, {tensor2})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "clamp_max": "minimum({self}, {max})",
    "clamp_min": "maximum({self}, {min})",
    "div": "divide({self}, {other})",
    "fmax": "tl.where(({self} > {other}) | ({other} != {other}), {self}, {other})",
    "fmin": "tl.where(({self} < {other}) | ({other} != {other}), {self}, {other})",
    "isinf": "tl.abs({self}) == float('inf')",
    "isnan": "{self} != {self}",
    "lerp": "tl.where(tl.abs({weight}) < 0.5, {self} + {weight} * ({end} - {self}), "
    "{end} - ({end} - {self}) * (1 - {weight}))",
    "masked_fill": "tl.where({mask}, {value}, {self})",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "nan_to_num": "tl.where({self} != {self}, {nan}, tl.where({self} == float('inf'), {posinf}, "
    "tl.where({self} == float('-inf'), {neginf}, {self})))",
    "neg": "{self} * -1",
    "not": "~{self}",
    "pow": "libdevice.pow({self}, {exponent})",
    "reciprocal": "divide({one}, {self})",
    "relu": "maximum({self}, {zero})",
    "round": "libdevice.rint({self})",
    "rsqrt": "divide({one}, root({self}))",
    "rsub": "{other} - {alpha} * {self}",
    "sgn": "tl.where({self} > 0, {one}, {zero}) - tl.where({self} < 0, {one}, {zero})",
    "sigmoid": "divide({one}, 1 + libdevice.exp({self} * -1))",
    "sign": "tl.where({self} > 0, {one}, {zero}) - tl.where({self} < 0, {one}, {zero})",
    "sqrt": "root({self})",
    "sub": "{self} - {alpha} * {other}",
    "where": "tl.where({condition}, {self}, {other})",
}
_POWERS = {1: "{self}", 2: "{self} * {self}", 3: "{self} * {self} * {self}", 0.5: "root({self})"}
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isinf", "isnan")
_ON_BITS = ("and", "or", "not")
_REDUCTIONS = {"sum": "add", "max": "maximum", "amax": "maximum", "amin": "minimum"}
_VIEWS = ("alias", "detach", "expand", "lift_fresh", "squeeze", "unsafe_view", "unsqueeze", "view")
_FILLS = {"ones": 1} | dict.fromkeys(["zero", "zeros", "empty", "fill", "full", "scalar_tensor"], 0)

# Triton's own `maximum` drops NaN, and in float32 its `/` and `sqrt` are approximate.
PRELUDE = """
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
def root(a):
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
"""


@dataclass
class Value:
    """A tensor of the trace. Its views share this object, and writing to it changes `name`."""

    name: str
    dtype: torch.dtype


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype is torch.bool else str(dtype).replace("torch.", "tl.")


class Body:
    """The lines that compute a traced pass, from the values of its arguments.

    An argument that is a short vector, such as the numbers, is a list of values. The lines may use
    `start` and `entry`, whose sum is an entry's place in its tensor, and the mask `inside`.
    """

    def __init__(self, graph: fx.Graph, arguments: Sequence[Value | list[Value]]) -> None:
        self.lines: list[str] = []
        self.read: set[str] = set()
        """The names of the values that the lines use."""
        *nodes, output = graph.nodes
        self._values: dict[fx.Node, Any] = dict(zip(nodes, arguments, strict=False))
        for node in nodes[len(arguments) :]:
            if node.args[:1] == (nodes[0],):  # One of the numbers, which was put in after tracing.
                node.meta["val"] = nodes[0].meta["val"][0]
            if isinstance(node.meta.get("val"), torch.Tensor | tuple | list):  # Others are sizes.
                self._values[node] = self._translate(node)
        self.results: list[Value | list[Value]] = [self._values[n] for n in output.args[0]]

    def cast(self, value: Any, dtype: torch.dtype) -> str:
        """An expression for a value, or for a Python number, in a dtype."""
        if isinstance(value, int | float):
            number = f"float('{value}')" if dtype.is_floating_point else int(value)
            wide = torch.float32 if dtype in LOW_PRECISION else dtype
            value = Value(f"tl.full((), {number}, {type_name(wide)})", wide)
        if not isinstance(value, Value):
            raise Unsupported("On a GPU, `apply` can use neither a tensor's size nor a stack.")
        self.read.add(value.name)
        name, short = value.name, value.dtype in LOW_PRECISION or dtype in LOW_PRECISION
        if value.dtype is dtype:
            return name
        name += ".to(tl.float32)" * short
        return f"({name} != 0)" if dtype is torch.bool else f"{name}.to({type_name(dtype)})"

    def _assigned(self, expression: str, dtype: torch.dtype) -> Value:
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return Value(f"v{len(self.lines) - 1}", dtype)

    def _translate(self, node: fx.Node) -> Any:
        name, found = getattr(node.target, "__name__", "").partition(".")[0], None
        module: Any = node.graph.owning_module
        given = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
        if given and isinstance(node.meta["val"], torch.Tensor):
            named = {("self" if key == "input" else key): own for key, own in given.kwargs.items()}
            found = self._operation(node, name.strip("_"), named)
        if found is None:
            raise Unsupported(f"There is no GPU kernel for its operation {node.target}.")
        if name.endswith("_") and not name.startswith("__"):  # In place.
            changed = self._values[node.all_input_nodes[0]]
            changed.name = found.name
            return changed
        return found

    def _operation(self, node: fx.Node, name: str, named: dict[str, Any]) -> Any:
        """The result of an operation, or None if it has no translation."""
        result, dtype = node.meta["val"], node.meta["val"].dtype
        values: Any = fx.node.map_arg(named, self._values.get)
        own, kind = values.get("self"), type_name(dtype)
        if name == "select" and isinstance(own, list):
            return own[named["index"]]
        if name == "stack":
            return list(values["tensors"]) if _feeds(node, "output") else None
        if not _is_held(result):
            return None
        if name == "view" and "dtype" in named:
            return self._assigned(f"{self.cast(own, own.dtype)}.to({kind}, bitcast=True)", dtype)
        if name in _VIEWS or (name == "slice" and result.shape == _fake(named["self"]).shape):
            return own
        if name in ("clone", "copy", "to_copy"):
            return self._assigned(self.cast(values.get("src", own), dtype), dtype)
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            stated = (values[key] for key in ("fill_value", "value", "s") if key in values)
            return self._assigned(self.cast(next(stated, _FILLS[fill]), dtype), dtype)
        if name == "arange" and "start" not in named and int(result.numel()) == TRACED_SIZE:
            return self._assigned(f"start.to({kind}) + entry.to({kind})", dtype)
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
        entries = f"tl.where(inside, {self.cast(own, dtype)}, {self.cast(neutral, dtype)})"
        rows = f"tl.reduce({entries}, 1, {_REDUCTIONS[name]})"
        total = f"{rows}[:, None]" if by_rows else f"tl.reduce({rows}, 0, {_REDUCTIONS[name]})"
        return self._assigned(total, dtype)

    def _computed(
        self, name: str, named: dict[str, Any], values: dict[str, Any], dtype: torch.dtype
    ) -> Value | None:
        """The result of one of the `_FORMULAS`, computed in the dtype that torch would use."""
        formula = _formula(name, named)
        used = [key for key in named if f"{{{key}}}" in formula]
        options = named.keys() - {*used, "alpha", "exponent"}
        if not formula or any(named[key] is not None for key in options):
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
        if "libdevice" in formula and not wide.is_floating_point:
            return None
        if name == "nan_to_num":
            limits = {"nan": 0, "posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
            values = {**values, **{key: own for key, own in limits.items() if named[key] is None}}
        masks = ("condition", "mask")
        terms = {key: self.cast(values[key], torch.bool if key in masks else wide) for key in used}
        text = formula.format(**terms, one=self.cast(1, wide), zero=self.cast(0, wide))
        value = self._assigned(text, torch.bool if name in _TESTS else wide)
        return value if value.dtype is dtype else self._assigned(self.cast(value, dtype), dtype)


def _formula(name: str, named: dict[str, Any]) -> str:
    """An operation's formula for these arguments, or an empty one."""
    formula = _FORMULAS.get(name.removeprefix("bitwise_").removeprefix("logical_"), "")
    if name == "pow" and isinstance(named["exponent"], int | float):
        return _POWERS.get(named["exponent"], formula)
    if name == "clamp" and None in (named["min"], named["max"]):
        return _FORMULAS["clamp_max" if named["min"] is None else "clamp_min"]
    return formula.replace("{alpha} * ", "") if named.get("alpha") == 1 else formula


def _fake(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


def _feeds(node: fx.Node, name: str) -> bool:
    return all(user.name.startswith(name) for user in node.users)


def _is_held(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor has one of the shapes that a program holds."""
    rows, shape = TRACED_SIZE // BLOCK, tuple(map(int, tensor.shape))
    return shape in ((), (1,), (TRACED_SIZE,), (rows,), (rows, 1), (rows, BLOCK))
