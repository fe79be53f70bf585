"""The optimizer's `state`: plain tensors of fixed shape, under the real parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.errors import StateWarning, warn
from optzero.core.selector import ParamInfo
from optzero.core.slots import Slot
from optzero.engine.distributed import local, sharding_of, unsharded
from optzero.engine.state import codes, floats, rounding
from optzero.engine.state.dither import Dither
from optzero.engine.state.params import SHARED, Param
from optzero.engine.state.rounding import LOW_PRECISION, ROUNDING, Rounding
from optzero.engine.torch_compat import write_count

Saved = MutableMapping[Tensor, dict[str, Any]]

STEP = Slot(0, (), torch.int32, host=True)
MISSING = "is missing"


def buffers(slots: Mapping[str, Slot]) -> Iterator[tuple[str, Slot]]:
    """The tensors behind some slots, by name. A ring has several."""
    for name, slot in slots.items():
        if slot.length:
            yield from ((f"{name}.{index}", slot) for index in range(slot.length))
        else:
            yield name, slot


class Reserved(NamedTuple):
    """A slot in use, with the whole of its key in the state of `param.owner`."""

    param: Param
    key: str
    slot: Slot


class Store:
    """Allocates the slots that stages reserve, or adopts the tensors that are already in `state`.

    That one path serves a new optimizer, a loaded checkpoint, a model that has moved and a group
    that was added.
    """

    def __init__(
        self, state: Saved, holder: Tensor, former: "Store | None", dither: Dither | None
    ) -> None:
        self.state = state
        self.dither = dither
        """The source of noise, if anything is rounded stochastically."""
        self.holder = holder
        """The parameter under which state is kept that belongs to no one parameter."""
        self.reserved: dict[tuple[int, str], tuple[Param, Slot]] = {}
        """Every slot in use, by the id of its owner and its key."""
        self.gaps: list[tuple[Param, str, str]] = []
        """The slots that had to be allocated: parameter, key, and why none could be adopted."""
        self.vectors: dict[str, list[tuple[int, tuple[int, ...]]]] = {}
        """For each whole-vector node, by path: the id and shape of each of its parameters."""
        self._former_vectors = former.vectors if former else {}
        self._shards: list[Tensor] | None = None  # None while the state holds only plain tensors.
        self._seen: list[int] | None = None
        self._held: list[object] = []
        for owner, entries in list(state.items()):
            if owner is not holder:
                for key in [key for key in entries if key.startswith(SHARED)]:
                    state[holder][key] = entries.pop(key)

    def reserve(self, param: Param, key: str, slot: Slot) -> None:
        """Makes sure that the state has this slot, in the right shape, dtype and device."""
        like_param = slot.shape is None
        shape = param.whole_shape if slot.shape is None else slot.shape
        sharding = param.sharding if like_param else None
        dtype = param.dtype_of(slot)
        device = torch.device("cpu") if slot.host else param.device
        key = param.prefix + key
        if dtype is not torch.int8:
            _decode(self.state[param.owner], key)
        found = self.state[param.owner].get(key)
        if isinstance(found, Tensor) and found.is_meta and device.type != "meta":
            found = None  # The model was built on `meta`, and has only now been given memory.
        if slot.host and dtype is torch.float64:
            usable = isinstance(found, Tensor) and found.shape == shape
            self._reserve_float(param, key, slot, usable)
            if not usable:
                self.gaps.append((param, key, _misfit(found, shape)))
            return
        if isinstance(found, Tensor) and found.shape == shape:
            tensor = sharding.part_of(found.to(device)) if sharding else unsharded(found)
            tensor = tensor.detach().to(device, dtype).contiguous()
        else:
            self.gaps.append((param, key, _misfit(found, shape)))
            tensor = torch.empty(param.shape if sharding else shape, dtype=dtype, device=device)
            slot.start(tensor)
        self.state[param.owner][key] = sharding.wrap(tensor, shape) if sharding else tensor
        self.reserved[id(param.owner), key] = param, slot

    def reserve_codes(self, param: Param, key: str, slot: Slot) -> None:
        """Reserves a slot that is kept in 8 bits, and its scales. Floats there are encoded."""
        entries, record = self.state[param.owner], codes.scale_record(param)
        found, values = entries.get(param.prefix + key), None
        if isinstance(found, Tensor) and found.is_floating_point() and not found.is_meta:
            self.reserve(param, key, replace(slot, dtype=torch.float32))
            values = local(entries.pop(param.prefix + key))
        gaps, (own, scale) = len(self.gaps), codes.as_slots(param, slot)
        self.reserve(param, key, own)
        self.reserve(record, key + codes.SCALE, scale)
        if values is not None:
            del self.gaps[gaps:]
            codes.write(self.get(param, key), self.get(record, key + codes.SCALE), values, None)

    def scratch(self) -> "Store":
        """An empty store, for binding a stage only to look at it."""
        return Store(defaultdict(dict), self.holder, None, None)

    def joined(self, params: Sequence[Param]) -> Param:
        """The record of `params` as one vector, whose state belongs to no one of them."""
        widest = max(params, key=lambda param: param.dtype.itemsize)
        shape = (sum(param.size for param in params),)
        return Param(
            info=ParamInfo(torch.empty(shape, dtype=widest.dtype, device="meta"), "vector"),
            name="all parameters",
            index=params[0].index,
            shape=shape,
            dtype=widest.dtype,
            state_dtype=widest.state_dtype,
            device=params[0].device,
            groups=tuple(sorted({group for param in params for group in param.groups})),
            owner=self.holder,
            prefix=SHARED,
        )

    def divide_vector(self, params: Sequence[Param], key: str) -> None:
        """Gives each parameter its part of a slot that was saved for all of them as one vector."""
        whole = self.state[self.holder].get(SHARED + key)
        sizes = [param.whole_size for param in params] if whole is not None else []
        if isinstance(whole, Tensor) and whole.shape in ((), (sum(sizes),)):
            del self.state[self.holder][SHARED + key]
            parts = whole.split_with_sizes(sizes) if whole.ndim else [whole] * len(params)
            for param, part in zip(params, parts, strict=True):
                shape = param.whole_shape if whole.ndim else ()
                self.state[param.owner][param.prefix + key] = part.reshape(shape).clone()

    def join_vector(self, params: Sequence[Param], key: str) -> None:
        """The inverse of `divide_vector`, for a slot that sharded parameters have saved."""
        held = [self.state.get(param.owner, {}) for param in params]
        if all(param.prefix + key in own for param, own in zip(params, held, strict=True)):
            parts = [own.pop(param.prefix + key) for param, own in zip(params, held, strict=True)]
            self.state[self.holder][SHARED + key] = torch.cat([p.flatten() for p in parts])

    def _reserve_float(self, param: Param, key: str, slot: Slot, adopt: bool) -> None:
        entries = self.state[param.owner]
        value = floats.read(entries, key) if adopt else slot.fill
        self.reserved[id(param.owner), key] = param, slot
        if param.dtype is torch.float64:
            entries[key] = torch.tensor(value, dtype=torch.float64, device="cpu")
            entries.pop(key + floats.BITS, None)
        else:
            rounded, bits = floats.encode(value)
            entries[key] = torch.tensor(rounded, dtype=torch.float32, device="cpu")
            entries[key + floats.BITS] = torch.tensor(bits, device="cpu")

    def number(self, param: Param, key: str) -> Any:
        """The value of a slot that is kept on the host."""
        return floats.read(self.state[param.owner], param.prefix + key)

    def get(self, param: Param, key: str) -> Tensor:
        """This rank's part of a reserved slot."""
        return local(self.state[param.owner][param.prefix + key])

    def rounding(self, param: Param, like: Tensor) -> Rounding:
        """How this step's values get into a real parameter, whose part here is `like`."""
        if (id(param.owner), ROUNDING) in self.reserved:
            return Rounding(error=self.get(param, ROUNDING))
        return Rounding(noise=self._noise(param, like) if like.dtype in LOW_PRECISION else None)

    def widened(
        self, slots: Mapping[str, Tensor], param: Param
    ) -> tuple[dict[str, Any], Callable[[], None]]:
        """Slots in the dtype in which a node computes, and the call that stores them again."""
        wide = {
            name: slot.to(param.dtype)
            for name, slot in slots.items()
            if slot.is_floating_point() and slot.dtype.itemsize < param.dtype.itemsize
        }

        def store() -> None:
            for name, values in wide.items():
                rounding.store(slots[name], values, self._noise(param, values))

        return {**slots, **wide}, store

    def opened(self, reserved: Reserved) -> tuple[Tensor, Callable[[], None]]:
        """A slot's values, however they are kept, and the call that stores any change to them."""
        stored, param = self.tensor(reserved), reserved.param
        if reserved.key + codes.SCALE not in self.state[param.owner]:
            wide, store = self.widened({"": stored}, param)
            values = wide[""]
        else:
            scales = local(self.state[param.owner][reserved.key + codes.SCALE])
            values = codes.read(stored, scales).to(param.dtype)

            def store() -> None:
                codes.write(stored, scales, values, self._noise(param, values))

        writes = write_count(values)
        return values, lambda: store() if write_count(values) != writes else None

    def _noise(self, param: Param, like: Tensor) -> Tensor | None:
        return self.dither.noise_for(param, like) if self.dither else None

    def pack(self, params: Sequence[Param], key: str) -> Tensor:
        """Moves one slot of many parameters into one flat buffer, of which they become views."""
        parts = [self.get(param, key) for param in params]
        if len(parts) == 1 and parts[0].untyped_storage().nbytes() == parts[0].nbytes:
            return parts[0].view(-1)
        flat = torch.cat([part.view(-1) for part in parts])
        views = flat.split_with_sizes([part.numel() for part in parts])
        for param, part, view in zip(params, parts, views, strict=True):
            entries, view = self.state[param.owner], view.view(part.shape)
            if param.sharding and entries[param.prefix + key] is not part:
                view = param.sharding.wrap(view, param.whole_shape)
            entries[param.prefix + key] = view
        self._seen = None
        return flat

    def track_vector(self, path: str, name: str, params: Sequence[Param]) -> None:
        """Notes which parameters a node sees as one vector. If they have changed, it restarts."""
        members = self.vectors[path] = [(id(param.owner), param.shape) for param in params]
        if self._former_vectors.get(path, members) == members:
            return
        entries = self.state[self.holder]
        keys = [key for key in entries if key.startswith(f"{SHARED}{path}.")]
        counts = [key for key in keys if key.endswith(".step")]
        if len(counts) < len(keys) and any(entries[key].any() for key in counts):
            warn(f"The set of parameters has changed, so {name} restarts.", StateWarning)
        for key in keys:
            del entries[key]

    def restart(self, prefix: str) -> None:
        """Sets the slots whose keys start so back to their initial values."""
        for (_, key), (param, slot) in self.reserved.items():
            if key.startswith(prefix):
                self.reset(Reserved(param, key, slot))

    def reset(self, reserved: Reserved) -> None:
        """Sets one slot back to its initial value."""
        entries, key, slot = self.state[reserved.param.owner], reserved.key, reserved.slot
        if key + floats.BITS in entries:
            floats.write(entries[key], entries[key + floats.BITS], slot.fill)
        else:
            slot.start(local(entries[key]))

    @contextmanager
    def noting(self) -> Iterator[list[Reserved]]:
        """Gives a list which, after the block, holds the slots that were reserved in it."""
        before = len(self.reserved)
        noted: list[Reserved] = []
        yield noted
        added = islice(self.reserved.items(), before, None)
        noted += [Reserved(param, key, slot) for (_, key), (param, slot) in added]

    def tensor(self, reserved: Reserved) -> Tensor:
        """This rank's part of a slot that `noting` has listed."""
        return local(self.state[reserved.param.owner][reserved.key])

    def watch(self) -> None:
        """Remembers which tensors the state holds, for `changed`."""
        if self._seen is None:
            self._held = list(self._entries())  # Kept alive, so that their addresses stay theirs.
            plain = all(type(item) is Tensor for item in self._held)
            self._shards = (
                None if plain else [local(t) for t in self._held if isinstance(t, Tensor)]
            )
            self._seen = self._look()

    def unwatch(self) -> None:
        """Forgets them, before the engine itself replaces some."""
        self._seen, self._held, self._shards = None, [], None

    def changed(self) -> bool:
        """Whether somebody else has replaced, moved or removed a tensor since `watch`."""
        try:
            return self._seen is not None and self._seen != self._look()
        except (TypeError, RuntimeError):  # A new entry is no tensor, or one with no memory.
            return True

    def _entries(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, self.state.values()))

    def _look(self) -> list[int]:
        if self._shards is None:
            return list(map(Tensor.data_ptr, self._entries()))
        return [*map(id, self._entries()), *map(Tensor.data_ptr, self._shards)]


def _misfit(found: object, shape: tuple[int, ...]) -> str:
    had = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
    return MISSING if found is None else f"should have shape {shape}, not {had}"


def _decode(entries: dict[str, Any], key: str) -> None:
    """Turns a slot that was kept in 8 bits into floats."""
    if (scales := entries.pop(key + codes.SCALE, None)) is not None and key in entries:
        if scales.ndim == 1:  # Its blocks do not end where its rows do, so may span two ranks.
            entries[key], scales = unsharded(entries[key]), unsharded(scales)
        values, sharding = codes.read(local(entries[key]), local(scales)), sharding_of(entries[key])
        entries[key] = sharding.wrap(values, entries[key].shape) if sharding else values
