"""Compiles one pass of a stretch to one kernel that serves every size and every setting.

The pass is traced once on symbolic sizes and handed to Inductor, torch.compile's backend. Going
there directly leaves no guards to check at each call, and so nothing that could recompile.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.engine.numbers import TensorsAsNumbers, hoist_numbers, padded, pin_scalars
from optzero.core.engine.program import Link, Tile
from optzero.core.engine.stage import each_operand
from optzero.core.errors import warn
from optzero.core.fields import Static
from optzero.core.node import Node, child_fields, label
from optzero.core.validation import annotations


class Kernel(NamedTuple):
    prepare: Callable[[list[float]], list[float]]  # From the numbers to `run`'s first argument.
    run: Callable[..., Sequence[Tensor]]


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


def field_numbers(nodes: Sequence[Node]) -> list[float]:
    """A kernel's first numeric arguments, in the order in which `_stand_in` takes them."""
    return [value for node in nodes for value in dynamic_fields(node).values()]


def step_numbers(coefficients: Sequence[Mapping[str, Any]]) -> list[float]:
    """The others, which change from step to step."""
    return _leaves([value for own in coefficients for value in own.values()])


def tensors_of(
    slots: Sequence[Mapping[str, Any]], streams: Mapping[str, Tensor], totals: Sequence[Tensor]
) -> list[Tensor]:
    """A kernel's other arguments, likewise."""
    return [*_leaves([slot for own in slots for slot in own.values()]), *streams.values(), *totals]


def kernel_for(links: Sequence[Link], tile: Tile, last: bool) -> Kernel | None:
    """The kernel for this pass, or None, after one warning, if there cannot be one."""
    tensors = tensors_of(tile.slots, tile.streams, tile.totals)
    numbers = torch.tensor(
        padded(field_numbers(tile.nodes) + step_numbers(tile.coefficients)),
        dtype=torch.float64,
        device=tile.streams["update"].device,
    )
    key = (
        tuple(map(constants, tile.nodes)),
        _shape_of(links),
        (*map(tuple, tile.slots), tuple(tile.streams)),
        tuple((tensor.dtype, tensor.ndim) for tensor in tensors),
        (len(numbers), tile.dtype, last, tile.streams["update"].device, torch.get_num_threads()),
    )
    if key not in compiled:
        compiled[key] = _compile(links, tile, [numbers, *tensors], last)
    return compiled[key]


def _compile(links: Sequence[Link], tile: Tile, inputs: list[Tensor], last: bool) -> Kernel | None:
    device = tile.streams["update"].device.type
    if device in _broken_devices:
        return None
    from torch._functorch.config import patch
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    def one_pass(numbers: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        traced = _stand_in(tile, (numbers[i] for i in range(len(inputs[0]))), iter(tensors))
        with TensorsAsNumbers(tile.dtype):
            if not last:
                return (traced.measure(links),)
            traced.finish(links)
            return ()

    flat = tensors_of(tile.slots, tile.streams, [])
    samples = [
        inputs[0],
        *(tensor.new_empty([_TRACED_SIZE] * tensor.ndim) for tensor in flat),
        # A total has an entry for each quantity; in a bucket, perhaps for each element too.
        *(t.new_empty([len(t), _TRACED_SIZE][: t.ndim]) for t in tile.totals),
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
    prepare = hoist_numbers(graph)
    if device == "cpu":  # On a GPU it would cost a launch, and save nothing.
        pin_scalars(graph)
    samples[0] = inputs[0].new_tensor(prepare([1.0] * len(inputs[0])), dtype=tile.dtype)
    graph = make_fx(graph, tracing_mode="symbolic")(*samples)  # With the new first argument.
    fakes = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    # Older versions log a traceback when they try to key this cache by such a graph.
    cache = nullcontext() if torch.__version__ >= "2.13" else patch(enable_autograd_cache=False)
    # Without this option, Inductor would skip the rounding whose error `subtract` keeps.
    options = {"emulate_precision_casts": "rounding" in tile.streams, "size_asserts": False}
    try:
        with tracing(TracingContext(fakes[0].fake_mode)), cache, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch's notes on its own internals.
            return Kernel(prepare, inductor(graph, fakes, options))
    except Exception as error:
        if "compiler" in str(error).lower() or "triton" in type(error).__name__.lower():
            _broken_devices.add(device)
        warn(
            f"Compiling for {device} failed, so the optimizer runs eagerly. Install a C++ "
            f"compiler, or set `compile: false` to silence this. {_gist(error)}"
        )
        return None


def _stand_in(tile: Tile, numbers: Iterator[Tensor], tensors: Iterator[Tensor]) -> Tile:
    """The tile with the kernel's arguments in place of its own numbers and tensors."""

    def refill(values: Mapping[str, Any], source: Iterator[Tensor]) -> dict[str, Any]:
        return {
            name: tuple(next(source) for _ in value)
            if isinstance(value, Sequence)
            else next(source)
            for name, value in values.items()
        }

    nodes = [node.model_copy(update=refill(dynamic_fields(node), numbers)) for node in tile.nodes]
    coefficients = [refill(own, numbers) for own in tile.coefficients]
    slots = [refill(own, tensors) for own in tile.slots]
    streams = refill(tile.streams, tensors)
    return Tile(nodes, coefficients, slots, streams, list(tensors), tile.dtype, narrow=True)


def _leaves(values: Iterable[Any]) -> list[Any]:
    leaves: list[Any] = []
    for value in values:
        if isinstance(value, (tuple, list)):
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
