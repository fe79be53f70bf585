"""How Python numbers get into a kernel without being compiled in."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode


class TensorsAsNumbers(TorchFunctionMode):
    """Lets a kernel's arguments stand where torch takes only Python numbers."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if any(isinstance(arg, Tensor) and arg.ndim for arg in args):
            # Arithmetic among numbers stays in float64, as on the host, until it meets the data.
            args = [self._narrowed(arg) for arg in args]
            kwargs = {name: self._narrowed(value) for name, value in kwargs.items()}
        name = getattr(func, "__name__", "").rstrip("_")
        if name in ("add", "sub") and isinstance(kwargs.get("alpha"), Tensor):
            args[1] = args[1] * kwargs.pop("alpha")
        elif name in ("addcmul", "addcdiv") and isinstance(kwargs.get("value"), Tensor):
            args[1] = args[1] * kwargs.pop("value")
        elif name == "lerp" and isinstance(args[-1], Tensor) and not args[-1].ndim:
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


def hoist_numbers(traced: fx.GraphModule, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Takes the arithmetic among numbers, such as `1 - beta`, out of a traced pass.

    The kernel would repeat it for every element. The pass's first argument becomes a vector of
    the results in `dtype`, and the function returned computes that from the numbers.
    """
    numbers = next(iter(traced.graph.nodes))
    host = fx.Graph()
    copies = {numbers: host.placeholder("numbers")}
    for node in traced.graph.nodes:
        sources, value = node.all_input_nodes, node.meta.get("val")
        is_number = isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        if is_number and sources and all(source in copies for source in sources):
            copies[node] = host.node_copy(node, copies.__getitem__)
            if "device" in node.kwargs:
                copies[node].update_kwarg("device", torch.device("cpu"))
    used = [n for n in copies if n is not numbers and any(user not in copies for user in n.users)]
    host.output(tuple(copies[node] for node in used))
    for index, node in enumerate(used):
        with traced.graph.inserting_after(node):
            result = traced.graph.call_function(torch.ops.aten.select.int, (numbers, 0, index))
        node.replace_all_uses_with(result)
    for node in reversed([node for node in copies if node is not numbers]):
        traced.graph.erase_node(node)
    traced.recompile()
    compute = fx.GraphModule(torch.nn.Module(), host).forward

    def prepare(values: Tensor) -> Tensor:
        # Padded, since a tensor with fewer than two entries is traced as a special case.
        return torch.stack([*compute(values), values[-1], values[-1]]).to(dtype)

    return prepare
