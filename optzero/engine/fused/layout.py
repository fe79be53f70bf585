"""Divides a fused stage's parameters into batches and blocks, and packs their state to match."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from optzero.core.node import Node
from optzero.core.slots import Slot
from optzero.engine.fused.batch import Batch
from optzero.engine.fused.blocks import Block, Kept, Shared
from optzero.engine.fused.buckets import Scratch, partition, sizes_for
from optzero.engine.fused.jobs import Program
from optzero.engine.fused.launches import Launcher
from optzero.engine.fused.passes import FusedNode
from optzero.engine.stages.stage import Stage, grouped
from optzero.engine.state import codes
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param, joined
from optzero.engine.state.rounding import LOW_PRECISION, ROUNDING
from optzero.engine.state.store import buffers


class Layout:
    """It depends on the parameters alone, so a resumed run rounds as an unbroken one does.

    `declared` has, for each parameter, the slots of each node.
    """

    def __init__(
        self,
        stage: Stage,
        fused: Sequence[FusedNode],
        declared: Sequence[Sequence[dict[str, Slot]]],
        final: bool,
        launcher: Launcher | None,
        spreads: Callable[[Sequence[Node]], bool],
    ) -> None:
        self._stage, self._declared, self._final = stage, declared, final
        params, store = stage.params, stage.runtime.store
        self.shared: dict[tuple[int, str], Shared] = {}
        for index, site in enumerate(stage.sites):
            for name in (name for name, slot in declared[0][index].items() if slot.shared):
                stored = store.get(joined(params, store.anchor), site.key(name))
                self.shared[index, name] = Shared(stored, stored.clone())
        largest = max(sizes_for(param.device).bucket for param in params)
        self._scratch = Scratch(min(largest, stage.space.size))
        self.batches = []
        for alike in grouped(range(len(params)), self._likeness):
            blocks = [self._block(members) for members in partition(alike, params, self._is_alone)]
            own = [param for block in blocks for param in block.params]
            pairs = zip(stage.sites, declared[alike[0]], strict=True)
            numbers = [stage.numbers(site, own, slots) for site, slots in pairs]
            program = Program(fused, blocks[0], launcher)
            self.batches.append(Batch(program, stage.sites, numbers, blocks, spreads))

    def _likeness(self, index: int) -> Hashable:
        param = self._stage.params[index]
        dtypes = param.info.tensor.dtype, param.owner.dtype
        return param.groups, dtypes, param.device, param.sharding, self._is_coded(index)

    def _is_coded(self, index: int) -> bool:
        param, slots = self._stage.params[index], self._declared[index]
        return any(codes.takes(param, slot) for own in slots for slot in own.values())

    def _is_alone(self, index: int) -> bool:
        size = math.prod(self._stage.params[index].whole_shape)
        return not self._stage.runtime.buckets or bool(size % codes.BLOCK and self._is_coded(index))

    def _block(self, members: list[int]) -> Block:
        store, params = self._stage.runtime.store, [self._stage.params[i] for i in members]
        first, slots, scalars = params[0], [], {}
        for index, site in enumerate(self._stage.sites):
            own = {name: s for name, s in self._declared[members[0]][index].items() if not s.shared}
            packed = self._packed(site, params, own)
            for name in [name for name in packed if name in own and own[name].shape == ()]:
                scalars[index, name] = packed.pop(name)
            slots.append(packed)
        compensated = self._final and (id(first.owner), ROUNDING) in store.reserved
        rounding = store.pack(params, ROUNDING) if compensated else None
        narrow_weights = self._final and not compensated and first.owner.dtype in LOW_PRECISION
        starts = None
        if store.dither and (narrow_weights or (first.state_dtype in LOW_PRECISION and any(slots))):
            starts = list(map(store.dither.start, params))
        kept = Kept(slots, scalars, self.shared, rounding, starts)
        return Block(members, params, kept, self._scratch)

    def _packed(self, site: Site, params: list[Param], slots: dict[str, Slot]) -> dict[str, Any]:
        """One node's slots as flat tensors, with the scales of those that are in codes."""
        store = self._stage.runtime.store

        def scales(name: str, _: Slot) -> Tensor:
            return store.pack(list(map(codes.scale_record, params)), site.key(name) + codes.SCALE)

        coded = {name: slot for name, slot in slots.items() if codes.takes(params[0], slot)}
        packed = tensor_slots(slots, lambda name, _: store.pack(params, site.key(name)))
        return packed | {
            name + codes.SCALE: own for name, own in tensor_slots(coded, scales).items()
        }


def tensor_slots(slots: dict[str, Slot], get: Callable[[str, Slot], Tensor]) -> dict[str, Any]:
    """`get(name, slot)` for each buffer, with those of a ring in a tuple."""
    return {
        name: tuple(get(part, slot) for part, _ in buffers({name: slot}))
        if slot.length
        else get(name, slot)
        for name, slot in slots.items()
        if not slot.host
    }
