"""What a plan is made of: the numbers of a step, and the launches that run nodes on blocks."""

from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optzero.core.kinds import Proximal
from optzero.core.node import Node, Trait
from optzero.core.space import Tensors
from optzero.core.state import Measure
from optzero.engine.devices import uploaded
from optzero.engine.fused import kernels
from optzero.engine.fused.blocks import Block, Bucket, Rows, Scalars, Slots, Tile
from optzero.engine.fused.passes import POSITION, SHIFT, FusedNode, Pass, Pause
from optzero.engine.fused.scalars import TensorsAsNumbers
from optzero.engine.state.dither import Dither
from optzero.engine.state.hyperparameters import Hyperparameters, Site
from optzero.engine.state.numbers import Numbers, coefficient_state, coefficients_of
from optzero.engine.state.rounding import ROUNDING

_dtype = attrgetter("dtype")


class Group:
    """The parameters of a fused stage that agree in parameter group, dtype and device.

    `numbers` has the step counts of the blocks' parameters, by the index of each node that counts.
    If it is `tabled`, each block is one parameter, and a kernel runs them all at once.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        fused: Sequence[FusedNode],
        blocks: Sequence[Block],
        numbers: Mapping[int, Numbers],
        tabled: bool,
    ) -> None:
        self.sites, self.fused, self.blocks, self.numbers = sites, fused, blocks, numbers
        self.tabled = tabled
        self.first = first = blocks[0].params[0]
        self.members = [index for block in blocks for index in block.members]
        self.narrow = first.state_dtype != first.dtype or first.info.tensor.dtype != first.dtype
        slots = enumerate(blocks[0].state.slots)
        self.rings = [index for index, own in slots if tuple in map(type, own.values())]
        self.uses_lr = [site.node.has(Trait.USES_LR) for site in sites]
        self.nodes: list[Node] = []
        self.kernels: dict[Hashable, Any] = {}
        self.constants: Hashable = None

    def configure(self, settings: Hyperparameters) -> bool:
        """Takes in the nodes' present fields. True if one has changed that is not a float."""
        self.nodes = [settings.node(site, self.first.groups) for site in self.sites]
        self.fields = kernels.field_numbers(self.nodes)
        before, self.constants = self.constants, tuple(map(kernels.constants, self.nodes))
        if before != self.constants:
            self.kernels = {}
        return before != self.constants


class Coefficients:
    """The numbers of a step, for the parameters of a group that have the same step counts.

    `rows` has what each of `group.numbers` holds for them, and `where` their indices in it.
    """

    def __init__(self, group: Group, rows: Sequence[Sequence[Any]], where: Any) -> None:
        self.group, self._where = group, where
        self.numbers = {
            index: dict(zip(own.names, row, strict=True))
            for (index, own), row in zip(group.numbers.items(), rows, strict=True)
        }
        self._states = [
            (index, coefficient_state(site.node, self.numbers.get(index, {}), group.first))
            for index, site in enumerate(group.sites)
            if index in self.numbers or group.uses_lr[index] or isinstance(site.node, Proximal)
        ]
        self._counts = [own for own in self.numbers.values() if "step" in own]
        self.values: list[Mapping[str, Any]] = [{} for _ in group.sites]
        """For each node: its coefficients, and any `lr`."""

    def advance(self, settings: Hyperparameters) -> None:
        """Computes those of the next step."""
        group = self.group
        for numbers in self._counts:
            numbers["step"] += 1
        for index, state in self._states:
            site = group.sites[index]
            lr = settings.lr(site, group.first.groups) if group.uses_lr[index] else None
            self.values[index] = coefficients_of(group.nodes[index], state, lr)

    def commit(self) -> None:
        """Saves the step counts, and the other numbers that nodes have changed."""
        for index, numbers in self.group.numbers.items():
            numbers.commit(self.numbers[index], self._where)


class Launch:
    """A block with its coefficients. For a pass, `load` gathers the inputs and `run` runs eagerly.

    `shared` has the slots of which all blocks have one copy, and `dither` is the source of noise.
    """

    def __init__(
        self,
        group: Group,
        block: Block,
        coefficients: Coefficients,
        shared: Scalars,
        dither: Dither | None,
    ) -> None:
        self.group, self.block, self.coefficients = group, block, coefficients
        self._shared, self._dither = shared, dither if block.state.noise_starts else None
        self._bucket = block if isinstance(block, Bucket) else None
        self._has_scalars = bool(shared or block.state.scalars)
        copies_scalars = shared or (self._bucket and block.state.scalars)
        self._plain = not (copies_scalars or self._dither or group.rings)
        self.scalars: Scalars = {}
        """The slots that are single numbers, as the last tile has left them."""
        self._streams: dict[str, Tensor] = {}

    def on_rows(self, updates: Tensors) -> list["Launch"]:
        """This launch; or if its update is sparse, one for the rows which that has."""
        update = updates[self.block.members[0]]
        if update is None or not update.is_sparse:
            return [self]
        return [Launch(self.group, Rows(self.block, update), self.coefficients, {}, self._dither)]

    def load(
        self, inputs: Mapping[str, Tensors], loss: Tensor | None, last: bool, weights: bool
    ) -> None:
        """Gathers the flat streams of a pass. With `weights`, those are among them."""
        block, streams = self.block, self._streams
        for name, tensors in inputs.items():
            streams[name] = block.gather(name, tensors)
        if weights:
            streams["param"] = block.gather_weights()
            if block.state.rounding is not None:
                streams[ROUNDING] = block.state.rounding
        elif last:
            streams["out"] = torch.empty(block.size, dtype=block.dtype, device=block.device)
        if loss is not None:
            streams["loss"] = loss.to(block.device, block.dtype)
        if last and self._dither:
            streams[SHIFT] = self._dither.shift(block.device)

    def run(self, totals: Sequence[Tensor], pause: Pause | None) -> list[Any]:
        """Runs a pass on each tile, given the totals of the measures so far.

        Gives each tile's result. The last pass has no `pause`, and gives its output if it has one.
        """
        block, bucket, streams = self.block, self._bucket, self._streams
        if bucket and totals:
            totals = [bucket.per_entry(total) if total.ndim == 2 else total for total in totals]
        tiles, results = block.tiles, []
        # Small results, made among each tile's temporaries, would keep malloc from reusing those.
        rows: Sequence[Tensor] = ()
        if isinstance(pause, Measure) and len(tiles) > 1 and block.device.type == "cpu":
            rows = torch.empty(len(tiles), pause.count, dtype=block.dtype, device="cpu").unbind()
        for index, tile in enumerate(tiles):
            slots, own = (
                (tile.slots, streams) if self._plain and len(tiles) == 1 else self._on(tile)
            )
            results.append(self._eagerly(self._pass(slots, own, totals), pause))
            if rows:
                results[index] = rows[index].copy_(results[index])
        if pause is None:
            if tiles and block.copied:
                block.store(streams["param"] if block.weights else None, self.scalars)
            results = [] if block.weights else [streams["out"]]
        if self.scalars:  # A bucket's have a value for each entry, too many to keep.
            self.scalars = {key: own for key, own in self.scalars.items() if key in self._shared}
        streams.clear()
        return results

    def _on(self, tile: Tile) -> tuple[Slots, dict[str, Tensor]]:
        """A tile's slots, and its part of each stream."""
        block, slots, streams = self.block, tile.slots, self._streams
        if tile.size < block.size:
            streams = {
                name: own[tile.entries] if own.ndim else own for name, own in streams.items()
            }
        if SHIFT in streams and (start := block.noise_start(tile)) is not None:
            streams = {**streams, POSITION: start}
        if self._has_scalars:
            copies = {
                k: v.to(block.device, block.dtype, copy=True) for k, v in self._shared.items()
            }
            self.scalars = {**block.scalars(tile), **copies}
        return self.arranged(slots, self.scalars), streams

    def arranged(self, slots: Slots, scalars: Scalars) -> Slots:
        """Slots as the nodes get them at this step: with the scalars, and with rings rotated."""
        if scalars:
            slots = filled = [dict(own) for own in slots]
            for (index, name), value in scalars.items():
                filled[index][name] = value
        for index in self.group.rings:
            oldest = self.coefficients.numbers[index]["step"] - 1
            slots = [*slots[:index], _rotated(slots[index], oldest), *slots[index + 1 :]]
        return slots

    def _pass(self, slots: Slots, streams: dict[str, Tensor], totals: Sequence[Tensor]) -> Pass:
        group, dtype = self.group, self.block.dtype
        narrow = group.narrow or {dtype} != set(map(_dtype, streams.values()))
        values = self.coefficients.values
        return Pass(group.fused, group.nodes, values, slots, streams, totals, dtype, narrow)

    def _eagerly(self, run: Pass, pause: Pause | None) -> Any:
        if pause is None:
            return run.finish()
        if (bucket := self._bucket) is None or not isinstance(pause, Measure):
            return run.measure()
        if pause.tensorwise:
            return run.measure(lengths=bucket.lengths)
        present = _per_entry(bucket, bucket.present, torch.bool) if bucket.has_gaps else None
        return run.measure(present=present)


class MixedLaunch(Launch):
    """A bucket whose parameters differ in their step counts: `each` has one's coefficients.

    A coefficient in which they differ becomes a tensor, with a value for each entry.
    """

    def __init__(
        self,
        group: Group,
        bucket: Bucket,
        each: Sequence[Coefficients | None],
        shared: Scalars,
        dither: Dither | None,
    ) -> None:
        first = next(filter(None, each))
        super().__init__(group, bucket, first, shared, dither)
        self._each = [own or first for own in each]

    def _eagerly(self, run: Pass, pause: Pause | None) -> Any:
        run.coefficients = [
            {name: self._merged([own.values[index][name] for own in self._each]) for name in names}
            for index, names in enumerate(self.coefficients.values)
        ]
        with TensorsAsNumbers(None):
            return super()._eagerly(run, pause)

    def _merged(self, values: Sequence[Any]) -> Any:
        if values.count(values[0]) == len(values):
            return values[0]
        if isinstance(values[0], Sequence):
            return tuple(map(self._merged, zip(*values, strict=True)))
        assert self._bucket is not None
        return _per_entry(self._bucket, values, self.block.dtype)


def _per_entry(bucket: Bucket, values: Sequence[Any], dtype: torch.dtype) -> Tensor:
    each = torch.tensor(values, dtype=dtype, device="cpu")
    return bucket.per_entry(uploaded(each, bucket.device))


def _rotated(slots: Mapping[str, Any], turns: int) -> dict[str, Any]:
    """A node's slots, with the buffers of each `ring` rotated."""
    return {
        name: slot[turns % len(slot) :] + slot[: turns % len(slot)]
        if isinstance(slot, tuple)
        else slot
        for name, slot in slots.items()
    }
