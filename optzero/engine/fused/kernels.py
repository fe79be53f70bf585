"""What the kernels of all devices share: tracing a pass, the cache, and the check of a new kernel.

A pass is traced once, with its float fields and coefficients as arguments. So one kernel serves
every size, setting and step.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from optzero.core.errors import CompileWarning, warn
from optzero.core.fields import Static
from optzero.core.node import Node, child_fields, label
from optzero.core.validation import annotations
from optzero.engine import torch_compat
from optzero.engine.fused.codegen.body import TRACED_SIZE, Unsupported
from optzero.engine.fused.codegen.formulas import has_formula
from optzero.engine.fused.passes import FusedNode, Pass
from optzero.engine.fused.scalars import TensorsAsNumbers, hoist_numbers, padded
from optzero.engine.lists import each_operand, flattened
from optzero.engine.state.codes import BLOCK, SCALE, encoded, read

K = TypeVar("K")

Prepare = Callable[[list[float]], list[float]]
"""From the nodes' `field_numbers` and a step's coefficients to the numbers that a kernel takes."""

_TYPICAL = 0.01  # The size of the values on which a kernel is compared with the eager path.

compiled: dict[Hashable, Any] = {}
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


def kernel_for(example: Pass, last: bool, build: Callable[[Pass, "Form", bool], K]) -> K | None:
    """The kernel that `build` makes for passes like this one. None, after one warning, if it fails.

    `build` gets a pass on scratch tensors, and must `compare` its kernel with that.
    """
    tensors = [*flattened(example.slots), *example.streams.values(), *example.totals]
    key = (
        tuple(map(constants, example.nodes)),
        _shape_of(example.fused),
        (*map(tuple, example.slots), tuple(example.streams)),
        tuple((tensor.dtype, tensor.ndim) for tensor in tensors),
        tuple(map(len, example.totals)),
        (len(field_numbers(example.nodes)), len(flattened(example.coefficients))),
        (example.dtype, last, example.streams["update"].device),
    )

    def make() -> K:
        form = Form(example)
        # The compiler leaves garbage in cycles, which must not hold the optimizer's tensors.
        return build(refilled(example, iter(form.samples(2 * BLOCK))), form, last)

    return kernel_under(key, example.streams["update"].device.type, example.nodes, make)


def kernel_under(
    key: Hashable, device: str, nodes: Sequence[Node], make: Callable[[], K]
) -> K | None:
    """The kernel that `make` gives, once for each key. None, after one warning, if it raises."""
    if key not in compiled:
        compiled[key] = None if device in _broken_devices else _made(make, device, nodes)
    kernel: K | None = compiled[key]
    return kernel


def _made(make: Callable[[], K], device: str, nodes: Sequence[Node]) -> K | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch's notes on its own internals.
            return make()
    except Unsupported as error:
        names = ", ".join(map(label, nodes))
        message = f"[{names}] cannot be compiled, so it runs eagerly. {error}"
    except Exception as error:
        _broken_devices.add(device)  # Each further try would take seconds, and warn again.
        message = (
            f"Compiling for {device} failed on torch {torch.__version__}, so the optimizer runs "
            "eagerly. Kernels need GCC or Clang, and on a GPU Triton too. Set `compile: false` "
            f"to silence this. {_gist(error)}"
        )
    warn(message, CompileWarning)
    return None


def traced(example: Pass, form: "Form", last: bool) -> tuple[fx.GraphModule, Prepare, int]:
    """A pass as a graph, the function that gives its numbers, and how many those are.

    The graph takes `form.arguments`.
    """
    count = len(padded(field_numbers(example.nodes) + flattened(example.coefficients)))

    def one_pass(numbers: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        symbolic = _with_numbers(example, (numbers[i] for i in range(count)))
        run = refilled(symbolic, form.flat(tensors))
        with TensorsAsNumbers(form.dtype):
            if not last:
                return (run.measure(),)
            run.finish()
            return ()

    samples = form.arguments(count)
    torch_compat.trace(lambda x: -x, samples[:1])  # If this fails too, the nodes are not to blame.
    try:
        graph = torch_compat.trace(one_pass, samples, has_formula)
    except Exception as error:
        raise Unsupported(
            "Does `apply` read a tensor's value, or branch on a float field that is not Static? "
            + _gist(error)
        ) from error
    prepare = hoist_numbers(graph)
    return graph, prepare, len(prepare([1.0] * count))


def compare(
    example: Pass, last: bool, before: list[Tensor], after: list[Tensor], result: Tensor | None
) -> None:
    """Runs the eager path on the tensors `before`. Raises unless they become a kernel's `after`.

    Of a pass that is not the last, the kernel's `result` is compared too.
    """
    eager = refilled(example, iter(before))
    if last:
        eager.finish()
    pairs = list(zip(_values(refilled(example, iter(after))), _values(eager), strict=True))
    if not last and result is not None:
        pairs.append(((result, 0.0), (eager.measure(), 0.0)))
    for (found, _), (expected, share) in pairs if not after[0].is_meta else ():
        allowed = 0.0
        if expected.is_floating_point():
            largest = float(expected.nan_to_num(0, 0, 0).abs().max())
            allowed = max(1e-3, 2 * torch.finfo(expected.dtype).eps) * max(largest, _TYPICAL / 10)
        close = found.float().isclose(expected.float(), rtol=share, atol=allowed, equal_nan=True)
        # In a rare entry, a sign or a comparison may fall the other way.
        if (wrong := int((~close).sum())) > close.numel() // 300:
            raise ArithmeticError(f"{wrong} of {close.numel()} values differ from the eager path's")


def _values(run: Pass) -> Iterator[tuple[Tensor, float]]:
    """Each tensor's values, with the share by which they may be off: a code may be the next one."""
    for own in (*run.slots, run.streams):
        for name, value in own.items():
            tensors = flattened([{name: value}])
            if name + SCALE in own:
                scales = flattened([{name: own[name + SCALE]}])
                yield from ((read(*pair), 0.13) for pair in zip(tensors, scales, strict=True))
            elif not name.endswith(SCALE):
                yield from ((tensor, 0.0) for tensor in tensors)


class Form:
    """The shapes of a tile's tensors, and those in which they are traced.

    Beside codes, the last axis is cut into blocks, so that all sizes follow from the scales'.
    """

    def __init__(self, example: Pass) -> None:
        named = [*(item for own in example.slots for item in own.items()), *example.streams.items()]
        self.roles: list[str] = []
        self._like: list[tuple[tuple[int, ...], torch.dtype]] = []  # Leading axes, and dtype.
        self._signed: list[bool] = []
        for name, value in named:
            for tensor in flattened([{name: value}]):
                role = "scales" if name.endswith(SCALE) else "entries"
                self.roles.append(role if tensor.ndim else "scalar")
                self._like.append(((), tensor.dtype))
                self._signed.append(name in example.streams and bool(tensor.ndim))
        for total in example.totals:
            self.roles.append("total")
            self._like.append(((len(total),), total.dtype))
            self._signed.append(False)
        self.dtype, self.device = example.dtype, example.streams["update"].device
        self._coded = "scales" in self.roles
        self._blocked = [self._coded and role == "entries" for role in self.roles]

    def samples(self, size: int, device: torch.device | None = None) -> list[Tensor]:
        """Tensors for about this many entries. Codes fill whole blocks, or a part of one."""
        size -= size % BLOCK if self._coded and size > BLOCK else 0
        ends = {"entries": (size,), "scales": (math.ceil(size / BLOCK),), "scalar": (), "total": ()}
        return [
            torch.empty((*front, *ends[role]), dtype=dtype, device=device or self.device)
            for role, (front, dtype) in zip(self.roles, self._like, strict=True)
        ]

    def arguments(self, count: int) -> list[Tensor]:
        """Samples on which to trace a pass with `count` numbers."""
        numbers, cpu = torch.ones(count, dtype=self.dtype, device="cpu"), torch.device("cpu")
        pairs = zip(self.samples(TRACED_SIZE, cpu), self._blocked, strict=True)
        return [numbers, *(own.view(-1, BLOCK) if blocked else own for own, blocked in pairs)]

    def flat(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        """From the traced `arguments`, without the numbers, to a tile's tensors."""
        pairs = zip(tensors, self._blocked, strict=True)
        return (own.flatten() if blocked else own for own, blocked in pairs)

    def random(self, size: int) -> list[Tensor]:
        """Samples with values such as a step meets, the same at each call. State is positive."""
        generator, tensors = torch.Generator("cpu").manual_seed(0), self.samples(size)
        code, scale = encoded(torch.full((1,), _TYPICAL, device="cpu"), None)
        for tensor, role, signed in zip(tensors, self.roles, self._signed, strict=True):
            draws = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
            if tensor.is_floating_point():
                tensor.copy_(_TYPICAL * (2 * draws - 1 if signed else (1 + draws) / 2))
            else:
                tensor.copy_(scale[0] if role == "scales" else code[0] - 8 * draws)
        return tensors


def refilled(example: Pass, tensors: Iterator[Tensor]) -> Pass:
    """A pass like this one on other tensors, in the order of slots, streams and totals."""
    slots = [_refill(own, tensors) for own in example.slots]
    streams = _refill(example.streams, tensors)
    return replace(example, slots=slots, streams=streams, totals=list(tensors), narrow=True)


def _with_numbers(example: Pass, numbers: Iterator[Tensor]) -> Pass:
    """A pass like this one, whose float fields and coefficients are a kernel's arguments."""
    nodes = [n.model_copy(update=_refill(dynamic_fields(n), numbers)) for n in example.nodes]
    coefficients = [_refill(own, numbers) for own in example.coefficients]
    return replace(example, nodes=nodes, coefficients=coefficients)


def _refill(values: Mapping[str, Any], source: Iterator[Tensor]) -> dict[str, Any]:
    return {
        name: tuple(next(source) for _ in value) if isinstance(value, Sequence) else next(source)
        for name, value in values.items()
    }


def _shape_of(fused: Sequence[FusedNode]) -> Hashable:
    """How the fused nodes nest, as a key for the cache of kernels."""

    def operand(one: str | list[FusedNode]) -> Hashable:
        return one if isinstance(one, str) else ("chain", _shape_of(one))

    return tuple(
        (
            entry.index,
            entry.lands,
            *(each_operand(value, operand) for value in entry.operands.values()),
        )
        for entry in fused
    )


def _gist(error: Exception) -> str:
    return f"({type(error).__name__}: {str(error).strip().partition(chr(10))[0]})"
