"""A pass as one Triton kernel, which reaches any number of tensors through their addresses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optzero.engine.devices import uploaded
from optzero.engine.fused import kernels
from optzero.engine.fused.gpu import driver, source
from optzero.engine.fused.gpu.source import ALIGNMENT, HEAD, SPAN, Column, Source
from optzero.engine.fused.kernels import Form, Prepare
from optzero.engine.fused.passes import Pass
from optzero.engine.lists import flattened
from optzero.engine.state.codes import BLOCK
from optzero.engine.torch_compat import copy_all

Argument = Sequence[Tensor] | Tensor
"""An argument of a pass, for all tensors: contiguous ones in a list, or along the first axis."""

# With a tail; with no whole block of codes; and one that is then misaligned.
_TRIAL_SIZES = (SPAN + 3 * BLOCK + 5, 37, SPAN)


class Grid:
    """The programs that work on tensors of some sizes."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.sizes = np.array(sizes, dtype=np.int64)
        self.programs = -(-self.sizes // SPAN)
        self.first = self.programs.cumsum() - self.programs
        self.count = int(self.programs.sum())
        each = np.ones_like(self.sizes)
        self.shares = {"scalar": each, "partial": self.programs, "entries": self.sizes}
        """For each role of an output, how many numbers each tensor has of it."""

    def measured(self, parts: Sequence[Tensor], largest: bool, tensorwise: bool) -> Tensor:
        """From each program's part of some quantities to their totals, or to each tensor's."""
        kind = "max" if largest else "sum"
        totals = [
            torch.segment_reduce(own, kind, lengths=self._lengths, unsafe=True)
            if tensorwise
            else getattr(own, kind)()
            for own in parts
        ]
        return totals[0][None] if len(totals) == 1 else torch.stack(totals)

    @cached_property
    def _lengths(self) -> Tensor:
        return uploaded(torch.from_numpy(self.programs), self.device)


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled pass."""

    _function: Any
    _source: Source
    _prepare: Prepare
    _form: Form

    def numbers(self, fields: list[float], coefficients: Sequence[Any]) -> Sequence[float]:
        """What it takes for the nodes' `field_numbers` and a step's coefficients."""
        code = "d" if self._form.dtype is torch.float64 else "f"
        return array(code, self._prepare(fields + flattened(coefficients)))

    def run(self, grid: Grid, numbers: np.ndarray, arguments: Sequence[Argument]) -> list[Tensor]:
        """Runs the pass on every tensor, given a row of `numbers` for each.

        For a measure it gives a vector for each quantity, with each program's part. For the call
        of an operand it gives one vector, with the entries of all tensors.
        """
        columns = self._source.columns
        table = np.zeros((len(grid.sizes), self._source.width), dtype=np.int64)
        addresses, rest = table[:, HEAD : HEAD + len(columns)], table[:, HEAD + len(columns) :]
        for index, argument in enumerate(arguments):
            addresses[:, index] = _addresses(argument)
        outputs = []
        for index, (role, dtype, _) in enumerate(columns[len(arguments) :], len(arguments)):
            shares = grid.shares[role]
            outputs.append(torch.empty(int(shares.sum()), dtype=dtype, device=grid.device))
            offsets = (shares.cumsum() - shares) * dtype.itemsize
            addresses[:, index] = outputs[-1].data_ptr() + offsets
        streamed = addresses[:, [column.role == "entries" for column in columns]]
        table[:, 0], table[:, 1], table[:, 2] = grid.first, grid.sizes, 1
        table[(streamed % ALIGNMENT).any(1), 2] = 0
        rest.view(numbers.dtype)[:, : numbers.shape[1]] = numbers
        driver.launch(self._function, grid.count, table, grid.device)

        for index, new in zip(self._source.replaced, outputs, strict=False):
            # Tensors may share a scalar, and one with no entries has no new value.
            each = zip(arguments[index], new.unbind(), grid.sizes, strict=True)
            if pairs := {id(old): (old, value) for old, value, size in each if size}:
                copy_all(*zip(*pairs.values(), strict=True))
        return outputs[len(self._source.replaced) :]


def _addresses(argument: Argument) -> Any:
    if isinstance(argument, Tensor):
        stride = argument.stride(0) * argument.itemsize
        return argument.data_ptr() + stride * np.arange(len(argument), dtype=np.int64)
    return list(map(Tensor.data_ptr, argument))


def build(example: Pass, form: Form, last: bool) -> Kernel:
    """Compiles a pass, and compares the kernel with the eager path."""
    graph, prepare, count = kernels.traced(example, form, last, torch.device("meta"))
    arguments = [
        Column(role, sample.dtype, len(sample) if role == "total" else 1)
        for role, sample in zip(form.roles, form.samples(0), strict=True)
    ]
    written = source.write(graph.graph, arguments, form.dtype, count)
    kernel = Kernel(driver.kernel_from(written.text, "optzero_pass"), written, prepare, form)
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
    numbers = np.array([kernel.numbers(fields, own.coefficients) for own in passes])
    grid = Grid([len(own[form.roles.index("entries")]) for own in before], form.device)
    results = kernel.run(grid, numbers, list(zip(*after, strict=True)))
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
