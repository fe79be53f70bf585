"""The measures of a whole-vector node, of whose vectors each rank has a part."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.core.state import Reduction
from optzero.engine.lists import grouped
from optzero.engine.state.params import Param


def over_shards(
    params: Sequence[Param], kind: Reduction, vectors: Sequence[Tensor], tensorwise: bool
) -> list[Tensor]:
    """Parameters are measured by their layout, so that copies on several ranks count once."""
    largest, sizes = kind == "max", [param.size for param in params]
    fold = torch.amax if largest else torch.sum
    pieces = [vector.split_with_sizes(sizes) for vector in vectors]
    neutral = vectors[0].new_full((1,), -math.inf if largest else 0)  # A shard may be empty.
    totals = []
    for alike in grouped(range(len(params)), lambda index: params[index].sharding):
        own = torch.stack([fold(torch.cat([neutral, *(p[i] for i in alike)]), 0) for p in pieces])
        sharding = params[alike[0]].sharding
        totals.append(sharding.reduce(own, largest) if sharding else own)
    total = fold(torch.stack(totals), 0)
    if kind == "mean":
        total = total / sum(math.prod(param.whole_shape) for param in params)
    return list(total.unbind())
