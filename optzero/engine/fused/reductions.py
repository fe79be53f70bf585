"""Combines the partial results of a measure across tiles, blocks, devices and ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.core.state import Measure
from optzero.engine.distributed.sharding import Sharding, folded, over_ranks
from optzero.engine.fused.blocks import Block, Bucket, Scalars
from optzero.engine.torch_compat import copy_all


def nothing(measure: Measure, block: Block) -> Tensor:
    """The partial result of a block that has no elements on this rank."""
    each = (len(block.members),) if measure.tensorwise and isinstance(block, Bucket) else ()
    value = -torch.inf if measure.kind == "max" else 0.0
    return torch.full((measure.count, *each), value, dtype=block.dtype, device=block.device)


def combine(
    measure: Measure, blocks: Sequence[Block], partials: Sequence[Sequence[Tensor]], entries: int
) -> list[Tensor]:
    """The total that each block is to see, from the partial results of all blocks' tiles.

    `entries` is how many a mean over all parameters is taken of.
    """
    pairs = zip(partials, blocks, strict=True)
    partials = [own or [nothing(measure, block)] for own, block in pairs]
    largest, mean = measure.kind == "max", measure.kind == "mean"

    if measure.tensorwise:
        totals = [folded(own, largest) for own in partials]
        for sharding, alike in _by_sharding(blocks):
            reduced = _reduce_all(sharding, [totals[index] for index in alike], largest)
            for index, total in zip(alike, reduced, strict=True):
                totals[index] = total
        return list(map(_mean, totals, blocks)) if mean else totals

    layouts = (block.params[0].sharding for block in blocks)
    parts = ((layout, part) for layout, own in zip(layouts, partials, strict=True) for part in own)
    total = over_ranks(parts, largest)
    if mean:
        total = total / entries
    return [total.to(block.device, block.dtype) for block in blocks]


def _mean(total: Tensor, block: Block) -> Tensor:
    return total / (block.whole_lengths if total.ndim == 2 else block.whole_sizes[0])


def fill_in_scalars(blocks: Sequence[Block], shared: Scalars, known: int | None) -> None:
    """Gives the first rank's `scalar` slots to those with an empty shard, where no node has run.

    A checkpoint takes such a slot from any one rank. All have those of the node at index `known`.
    """
    gaps = [any(param.has_empty_shards for param in block.params) for block in blocks]
    for sharding, alike in _by_sharding(blocks):
        scalars = [item for i in alike if gaps[i] for item in blocks[i].state.scalars.items()]
        slots = [slot for (node, _), slot in scalars if node != known]
        if all(gaps):
            slots += shared.values()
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
