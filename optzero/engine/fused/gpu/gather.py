"""Takes chosen entries from any number of tensors in one launch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optzero.engine.fused.gpu import driver
from optzero.engine.fused.gpu.source import type_name
from optzero.engine.fused.kernels import kernel_under

# A program for each tensor. Its row has the addresses of the tensor, its places and its result.
_KERNEL = """
@triton.jit(do_not_specialize=["count"])
def optzero_gather(table, count):
    row = table + tl.program_id(0) * 4
    tensor = tl.load(row).to(tl.pointer_type({stored}))
    places = tl.load(row + 1).to(tl.pointer_type(tl.int64))
    result = tl.load(row + 2).to(tl.pointer_type({wide}))
    length = tl.load(row + 3)
    first = length * 0
    while first < length:
        at = first + tl.arange(0, 1024)
        place = tl.load(places + at, mask=at < length, other=-1)
        values = tl.load(tensor + place, mask=place >= 0).to({step}).to({wide})
        tl.store(result + at, tl.where(place >= 0, values, 0), mask=at < length)
        first += 1024
"""


def gathered(
    tensors: Sequence[Tensor], places: Sequence[Tensor], dtype: torch.dtype
) -> Sequence[Tensor] | None:
    """Each tensor's entries at its `places`, where -1 gives a zero. None if there is no kernel.

    The tensors are contiguous, and have one dtype and device.
    """
    stored, device = tensors[0].dtype, tensors[0].device
    make = partial(_build, stored, dtype, device)
    kernel = kernel_under((__name__, stored, dtype, device), device.type, (), make)
    return kernel and _run(kernel, tensors, places, dtype)


def _run(
    kernel: Any, tensors: Sequence[Tensor], places: Sequence[Tensor], dtype: torch.dtype
) -> Sequence[Tensor]:
    lengths, device = list(map(Tensor.numel, places)), tensors[0].device
    results = torch.empty(sum(lengths), dtype=dtype, device=device).split_with_sizes(lengths)
    addresses = (map(Tensor.data_ptr, own) for own in (tensors, places, results))
    table = np.array(list(zip(*addresses, lengths, strict=True)), dtype=np.int64)
    driver.launch(kernel, len(table), table, device)
    return results


def _build(stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> Any:
    """Compiles the kernel, and compares it with torch's indexing."""
    step = torch.promote_types(stored, torch.float32)
    text = _KERNEL.format(stored=type_name(stored), step=type_name(step), wide=type_name(dtype))
    kernel = driver.kernel_from(text, "optzero_gather")
    tensors = [torch.linspace(1, 2, size, device=device).to(stored) for size in (3000, 5)]
    places = [torch.arange(-1, len(own), 2, device=device) for own in tensors]
    for found, own, at in zip(_run(kernel, tensors, places, dtype), tensors, places, strict=True):
        if not (found.is_meta or found.equal(own[at].to(dtype).where(at >= 0, 0))):
            raise ArithmeticError("the sampled entries differ from the eager path's")
    return kernel
