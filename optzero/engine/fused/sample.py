"""Finds the factors of a `Graft` with `like`, from a fixed sample of each tensor's entries."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.kinds import Pointwise
from optzero.core.node import Node, walk
from optzero.core.slots import full
from optzero.core.space import Tensors
from optzero.engine.distributed import Sharding
from optzero.engine.distributed.grid import Grid
from optzero.engine.fused.compiled import reaches
from optzero.engine.fused.gpu import driver
from optzero.engine.fused.gpu.gather import gathered
from optzero.engine.lists import grouped
from optzero.engine.stages.stage import Runtime, Stage, runs_as
from optzero.engine.stages.subspace import Map, Subspace
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import copy_all
from optzero.nodes.norms.grafting import Graft

_TABLE_ROWS = 4096  # Of a tensor with more, the sample meets few rows.


def samples(node: Node) -> bool:
    """Whether the node needs a `Sampler`."""
    return isinstance(node, Graft) and bool(node.like)


class _Entries(NamedTuple):
    """Where a tensor's sample lies on this rank."""

    spread: Tensor | None  # For each entry of the whole sample, its index here, or else -1.
    indices: Tensor | None  # Into the flat tensor or shard. None takes all of a small one.
    places: Tensor | None = None  # For a shard: where those entries belong in the whole sample,
    length: int = 0  # and how long that is.


class Sampler(Stage):
    """Runs the chain `like` on the sample, and writes each tensor's factor into the node's slot.

    If the node's `direction` works entry by entry, it runs on the sample too. The factors are then
    known beforehand, and the whole tensors need no further pass over memory. Every rank has the
    whole sample, so its state needs no sharding.
    """

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params)
        assert isinstance(site.node, Graft)
        self._site, node = site, site.node
        self._samples = [_record(param, node.sample, site.path) for param in params]
        entries = cache(partial(_entries, node.sample, runtime.seed))
        self._entries = [entries(p.whole_shape, p.sharding, p.device) for p in params]
        self._sharded = grouped(
            (i for i, own in enumerate(self._entries) if own.places is not None),
            lambda i: (params[i].sharding, params[i].dtype, params[i].device),
        )

        served = (i for i, p in enumerate(params) if runtime.compiled and driver.serves(p.device))
        self._on_gpu = grouped(
            (index for index in served if self._entries[index].spread is not None),
            lambda i: (params[i].dtype, params[i].device),
        )

        unwatched = replace(runtime, watched=False)
        self._like = runtime.bind(unwatched, node.like, self._samples, f"{site.path}.like.", True)
        self.predicts = self._works_by_entry(unwatched)
        """Whether the factors can be found without the direction of the whole tensors."""
        self._direction = self._bind_direction(unwatched, self._samples) if self.predicts else None

        for sample in self._samples:
            runtime.store.reserve(sample, site.key("sizes"), full(0.0, (2,)))
        self._alike = []
        for members in grouped(range(len(params)), lambda i: (params[i].dtype, params[i].device)):
            runs = grouped(members, lambda i: self._samples[i].shape)
            own = [self._samples[index] for run in runs for index in run]
            self._alike.append((runs, runtime.store.pack(own, site.key("sizes")).view(-1, 2)))

    def update(self, flow: Flow, direction: Tensors | None) -> None:
        """Finds this step's factors. `direction` is needed unless the sampler `predicts`."""
        if self._direction is None:
            assert direction is not None
            parts = self._take_here(flow.updates), self._take_here(direction)
            tables = list(map(_table_square, direction, self._entries, self.params))
            inputs, steps, squares = self._joined(*parts, tables)
        else:
            inputs = self._take(flow.updates)
        space = self._like.space
        view = Map(space, flow.active, self._take, list)
        sampled = Flow(Subspace(flow.objective, view), inputs)
        if self._direction is not None:
            steps = self._direction(sampled).updates
        outputs = steps, self._like(sampled).updates
        if not all(flow.active):
            outputs = space.filled(outputs[0]), space.filled(outputs[1])

        node: Any = self._site.node
        for (runs, sizes), slots in zip(self._alike, self._factors, strict=True):
            each = [_norms([own[i] for i in run for own in outputs]) for run in runs]
            norms, true = torch.cat(each).view(-1, 2), None
            if self._direction is None:
                true = norms[:, 0].clone()
                for row, index in enumerate(chain(*runs)):
                    if (square := squares[index]) is not None:
                        true[row] = (square[0] * node.sample / self.params[index].whole_size).sqrt()
            copy_all(slots, node.factors(norms, sizes, true).unbind())

    @cached_property
    def _factors(self) -> list[list[Tensor]]:
        """The slots that take the factors. They exist once the node's own stage has packed them."""
        store, key = self.runtime.store, self._site.key("factor")
        return [
            [store.get(self.params[index], key) for run in runs for index in run]
            for runs, _ in self._alike
        ]

    def _take(self, tensors: Tensors) -> Tensors:
        return self._joined(self._take_here(tensors))[0]

    def _joined(self, *taken: list[Tensor | None]) -> Sequence[Tensors]:
        """Adds up the ranks' parts, of all these lists in one exchange."""
        for members in self._sharded:
            found = [
                (own, i, part) for own in taken for i in members if (part := own[i]) is not None
            ]
            if found and (sharding := self.params[members[0]].sharding):
                total = sharding.reduce(torch.cat([part for _, _, part in found]))
                wholes = total.split([len(part) for _, _, part in found])
                for (own, index, _), whole in zip(found, wholes, strict=True):
                    own[index] = whole
        return taken

    def _take_here(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        """This rank's part of each sample. A GPU takes those of one dtype in one launch."""
        params, found = self.params, dict[int, Tensor]()
        for members in self._on_gpu:
            flat = (i for i in members if tensors[i] is not None and tensors[i].is_contiguous())
            for alike in grouped(flat, lambda i: tensors[i].dtype):
                own, first = [tensors[index] for index in alike], params[alike[0]]
                if reaches(own, [self.space.sizes[i] for i in alike], first.device):
                    places: list[Any] = [self._entries[index].spread for index in alike]
                    found.update(zip(alike, gathered(own, places, first.dtype) or (), strict=False))
        each = enumerate(zip(tensors, self._entries, params, strict=True))
        return [found[index] if index in found else _take(*own) for index, own in each]

    def _bind_direction(self, runtime: Runtime, samples: Sequence[Param]) -> Stage:
        site: Any = self._site
        at = f"{site.path}.direction."
        return runtime.bind(runtime, site.node.direction, samples, at, site.in_solver)

    def _works_by_entry(self, runtime: Runtime) -> bool:
        node: Any = self._site.node
        if not all(runs_as(inner, Pointwise) for _, inner in walk(node.direction)):
            return False
        # Only a bound stage knows whether its nodes take norms. This one's state is thrown away.
        scratch = runtime.store.scratch()
        trial = self._bind_direction(replace(runtime, store=scratch), self._samples)
        return not any(stage.measures for stage in trial.descendants(Stage))


def _table_square(tensor: Tensor | None, entries: _Entries, param: Param) -> Tensor | None:
    """This rank's sum of squares of a table, most of which may lie in rows outside the sample."""
    is_table = math.prod(param.whole_shape[:1]) > _TABLE_ROWS
    if tensor is None or not is_table or (param.sharding and entries.places is None):
        return None
    return torch.linalg.vector_norm(tensor).square().to(param.dtype).view(1)  # type: ignore[no-any-return]


def _norms(samples: list[Any]) -> Tensor:
    """The norms of vectors of one length."""
    shape = len(samples), len(samples[0])
    norms: Tensor = torch.linalg.vector_norm(torch.cat(samples).view(shape), dim=1)
    return norms


def _record(param: Param, most: int, path: str) -> Param:
    """The record of a parameter's sample, whose state is whole and in full precision."""
    sample = param.derived((min(most, param.whole_size),), f"{path}.0/")
    return replace(sample, sharding=None, eight_bit=False, state_dtype=param.dtype)


def _entries(
    most: int, seed: int, shape: tuple[int, ...], sharding: Sharding | None, device: torch.device
) -> _Entries:
    """One entry from each of `most` equal stretches of a tensor, or all of a smaller one."""
    size, grid = math.prod(shape), Grid.of(sharding)
    count = min(most, size)
    bounds = torch.arange(count + 1, device="cpu") * size // max(count, 1)
    draws = torch.randint(
        2**62, (count,), generator=torch.Generator("cpu").manual_seed(seed), device="cpu"
    )
    indices = bounds[:-1] + draws % bounds.diff()
    if not grid or not (boxes := grid.boxes(shape, sharding)):
        indices = indices.to(device)
        return _Entries(None if grid else indices, indices if count < size else None)
    here, within = torch.ones_like(indices, dtype=torch.bool), torch.zeros_like(indices)
    axes = zip(torch.unravel_index(indices, shape), *boxes[grid.here], strict=True)
    for coordinate, start, length in axes:
        here &= (start <= coordinate) & (coordinate < start + length)
        within = within * length + coordinate - start
    spread, indices, places = within.where(here, -1), within[here], here.nonzero()[:, 0]
    return _Entries(spread.to(device), indices.to(device), places.to(device), count)


def _take(tensor: Tensor | None, entries: _Entries, param: Param) -> Tensor | None:
    """A tensor's sample. That of a shard has zeros for the entries of other ranks."""
    if tensor is None:
        return None
    _, indices, places, length = entries
    if places is None and param.sharding and Grid.of(param.sharding):  # Its shards are no boxes.
        tensor = param.sharding.gather(tensor, param.whole_shape)
    sample = tensor.flatten() if indices is None else tensor.take(indices)
    sample = sample if sample.dtype is param.dtype else sample.to(param.dtype)
    return sample if places is None else sample.new_zeros(length).index_copy_(0, places, sample)
