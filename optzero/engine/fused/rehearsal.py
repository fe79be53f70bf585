"""Shows a monitor the outputs of fused nodes, which the last pass never stores.

It is one more measure, after the nodes' own: a pass that runs to their end and changes no state.
So the last pass stays the same kernel on the same inputs, and nothing of the model's size is kept.
"""

import math
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from optzero.core.node import label
from optzero.core.state import Measure
from optzero.engine.distributed.sharding import folded
from optzero.engine.fused.blocks import Block
from optzero.engine.fused.nodes import FusedNodes
from optzero.engine.watch import ACTED, STEP, Watch, is_clip, name_of, order_of

_SHRINK = 2.0**-80  # No sum of the squares of float32 values overflows after this.

Totals = Sequence[Sequence[Tensor]]


def rehearse(
    watch: Watch,
    nodes: FusedNodes,
    active: Sequence[bool],
    blocks: Sequence[Block],
    totals: Totals,
    run_pass: Callable[[Totals, Measure], list[list[Tensor]]],
) -> None:
    """Notes each node's output, how far each clip's is from its input, and any step."""
    sites = nodes.sites
    if sites and sites[0].in_solver:
        return
    # The rows of `Pass.measure`.
    sources = [*map(name_of, sites), *(label(s.node) + ACTED for s in sites if is_clip(s.node))]
    sources += [STEP] * (nodes.lands or not sites)
    measure = Measure("sum", len(sources), tensorwise=True)
    with watch.untimed(nodes.params):
        rows = _by_parameter(run_pass(totals, measure), blocks, len(sources), len(active))
        if not math.isfinite(sum(map(sum, rows))):  # It may be only a square that has overflowed.
            shrunk = [
                [*own, torch.full((1,), _SHRINK, dtype=block.dtype, device=block.device)]
                for own, block in zip(totals, blocks, strict=True)
            ]
            again = _by_parameter(run_pass(shrunk, measure), blocks, len(sources), len(active))
            rows = [
                [a if math.isfinite(a) else b / _SHRINK**2 for a, b in zip(*pair, strict=True)]
                for pair in zip(rows, again, strict=True)
            ]
    found = dict(zip(sources, rows, strict=True))
    if nodes.final and STEP not in found:
        found[STEP] = rows[nodes.fused[-1].index]
    for source in dict.fromkeys([*map(name_of, sorted(sites, key=order_of)), *found]):
        pairs = compress(zip(nodes.params, found[source], strict=True), active)
        watch.squares.setdefault(source, {}).update(pairs)


def _by_parameter(
    results: Sequence[list[Tensor]], blocks: Sequence[Block], count: int, params: int
) -> list[list[float]]:
    """From each block's partial results to `count` rows, with a sum for each parameter."""
    pairs = [(block, tiles) for block, tiles in zip(blocks, results, strict=True) if tiles]
    table = torch.zeros(count, params, dtype=torch.float64, device="cpu")
    if pairs:
        sums = [folded(tiles, largest=False).view(count, -1) for _, tiles in pairs]
        members = [index for block, _ in pairs for index in block.members]
        table[:, members] = torch.cat([own.to(sums[0].device) for own in sums], 1).cpu().double()
    rows: list[list[float]] = table.tolist()
    return rows
