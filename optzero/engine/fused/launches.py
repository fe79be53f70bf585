"""The two ways of launching kernels: one for each tile, or one for many tiles where they lie."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from optzero.engine.fused.inductor import Arguments, Kernel, on_device

WIDTH = 16
"""The tiles that one launch takes. Compiling takes longer with each, and arguments are limited."""


class _Waiting(NamedTuple):
    numbers: Arguments
    tensors: Sequence[Tensor]
    results: list[Tensor]


class Launcher:
    """Launches a kernel for each tile. Small tensors should have been copied into buckets.

    They are made back to back: each empties a CPU's caches, which slows any Python after it.
    """

    width = 1

    def __init__(self) -> None:
        self._waiting: dict[Kernel, list[_Waiting]] = {}

    def launch(
        self, kernel: Kernel, numbers: Arguments, tensors: Sequence[Tensor], results: list[Tensor]
    ) -> None:
        """Runs a kernel on a tile by the next `flush`, and adds what it returns to `results`."""
        self._waiting.setdefault(kernel, []).append(_Waiting(numbers, tensors, results))

    def flush(self) -> None:
        while self._waiting:
            kernel = next(iter(self._waiting))
            tiles = self._waiting.pop(kernel)
            for start in range(0, len(tiles), self.width):
                self._run(kernel, tiles[start : start + self.width])

    def _run(self, kernel: Kernel, tiles: Sequence[_Waiting]) -> None:
        tiles[0].results.extend(kernel.run(tiles[0].numbers.tensor, *tiles[0].tensors))


class ManyAtOnce(Launcher):
    """Launches one kernel for many tiles. Each has its own numbers, so any can share."""

    def __init__(self) -> None:
        super().__init__()
        self.width = WIDTH

    def _run(self, kernel: Kernel, tiles: Sequence[_Waiting]) -> None:
        spare, first = self.width - len(tiles), tiles[0].numbers
        rows = [tile.numbers.values for tile in tiles] + [first.values] * spare
        tensors = [tensor for tile in tiles for tensor in tile.tensors]
        padding = [tensor for idle in kernel.idle[:spare] for tensor in idle]
        numbers = on_device([value for row in rows for value in row], first.dtype, first.device)
        for tile, result in zip(tiles, kernel.run(numbers, *tensors, *padding), strict=False):
            tile.results.append(result)
