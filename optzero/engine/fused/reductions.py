"""Combines the partial results of a measure across tiles, blocks, devices and ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.engine.distributed import Sharding
from optzero.engine.fused.blocks import Block
from optzero.engine.fused.passes import Measure
from optzero.engine.stages.stage import grouped


def nothing(measure: Measure, block: Block) -> Tensor:
    """The partial result of a block that has no elements on this rank."""
    each = (len(block.members),) if measure.tensorwise and len(block.members) > 1 else ()
    value = -torch.inf if measure.kind == "max" else 0.0
    return torch.full((measure.count, *each), value, dtype=block.dtype, device=block.device)


def combine(
    measure: Measure, blocks: Sequence[Block], partials: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """The total that each block is to see, from the partial results of all blocks' tiles."""
    largest, mean = measure.kind == "max", measure.kind == "mean"

    def fold(parts: Sequence[Tensor], sharding: Sharding | None) -> Tensor:
        total = parts[0]
        if len(parts) > 1:
            stack = torch.stack([part.to(total.device) for part in parts])
            total = stack.amax(0) if largest else stack.sum(0)
        return sharding.reduce(total, largest) if sharding else total

    if measure.tensorwise:
        totals = []
        for block, own in zip(blocks, partials, strict=True):
            total = fold(own, block.params[0].sharding)
            totals.append(total / block.whole_lengths if mean else total)
        return totals

    by_sharding = [
        fold([part for i in alike for part in partials[i]], blocks[alike[0]].params[0].sharding)
        for alike in grouped(range(len(blocks)), lambda i: blocks[i].params[0].sharding)
    ]
    total = fold(by_sharding, None)
    if mean:
        total = total / sum(size for block in blocks for size in block.whole_sizes)
    return [total.to(block.device, block.dtype) for block in blocks]
