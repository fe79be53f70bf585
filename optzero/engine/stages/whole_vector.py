"""The stages for nodes that see all parameters as one vector."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.kinds import PerTensor
from optzero.core.node import Chain, Child, Role, Trait, child_fields, label, map_children
from optzero.core.slots import Slot
from optzero.core.space import masked
from optzero.core.state import PerTensorState, Reduction, State, WholeVectorState, reduce_whole
from optzero.engine.distributed.sharding import over_ranks
from optzero.engine.lists import each_operand, grouped
from optzero.engine.stages.solver import Solver
from optzero.engine.stages.stage import NodeStage, Runtime
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import SHARED, Param


class VectorStage(NodeStage):
    """Calls a `WholeVector` node on all its parameters, flattened and joined.

    If it `offers` its curvature to a later search, the node's own direction is not computed. On
    sharded parameters the node's vectors are this rank's part, and its measures cover all ranks.
    """

    _state_type: type[State] = WholeVectorState

    def __init__(
        self, runtime: Runtime, params: Sequence[Param], site: Site, offers: bool = False
    ) -> None:
        super().__init__(runtime, params, site)
        self._offers = offers
        self._sharded = any(param.sharding for param in params)
        self._has_entries = any(0 not in param.whole_shape for param in params)
        self.vector = self.as_vector()
        declared = runtime.reserve(site, self.vector, keep=self._keep)
        self._names = declared.keys() - {"step"}
        self._numbers = self.runtime.numbers(site, [self.vector], declared)
        self._slots = {
            name: runtime.store.pack(params, site.key(name))
            if self._sharded and slot.shape is None
            else runtime.store.get(self.vector, site.key(name))
            for name, slot in declared.items()
            if not slot.host
        }
        self._child_fields = map_children(site.node, self._bind)

    def __call__(self, flow: Flow) -> Flow:
        active = flow.active
        if not (any(active) and self._has_entries):
            return flow
        objective = flow.objective
        update = objective.gradient if flow.rewritten is None else self.space.flatten(flow.updates)
        with self.opened(flow, self._operands(flow, update)) as (node, state):
            node.observe(update, state)
            if self._offers:
                # The search takes the place of `apply`, and gets what that would solve for.
                result = node.right_hand_side(update, state)
                flow = flow._replace(curvature=node.curvature(state))
            else:
                result = self.checked(node.apply(update, state), update)
        if result is update:
            return flow
        return flow.with_updates(masked(self.space.unflatten(result), active))

    def _operands(self, flow: Flow, update: Tensor) -> dict[str, Any]:
        """What the node finds under each child field: an output, a function or a solver."""
        node = self.runtime.hyperparameters.node(self.site, self.vector.groups)
        found: dict[str, Any] = {}
        for name, child in self._child_fields.items():
            if child_fields(type(node))[name].called:
                found[name] = partial(self._transformed, flow, child)
            elif getattr(node, name) == () and not isinstance(child, Solver):
                found[name] = update
            else:
                found[name] = each_operand(child, partial(self._output, flow))
        return found

    @contextmanager
    def opened(
        self,
        flow: Flow,
        inputs: Mapping[str, Any] = {},
        advance: bool = True,
        stacked: bool = False,
    ) -> Iterator[tuple[Any, State]]:
        """The node, and its state with some further `inputs`. It is saved if the block succeeds.

        Without `advance` the step count stays. With `stacked` each tensor has an axis in front.
        """
        node = self.runtime.hyperparameters.node(self.site, self.vector.groups)
        objective = flow.objective
        values, store_slots = self.runtime.store.widened(self._slots, self.vector)
        if stacked:
            values = {name: slot[None] for name, slot in values.items()}
        values |= {
            **self._numbers.next(),
            **inputs,
            "objective": objective,
            "curvature": flow.curvature,
            "report": partial(self.runtime.run_info.report, label(node)),
        }
        values["step"] -= not advance
        lazy: dict[str, Callable[[], Any]] = {
            **self.common_inputs(node, self.vector, values["step"]),
            "grad": lambda: objective.gradient[None] if stacked else objective.gradient,
            "param": lambda: objective.point[None] if stacked else objective.point,
        }
        if node.has(Trait.LOSS):
            lazy["loss"] = lambda: objective.loss.to(self.space.device, self.space.dtype)
        reduce = self._over_shards if self._sharded else reduce_whole
        yield node, self._state_type(values, self._names, lazy, reduce)
        store_slots()
        self._numbers.commit(values)

    def _over_shards(self, kind: Reduction, vectors: Sequence[Tensor], _: bool) -> list[Tensor]:
        """The measures of vectors of which each rank has a part."""
        largest = kind == "max"
        fold = torch.amax if largest else torch.sum
        pieces = [vector.split_with_sizes(self.space.sizes) for vector in vectors]
        neutral = vectors[0].new_full((1,), -math.inf if largest else 0)  # A shard may be empty.
        parts = []
        for alike in grouped(range(len(self.params)), lambda index: self.params[index].sharding):
            own = [fold(torch.cat([neutral, *(each[i] for i in alike)]), 0) for each in pieces]
            parts.append((self.params[alike[0]].sharding, torch.stack(own)))
        total, entries = over_ranks(parts, largest), sum(own.whole_size for own in self.params)
        return list(total / entries if kind == "mean" else total)

    def _keep(self, param: Param, key: str, slot: Slot) -> None:
        """A vector of shards is kept as one tensor for each parameter, which can be resharded."""
        store = self.runtime.store
        if slot.shape is not None:
            store.reserve(param, key, slot)
        elif not self._sharded:
            store.join_vector(self.params, key)
            store.reserve(param, key, slot)
        else:
            store.divide_vector(self.params, key)
            for own in self.params:
                if SHARED + self.site.key("step") not in store.state[store.holder]:
                    store.state[own.owner].pop(key, None)  # The node has restarted.
                store.reserve(own, key, replace(slot, dtype=param.dtype_of(slot)))

    def _bind(self, place: str, marker: Child, chain: Chain) -> Any:
        if marker.role is not Role.SOLVER:
            return self.bind_child(place, marker, chain, self.params)
        prefix = f"{self.site.path}.{place}/"
        unknown = self.vector.derived(self.vector.shape, prefix)
        stage = self.bind_child(place, marker, chain, [unknown])
        return Solver(stage, unknown.prefix, f"{self.vector.prefix}{self.site.path}.{place}.")

    def _output(self, flow: Flow, child: Any) -> Any:
        return child if isinstance(child, Solver) else self.space.flatten(child(flow).updates)

    def _transformed(self, flow: Flow, child: Any, vector: Tensor) -> Tensor:
        given = flow.with_updates(masked(self.space.unflatten(vector), flow.active))
        return self.space.flatten(child(given).updates)


class ConcatenatedStage(VectorStage):
    """Calls a per-tensor node on all parameters as one vector; if it stacks, as a stack of one."""

    _state_type = PerTensorState

    def __call__(self, flow: Flow) -> Flow:
        if not (any(flow.active) and self._has_entries):
            return flow
        assert isinstance(self.site.node, PerTensor)
        stacks = self.site.node.stacks
        front = (None,) if stacks else ()
        update = self.space.flatten(flow.updates)[front]
        inputs = {
            name: each_operand(child, lambda stage: self._output(flow, stage)[front])
            for name, child in self._child_fields.items()
        }
        inputs["share"] = self.runtime.replicas.divide
        with self.opened(flow, inputs, stacked=stacks) as (node, state):
            result = self.checked(node.apply(update, state), update).reshape(-1)
        return flow.with_updates(masked(self.space.unflatten(result), flow.active))


class ReshapingStage(VectorStage):
    """Calls a `Reshaping` node, and hands the objective that it gives to the later stages."""

    def __call__(self, flow: Flow) -> Flow:
        if not (any(flow.active) and self._has_entries):
            return flow
        with self.opened(flow) as (node, state):
            return Flow(node.apply(flow.objective, state), flow.rewritten)
