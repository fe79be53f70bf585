"""The two forms of the state of a sharded parameter that one rank owns.

In steps it is gathered: the owner has each slot whole, and the others an empty tensor. For
checkpoints, and for a new engine, it is sharded: each slot is a DTensor cut by rows, or if it is
a single number, the same on all ranks. That form has the keys and shapes of one process's state
and does not say who owned what, so all of torch's tools can save, gather and reshard it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.slots import Slot
from optzero.engine.distributed import is_sharded, local, unsharded
from optzero.engine.distributed.grid import Grid, Parcel, Place
from optzero.engine.distributed.owners import bucket_size
from optzero.engine.state import codes
from optzero.engine.state.floats import BITS
from optzero.engine.state.params import Param
from optzero.engine.state.store import Saved, Store


class Entry(NamedTuple):
    """One tensor of the state, under `state[param][key]`."""

    param: Tensor
    key: str
    dtype: torch.dtype
    device: torch.device
    parcel: Parcel
    cut: bool


class ShardingStore(Store):
    """Reserves slots in another store, in the sharded form, and lists them in `entries`.

    `owner_of` gives the rank that owns a slot, from its parameter and its key.
    """

    def __init__(self, store: Store, grid: Grid, owner_of: Callable[[Tensor, str], Place]) -> None:
        vars(self).update(vars(store))
        self._whole, self._grid, self._owner_of = store, grid, owner_of
        self.entries: dict[tuple[int, str], Entry] = {}

    def reserve(self, param: Param, key: str, slot: Slot) -> None:
        entries, name = self.state[param.owner], param.prefix + key
        if self._is_sharded(param, name, slot) and name + codes.SCALE not in entries:
            self.reserved[id(param.owner), name] = param, slot
        else:
            self._unshard(param, name)
            self._whole.reserve(param, key, slot)
        self._cut(param, name, slot)

    def reserve_codes(self, param: Param, key: str, slot: Slot) -> None:
        name, record = param.prefix + key, codes.scale_record(param)
        own, scale = codes.as_slots(param, slot)
        parts = [(param, name, own), (record, name + codes.SCALE, scale)]
        if all(self._is_sharded(*part) for part in parts):
            self.reserved |= {(id(param.owner), k): (whose, kind) for whose, k, kind in parts}
        else:
            self._unshard(param, name)
            self._whole.reserve_codes(param, key, slot)
        for part in parts:
            self._cut(*part)

    def _is_sharded(self, param: Param, name: str, slot: Slot) -> bool:
        """Whether a slot can stay as it is. Any other is made whole first, one at a time."""
        found: Any = self.state[param.owner].get(name)
        shape = param.whole_shape if slot.shape is None else slot.shape
        return is_sharded(found) and (found.shape, found.dtype, local(found).is_meta) == (
            shape,
            param.dtype_of(slot),
            param.device.type == "meta",
        )

    def _unshard(self, param: Param, name: str) -> None:
        entries = self.state[param.owner]
        for own in filter(entries.__contains__, (name, name + codes.SCALE)):
            if is_sharded(entries[own]) and not entries[own].is_meta:
                entries[own] = unsharded(entries[own])

    def _cut(self, param: Param, name: str, slot: Slot) -> None:
        """Keeps only this rank's rows of a slot, and lists it."""
        entries, grid = self.state[param.owner], self._grid
        rows = grid.by_rows
        for own in filter(entries.__contains__, (name, name + BITS)):
            tensor, shape = entries[own], tuple(entries[own].shape)
            cut = bool(shape) and not slot.host
            boxes = grid.boxes(shape, rows if cut else None)
            assert boxes is not None
            if cut:
                sharded = is_sharded(tensor)
                part = rows.part_of(tensor) if sharded else boxes[grid.here].of(tensor).clone()
                entries[own] = rows.wrap(part.to(param.device), shape)
            parcel = Parcel(shape, boxes, self._owner_of(param.owner, own))
            entry = Entry(param.owner, own, tensor.dtype, local(entries[own]).device, parcel, cut)
            self.entries[id(param.owner), own] = entry


class OwnersStore(Store):
    """Lets the stages that a rank runs for itself adopt the gathered state of another store."""

    def __init__(self, store: Store) -> None:
        vars(self).update(vars(store), reserved={}, gaps=[])
        self._store = store

    def pack(self, params: Sequence[Param], key: str) -> Tensor:
        self._store.unwatch()
        return super().pack(params, key)


def gather(state: Saved, grid: Grid, entries: Sequence[Entry]) -> None:
    """Brings each entry to its owner. All ranks must call this."""
    here = grid.here
    for like, some in _loads([entry for entry in entries if entry.cut]):
        shards = [local(state[entry.param][entry.key]) for entry in some]
        wholes = grid.to_owners([entry.parcel for entry in some], shards, like)
        for index, entry in enumerate(some):
            state[entry.param][entry.key] = wholes.get(index, _nothing(entry))
    for entry in entries:
        if not entry.cut and entry.parcel.owner != here:
            state[entry.param][entry.key] = _nothing(entry)


def shard(state: Saved, grid: Grid, entries: Sequence[Entry]) -> None:
    """The inverse of `gather`, for the entries that the host has left in place."""
    here, rows = grid.here, grid.by_rows
    for like, some in _loads([e for e in entries if e.key in state.get(e.param, ())]):
        mine = {i: state[e.param][e.key] for i, e in enumerate(some) if e.parcel.owner == here}
        shards = grid.from_owners([entry.parcel for entry in some], mine, like)
        for entry, part in zip(some, shards, strict=True):
            own = part.clone()  # A view would keep the whole buffer alive, and be saved with it.
            state[entry.param][entry.key] = rows.wrap(own, entry.parcel.shape) if entry.cut else own


def _nothing(entry: Entry) -> Tensor:
    shape = (0,) * max(1, len(entry.parcel.shape))
    return torch.empty(shape, dtype=entry.dtype, device=entry.device)


def _loads(entries: Sequence[Entry]) -> Iterator[tuple[Tensor, list[Entry]]]:
    """Entries that travel together, of which no rank owns more than a bucket, and their kind."""
    loads: dict[tuple[torch.dtype, torch.device, int], list[Entry]] = {}
    totals: dict[tuple[torch.dtype, torch.device, Place], int] = {}
    for entry in entries:
        kind, owner = (entry.dtype, entry.device), entry.parcel.owner
        before = totals.get((*kind, owner), 0)
        totals[(*kind, owner)] = before + math.prod(entry.parcel.shape)
        loads.setdefault((*kind, before // bucket_size(entry.device)), []).append(entry)
    for (dtype, device, _), some in loads.items():
        yield torch.empty(0, dtype=dtype, device=device), some
