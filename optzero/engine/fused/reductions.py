"""Combines the partial results of a measure across tiles, blocks, devices and ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.engine.distributed import Sharding
from optzero.engine.fused.blocks import Block
from optzero.engine.fused.passes import Measure
from optzero.engine.stages.stage import grouped
from optzero.engine.torch_compat import copy_all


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
        totals = [fold(own, None) for own in partials]
        for sharding, alike in _by_sharding(blocks):
            reduced = _reduce_all(sharding, [totals[index] for index in alike], largest)
            for index, total in zip(alike, reduced, strict=True):
                totals[index] = total
        pairs = zip(blocks, totals, strict=True)
        return [total / block.whole_lengths for block, total in pairs] if mean else totals

    by_sharding = [
        fold([part for i in alike for part in partials[i]], blocks[alike[0]].params[0].sharding)
        for alike in grouped(range(len(blocks)), lambda i: blocks[i].params[0].sharding)
    ]
    total = fold(by_sharding, None)
    if mean:
        total = total / sum(size for block in blocks for size in block.whole_sizes)
    return [total.to(block.device, block.dtype) for block in blocks]


def fill_in_scalars(blocks: Sequence[Block]) -> None:
    """Gives the first rank's `scalar` slots to those with an empty shard, where no node has run.

    A checkpoint takes such a slot from any one rank.
    """
    gaps = [any(param.has_empty_shards for param in block.params) for block in blocks]
    for sharding, alike in _by_sharding(blocks):
        slots = [own for i in alike if gaps[i] for own in blocks[i].kept.scalars.values()]
        if all(gaps):
            slots += [shared.stored for shared in blocks[0].kept.shared.values()]
        if slots:
            sent = slots if sharding.is_first else list(map(torch.zeros_like, slots))
            copy_all(slots, _reduce_all(sharding, sent, largest=False))


def _by_sharding(blocks: Sequence[Block]) -> list[tuple[Sharding, list[int]]]:
    """Each layout of the sharded blocks, with their indices."""
    found: dict[Sharding, list[int]] = {}
    for index, block in enumerate(blocks):
        if sharding := block.params[0].sharding:
            found.setdefault(sharding, []).append(index)
    return list(found.items())


def _reduce_all(sharding: Sharding, parts: Sequence[Tensor], largest: bool) -> list[Tensor]:
    """Reduces many small tensors in one collective."""
    flat = torch.cat([part.flatten().to(parts[0].device) for part in parts])
    totals = sharding.reduce(flat, largest).split_with_sizes([part.numel() for part in parts])
    return [total.view(part.shape).to(part) for total, part in zip(totals, parts, strict=True)]
