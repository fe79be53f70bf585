"""Makes the plan of a fused stage: which blocks a step runs, and with which coefficients.

The blocks follow from the parameters alone, so a resumed run rounds as an unbroken one does. A new
plan is needed when other parameters have gradients, or when the host has written a step count.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice, repeat
from typing import Any

import numpy as np
from torch import Tensor

from optzero.engine.fused.blocks import Block, BlockState, Bucket, Scratch, sizes_for
from optzero.engine.fused.compiled import has_kernels
from optzero.engine.fused.launches import Coefficients, Group, Launch, MixedLaunch
from optzero.engine.fused.nodes import FusedNodes, tensor_slots
from optzero.engine.fused.table import joined
from optzero.engine.lists import chunked, grouped
from optzero.engine.state import codes
from optzero.engine.state.numbers import ALL, Numbers
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import LOW_PRECISION, ROUNDING

_CALL_IN_ENTRIES = 2**13  # A launch's fixed cost is that of running about this many.


@dataclass
class Plan:
    """All that the steps of a fused stage do, for as long as the same parameters are `active`."""

    active: Sequence[bool]
    numbers: Sequence[Numbers]
    """The step counts that it was made from."""
    entries: int
    """How many the active parameters have, over all ranks."""
    coefficients: list[Coefficients] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    idle_state: list[Tensor] = field(default_factory=list)
    """The state of the parameters that run along in a bucket, which must be put back."""

    def holds(self, active: Sequence[bool]) -> bool:
        return active == self.active and not any(map(Numbers.changed, self.numbers))


def make_plan(nodes: FusedNodes, groups: Sequence[Group], active: Sequence[bool]) -> Plan:
    numbers = [own for group in groups for own in group.numbers.values()]
    plan = Plan(active, numbers, sum(own.whole_size for own in compress(nodes.params, active)))
    for group in groups:
        each = _coefficients(group, active)
        plan.coefficients += filter(None, dict.fromkeys(each))
        remaining = iter(each)
        for block in group.blocks:
            own = list(islice(remaining, len(block.members)))
            plan.launches += _launches(nodes, group, block, own)
    plan.launches = joined(plan.launches)
    for bucket in (launch.block for launch in plan.launches):
        if isinstance(bucket, Bucket) and bucket.has_gaps:
            absent = (place for place, present in enumerate(bucket.present) if not present)
            plan.idle_state += (t for i in absent for t in bucket.alone(i).state.tensors())
    return plan


def _coefficients(group: Group, active: Sequence[bool]) -> list[Coefficients | None]:
    """Each parameter's coefficients, or None if it sits out. Equal step counts share theirs."""
    columns = [own.rows() for own in group.numbers.values()]
    rows = zip(*columns, strict=True) if columns else repeat(())
    alike: dict[Any, list[int]] = {}
    for place, (index, row) in enumerate(zip(group.members, rows, strict=False)):
        if active[index]:
            alike.setdefault(row, []).append(place)
    each: list[Coefficients | None] = [None] * len(group.members)
    for row, places in alike.items():
        own = Coefficients(group, row, ALL if len(places) == len(each) else np.array(places))
        for place in places:
            each[place] = own
    return each


def _launches(
    nodes: FusedNodes, group: Group, block: Block, each: list[Coefficients | None]
) -> Iterator[Launch]:
    """One launch for a block if that pays, and otherwise one for each parameter that takes part."""
    common = nodes.shared, nodes.runtime.store.dither
    different = [own for own in dict.fromkeys(each) if own]
    if not isinstance(block, Bucket):
        yield from (Launch(group, block, own, *common) for own in different)
        return
    block.admit([own is not None for own in each])
    # Sizes count all shards, so that all ranks make the same plan.
    few = sum(block.present) * _CALL_IN_ENTRIES < sum(block.whole_sizes)
    if len(different) == 1 and not (few and block.has_gaps):
        yield Launch(group, block, different[0], *common)
    elif (
        different and not (few or group.rings) and nodes.take_tensors(group.nodes, group.constants)
    ):
        yield MixedLaunch(group, block, each, *common)
    else:
        yield from (
            Launch(group, block.alone(i), own, *common) for i, own in enumerate(each) if own
        )


def lay_out(nodes: FusedNodes, weights: Sequence[Tensor]) -> list[Group]:
    """Divides the parameters into groups and blocks, and packs their state to match.

    `weights` has the parameters' tensors if the stage moves them, and is empty otherwise.
    """
    params, runtime = nodes.params, nodes.runtime
    largest = max(sizes_for(param.device).bucket for param in params)
    scratch = Scratch(min(largest, sum(param.size for param in params)))

    def likeness(index: int) -> Hashable:
        param = params[index]
        dtypes = param.info.tensor.dtype, param.owner.dtype
        return param.groups, dtypes, param.device, param.sharding, _is_coded(nodes, index)

    def block(members: list[int]) -> Block:
        own = [params[index] for index in members]
        state = _packed(nodes, own, members[0], bool(weights))
        parts = members, own, state, [weights[index] for index in members if weights]
        return Bucket(*parts, scratch) if len(members) > 1 else Block(*parts)

    groups = []
    for alike in grouped(range(len(params)), likeness):
        blocks = list(map(block, _partition(nodes, alike)))
        own = [param for block in blocks for param in block.params]
        declared = enumerate(zip(nodes.sites, nodes.slots[alike[0]], strict=True))
        numbers = {index: runtime.numbers(site, own, slots) for index, (site, slots) in declared}
        counted = {index: own for index, own in numbers.items() if own.names}
        tabled = _is_tabled(nodes, alike[0])
        groups.append(Group(nodes.sites, nodes.fused, blocks, counted, tabled))
    return groups


def _is_tabled(nodes: FusedNodes, index: int) -> bool:
    return nodes.runtime.compiled and has_kernels(nodes.params[index].device)


def _is_coded(nodes: FusedNodes, index: int) -> bool:
    slots = (slot for own in nodes.slots[index] for slot in own.values())
    return any(codes.takes(nodes.params[index], slot) for slot in slots)


def _partition(nodes: FusedNodes, members: Sequence[int]) -> list[list[int]]:
    """The indices of the parameters in each block. Sizes count all shards, so that ranks agree."""
    if _is_tabled(nodes, members[0]):
        return [[index] for index in members]
    params, limits = nodes.params, sizes_for(nodes.params[members[0]].device)
    sizes, coded = {i: params[i].whole_size for i in members}, _is_coded(nodes, members[0])

    def fits(index: int) -> bool:
        whole_blocks = not (coded and sizes[index] % codes.BLOCK)
        return sizes[index] <= limits.small and whole_blocks

    # In this order, tensors that can be concatenated are neighbours.
    small = sorted(filter(fits, members), key=lambda index: params[index].whole_shape[1:])
    large = [[index] for index in members if not fits(index)]
    return chunked(small, sizes.__getitem__, limits.bucket) + large


def _packed(nodes: FusedNodes, params: list[Param], member: int, final: bool) -> BlockState:
    """The state of some parameters, moved into one flat tensor for each slot."""
    store, first = nodes.runtime.store, params[0]

    def scales(key: str) -> Tensor:
        return store.pack(list(map(codes.scale_record, params)), key + codes.SCALE)

    slots, scalars = [], {}
    for index, (site, declared) in enumerate(zip(nodes.sites, nodes.slots[member], strict=True)):
        own: dict[str, Any] = {}
        for name, slot in declared.items():
            if slot.shape is None:
                own[name] = tensor_slots(site.key(name), slot, partial(store.pack, params))
            elif not (slot.host or slot.shared):
                scalars[index, name] = store.pack(params, site.key(name))
            if codes.takes(first, slot):
                own[name + codes.SCALE] = tensor_slots(site.key(name), slot, scales)
        slots.append(own)
    compensated = final and (id(first.owner), ROUNDING) in store.reserved
    narrow_weights = final and not compensated and first.owner.dtype in LOW_PRECISION
    starts = None
    if store.dither and (narrow_weights or (first.state_dtype in LOW_PRECISION and any(slots))):
        starts = list(map(store.dither.start, params))
    return BlockState(slots, scalars, store.pack(params, ROUNDING) if compensated else None, starts)
