"""Gives each sharded tensor to one rank, and keeps the ranks in step while each works alone."""

import builtins
import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from optzero.engine.distributed.grid import Grid, Place

CPU_BUCKET = 2**21
ACCELERATOR_BUCKET = 2**26
"""The most elements that a rank is sent at once, unless one tensor has more."""

_DONE = 0
_FAILED = 2**8
_MESSAGE_BYTES = 2048


def bucket_size(device: torch.device) -> int:
    return CPU_BUCKET if device.type == "cpu" else ACCELERATOR_BUCKET


def cost(shape: tuple[int, ...]) -> int:
    """The work of multiplying a tensor, as a matrix, by a square one on its shorter side."""
    size = math.prod(shape)
    return size * min(shape[0], size // shape[0]) if size and shape else size


def balanced(
    costs: Sequence[int], places: Sequence[Place], earlier: Counter[Place]
) -> dict[Place, list[int]]:
    """The indices of each rank's tensors, the dearest first.

    Each goes to the rank that has the least so far. Ties go to the rank that has the least of
    `earlier` plans, to which this one is then added.
    """
    loads = sorted((0, earlier[place], place) for place in places)
    shares: dict[Place, list[int]] = {place: [] for place in places}
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, before, place = loads[0]
        heapq.heapreplace(loads, (load + costs[index], before, place))
        shares[place].append(index)
        earlier[place] += costs[index]
    return shares


class Meeting:
    """Lets a rank that works alone ask all for a collective, and tells all if one has failed.

    Nodes do not declare what they read, and a rank with no work would never know. So each rank
    says what it needs next, in one all-reduce, and all `serve` that until none needs anything.
    Requests are numbers from 1 to 255.
    """

    def __init__(self, grid: Grid, serve: Callable[[int], None]) -> None:
        self._grid, self._serve = grid, serve
        self._over = False

    def ask(self, request: int) -> None:
        while True:
            granted = int(self._grid.largest([request]))
            if granted >= _FAILED:
                raise self._failure(granted, None)
            if granted != _DONE:
                self._serve(granted)
            if granted == request:
                return

    def __enter__(self) -> "Meeting":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.ask(_DONE)
        elif isinstance(error, Exception) and not self._over:
            self._failure(int(self._grid.largest([self._own_failure])), error)

    @property
    def _own_failure(self) -> int:
        return _FAILED + self._grid.places.index(self._grid.here)

    def _failure(self, code: int, error: Exception | None) -> Exception:
        """The error of the rank that `code` names, with its text and nearest built-in class."""
        self._over, text = True, b""
        if code == self._own_failure:
            names = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
            text = f"{next(names)} {error}".encode()[:_MESSAGE_BYTES]
        shared = self._grid.largest(list(text.ljust(_MESSAGE_BYTES, b"\0"))).tolist()
        name, _, message = bytes(shared).rstrip(b"\0").decode(errors="replace").partition(" ")
        found: Exception = getattr(builtins, name)(f"On another rank: {message}")
        return found
