"""A pass as one kernel, which reaches any number of tensors through their addresses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optzero.engine.fused import kernels
from optzero.engine.fused.codegen.layout import HEAD, SPAN, Column, Grid, Launcher, Listing
from optzero.engine.fused.cpu import driver as cpu
from optzero.engine.fused.cpu.source import Cpp
from optzero.engine.fused.gpu import driver as gpu
from optzero.engine.fused.gpu.source import Triton
from optzero.engine.fused.kernels import Form, Prepare
from optzero.engine.fused.passes import Pass
from optzero.engine.lists import flattened
from optzero.engine.state.codes import BLOCK
from optzero.engine.torch_compat import copy_all
from optzero.linalg.memory import empty


class Picked(NamedTuple):
    """Some rows of a contiguous matrix, each of which counts as a tensor."""

    matrix: Tensor
    rows: np.ndarray


Argument = list[Tensor] | tuple[Tensor, ...] | Tensor | Picked
"""An argument of a pass, for all tensors: contiguous ones in a sequence, or along the first axis.
Those in a tuple stay where they are, so their addresses are read once."""

# With a tail; with no whole block of codes; and one that is then misaligned.
_TRIAL_SIZES = (SPAN + 3 * BLOCK + 5, 37, SPAN)
_PLAIN = {Tensor, torch.nn.Parameter}
_device = attrgetter("device")


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or gpu.serves(device)


def reaches(tensors: Sequence[Any], sizes: list[int], device: torch.device) -> bool:
    """Whether these are plain tensors of these sizes on a device. A kernel cannot check that.

    A subclass may wrap its values. Autograd keeps some zeros in no memory at all, and leaves some
    negations to be done when the values are read.
    """
    if not _PLAIN.issuperset(map(type, tensors)) or set(map(_device, tensors)) != {device}:
        return False
    stored = all(map(Tensor.data_ptr, compress(tensors, sizes))) or device.type == "meta"
    return (
        stored
        and not any(map(Tensor.is_neg, tensors))
        and list(map(Tensor.numel, tensors)) == sizes
    )


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled pass."""

    launcher: Launcher
    listing: Listing
    _prepare: Prepare

    def numbers(self, fields: list[float], coefficients: Sequence[Any]) -> list[float]:
        """What it takes for the nodes' `field_numbers` and a step's coefficients."""
        return self._prepare(fields + flattened(coefficients))


class Call:
    """A kernel with its table for the tensors of a grid.

    `places` says which row of numbers each tensor takes. By default each has its own.
    """

    def __init__(self, kernel: Kernel, grid: Grid, places: Sequence[int] | None = None) -> None:
        self.kernel, self._grid, listing = kernel, grid, kernel.listing
        self._places = slice(None) if places is None else np.array(places)
        table = np.zeros((len(grid.sizes), listing.width), dtype=np.int64)
        table[:, 0], table[:, 1] = grid.first, grid.sizes
        end = HEAD + len(listing.columns)
        self._addresses, self._staying = list(table.T[HEAD:end]), dict[int, Argument]()
        self._code = "d" if listing.dtype is torch.float64 else "f"
        self._numbers = table[:, end:].view(self._code)[:, : listing.count]
        self._launch = kernel.launcher(grid, table)

    def run(self, numbers: Sequence[list[float]], arguments: Sequence[Argument]) -> list[Tensor]:
        """Runs the pass on every tensor.

        For a measure it gives a vector for each quantity, with each program's part. For the call
        of an operand it gives one vector, with the entries of all tensors.
        """
        grid, listing, addresses = self._grid, self.kernel.listing, self._addresses
        for index, argument in enumerate(arguments):
            if argument is not self._staying.get(index):
                addresses[index][:] = _addresses(argument)
                self._staying[index] = argument if type(argument) is tuple else ()
        outputs = []
        for index in range(len(arguments), len(addresses)):
            role, dtype, _ = listing.columns[index]
            shares = grid.shares[role]
            outputs.append(empty((int(shares.sum()),), dtype, grid.device))
            offsets = (shares.cumsum() - shares) * dtype.itemsize
            addresses[index][:] = outputs[-1].data_ptr() + offsets
        # Unlike NumPy, `array` takes a number that is too large for float32 without a warning.
        rows = [array(self._code, own) for own in numbers]
        self._numbers[:] = rows[0] if len(rows) == 1 else np.array(rows)[self._places]
        self._launch()

        for index, new in zip(listing.replaced, outputs, strict=False):
            # Tensors may share a scalar, and one with no entries has no new value.
            each = zip(arguments[index], new.unbind(), grid.sizes, strict=True)
            if pairs := {id(old): (old, value) for old, value, size in each if size}:
                copy_all(*zip(*pairs.values(), strict=True))
        return outputs[len(listing.replaced) :]


def _addresses(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return list(map(Tensor.data_ptr, argument))
    whole, rows = argument if isinstance(argument, Picked) else (argument, np.arange(len(argument)))
    return whole.data_ptr() + whole.stride(0) * whole.itemsize * rows


def build(example: Pass, form: Form, last: bool) -> Kernel:
    """Compiles a pass, and compares the kernel with the eager path."""
    graph, prepare, count = kernels.traced(example, form, last)
    arguments = [
        Column(role, sample.dtype, len(sample) if role == "total" else 1)
        for role, sample in zip(form.roles, form.samples(0), strict=True)
    ]
    language, launcher = (
        (Triton(), gpu.launcher) if gpu.serves(form.device) else (Cpp(), cpu.launcher)
    )
    listing = Listing(language, graph.graph, arguments, form.dtype, count)
    kernel = Kernel(launcher(listing), listing, prepare)
    largest = any(node.target is torch.ops.aten.max.default for node in graph.graph.nodes)
    _compare(kernel, example, form, last, largest)
    return kernel


def _compare(kernel: Kernel, example: Pass, form: Form, last: bool, largest: bool) -> None:
    """Runs a kernel on several tensors at once, each with its own numbers, and each one eagerly."""
    before = [form.random(size) for size in _TRIAL_SIZES]
    after = [[tensor.clone() for tensor in own] for own in before]
    after[-1] = [own.new_empty(own.numel() + 1)[1:].view(own.shape).copy_(own) for own in after[-1]]
    passes = [_with_lr(example, 0.01 * place) for place, _ in enumerate(before, 1)]
    fields = kernels.field_numbers(example.nodes)
    numbers = [kernel.numbers(fields, own.coefficients) for own in passes]
    grid = Grid([len(own[form.roles.index("entries")]) for own in before], form.device)
    results = Call(kernel, grid).run(numbers, list(zip(*after, strict=True)))
    for place, one in enumerate(passes):
        result = None
        if results and len(results[0]) == grid.count:
            result = grid.measured(results, largest, tensorwise=True)[:, place]
        elif results:
            result = results[0].split(grid.sizes.tolist())[place]
        kernels.compare(one, last, before[place], after[place], result)


def _with_lr(example: Pass, lr: float) -> Pass:
    """The pass at a rate that moves the weights, as that of a warm-up's first step may not."""
    coefficients = [{**own, "lr": lr} if "lr" in own else own for own in example.coefficients]
    return replace(example, coefficients=coefficients)
