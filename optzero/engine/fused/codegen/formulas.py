"""Torch's elementwise operations, as expressions that are valid in C++ and in Triton.

A formula's fields are the operation's arguments, by their names in torch's schema, the `CONSTANTS`,
and three words that each language spells its own way: `where`, `abs`, and `math` for its library.
Each language also defines `add`, `maximum`, `minimum`, `divide`, `root` and `sign`.
"""

import math
from collections.abc import Mapping
from typing import Any

UNARY = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log log10 log1p "
    "log2 sin sinh tan tanh trunc"
)
BINARY = "atan2 copysign fmod hypot"
CONSTANTS = {"zero": 0, "half": 0.5, "one": 1, "inf": math.inf, "all_bits": -1}

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "mul": "*"}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_SIGNS |= {"left_shift": "<<", "right_shift": ">>"}
_REST = "{math}fmod({self}, {other})"
_OVERSHOT = f"{_REST} * sign({{other}}) < 0"  # Whether a quotient cut towards zero is too large.

# By torch's name without `bitwise_` or `logical_`.
FORMULAS = {
    **{name: f"{{math}}{name}({{self}})" for name in UNARY.split()},
    **{name: f"{{math}}{name}({{self}}, {{other}})" for name in BINARY.split()},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _SIGNS.items()},
    "abs": "{abs}({self})",
    "add": "{self} + {alpha} * {other}",
    "addcdiv": "{self} + {value} * divide({tensor1}, {tensor2})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "clamp": "minimum(maximum({self}, {min}), {max})",
    "clamp_max": "minimum({self}, {max})",
    "clamp_min": "maximum({self}, {min})",
    "div": "divide({self}, {other})",
    "floor_divide": "{where}({other} == 0, divide({self}, {other}), {math}rint(divide({self} - "
    f"{_REST}, {{other}})) - {{where}}({_OVERSHOT}, {{one}}, {{zero}}))",
    "fmax": "{where}(({self} > {other}) | ({other} != {other}), {self}, {other})",
    "fmin": "{where}(({self} < {other}) | ({other} != {other}), {self}, {other})",
    "isinf": "{abs}({self}) == {inf}",
    "isnan": "{self} != {self}",
    "lerp": "{where}({abs}({weight}) < {half}, {self} + {weight} * ({end} - {self}), "
    "{end} - ({end} - {self}) * ({one} - {weight}))",
    "masked_fill": "{where}({mask}, {value}, {self})",
    "maximum": "maximum({self}, {other})",
    "minimum": "minimum({self}, {other})",
    "nan_to_num": "{where}({self} != {self}, {nan}, {where}({self} == {inf}, {posinf}, "
    "{where}({self} == -{inf}, {neginf}, {self})))",
    "neg": "{self} * -1",
    "not": "{self} ^ {all_bits}",
    "pow": "{math}pow({self}, {exponent})",
    "reciprocal": "divide({one}, {self})",
    "relu": "maximum({self}, {zero})",
    "remainder": f"{_REST} + {{where}}({_OVERSHOT}, {{other}}, {{zero}})",
    "round": "{math}rint({self})",
    "rsqrt": "divide({one}, root({self}))",
    "rsub": "{other} - {alpha} * {self}",
    "sgn": "sign({self})",
    "sigmoid": "divide({one}, {one} + {math}exp({self} * -1))",
    "sign": "sign({self})",
    "signbit": "{math}copysign({one}, {self}) < 0",
    "sqrt": "root({self})",
    "sub": "{self} - {alpha} * {other}",
    "where": "{where}({condition}, {self}, {other})",
}
_POWERS = {
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "root({self})",
    -0.5: FORMULAS["rsqrt"],
    -1: FORMULAS["reciprocal"],
}


def has_formula(operation: Any) -> bool:
    name = operation.__name__.partition(".")[0].strip("_")
    return _short(name) in FORMULAS or name in ("clone", "copy", "fill")


def _short(name: str) -> str:
    return name.removeprefix("bitwise_").removeprefix("logical_")


def formula_of(name: str, arguments: Mapping[str, Any]) -> str:
    """An operation's formula for these arguments, or an empty one."""
    formula = FORMULAS.get(_short(name), "")
    if name == "pow" and isinstance(arguments.get("exponent"), int | float):
        return _POWERS.get(arguments["exponent"], formula)
    if mode := arguments.get("rounding_mode"):
        return FORMULAS["floor_divide"] if mode == "floor" else f"{{math}}trunc({formula})"
    if name == "clamp" and None in (arguments["min"], arguments["max"]):
        return FORMULAS["clamp_max" if arguments["min"] is None else "clamp_min"]
    return formula.replace("{alpha} * ", "") if arguments.get("alpha", 1) == 1 else formula
