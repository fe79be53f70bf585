"""Runs the passes of a fused stage over one block."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optzero.core.node import Node
from optzero.core.space import Tensors
from optzero.engine.fused import inductor
from optzero.engine.fused.blocks import Block, Slots
from optzero.engine.fused.launches import Launcher
from optzero.engine.fused.passes import SHIFT, FusedNode, Measure, Pause, Tile
from optzero.engine.fused.rows import Rows
from optzero.engine.fused.scalars import TensorsAsNumbers
from optzero.engine.state.codes import BLOCK
from optzero.engine.torch_compat import copy_all


@dataclass(eq=False, slots=True)
class Cohort:
    """For each node, this step's host numbers and coefficients, for parameters that share them."""

    values: list[dict[str, Any]]
    coefficients: list[dict[str, Any]]
    spread: bool = False
    """Whether it stands for several, so that some coefficients have an entry for each element."""
    arguments: dict[inductor.Kernel, inductor.Arguments] = field(default_factory=dict)


class Program:
    """A stage's nodes with one group's settings, and the kernels that have been found for them."""

    def __init__(self, fused: Sequence[FusedNode], block: Block, launcher: Launcher | None) -> None:
        self.fused = fused
        self.launcher = launcher
        """None if it runs eagerly."""
        first, slots = block.params[0], enumerate(block.kept.slots)
        self.rings = [index for index, own in slots if tuple in map(type, own.values())]
        self.narrow = first.state_dtype != first.dtype or first.info.tensor.dtype != first.dtype
        self.kernels: dict[Hashable, inductor.Kernel | None] = {}
        self._constants: list[Hashable] = []

    def configure(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.fields = inductor.field_numbers(nodes)
        constants = list(map(inductor.constants, nodes))
        if constants != self._constants:
            self.kernels, self._constants = {}, constants


class Job:
    """One block with its numbers for this step."""

    def __init__(self, program: Program, block: Block, cohort: Cohort) -> None:
        self._program = program
        self.block = block
        self._cohort = cohort
        self._slots: Slots = ()
        self._before: tuple[list[Tensor], list[Tensor]] | None = None

    def run(
        self, streams: dict[str, Tensor], totals: Sequence[Tensor], pause: Pause | None
    ) -> list[Tensor]:
        """Starts one pass, given the totals of the measures so far.

        The last pass has no `pause`, and writes state and results. For any other, the list holds
        each tile's result once the launcher has been flushed.
        """
        block, program, last = self.block, self._program, pause is None
        lengths = present = None
        if isinstance(pause, Measure) and len(block.members) > 1:
            lengths = block.lengths if pause.tensorwise else None
            present = self._present() if block.absent and not pause.tensorwise else None
        if last and block.absent:
            state = [tensor for place in block.absent for tensor in block.alone(place).state]
            self._before = state, [tensor.clone() for tensor in state]
        # A kernel has one number for each coefficient, and reduces over its whole tile.
        plain = lengths is None and present is None and not self._cohort.spread
        launcher = program.launcher if plain and not isinstance(pause, str) else None
        compiled = launcher is not None and all(program.kernels.values())
        results: list[Tensor] = []
        for slots, pieces in block.tiles(streams, compiled, SHIFT in streams):
            slots = self._slots = block.with_scalars(slots)
            if launcher and (kernel := self._kernel(slots, pieces, totals, last, launcher.width)):
                tensors = inductor.tensors_of(self._turned(slots), pieces, totals)
                launcher.launch(kernel, self._cohort.arguments[kernel], tensors, results)
            elif compiled and not all(program.kernels.values()):
                return self.run(streams, totals, pause)  # Compiling has failed: use small tiles.
            else:
                tile = self._tile(slots, pieces, totals)
                with TensorsAsNumbers(None) if self._cohort.spread else _PLAIN:
                    if last:
                        tile.finish(program.fused)
                    else:
                        results.append(tile.measure(program.fused, lengths, present))
        return results

    def on_rows(self, updates: Tensors) -> "Job":
        """This job; or if its update is sparse, one for the rows which that has."""
        update = updates[self.block.members[0]]
        if update is None or not update.is_sparse:
            return self
        return Job(self._program, Rows(self.block, update), self._cohort)

    def finish(self) -> None:
        """Completes the state, once the last pass has run."""
        self.block.keep(self._slots)
        if self._before and self._before[0]:
            copy_all(*self._before)

    def _present(self) -> Tensor:
        present = torch.ones(len(self.block.members), dtype=torch.bool, device="cpu")
        present[list(self.block.absent)] = False
        return self.block.spread(present.to(self.block.device, non_blocking=True))

    def _turned(self, slots: Slots) -> Slots:
        """The slots, with the buffers of each `ring` rotated so that the oldest is first."""
        if self._program.rings:
            slots = list(slots)
            for index in self._program.rings:
                slots[index] = _rotated(slots[index], self._cohort.values[index]["step"] - 1)
        return slots

    def _tile(self, slots: Slots, streams: dict[str, Tensor], totals: Sequence[Tensor]) -> Tile:
        program, dtype = self._program, self.block.dtype
        narrow = program.narrow or streams["update"].dtype != dtype
        numbers = self._cohort.coefficients
        return Tile(program.nodes, numbers, self._turned(slots), streams, totals, dtype, narrow)

    def _kernel(
        self,
        slots: Slots,
        streams: dict[str, Tensor],
        totals: Sequence[Tensor],
        last: bool,
        width: int,
    ) -> inductor.Kernel | None:
        """The kernel for a tile, with this step's numbers made ready. None if there is none."""
        block, program, cohort = self.block, self._program, self._cohort
        # A kernel is not traced for sizes 0 and 1, be they counted in entries or in blocks.
        if streams["update"].shape[0] <= (BLOCK if block.coded else 1):
            return None
        bucket = len(block.members) > 1 and (block.has_scalars or SHIFT in streams)
        dtypes = [stream.dtype for stream in streams.values()]
        key = (last, bucket, *[total.ndim for total in totals], *dtypes)
        if key not in program.kernels:
            tile = self._tile(slots, streams, totals)
            program.kernels[key] = inductor.kernel_for(program.fused, tile, last, width)
        kernel = program.kernels[key]
        if kernel is not None and kernel not in cohort.arguments:
            numbers = kernel.prepare(program.fields + inductor.step_numbers(cohort.coefficients))
            cohort.arguments[kernel] = inductor.Arguments(numbers, block.dtype, block.device)
        return kernel


_PLAIN = nullcontext()


def _rotated(slots: Mapping[str, Any], turns: int) -> dict[str, Any]:
    return {
        name: slot[turns % len(slot) :] + slot[: turns % len(slot)]
        if isinstance(slot, tuple)
        else slot
        for name, slot in slots.items()
    }
