"""Chooses which parameters of a fused stage share a bucket, and copies tensors into one."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.engine.stages.stage import chunked
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import copy_all


class Sizes(NamedTuple):
    """Limits on the pieces, in elements."""

    small: int  # Copying a tensor of up to this size costs less than a call of its own.
    bucket: int
    tile: int  # The eager path's temporaries for one tile should stay in cache.


CPU = Sizes(small=2**14, bucket=2**17, tile=2**17)
ACCELERATOR = Sizes(small=2**21, bucket=2**23, tile=2**23)
_SHORTEST_RUN = 4


def sizes_for(device: torch.device) -> Sizes:
    return CPU if device.type == "cpu" else ACCELERATOR


def partition(
    members: Sequence[int], params: Sequence[Param], alone: Callable[[int], bool]
) -> list[list[int]]:
    """The indices of the parameters in each block. Sizes count all shards, so that ranks agree."""
    sizes = sizes_for(params[members[0]].device)
    counts = {index: math.prod(params[index].whole_shape) for index in members}
    large = {index: [index] for index in members if counts[index] > sizes.small or alone(index)}
    small = [index for index in members if index not in large]
    small.sort(key=lambda index: params[index].whole_shape[1:])  # So that `Bucket` finds runs.
    return chunked(small, counts.__getitem__, sizes.bucket) + list(large.values())


class Scratch(dict[tuple[str, torch.dtype, torch.device], Tensor]):
    """Reusable buffers, one for each input of a stage, which all its buckets use in turn."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._zeros: dict[Hashable, Tensor] = {}

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """What stands in for a tensor that is absent from a bucket. Nobody writes to it."""
        key = shape, like.dtype, like.device
        if key not in self._zeros:
            self._zeros[key] = like.new_zeros(shape)
        return self._zeros[key]

    def __missing__(self, key: tuple[str, torch.dtype, torch.device]) -> Tensor:
        self[key] = torch.empty(self.size, dtype=key[1], device=key[2])
        return self[key]


class Bucket:
    """A flat buffer for one input, such as the gradients, and each parameter's view of it.

    A CPU concatenates tensors in a third of the time in which it copies them one by one. That takes
    a run of tensors whose shapes differ in the first axis alone.
    """

    def __init__(self, flat: Tensor, views: list[Tensor]) -> None:
        self.flat, self.views = flat, views
        self._runs: list[tuple[slice, Tensor]] = []
        self._rest: list[int] = []
        for _, found in groupby(range(len(views)), lambda i: (views[i].shape[1:], views[i].ndim)):
            run = list(found)
            first = views[run[0]]
            if flat.is_cpu and len(run) >= _SHORTEST_RUN and first.ndim and first.numel():
                rows = sum(len(views[index]) for index in run)
                joined = first.as_strided((rows, *first.shape[1:]), first.stride())
                self._runs.append((slice(run[0], run[-1] + 1), joined))
            else:
                self._rest += run
        self._rest_views = [views[index] for index in self._rest]

    def filled(self, parts: Sequence[Tensor]) -> Tensor:
        for run, joined in self._runs:
            torch.cat(parts[run], out=joined)  # type: ignore[arg-type]
        if self._rest:
            copy_all(self._rest_views, [parts[index] for index in self._rest])
        return self.flat
