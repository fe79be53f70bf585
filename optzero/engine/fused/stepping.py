"""Takes steps off copies of the weights, for a trial point, and leaves the state as it is."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from optzero.engine.fused import kernels
from optzero.engine.fused.codegen.layout import Grid
from optzero.engine.fused.compiled import Call, build, has_kernels, reaches
from optzero.engine.fused.passes import Pass
from optzero.engine.lists import copies, grouped
from optzero.engine.state.rounding import ROUNDING, Rounding, subtract


class Step(NamedTuple):
    """The arguments of `rounding.subtract`."""

    weights: Tensor
    update: Tensor
    rounding: Rounding


def try_steps(steps: Sequence[Step], compiled: bool) -> None:
    """Subtracts each update from its weights, and changes no rounding error.

    Compensated rounding takes a dozen passes over memory eagerly, so it may use a kernel.
    """
    for alike in grouped(steps, _kind):
        kept = [step.rounding.error for step in alike if step.rounding.error is not None]
        if not kept:
            for step in alike:
                subtract(*step)
            continue
        errors = copies(kept)
        updates, weights = [step.update for step in alike], [step.weights for step in alike]
        if not (compiled and _by_kernel({"update": updates, "param": weights, ROUNDING: errors})):
            for step, error in zip(alike, errors, strict=True):
                subtract(step.weights, step.update, Rounding(error))


def _kind(step: Step) -> Hashable:
    error = step.rounding.error
    return None if error is None else (step.weights.dtype, step.weights.device, error.dtype)


def _by_kernel(streams: dict[str, list[Tensor]]) -> bool:
    """Runs a last pass that has no nodes. False, with nothing changed, if no kernel can."""
    sizes, device = list(map(Tensor.numel, streams["param"])), streams["param"][0].device
    if not has_kernels(device) or not all(
        reaches(own, sizes, device) and all(map(Tensor.is_contiguous, own))
        for own in streams.values()
    ):
        return False
    first = {name: own[0].view(-1) for name, own in streams.items()}
    no_nodes = Pass([], [], [], [], first, [], first["update"].dtype, narrow=True)
    kernel = kernels.kernel_for(no_nodes, True, build)
    if kernel:
        Call(kernel, Grid(sizes, device)).run([kernel.numbers([], [])], list(streams.values()))
    return kernel is not None
