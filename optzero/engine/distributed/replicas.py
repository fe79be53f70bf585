"""Finds the ranks that train the same model as this one."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optzero.core.errors import ConfigError
from optzero.engine.distributed.ranks import Peers, Ranks
from optzero.engine.distributed.sharding import sharding_of

_REMEDY = (
    "Build the optimizer with `process_group=`: the group of the ranks that train this model "
    'together, "world" for all ranks, or "self" if this rank trains alone.'
)


@dataclass
class Replicas:
    """The `process_group` that an optimizer was given, and what it has found without one."""

    given: Any = None
    _found: dict[tuple[int, ...], Peers] = field(default_factory=dict)
    """By the ids of the parameters. One rank may make a new engine alone, and cannot ask again."""

    def __post_init__(self) -> None:
        is_group = dist.is_available() and isinstance(self.given, dist.ProcessGroup)
        if not is_group and self.given not in (None, "world", "self"):
            raise ConfigError(
                'process_group is a ProcessGroup that this rank is in, "world" or "self", not '
                f"{self.given!r}."
            )

    @property
    def named(self) -> bool:
        """Whether the user has said that other ranks hold the same parameters."""
        return self.given not in (None, "self")

    def of(self, params: Sequence[Tensor]) -> Ranks:
        meshes = list(dict.fromkeys(own.mesh for own in map(sharding_of, params) if own))
        if meshes and self.given is not None:
            raise ConfigError(
                "The parameters are sharded, so their device mesh says which ranks work together. "
                "Leave process_group out."
            )
        find = partial(on_meshes, meshes) if meshes else partial(self._find, params)
        return Ranks(find, divides=self.named)

    def _find(self, params: Sequence[Tensor]) -> Peers:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if not (several and params) or self.given == "self":
            return Peers()
        key = tuple(map(id, params))
        if key not in self._found:
            peers = self._search(params)
            if not peers.groups:  # A wrapper may yet come.
                return peers
            self._found[key] = peers
        return self._found[key]

    def _search(self, params: Sequence[Tensor]) -> Peers:
        """Hosts pass bare parameters, so their wrappers are looked for among the live objects."""
        objects, wanted = gc.get_objects(), set(map(id, params))
        wrappers = [item for item in objects if issubclass(type(item), DistributedDataParallel)]
        synced = {wrapper: _synced(wrapper) for wrapper in wrappers}
        wrappers = [wrapper for wrapper in wrappers if not wanted.isdisjoint(synced[wrapper])]
        places = {key: place for wrapper in wrappers for key, place in synced[wrapper].items()}
        unwrapped = frozenset(i for i, param in enumerate(params) if id(param) not in places)
        device = params[0].device
        if self.named:
            group = dist.group.WORLD if self.given == "world" else self.given
            return Peers([group], device, unwrapped)
        if not wrappers:
            owned = {id(param) for param in params if isinstance(param, nn.Parameter)}
            frozen = gc.get_freeze_count() and owned.difference(map(id, objects))
            return (
                _unsure("After gc.freeze() a DDP wrapper cannot be found.") if frozen else Peers()
            )
        if unwrapped:
            return _unsure(
                f"DDP averages the gradient of some parameters, not of {len(unwrapped)}."
            )
        groups = [wrapper.process_group for wrapper in wrappers]
        if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
            return _unsure("The parameters' DDP wrappers span different ranks.")
        # The order of live objects differs among ranks, and that of the parameters does not.
        group = next(w.process_group for w in wrappers if id(params[0]) in synced[w])
        mine = hash(tuple(places[id(param)] for param in params)) // 2
        extremes = torch.tensor([mine, -mine], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.sum():
            return _unsure("The ranks' optimizers hold different parameters of one model.")
        return Peers([group], device)


def on_meshes(meshes: Sequence[Any]) -> Peers:
    """The ranks of the widest mesh. Under tensor parallelism, some weights lie on a part of it."""
    ranks = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in meshes}
    widest = max(meshes, key=lambda mesh: len(ranks[mesh]))
    if not all(own <= ranks[widest] for own in ranks.values()):
        return Peers(doubt="No device mesh of the parameters spans the others. Use one that does.")
    return Peers([widest.get_group(axis) for axis in range(widest.ndim)], widest.device_type)


def _synced(wrapper: DistributedDataParallel) -> dict[int, int]:
    """The place of each parameter whose gradient a wrapper averages, by its id."""
    if "module" not in dir(wrapper):  # Its constructor has failed.
        return {}
    named = enumerate(wrapper.module.named_parameters())
    return {id(p): i for i, (name, p) in named if name not in wrapper.parameters_to_ignore}


def _unsure(reason: str) -> Peers:
    return Peers(doubt=f"{reason} {_REMEDY}")
