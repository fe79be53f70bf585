"""The parameters of a stretch that share settings, step counts, dtype and device."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optzero.core.engine import kernels
from optzero.core.engine.blocks import Block
from optzero.core.engine.groups import Groups, Site
from optzero.core.engine.params import Param
from optzero.core.engine.program import Link, Tile
from optzero.core.engine.store import Numbers
from optzero.core.node import Trait
from optzero.core.state import State


def coefficients_of(node: Any, numbers: dict[str, Any], lr: float | None) -> dict[str, Any]:
    """What `apply` is told in this step. The node may change `numbers`."""
    given = {} if lr is None else {"lr": lr}
    if not numbers:
        return given
    state = State(numbers, numbers.keys() - {"step"}, {n: lambda: lr for n in given})
    return {**given, **node.coefficients(state)}


class Cohort:
    """Computes the step's coefficients once, and runs the passes on each of its blocks."""

    def __init__(
        self,
        links: Sequence[Link],
        sites: Sequence[Site],
        first: Param,
        numbers: Sequence[Numbers],
        blocks: Sequence[Block],
    ) -> None:
        self.links = links
        self.sites = sites
        self.first = first
        self.numbers = numbers
        self.blocks = blocks
        self._counted = [index for index, own in enumerate(numbers) if own.values]
        slots = enumerate(blocks[0].slots)
        self._rings = [index for index, own in slots if tuple in map(type, own.values())]
        self._narrow = first.state_dtype != first.dtype or first.info.tensor.dtype != first.dtype
        self._version = -1
        self._kernels: dict[Hashable, kernels.Kernel | None] = {}

    def stale(self) -> bool:
        return any(self.numbers[index].stale() for index in self._counted)

    def begin(self, groups: Groups) -> None:
        own = self.first.groups
        if groups.version != self._version:
            self._version = groups.version
            self._nodes = [groups.node(site, own) for site in self.sites]
            self._uses_lr = [node.has(Trait.USES_LR) for node in self._nodes]
            self._kernels.clear()
        self._values = [numbers.next() if numbers.values else {} for numbers in self.numbers]
        self._coefficients = [
            coefficients_of(node, values, groups.lr(site, own) if uses_lr else None)
            for site, node, values, uses_lr in zip(
                self.sites, self._nodes, self._values, self._uses_lr, strict=True
            )
        ]
        self._arguments: Tensor | None = None

    def end(self) -> None:
        for index in self._counted:
            self.numbers[index].commit(self._values[index])

    def run(
        self,
        block: Block,
        streams: dict[str, Tensor],
        totals: Sequence[Tensor],
        compiled: bool,
        last: bool,
        lengths: Tensor | None = None,
    ) -> list[Tensor]:
        """One pass over a block. Unless it is the last, gives each tile's share of the measure."""
        kernel = None
        if compiled and block.size > 1:  # Sizes 0 and 1 are outside what a kernel is traced for.
            kernel = self._kernel(self._tile(block.slots, streams, totals), last)
        shares = []
        for slots, pieces in block.tiles(streams, kernel is not None):
            tile = self._tile(slots, pieces, totals)
            if kernel is not None:
                shares += kernel(self._arguments, *kernels.tensors_of(tile))
            elif last:
                tile.finish(self.links)
            else:
                shares.append(tile.measure(self.links, lengths))
        return shares

    def _tile(
        self,
        slots: Sequence[Mapping[str, Any]],
        streams: dict[str, Tensor],
        totals: Sequence[Tensor],
    ) -> Tile:
        if self._rings:
            slots = list(slots)
            for index in self._rings:
                slots[index] = _rotated(slots[index], self._values[index]["step"] - 1)
        dtype = self.first.dtype
        narrow = self._narrow or streams["update"].dtype != dtype
        return Tile(self._nodes, self._coefficients, slots, streams, totals, dtype, narrow)

    def _kernel(self, tile: Tile, last: bool) -> kernels.Kernel | None:
        if self._arguments is None:
            # Padded, since a tensor with fewer than two entries is traced as a special case.
            numbers = [*kernels.numbers_of(self._nodes, self._coefficients), 0.0, 0.0]
            on_host = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            self._arguments = on_host.to(self.first.device, non_blocking=True)
        key = (len(tile.totals), *[(name, stream.dtype) for name, stream in tile.streams.items()])
        if key not in self._kernels:
            self._kernels[key] = kernels.kernel_for(self.links, tile, self._arguments, last)
        return self._kernels[key]


def _rotated(slots: Mapping[str, Any], turns: int) -> dict[str, Any]:
    return {
        name: slot[turns % len(slot) :] + slot[: turns % len(slot)]
        if isinstance(slot, tuple)
        else slot
        for name, slot in slots.items()
    }
