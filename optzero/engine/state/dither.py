"""The noise of stochastic rounding: a hash of the seed, the step and an entry's position.

With no generator to save or to share, a resumed run and every rank round alike, however the
entries are divided into buckets and tiles.
"""

import hashlib
import math

import torch
from torch import Tensor

from optzero.engine.devices import uploaded
from optzero.engine.state.params import Param

# Odd multipliers of Knuth's and of xxHash's, as signed 32-bit integers.
_FIRST, _SECOND = 0x9E3779B1 - 2**32, 0x85EBCA77 - 2**32


def noise(count: int, start: Tensor) -> Tensor:
    """Integers spread evenly between 0 and 2^16, for `count` entries from the position `start`.

    They are odd, and so never at an end: a value that needs no rounding does not move.
    """
    mixed = (torch.arange(count, dtype=torch.int32, device=start.device) + start) * _FIRST
    mixed = mixed.bitwise_xor_(mixed >> 15).mul_(_SECOND)
    return (mixed >> 16).bitwise_or_(1).add_(2**15)


def positions(values: list[int] | int, device: torch.device) -> Tensor:
    """Positions as the 32-bit integers that `noise` takes, which wrap around."""
    return uploaded(torch.tensor(values, device="cpu").int(), device)


class Dither:
    """Gives each parameter a range of positions, and shifts them all at each step."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._starts: dict[Param, int] = {}
        self.seek(0)

    def seek(self, step: int) -> None:
        self._shift = _hash(self._seed, step)
        self._shifts: dict[torch.device, Tensor] = {}

    def shift(self, device: torch.device) -> Tensor:
        """What this step adds to every position."""
        if device not in self._shifts:
            self._shifts[device] = positions(self._shift, device)
        return self._shifts[device]

    def start(self, param: Param) -> int:
        """The position of the first entry of this rank's part of a parameter."""
        if param not in self._starts:
            self._starts[param] = _hash(param.index, param.prefix) + _entries_before(param)
        return self._starts[param]

    def noise_for(self, param: Param, like: Tensor) -> Tensor:
        """This step's noise for a parameter, or for one of its slots."""
        start = positions(self.start(param) + self._shift, like.device)
        return noise(like.numel(), start).view(like.shape)


def _hash(*words: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(words).encode(), digest_size=4).digest(), "little")


def _entries_before(param: Param) -> int:
    """How many entries earlier ranks hold, if the parameter is divided by rows."""
    if not (param.sharding and param.size and param.shape and param.holds_whole_rows):
        return 0
    rows = torch.arange(param.whole_shape[0], device=param.device)
    return int(param.sharding.part_of(rows)[0]) * math.prod(param.shape[1:])
