"""Compiles one pass of a stretch to one kernel that serves every size and every setting.

The pass is traced once on symbolic sizes and handed to Inductor, torch.compile's backend. Going
there directly leaves no guards to check at each call, and so nothing that could recompile.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optzero.core.engine.program import Link, Tile
from optzero.core.engine.stage import each_operand
from optzero.core.errors import warn
from optzero.core.fields import Static
from optzero.core.node import Node, child_fields, label
from optzero.core.validation import annotations

Kernel = Callable[..., Sequence[Tensor]]

# Inductor plans threads and reductions for the size that it traced. A fixed one keeps results
# independent of which tensor came first.
_TRACED_SIZE = 2**20

compiled: dict[Hashable, Kernel | None] = {}
"""Every kernel of this process, or None where compiling failed."""

_broken_devices: set[str] = set()


@cache
def _arguments(node: type[Node]) -> tuple[str, ...]:
    return tuple(
        name
        for name, field in node.model_fields.items()
        if name not in child_fields(node)
        and not any(isinstance(item, Static) for item in annotations(field))
    )


def dynamic_fields(node: Node) -> dict[str, float]:
    """The fields that reach a kernel as arguments."""
    values = vars(node)
    return {name: values[name] for name in _arguments(type(node)) if type(values[name]) is float}


def constants(node: Node) -> Hashable:
    """All else about a node, which is compiled in."""
    skipped = {*dynamic_fields(node), *child_fields(type(node))}
    fields = [(name, value) for name, value in vars(node).items() if name not in skipped]
    return type(node), *((n, v if isinstance(v, Hashable) else repr(v)) for n, v in fields)


def numbers_of(nodes: Sequence[Node], coefficients: Sequence[Mapping[str, Any]]) -> list[float]:
    """A kernel's numeric arguments, in the order in which `_stand_in` takes them."""
    numbers: list[float] = []
    for node, own in zip(nodes, coefficients, strict=True):
        numbers += dynamic_fields(node).values()
        numbers += _leaves(own.values())
    return numbers


def tensors_of(tile: Tile) -> list[Tensor]:
    """A kernel's other arguments, likewise."""
    slots = _leaves(slot for own in tile.slots for slot in own.values())
    return [*slots, *tile.streams.values(), *tile.totals]


def kernel_for(links: Sequence[Link], tile: Tile, numbers: Tensor, last: bool) -> Kernel | None:
    """The kernel for this pass, or None, after one warning, if there cannot be one."""
    tensors = tensors_of(tile)
    key = (
        tuple(map(constants, tile.nodes)),
        _shape_of(links),
        tuple(tile.streams),
        tuple(tensor.dtype for tensor in tensors),
        (len(numbers), tile.dtype, last, numbers.device, torch.get_num_threads()),
    )
    if key not in compiled:
        compiled[key] = _compile(links, tile, [numbers, *tensors], last)
    return compiled[key]


def _compile(links: Sequence[Link], tile: Tile, inputs: list[Tensor], last: bool) -> Kernel | None:
    device = inputs[0].device.type
    if device in _broken_devices:
        return None
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    def one_pass(numbers: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        traced = _stand_in(tile, (numbers[i] for i in range(len(inputs[0]))), iter(tensors))
        with _TensorsAsNumbers(tile.dtype):
            if not last:
                return (traced.measure(links),)
            traced.finish(links)
            return ()

    flat = range(1, len(inputs) - len(tile.totals))
    samples = [
        tensor.new_empty(_TRACED_SIZE if index in flat and tensor.ndim else tensor.shape)
        for index, tensor in enumerate(inputs)
    ]
    try:
        graph = make_fx(one_pass, tracing_mode="symbolic")(*samples)
    except Exception as error:
        names = ", ".join(label(node) for node in tile.nodes)
        warn(
            f"[{names}] cannot be compiled, so it runs eagerly. Does `apply` read a tensor's "
            f"value, or branch on a float field that is not Static? {_gist(error)}"
        )
        return None
    fakes = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    # Without this option, Inductor would skip the rounding whose error `subtract` keeps.
    options = {"emulate_precision_casts": "rounding" in tile.streams}
    try:
        with tracing(TracingContext(fakes[0].fake_mode)):
            kernel: Kernel = inductor(graph, fakes, options)
    except Exception as error:
        if "compiler" in str(error).lower() or "triton" in type(error).__name__.lower():
            _broken_devices.add(device)
        warn(
            f"Compiling for {device} failed, so the optimizer runs eagerly. Install a C++ "
            f"compiler, or set `compile: false` to silence this. {_gist(error)}"
        )
        return None
    return kernel


def _stand_in(tile: Tile, numbers: Iterator[Tensor], tensors: Iterator[Tensor]) -> Tile:
    """The tile with the kernel's arguments in place of its own numbers and tensors."""

    def refill(values: Mapping[str, Any], source: Iterator[Tensor]) -> dict[str, Any]:
        return {
            name: tuple(next(source) for _ in value)
            if isinstance(value, Sequence)
            else next(source)
            for name, value in values.items()
        }

    nodes, coefficients = [], []
    for node, own in zip(tile.nodes, tile.coefficients, strict=True):
        nodes.append(node.model_copy(update=refill(dynamic_fields(node), numbers)))
        coefficients.append(refill(own, numbers))
    slots = [refill(own, tensors) for own in tile.slots]
    streams = refill(tile.streams, tensors)
    return Tile(nodes, coefficients, slots, streams, list(tensors), tile.dtype, narrow=True)


def _leaves(values: Iterable[Any]) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        if isinstance(value, tuple | list):
            leaves += value
        else:
            leaves.append(value)
    return leaves


def _shape_of(links: Sequence[Link]) -> Hashable:
    def operand(one: str | list[Link]) -> Hashable:
        return one if isinstance(one, str) else ("chain", _shape_of(one))

    return tuple(
        (link.index, *(each_operand(value, operand) for value in link.operands.values()))
        for link in links
    )


def _gist(error: Exception) -> str:
    return f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"


class _TensorsAsNumbers(TorchFunctionMode):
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
