"""Compiles one pass of a fused stage to one kernel, which serves every size and setting.

The pass is traced once on symbolic sizes and handed to Inductor, torch.compile's backend. Going
there directly leaves no guards to check at each call, and so nothing that could recompile.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, fx

from optzero.core.errors import CompileWarning, warn
from optzero.core.fields import Static
from optzero.core.node import Node, child_fields, label
from optzero.core.validation import annotations
from optzero.engine import torch_compat
from optzero.engine.fused.passes import FusedNode, Tile
from optzero.engine.fused.scalars import TensorsAsNumbers, hoist_numbers, padded, pin_scalars
from optzero.engine.stages.stage import each_operand
from optzero.engine.state.codes import BLOCK, SCALE


@dataclass(frozen=True, eq=False)
class Kernel:
    """`run(numbers, *tensors)`, for one tile or for a fixed number of them in turn."""

    prepare: Callable[[list[float]], list[float]]
    """From a tile's numbers to its part of `run`'s first argument."""
    run: Callable[..., Sequence[Tensor]]
    idle: Sequence[Sequence[Tensor]]
    """The tensors of some tiny tiles, which fill the places of a launch that has too few."""


@dataclass
class Arguments:
    """What `prepare` gave for this step."""

    values: list[float]
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def tensor(self) -> Tensor:
        return on_device(self.values, self.dtype, self.device)


def on_device(values: list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


# Inductor plans threads and reductions for the size that it traced. A fixed one keeps results
# independent of which tensor came first.
_TRACED_SIZE = 2**20
_TRIAL_SIZE = 1001  # Not a multiple of any vector width, so that a loop's tail runs too.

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
    """A node's float fields, which reach a kernel as arguments and so may change freely."""
    values = vars(node)
    return {name: values[name] for name in _arguments(type(node)) if type(values[name]) is float}


def constants(node: Node) -> Hashable:
    """A node's type and its other fields. A kernel is compiled for one value of these."""
    skipped = {*dynamic_fields(node), *child_fields(type(node))}
    fields = [(name, value) for name, value in vars(node).items() if name not in skipped]
    return type(node), *((n, v if isinstance(v, Hashable) else repr(v)) for n, v in fields)


def field_numbers(nodes: Sequence[Node]) -> list[float]:
    """The numeric arguments of a kernel that come from nodes' fields."""
    return [value for node in nodes for value in dynamic_fields(node).values()]


def step_numbers(coefficients: Sequence[Mapping[str, Any]]) -> list[float]:
    """The numeric arguments of a kernel that change at each step: `lr` and coefficients."""
    return _leaves([value for own in coefficients for value in own.values()])


def tensors_of(
    slots: Sequence[Mapping[str, Any]], streams: Mapping[str, Tensor], totals: Sequence[Tensor]
) -> list[Tensor]:
    """The tensor arguments of a kernel, in the order in which `_stand_in` takes them."""
    return [*_leaves([slot for own in slots for slot in own.values()]), *streams.values(), *totals]


def kernel_for(fused: Sequence[FusedNode], tile: Tile, last: bool, width: int) -> Kernel | None:
    """The kernel for this pass over `width` tiles. None, after one warning, if there is none."""
    tensors = tensors_of(tile.slots, tile.streams, tile.totals)
    numbers = len(padded(field_numbers(tile.nodes) + step_numbers(tile.coefficients)))
    key = (
        tuple(map(constants, tile.nodes)),
        _shape_of(fused),
        (*map(tuple, tile.slots), tuple(tile.streams)),
        tuple((tensor.dtype, tensor.ndim) for tensor in tensors),
        tuple(map(len, tile.totals)),
        (numbers, tile.dtype, last, width, tile.streams["update"].device, torch.get_num_threads()),
    )
    if key not in compiled:
        compiled[key] = _compile(fused, tile, numbers, last, width)
    return compiled[key]


def _compile(
    fused: Sequence[FusedNode], tile: Tile, numbers: int, last: bool, width: int
) -> Kernel | None:
    """Traces, compiles and tries out a pass that takes this many numbers. Warns if any fails."""
    update = tile.streams["update"]
    device = update.device.type
    if device in _broken_devices:
        return None

    form = _Form(tile)

    def one_pass(packed: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        traced = _stand_in(tile, (packed[i] for i in range(numbers)), form.inside(tensors))
        with TensorsAsNumbers(tile.dtype):
            if not last:
                return (traced.measure(fused),)
            traced.finish(fused)
            return ()

    def samples(count: int, size: int, tiles: int = 1) -> list[Tensor]:
        # Tensors of one size would be traced as always having the same.
        each = (form.samples(size + BLOCK * index) for index in range(tiles))
        tensors = form.outside([tensor for own in each for tensor in own])
        return [update.new_ones(count * tiles, dtype=tile.dtype), *tensors]

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch's notes on its own internals.
            graph = _traced(one_pass, samples(numbers, _TRACED_SIZE))
            prepare = hoist_numbers(graph)
            if device == "cpu":  # On a GPU it would cost a launch, and save nothing.
                pin_scalars(graph)
            count = len(prepare([1.0] * numbers))
            whole = graph if width == 1 else partial(_each_tile, graph, count, width)
            traced = torch_compat.trace(lambda *a: whole(*a), samples(count, _TRACED_SIZE, width))
            run = torch_compat.compile_graph(traced, form.narrow, side_by_side=width > 1)
            # A kernel that fails now has touched no real state.
            run(*samples(count, _TRIAL_SIZE, width))
        idle = [form.samples(2 * BLOCK) for _ in range(width - 1)]
        return Kernel(prepare, partial(_reshaping, form, run) if form.reshapes else run, idle)
    except _Untraceable as error:
        names = ", ".join(label(node) for node in tile.nodes)
        message = (
            f"[{names}] cannot be compiled, so it runs eagerly. Does `apply` read a tensor's "
            f"value, or branch on a float field that is not Static? {error}"
        )
    except Exception as error:
        _broken_devices.add(device)  # Each further try would take seconds, and warn again.
        message = (
            f"Compiling for {device} failed on torch {torch.__version__}, so the optimizer runs "
            "eagerly. Kernels need a C++ compiler, or Triton on a GPU. Set `compile: false` to "
            f"silence this. {_gist(error)}"
        )
    warn(message, CompileWarning)
    return None


class _Form:
    """The shapes of a tile's tensors, and those in which a kernel takes them.

    Inductor takes a float64 with no axes for a Python number, so each scalar gets one axis. Beside
    codes, the last axis is cut into blocks, so that all sizes follow from the number of scales.
    """

    def __init__(self, tile: Tile) -> None:
        named = [*(item for own in tile.slots for item in own.items()), *tile.streams.items()]
        self._roles: list[str] = []
        self._like: list[tuple[tuple[int, ...], torch.dtype]] = []  # Leading axes, and dtype.
        for name, value in named:
            for tensor in _leaves([value]):
                role = "scales" if name.endswith(SCALE) else "entries"
                self._roles.append(role if tensor.ndim else "scalar")
                self._like.append(((), tensor.dtype))
        for total in tile.totals:  # An entry for each quantity; in a bucket, perhaps each element.
            self._roles.append("entries" if total.ndim == 2 else "total")
            self._like.append(((len(total),), total.dtype))
        self._device = tile.streams["update"].device
        self._coded = "scales" in self._roles
        self.reshapes = self._coded or "scalar" in self._roles
        self.narrow = any(dtype.itemsize < 4 and dtype != torch.bool for _, dtype in self._like)

    def samples(self, size: int) -> list[Tensor]:
        size -= size % BLOCK if self._coded else 0
        ends = {"entries": (size,), "scales": (size // BLOCK,), "scalar": (), "total": ()}
        return [
            torch.ones((*front, *ends[role]), dtype=dtype, device=self._device)
            for role, (front, dtype) in zip(self._roles, self._like, strict=True)
        ]

    def outside(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors of one or more tiles, as the kernel takes them."""
        return [
            tensor[None]
            if role == "scalar"
            else tensor.unflatten(-1, (-1, BLOCK))
            if role == "entries" and self._coded
            else tensor
            for tensor, role in zip(tensors, cycle(self._roles), strict=False)
        ]

    def inside(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """Undoes `outside`."""
        for tensor, role in zip(tensors, self._roles, strict=True):
            flattens = role == "entries" and self._coded
            yield tensor[0] if role == "scalar" else tensor.flatten(-2) if flattens else tensor


def _reshaping(
    form: _Form, run: Callable[..., Sequence[Tensor]], numbers: Tensor, *tensors: Tensor
) -> Sequence[Tensor]:
    return run(numbers, *form.outside(tensors))


def _each_tile(
    one: fx.GraphModule, count: int, width: int, numbers: Tensor, *tensors: Tensor
) -> list[Tensor]:
    size = len(tensors) // width
    return [
        result
        for i in range(width)
        for result in one(numbers[i * count : (i + 1) * count], *tensors[i * size : (i + 1) * size])
    ]


class _Untraceable(Exception):
    """The fault lies with these nodes, so others may still compile."""


def _traced(one_pass: Callable[..., Any], samples: Sequence[Tensor]) -> fx.GraphModule:
    torch_compat.trace(lambda x: -x, samples[:1])  # If this fails too, the nodes are not to blame.
    try:
        return torch_compat.trace(one_pass, samples)
    except Exception as error:
        raise _Untraceable(_gist(error)) from error


def _stand_in(tile: Tile, numbers: Iterator[Tensor], tensors: Iterator[Tensor]) -> Tile:
    """A tile like this one, but made of a kernel's symbolic arguments, for tracing."""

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


def _shape_of(fused: Sequence[FusedNode]) -> Hashable:
    """How the fused nodes nest, as a key for the cache of kernels."""

    def operand(one: str | list[FusedNode]) -> Hashable:
        return one if isinstance(one, str) else ("chain", _shape_of(one))

    return tuple(
        (entry.index, *(each_operand(value, operand) for value in entry.operands.values()))
        for entry in fused
    )


def _gist(error: Exception) -> str:
    return f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
