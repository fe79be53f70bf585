"""The table of functions that a config may name. A config never imports or evaluates anything."""

from collections.abc import Callable
from typing import Any

import torch

from optzero.core.errors import suggest
from optzero.core.names import functions, nodes

_PURE = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
log log10 log1p log2 neg negative reciprocal relu round rsqrt sigmoid sign sin sinc sinh sqrt
square tan tanh trunc"""

ELEMENTWISE = tuple(_PURE.split())
"""The names that come with optzero. Each maps every entry of a tensor on its own."""

functions.update({name: getattr(torch, name) for name in ELEMENTWISE})


def as_function(value: object) -> Callable[..., Any]:
    """A callable as it is, or the registered function of that name (`tanh` or `torch.tanh`)."""
    if callable(value):
        return value
    name = str(value)
    if name.removeprefix("torch.") not in functions:
        nodes.load_plugins()
    found = functions.get(name) or functions.get(name.removeprefix("torch."))
    if found is None:
        raise ValueError(
            f"{value!r} is not a registered function.{suggest(name, functions)} "
            "Add your own with optzero.register(function)."
        )
    return found


def function_name(function: object) -> str | None:
    """The name under which a config can ask for a function, if it has one."""
    return next((name for name, known in functions.items() if known is function), None)
