"""Runs the GPU's kernels on tensors of the CPU. It needs Triton, and no GPU.

Each launch goes through Triton as far as it would on an H100, down to a cubin. Triton's
interpreter then runs the same source.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from optzero.engine.fused import kernels
from optzero.engine.fused.gpu import driver

_H100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
_CHECKED: dict[Any, Any] = {}  # Kept apart from the process's kernels for the CPU.


class Launched(NamedTuple):
    """One launch of a kernel."""

    kernel: Any
    programs: int
    table: np.ndarray
    asm: Any
    """Its code at each stage, such as `ptx` and `cubin`, or None if it was not compiled."""


@contextmanager
def pretended(compiles: bool = True) -> Iterator[list[Launched]]:
    """A block in which `cpu` and `meta` count as GPUs. Gives a list that grows with each launch."""
    launches: list[Launched] = []
    launch, compiled, asm = driver.launch, JITFunction.run, {}

    def noted(kernel: Any, programs: int, table: np.ndarray, device: torch.device) -> None:
        launch(kernel, programs, table, device)
        launches.append(Launched(kernel, programs, table.copy(), asm.pop(id(kernel), None)))

    def run(kernel: Any, table: Tensor, count: int, grid: Any, **options: Any) -> None:
        if compiles:  # Told to warm up, Triton does all but the launch.
            made = compiled(kernel, table, count, grid=grid, **options | {"warmup": True})
            asm[id(kernel)] = made.asm
        if not table.is_meta:
            with np.errstate(all="ignore"), _interpreting(kernel):
                interpreter.InterpretedFunction(kernel.fn)[grid](table, count)

    with (
        patch.object(driver, "DEVICES", ("cpu", "meta")),
        patch.object(driver, "launch", noted),
        patch.object(kernels, "compiled", _CHECKED),
        patch.object(kernels, "_broken_devices", set()),
        patch.object(triton.runtime.driver, "_active", _H100),
        patch.object(JITFunction, "run", run),
    ):
        yield launches


class _Libdevice:
    """CUDA's library of functions, which the interpreter lacks, from torch."""

    def __getattr__(self, name: str) -> Any:
        def function(*arguments: Any) -> Any:
            own = getattr(torch, {"rint": "round"}.get(name, name))
            values = own(*(torch.tensor(argument.handle.data) for argument in arguments))
            widest = max(arguments, key=lambda argument: argument.handle.data.size)
            return tl.tensor(interpreter.TensorHandle(values.numpy(), widest.dtype), widest.type)

        return function


def _interpreting(kernel: Any) -> ExitStack:
    """Fills the interpreter's gaps: it truncates to bfloat16, and reduces one entry at a time."""

    def converted(values: np.ndarray, source: Any, target: Any, _: Any) -> np.ndarray:
        if target == tl.bfloat16:
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return torch.tensor(values).view(torch.bfloat16).float().numpy()

    def reduced(reduction: Any, inputs: Any) -> Any:
        [values] = inputs
        result = getattr(np, reduction.combine_fn.__name__).reduce(
            values.handle.data, reduction.axis
        )
        return reduction.to_tensor(result, values.dtype)

    scope, stack = kernel.fn.__globals__, ExitStack()
    functions = {name: own.fn for name, own in scope.items() if isinstance(own, JITFunction)}
    stack.enter_context(
        patch.dict(scope, vars(interpreter) | scope | functions, libdevice=_Libdevice())
    )
    stack.enter_context(patch.object(interpreter, "_convert_float", converted))
    stack.enter_context(patch.object(interpreter.ReduceOps, "apply_impl", reduced))
    return stack
