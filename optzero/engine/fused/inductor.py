"""Hands a traced pass to Inductor, torch.compile's backend, which makes one kernel of it.

Going there directly leaves no guards to check at each call, and so nothing that could recompile.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optzero.engine import torch_compat
from optzero.engine.fused import kernels
from optzero.engine.fused.kernels import TRACED_SIZE, Form, Prepare
from optzero.engine.fused.passes import Pass
from optzero.engine.fused.scalars import pin_scalars
from optzero.engine.lists import flattened

_TRIAL_SIZE = 1001  # Not a multiple of any vector width, so that a loop's tail runs too.


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled pass."""

    _compiled: Callable[[list[Tensor]], Sequence[Tensor]]
    _prepare: Prepare
    _form: Form
    _reshapes: bool

    def arguments(self, fields: list[float], coefficients: Sequence[Mapping[str, Any]]) -> Tensor:
        """The tensor in which it takes the nodes' `field_numbers` and a step's coefficients."""
        dtype, numbers = self._form.dtype, self._prepare(fields + flattened(coefficients))
        host = torch.frombuffer(array("d" if dtype is torch.float64 else "f", numbers), dtype=dtype)
        return host if self._form.on_cpu else host.to(self._form.device, non_blocking=True)

    def run(self, tensors: list[Tensor]) -> Tensor | None:
        """Takes `arguments`, and a tile's slots, streams and totals. Gives a measure's result."""
        if self._reshapes:
            tensors[1:] = self._form.outside(tensors[1:])
        results = self._compiled(tensors)
        return results[0] if results else None


def build(example: Pass, form: Form, last: bool) -> Kernel:
    """Compiles a pass, and compares the kernel with the eager path."""
    graph, prepare, count = kernels.traced(example, form, last, form.device)
    if form.on_cpu:  # On a GPU it would cost a launch, and save nothing.
        pin_scalars(graph)
    # Where Inductor allows it, the kernel gives scalars their axis itself, which costs nothing.
    reshapes = "scales" in form.roles or any(t.dtype is torch.float64 for t in form.samples(0))
    before_call, inside_call = (form.outside, list) if reshapes else (list, form.outside)
    numbers = torch.ones(count, dtype=form.dtype, device=form.device)
    large, small = ([numbers, *before_call(form.samples(n))] for n in (TRACED_SIZE, _TRIAL_SIZE))
    traced = torch_compat.trace(lambda own, *tensors: graph(own, *inside_call(tensors)), large)
    compiled = torch_compat.compile_graph(traced, form.narrow, small)
    kernel = Kernel(compiled, prepare, form, reshapes and form.reshapes)

    numbers = kernel.arguments(kernels.field_numbers(example.nodes), example.coefficients)
    before, after = form.random(_TRIAL_SIZE), form.random(_TRIAL_SIZE)
    kernels.compare(example, last, before, after, kernel.run([numbers, *after]))
    return kernel
