"""Moves tensors between their shards and the one rank that owns each, many in one all-to-all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optzero.engine.distributed.sharding import Sharding
from optzero.engine.torch_compat import copy_all

Place = tuple[int, ...]
"""A rank's coordinate on each axis of a grid."""


class Box(NamedTuple):
    """The entries of a tensor that one rank holds."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(a, a + n) for a, n in zip(self.starts, self.shape, strict=True))]


Boxes = dict[Place, Box]


class Parcel(NamedTuple):
    """A tensor to be moved: its whole shape, where its shards lie, and who owns it."""

    shape: tuple[int, ...]
    boxes: Boxes
    owner: Place


@dataclass(frozen=True)
class Grid:
    """The ranks that hold different shards of a tensor: the axes of its mesh that cut it."""

    mesh: Any
    axes: tuple[int, ...]

    @classmethod
    def of(cls, sharding: Sharding | None) -> "Grid | None":
        """None if this rank holds all of the tensor."""
        if sharding is None:
            return None
        mesh, placements = sharding.mesh, enumerate(sharding.placements)
        axes = tuple(i for i, own in placements if not own.is_replicate() and mesh.size(i) > 1)
        return cls(mesh, axes) if axes else None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(self.mesh.size, self.axes))

    @property
    def places(self) -> list[Place]:
        return _places(self.sizes)

    @property
    def here(self) -> Place:
        coordinate = self.mesh.get_coordinate()
        return tuple(coordinate[axis] for axis in self.axes)

    @property
    def by_rows(self) -> Sharding:
        """The layout that cuts a tensor's first axis among all ranks of the grid."""
        from torch.distributed.tensor import Replicate, Shard

        axes = range(self.mesh.ndim)
        return Sharding(self.mesh, tuple(Shard(0) if i in self.axes else Replicate() for i in axes))

    def boxes(self, shape: tuple[int, ...], sharding: Sharding | None) -> Boxes | None:
        """Each rank's shard, or None if those are no boxes. Unsharded, each has the whole."""
        placements = () if sharding is None else tuple(sharding.placements[i] for i in self.axes)
        return _boxes(shape, placements, self.sizes)

    def to_owners(
        self, parcels: Sequence[Parcel], shards: Sequence[Tensor], like: Tensor
    ) -> dict[int, Tensor]:
        """The tensors that this rank owns, by index, whole. They get `like`'s dtype and device."""
        here, owned = self.here, _by_owner(parcels)
        mine = owned.get(here, [])
        sent = [shards[index] for place in self.places for index in owned.get(place, ())]
        flat = self._all_to_all(
            sent, like, lambda src, dst: sum(parcels[i].boxes[src].size for i in owned.get(dst, ()))
        )
        wholes = {index: like.new_empty(parcels[index].shape) for index in mine}
        targets = [parcels[i].boxes[place].of(wholes[i]) for place in self.places for i in mine]
        if targets:
            copy_all(targets, _views(flat, [target.shape for target in targets]))
        return wholes

    def from_owners(
        self, parcels: Sequence[Parcel], wholes: dict[int, Tensor], like: Tensor
    ) -> list[Tensor]:
        """The inverse of `to_owners`: this rank's shard of each tensor, as views of one buffer."""
        here, owned = self.here, _by_owner(parcels)
        mine = owned.get(here, [])
        sent = [parcels[i].boxes[place].of(wholes[i]) for place in self.places for i in mine]
        wholes.clear()  # So that they are freed once they are packed.
        flat = self._all_to_all(
            sent, like, lambda src, dst: sum(parcels[i].boxes[dst].size for i in owned.get(src, ()))
        )
        order = [index for place in self.places for index in owned.get(place, ())]
        views = _views(flat, [parcels[index].boxes[here].shape for index in order])
        return [view for _, view in sorted(zip(order, views, strict=True), key=lambda p: p[0])]

    def largest(self, values: Sequence[int]) -> Tensor:
        """The maximum of each number over the grid."""
        found = torch.tensor(values, dtype=torch.int32, device=self.mesh.device_type)
        for axis in self.axes:
            dist.all_reduce(found, dist.ReduceOp.MAX, self.mesh.get_group(axis))
        return found

    def _all_to_all(
        self, pieces: list[Tensor], like: Tensor, size: Callable[[Place, Place], int]
    ) -> Tensor:
        """Takes pieces in the order of their destinations, and gives them in that of their sources.

        `size(source, destination)` counts elements. A mesh has process groups only along its axes,
        so they travel along one axis after another. Before axis `k`, the block at position `j`
        comes from `j[:k] + here[k:]` and goes to `here[:k] + j[k:]`.
        """
        here, places, width = self.here, self.places, like.element_size()
        # Collectives run on the mesh's device, though a shard may be offloaded to the CPU.
        flat = like.new_empty(sum(map(Tensor.numel, pieces)), device=self.mesh.device_type)
        if pieces:
            copy_all(_views(flat, [piece.shape for piece in pieces]), pieces)
        pieces.clear()
        for k, axis in enumerate(self.axes):
            sent, got = (
                {j: size(j[:at] + here[at:], here[:at] + j[at:]) for j in places}
                for at in (k, k + 1)
            )
            by_peer = sorted(places, key=lambda j, k=k: j[k])  # type: ignore[misc]
            flat = _reordered(flat, sent, places, by_peer)
            incoming, outgoing = [0] * self.sizes[k], [0] * self.sizes[k]
            for j in places:
                incoming[j[k]] += got[j] * width
                outgoing[j[k]] += sent[j] * width
            received, group = flat.new_empty(sum(got.values())), self.mesh.get_group(axis)
            # As bytes, which every backend takes.
            dist.all_to_all_single(
                received.view(torch.uint8), flat.view(torch.uint8), incoming, outgoing, group
            )
            flat = _reordered(received, got, by_peer, places)
        return flat.to(like.device)


@lru_cache
def _places(sizes: tuple[int, ...]) -> list[Place]:
    return list(product(*map(range, sizes)))


@lru_cache(maxsize=1024)
def _boxes(
    shape: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...]
) -> Boxes | None:
    """Axes cut as `torch.chunk` does, from the first to the last.

    But FSDP2 cuts what tensor parallelism has left, though its axis comes first. Its placement
    then has a `split_factor`: the number of pieces that there already were.
    """
    if any(own.is_partial() for own in placements):
        return None
    order = sorted(range(len(placements)), key=lambda k: getattr(placements[k], "split_factor", 1))
    for k, own in enumerate(placements):
        later = [sizes[i] for i in range(k + 1, len(sizes)) if placements[i].dim == own.dim]
        if getattr(own, "split_factor", 1) not in (1, math.prod(later)):
            return None

    def box(place: Place) -> Box:
        starts, lengths = [0] * len(shape), list(shape)
        for k in order:
            dim = placements[k].dim
            chunk = -(-lengths[dim] // sizes[k])
            skipped = min(place[k] * chunk, lengths[dim])
            starts[dim], lengths[dim] = starts[dim] + skipped, min(chunk, lengths[dim] - skipped)
        return Box(tuple(starts), tuple(lengths))

    return {place: box(place) for place in _places(sizes)}


def _by_owner(parcels: Sequence[Parcel]) -> dict[Place, list[int]]:
    owned: dict[Place, list[int]] = {}
    for index, parcel in enumerate(parcels):
        owned.setdefault(parcel.owner, []).append(index)
    return owned


def _views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _reordered(flat: Tensor, sizes: dict[Place, int], old: list[Place], new: list[Place]) -> Tensor:
    if old == new:
        return flat
    blocks = dict(zip(old, flat.split_with_sizes([sizes[j] for j in old]), strict=True))
    return torch.cat([blocks[j] for j in new])
