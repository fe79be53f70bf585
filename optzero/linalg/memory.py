"""Allocates temporaries of a whole model's size.

On a CPU, filling fresh memory in ordinary pages takes longer than most arithmetic on it. In huge
pages it takes a fifth of that. NumPy asks the system for those, and torch does not.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_LARGE = 2**25  # From this many bytes on, malloc gives memory back as soon as it is freed.
_ALIGNMENT = 64  # That of torch's own tensors. The rounding of sums can depend on it.


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, in huge pages if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE:
        return torch.empty(shape, dtype=dtype, device=device)
    return _pieces([size])[0].view(dtype).view(shape)


def empty_like(tensor: Tensor) -> Tensor:
    """Memory to pass as `out` in place of a large temporary. On a CPU it is in huge pages.

    Args:
        tensor: Has the shape, dtype and device.

    Returns:
        A contiguous tensor whose entries are not set.

    Examples:
        >>> x = torch.ones(2)
        >>> torch.add(x, x, out=linalg.empty_like(x))
        tensor([2., 2.])
    """
    return empty(tensor.shape, tensor.dtype, tensor.device)


def all_empty_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`torch.empty_like` of each, in huge pages if they are large together."""
    plain = all(type(t) is Tensor and t.is_cpu and t.layout is torch.strided for t in tensors)
    sizes = [tensor.nbytes for tensor in tensors] if plain else []
    if sum(sizes) < _LARGE:
        return list(map(torch.empty_like, tensors))
    return [
        own.view(like.dtype).view(like.shape)
        if like.is_contiguous() and like.numel()
        else torch.empty_like(like)
        for own, like in zip(_pieces(sizes), tensors, strict=True)
    ]


def _pieces(sizes: Sequence[int]) -> list[Tensor]:
    """Tensors of these many bytes, from one allocation."""
    starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
    memory = np.empty(starts[-1] + _ALIGNMENT, dtype=np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :]
    return [torch.from_numpy(memory[at : at + n]) for at, n in zip(starts, sizes, strict=False)]
