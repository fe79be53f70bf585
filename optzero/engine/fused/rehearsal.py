"""Shows a monitor the outputs of fused nodes, which the real pass never stores.

The nodes run once more, eagerly, tile by tile and on copies of their slots. So the real pass stays
the same kernel on the same inputs, and nothing of the model's size is kept.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.node import label
from optzero.core.state import State
from optzero.engine.fused.blocks import Block, Bucket
from optzero.engine.fused.nodes import FusedNodes
from optzero.engine.fused.passes import Pass, Pause
from optzero.engine.norms import widest
from optzero.engine.watch import ACTED, STEP, Watch, is_clip, name_of


def rehearse(
    watch: Watch, nodes: FusedNodes, active: Sequence[bool], run_pass: Callable[[Pause], Any]
) -> None:
    """Notes each node's output, and the step if the nodes are final. `run_pass` runs all tiles."""
    if nodes.sites and nodes.sites[0].in_solver:
        return
    with watch.untimed(nodes.params):
        rehearsal = _Rehearsal(nodes, exact=False)
        run_pass(rehearsal.on_tile)
        values = rehearsal.values()
        if not math.isfinite(sum(values)):
            rehearsal = _Rehearsal(nodes, exact=True)
            run_pass(rehearsal.on_tile)
            values = rehearsal.values()
    # A rank whose shards are empty must note the same sums as the others.
    nothing = dict.fromkeys(compress(nodes.params, active), 0.0)
    sources = [*(source for source, _ in rehearsal.places), *rehearsal.sources]
    found = {source: dict(nothing) for source in dict.fromkeys(sources)}
    remaining = iter(values)
    for source, members in rehearsal.places:
        table = found[source]
        for index, value in zip(members, remaining, strict=False):
            if active[index]:
                table[nodes.params[index]] += value
    for source, table in found.items():
        watch.squares.setdefault(source, {}).update(table)


class _Rehearsal:
    """One pass, which takes sums of squares.

    Of a node's output only the total is of interest, so a bucket's goes to its first parameter. An
    `exact` pass is for finding a fault: each parameter has its own sum, which cannot overflow.
    """

    def __init__(self, nodes: FusedNodes, exact: bool) -> None:
        self._final, self._exact = nodes.final, exact
        self._names = [
            (name_of(site), label(site.node) + ACTED if is_clip(site.node) else None)
            for site in nodes.sites
        ]
        self.sources = [name for pair in self._names for name in pair if name]
        self.sources += [STEP] * nodes.final
        self.places: list[tuple[str, Sequence[int]]] = []
        """For each of the sums: its source, and the indices of its parameters."""
        self._sums: list[Tensor] = []

    def on_tile(self, run: Pass, block: Block) -> None:
        note = partial(self._note, block)
        pairs = zip(run.nodes, self._names, strict=True)
        run.nodes = [_Shown(node, *names, note) for node, names in pairs]
        step = run.rehearse()
        if self._final:
            note(STEP, step)

    def values(self) -> list[float]:
        """All the sums in one list, so that an accelerator is waited for once."""
        sums = self._sums
        return torch.cat([own.to(sums[0].device) for own in sums]).tolist() if sums else []

    def _note(self, block: Block, source: str, flat: Tensor) -> None:
        if self._exact:
            flat = flat.to(widest(flat.device))
        if isinstance(block, Bucket) and (source == STEP or self._exact or block.has_gaps):
            sums = torch.segment_reduce(flat.square(), "sum", lengths=block.lengths, unsafe=True)
            self.places.append((source, block.members))
        else:
            sums = flat.dot(flat).view(1)
            self.places.append((source, block.members[:1]))
        self._sums.append(sums)


class _Shown(NamedTuple):
    """A node whose output is noted; and if it is a clip, how far that is from its input."""

    node: Any
    name: str
    acted: str | None
    note: Callable[[str, Tensor], None]

    def apply(self, update: Tensor, state: State) -> Tensor:
        result: Tensor = self.node.apply(update, state)
        self.note(self.name, result)
        if self.acted:
            self.note(self.acted, result - update)
        return result
