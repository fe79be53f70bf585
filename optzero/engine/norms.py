"""The squared norms of many tensors, as Python numbers, with no temporary of a tensor's size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.engine.lists import grouped
from optzero.engine.state.floats import has_float64
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import norm_all

_CPU_PIECE, _ACCELERATOR_PIECE = 2**17, 2**24  # The most entries that are summed at once.


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's sum of squares, which is finite if its entries are. It waits for the device."""
    squares = _squared_norms(tensors, torch.float32)
    if math.isfinite(sum(squares)):
        return squares
    # It may be only the sum that has overflowed.
    return _squared_norms(tensors, torch.float64) if has_float64(tensors[0].device) else squares


def _squared_norms(tensors: Sequence[Tensor], least: torch.dtype) -> list[float]:
    squares = [0.0] * len(tensors)
    for members in grouped(range(len(tensors)), lambda i: (tensors[i].device, tensors[i].dtype)):
        first = tensors[members[0]]
        tile = _CPU_PIECE if first.is_cpu else _ACCELERATOR_PIECE
        owners: list[int] = []
        pieces: list[Tensor] = []
        for index in members:
            tensor = tensors[index].values() if tensors[index].is_sparse else tensors[index]
            # A CPU loses digits in a long sum, and copies a narrow tensor to widen it.
            size = tensor.numel()
            own = tensor.split(max(1, len(tensor) * tile // size)) if size > tile else (tensor,)
            pieces += own
            owners += [index] * len(own)
        norms = norm_all(pieces, 2, dtype=torch.promote_types(first.dtype, least))
        for index, norm in zip(owners, torch.stack(list(norms)).tolist(), strict=True):
            squares[index] += norm * norm
    return squares


def over_shards(params: Sequence[Param], values: Sequence[float]) -> list[float]:
    """From a number for each parameter's shard to its sum over the ranks. All must call this."""
    totals = list(values)
    sharded = (index for index, param in enumerate(params) if param.sharding)
    for members in grouped(sharded, lambda index: params[index].sharding):
        sharding = params[members[0]].sharding
        assert sharding is not None
        own = torch.tensor([values[index] for index in members], dtype=torch.float64, device="cpu")
        for index, total in zip(members, sharding.reduce(own).tolist(), strict=True):
            totals[index] = total
    return totals
