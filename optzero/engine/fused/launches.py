"""The two ways of launching kernels: one for each tile, or one for many tiles where they lie."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from optzero.engine.fused.inductor import Arguments, Kernel, on_device

WIDTH = 16
"""The tiles that one launch takes. Compiling takes longer with each, and arguments are limited."""


class Launcher:
    """Runs each tile at once. Small tensors should have been copied into buckets."""

    width = 1

    def launch(
        self, kernel: Kernel, numbers: Arguments, tensors: Sequence[Tensor], results: list[Tensor]
    ) -> None:
        """Runs a kernel on a tile by the next `flush`, and adds what it returns to `results`."""
        results += kernel.run(numbers.tensor, *tensors)

    def flush(self) -> None:
        """Launches whatever is waiting."""


class _Waiting(NamedTuple):
    numbers: Arguments
    tensors: Sequence[Tensor]
    results: list[Tensor]


class ManyAtOnce(Launcher):
    """Collects tiles until it has a launch's worth. Each has its own numbers, so any can share."""

    def __init__(self) -> None:
        self.width = WIDTH
        self._waiting: dict[Kernel, list[_Waiting]] = {}

    def launch(
        self, kernel: Kernel, numbers: Arguments, tensors: Sequence[Tensor], results: list[Tensor]
    ) -> None:
        waiting = self._waiting.setdefault(kernel, [])
        waiting.append(_Waiting(numbers, tensors, results))
        if len(waiting) == self.width:
            self._run(kernel)

    def flush(self) -> None:
        for kernel in list(self._waiting):
            self._run(kernel)

    def _run(self, kernel: Kernel) -> None:
        tiles = self._waiting.pop(kernel)
        spare, first = self.width - len(tiles), tiles[0].numbers
        rows = [tile.numbers.values for tile in tiles] + [first.values] * spare
        tensors = [tensor for tile in tiles for tensor in tile.tensors]
        padding = [tensor for idle in kernel.idle[:spare] for tensor in idle]
        numbers = on_device([value for row in rows for value in row], first.dtype, first.device)
        for tile, result in zip(tiles, kernel.run(numbers, *tensors, *padding), strict=False):
            tile.results.append(result)
