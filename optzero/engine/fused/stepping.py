"""Takes a step off copies of 16-bit weights and their rounding errors, for a trial point."""

from collections.abc import Sequence

from torch import Tensor

from optzero.engine.fused import kernels
from optzero.engine.fused.codegen.layout import Grid
from optzero.engine.fused.compiled import Call, build, has_kernels, reaches
from optzero.engine.fused.passes import Pass
from optzero.engine.state.rounding import ROUNDING


def subtracted_by_kernel(
    updates: Sequence[Tensor], weights: Sequence[Tensor], errors: Sequence[Tensor]
) -> bool:
    """Does what `rounding.subtract` would, to tensors that are alike in dtype and device.

    False, with nothing changed, if no kernel can. Eagerly it takes a dozen passes over memory.
    """
    streams = {"update": list(updates), "param": list(weights), ROUNDING: list(errors)}
    sizes, device = list(map(Tensor.numel, weights)), weights[0].device
    if not has_kernels(device) or not all(
        reaches(own, sizes, device) and all(map(Tensor.is_contiguous, own))
        for own in streams.values()
    ):
        return False
    first = {name: own[0].view(-1) for name, own in streams.items()}
    no_nodes = Pass([], [], [], [], first, [], updates[0].dtype, narrow=True)
    kernel = kernels.kernel_for(no_nodes, True, build)
    if kernel:
        Call(kernel, Grid(sizes, device)).run([kernel.numbers([], [])], list(streams.values()))
    return kernel is not None
