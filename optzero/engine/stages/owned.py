"""Runs nodes that need whole tensors on sharded parameters, each on the one rank that owns it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.node import Trait, walk
from optzero.core.objective import DerivedObjective, Objective
from optzero.core.space import Space, Tensors
from optzero.engine.distributed import Ranks
from optzero.engine.distributed.grid import Boxes, Grid, Parcel, Place
from optzero.engine.distributed.owners import Meeting, balanced, bucket_size, cost
from optzero.engine.lists import chunked, grouped
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.stages.subsets import AsMatrices, Subset, is_rearranged, whole
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.owned import Entry, OwnersStore, ShardingStore, gather, shard
from optzero.engine.state.params import Param
from optzero.engine.state.store import Saved
from optzero.nodes.preconditioners.muon import NorMuon, Orthogonalize
from optzero.nodes.step_size.shape_scale import ShapeScale

Bind = Callable[[Runtime, Sequence[Param]], Stage]

_PARAMS, _GRADS = 1, 2

# These read only their input. So ranks need not meet, which would make the host wait for a GPU.
_SELF_CONTAINED = (Orthogonalize, NorMuon, ShapeScale)


@dataclass
class _Bucket:
    """Parameters that travel in one all-to-all, and the stage for those that this rank owns."""

    grid: Grid
    like: Tensor
    parcels: dict[int, Parcel]
    mine: list[int]
    stage: Stage | None = None


class Owned(Stage):
    """Sends each parameter's update to its owner, runs a stage there, and sends the result back.

    A stack of experts that is cut only between experts stays where it is, as does a parameter that
    is not cut at all. `template` is the stage, bound to stand-ins, for those who inspect the tree.
    """

    overwrites = False
    """Whether nothing else holds the updates that it is given, so that results can replace them."""

    def __init__(
        self,
        runtime: Runtime,
        params: Sequence[Param],
        sites: Sequence[Site],
        bind: Bind,
        template: Stage,
    ) -> None:
        super().__init__(runtime, params)
        self.sites, self.children, self._bind = sites, [template], bind
        self._inner = replace(runtime, replicas=Ranks(), watched=False)
        nodes = [node for _, node in walk(tuple(site.node for site in sites))]
        self._reads_loss = any(node.has(Trait.LOSS) for node in nodes)
        self._meets = any(type(node) not in _SELF_CONTAINED for node in nodes)
        self._by_matrix = all(site.node.has(Trait.MATRICES) for site in sites)
        self._asked: set[int] = set()
        self._gathered = False
        self._buckets: list[_Bucket] = []
        self._experts: dict[int, int] = {}  # For each local stack, the index of its first expert.
        self._entries: list[tuple[Grid, list[Entry]]] = []
        self._uncut: list[Stage] = []
        self._stacks: list[Stage] = []
        grids = [Grid.of(param.sharding) for param in params]
        for members in grouped(
            range(len(params)), lambda i: (grids[i], params[i].dtype, params[i].device)
        ):
            if (grid := grids[members[0]]) is not None:
                self._plan(grid, members)
            else:
                stage = bind(self._inner, [whole(params[index]) for index in members])
                self._uncut.append(Subset(params, stage, members))

    def by_path(self) -> dict[str, Stage]:
        return super().by_path() | {site.path: self for site in self.sites}

    def __call__(self, flow: Flow) -> Flow:
        if self._reads_loss:
            _ = flow.objective.loss  # A mean over all ranks, of which only owners would ask.
        results = flow.merged(flow.stopped(), *(s(flow) for s in self._uncut + self._stacks))
        outputs = list(results.updates)
        for index in self._experts:
            if not self.params[index].shape[0]:
                outputs[index] = flow.updates[index]
        for bucket in self._buckets:
            if moving := [index for index in bucket.parcels if flow.updates[index] is not None]:
                self._exchange(bucket, moving, flow, outputs)
        return flow.with_updates(outputs)

    def _exchange(
        self, bucket: _Bucket, moving: list[int], flow: Flow, outputs: list[Tensor | None]
    ) -> None:
        for index, part in self._back(bucket, moving, self._run(bucket, moving, flow)):
            given = flow.updates[index] if self.overwrites else None
            outputs[index] = part if given is None else given.copy_(part)

    def to_evaluation(self) -> Tensors:
        offsets: list[Tensor | None] = [None] * len(self.params)
        if not any(node.has(Trait.MODES) for _, node in walk(tuple(s.node for s in self.sites))):
            return offsets
        for stage in self._uncut + self._stacks:
            pairs = zip(offsets, stage.to_evaluation(), strict=True)
            offsets = [old if new is None else new for old, new in pairs]
        for bucket in self._buckets:
            found = bucket.stage.space.filled(bucket.stage.to_evaluation()) if bucket.stage else []
            wholes = dict(zip(bucket.mine, found, strict=True))
            for index, part in self._back(bucket, list(bucket.parcels), wholes):
                offsets[index] = part
        return offsets

    def gather_state(self) -> None:
        """Brings the state to its owners, if it is sharded. All ranks must call this."""
        if self._gathered:
            return
        store, params = self.runtime.store, self.params
        store.unwatch()
        for grid, entries in self._entries:
            gather(store.state, grid, entries)
        self._gathered = True
        runtime = replace(self._inner, store=OwnersStore(store))
        for bucket in self._buckets:
            if bucket.mine:
                bucket.stage = self._bind(runtime, [whole(params[i]) for i in bucket.mine])
        if members := [index for index in self._experts if params[index].shape[0]]:
            stacks = [replace(params[index], sharding=None) for index in members]
            firsts = [self._experts[index] for index in members]
            stage = AsMatrices(runtime, stacks, partial(self._bind, runtime), firsts)
            self._stacks = [Subset(params, stage, members)]

    def shard_state(self, state: Saved) -> None:
        """Shards the state over the ranks, if its owners have it. All ranks must call this."""
        if self._gathered:
            self.runtime.store.unwatch()
            self._gathered, self._stacks = False, []
            for bucket in self._buckets:
                bucket.stage = None
            for grid, entries in self._entries:
                shard(state, grid, entries)

    def _plan(self, grid: Grid, members: list[int]) -> None:
        """Chooses owners and buckets for the parameters on one grid, and reserves their state."""
        params, here, first = self.params, grid.here, self.params[members[0]]
        boxes: dict[int, Boxes] = {}
        owners: dict[Tensor, Callable[[str], Place]] = {}
        for index in members:
            param = params[index]
            own = grid.boxes(param.whole_shape, param.sharding)
            assert own is not None
            if own[here].shape != param.shape:
                raise ValueError(
                    f"{param.name} has a shard of shape {param.shape}, where its placements give "
                    f"{own[here].shape}. Shard it with fully_shard or distribute_tensor."
                )
            if self._by_matrix and _holds_whole_experts(param, own):
                self._experts[index] = own[here].starts[0]
                owners[param.owner] = partial(_holder_of_expert, own)
            else:
                boxes[index] = own

        travelling = list(boxes)
        costs = [_cost(params[index]) for index in travelling]
        shares = balanced(costs, grid.places, self.runtime.work_given)
        limit = bucket_size(first.device)
        loads = [
            chunked([travelling[at] for at in own], lambda i: params[i].whole_size, limit)
            for own in shares.values()
        ]
        like = torch.empty(0, dtype=first.dtype, device=first.device)
        for turn in zip_longest(*loads, fillvalue=[]):
            parcels = {
                index: Parcel(params[index].whole_shape, boxes[index], place)
                for place, own in zip(shares, turn, strict=True)
                for index in own
            }
            mine = [index for index, parcel in parcels.items() if parcel.owner == here]
            self._buckets.append(_Bucket(grid, like, parcels, mine))
            for index, parcel in parcels.items():
                owners[params[index].owner] = partial(_fixed, parcel.owner)
        store = ShardingStore(self.runtime.store, grid, lambda param, key: owners[param](key))
        self._bind(replace(self._inner, store=store), [whole(params[i]) for i in members])
        self._entries.append((grid, list(store.entries.values())))

    def _run(self, bucket: _Bucket, moving: list[int], flow: Flow) -> dict[int, Tensor]:
        """The results for those of the `moving` parameters that this rank owns."""
        grid, objective = bucket.grid, flow.objective
        inputs: dict[int, Tensors] = {}

        def brought(tensors: Tensors) -> Tensors:
            shards = [tensors[index] for index in moving]
            pairs = zip(shards, moving, strict=True)
            filled = [
                bucket.like.new_zeros(self.params[i].shape) if s is None else s for s, i in pairs
            ]
            wholes = grid.to_owners([bucket.parcels[i] for i in moving], filled, bucket.like)
            by_index = {moving[at]: tensor for at, tensor in wholes.items()}
            return [by_index.get(index) for index in bucket.mine]

        def serve(request: int) -> None:
            self._asked.add(request)  # From now on it is sent unasked.
            inputs[request] = brought(objective.params if request == _PARAMS else objective.grads)

        updates = None if flow.rewritten is None else brought(flow.rewritten)
        if updates is None:
            inputs[_GRADS] = brought(objective.grads)
        for request in sorted(self._asked - inputs.keys()):
            serve(request)
        active = [flow.updates[index] is not None for index in bucket.mine]
        meeting = Meeting(grid, serve)
        with meeting if self._meets else nullcontext():
            if bucket.stage is None or not any(active):
                return {}

            def fetch(request: int) -> Tensors:
                if request not in inputs:
                    meeting.ask(request)
                return inputs[request]

            view = _OnOwner(objective, bucket.stage.space, active, fetch)
            results = zip(bucket.mine, bucket.stage(Flow(view, updates)).updates, strict=True)
            return {index: result for index, result in results if result is not None}

    @staticmethod
    def _back(
        bucket: _Bucket, moving: list[int], results: dict[int, Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each parameter's index, with this rank's shard of what its owner has in `results`."""
        wholes = {at: results.pop(index) for at, index in enumerate(moving) if index in results}
        shards = bucket.grid.from_owners([bucket.parcels[i] for i in moving], wholes, bucket.like)
        return zip(moving, shards, strict=True)


class _OnOwner(DerivedObjective):
    """The objective for a rank's own parameters, whose values and gradients come on request."""

    def __init__(
        self,
        parent: Objective,
        space: Space,
        active: Sequence[bool],
        fetch: Callable[[int], Tensors],
    ) -> None:
        super().__init__(parent)
        self.space, self._active, self._fetch = space, active, fetch

    @property
    def active(self) -> Sequence[bool]:
        return self._active

    @property
    def params(self) -> Sequence[Tensor]:
        return self.space.filled(self._fetch(_PARAMS))

    @property
    def grads(self) -> Tensors:
        return self._fetch(_GRADS)


def _holds_whole_experts(param: Param, boxes: Boxes) -> bool:
    each = param.whole_shape[1:]
    stacked = param.info.stacked and is_rearranged(param)
    return stacked and all(box.shape[1:] == each for box in boxes.values())


def _holder_of_expert(boxes: Boxes, key: str) -> Place:
    expert = int(key.partition("/")[0])
    return next(place for place, box in boxes.items() if 0 <= expert - box.starts[0] < box.shape[0])


def _fixed(place: Place, key: str) -> Place:
    return place


def _cost(param: Param) -> int:
    shape = param.whole_shape
    return shape[0] * cost(shape[1:]) if param.info.stacked else cost(shape)
