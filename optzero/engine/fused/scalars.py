"""Gets Python numbers into a kernel as arguments, so that new values need no new kernel.

While a pass is traced, each number is a tensor with no axes.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode


class TensorsAsNumbers(TorchFunctionMode):
    """Rewrites calls such as `add(x, alpha=a)`, where torch takes no tensor for the number.

    `dtype` is that of a pass that is being traced. One that runs eagerly needs no more than this.
    """

    def __init__(self, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if self.dtype and any(isinstance(arg, Tensor) and arg.ndim for arg in args):
            # Totals and numbers take the dtype of the computation where they meet the data.
            args = [self._narrowed(arg) for arg in args]
            kwargs = {name: self._narrowed(value) for name, value in kwargs.items()}
        name = getattr(func, "__name__", "").rstrip("_")
        if name in ("add", "sub") and isinstance(kwargs.get("alpha"), Tensor):
            args[1] = args[1] * kwargs.pop("alpha")
        elif name in ("addcmul", "addcdiv") and isinstance(kwargs.get("value"), Tensor):
            args[1] = args[1] * kwargs.pop("value")
        elif self.dtype and name == "lerp" and isinstance(args[-1], Tensor) and not args[-1].ndim:
            # torch's own formula picks the nearer end, which costs a blend for each element.
            blend = args[0] + (args[1] - args[0]) * args[2]
            return args[0].copy_(blend) if func.__name__.endswith("_") else blend
        elif name == "full_like" and isinstance(args[1], Tensor):
            return torch.zeros_like(args[0]) + args[1]
        elif name == "masked_fill" and isinstance(args[2], Tensor):
            filled = torch.where(args[1], args[2], args[0])
            return args[0].copy_(filled) if func.__name__.endswith("_") else filled
        elif name in ("clamp", "clip"):
            bounds = dict(zip(("min", "max"), args[1:], strict=False)) | kwargs
            if any(isinstance(bound, Tensor) for bound in bounds.values()):
                args = args[:1]
                kwargs = {
                    side: args[0].new_full((), bound) if isinstance(bound, int | float) else bound
                    for side, bound in bounds.items()
                }
        return func(*args, **kwargs)

    def _narrowed(self, value: Any) -> Any:
        is_number = isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        return value.to(self.dtype) if is_number else value


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _reciprocal(a: float) -> float:
    return _divide(1, a)


def _subtract_from(a: float, b: float) -> float:
    return b - a


_aten = torch.ops.aten
_ON_HOST: dict[Any, Callable[..., float]] = {
    _aten.select.int: operator.getitem,
    _aten._to_copy.default: operator.pos,
    _aten.neg.default: operator.neg,
    _aten.add.Tensor: operator.add,
    _aten.sub.Tensor: operator.sub,
    _aten.rsub.Scalar: _subtract_from,
    _aten.mul.Tensor: operator.mul,
    _aten.div.Tensor: _divide,
    _aten.reciprocal.default: _reciprocal,
}


def hoist_numbers(traced: fx.GraphModule) -> Callable[[list[float]], list[float]]:
    """Takes the arithmetic among numbers, such as `1 - beta`, out of a traced pass.

    The kernel would repeat it for every entry. The pass's first argument becomes a vector of
    the results, which the function returned computes from the numbers.
    """
    numbers, python = next(iter(traced.graph.nodes)), fx.Graph()
    hoisted = {numbers: python.placeholder("numbers")}
    for node in traced.graph.nodes:
        plain = node.target in _ON_HOST and "alpha" not in node.kwargs
        on_numbers = plain and all(source in hoisted for source in node.all_input_nodes)
        if on_numbers and node.meta["val"].is_floating_point():
            arguments = tuple(fx.map_arg(node.args, hoisted.__getitem__))
            if node.target is _aten.select.int:  # It names an axis as well as an index.
                arguments = arguments[::2]
            hoisted[node] = python.call_function(_ON_HOST[node.target], arguments)

    computed = list(hoisted)[1:]
    used = [node for node in computed if any(user not in hoisted for user in node.users)]
    python.output(padded([hoisted[node] for node in used]))
    for index, node in enumerate(used):
        with traced.graph.inserting_after(node):
            result = traced.graph.call_function(_aten.select.int, (numbers, 0, index))
        node.replace_all_uses_with(result)
    for node in reversed(computed):
        traced.graph.erase_node(node)
    traced.recompile()
    return fx.GraphModule({}, python).forward


def padded(numbers: list[Any]) -> list[Any]:
    """Lengthens a list of numbers: torch traces tensors of 0 or 1 entries as special cases."""
    return [*numbers, 0.0, 0.0]
