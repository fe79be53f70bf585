"""The stage for a node that decides which child chains run."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.kinds import Container
from optzero.core.node import Chain, Child, Trait, label, map_children
from optzero.core.space import Tensors
from optzero.core.state import ContainerState
from optzero.engine.distributed.sharding import over_ranks
from optzero.engine.lists import added
from optzero.engine.norms import over_shards, squared_norms
from optzero.engine.stages.stage import NodeStage, Runtime, Stage
from optzero.engine.stages.subsets import Subset
from optzero.engine.state.codes import SCALE
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import SHARED, Param
from optzero.engine.state.store import STEP


class ContainerStage(NodeStage):
    """Calls a `Container` node, and gives it each child chain as a function of a flow."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params, site)
        for param in params if site.node.has(Trait.ROWS) else ():
            if not param.holds_whole_rows:
                raise ConfigError(
                    f"{label(site.node)} must see whole rows, and those of {param.name} are cut "
                    "among the ranks. Shard it along its first axis, or route it apart with Split."
                )
        self._shared = runtime.store.joined(params)
        # A pointwise node that runs here does not route: a bare container answers for it.
        self._router = site.node if isinstance(site.node, Container) else Container()
        self.branches: dict[str, Stage] = {}
        self.routes: dict[str, Sequence[Param]] = {}
        """If the node routes parameters: those that each branch takes."""
        with runtime.store.noting() as self._inner_slots:
            self._branch_fields = map_children(site.node, self._bind)
        declared = {**site.node.declare(()), "step": STEP}
        self._names = declared.keys() - {"step"}
        self._lists = [name for name, slot in declared.items() if not slot.host]
        for name, slot in declared.items():
            for param in [self._shared] if slot.host else params:
                runtime.store.reserve(param, site.key(name), slot)
        self._numbers = self.runtime.numbers(site, [self._shared], declared)
        runtime.run_info.warned_of_sparsity |= site.node.has(Trait.ROWS)

    def __call__(self, flow: Flow) -> Flow:
        if not any(flow.active):
            return flow
        store = self.runtime.store
        node: Any = self.runtime.hyperparameters.node(self.site, self._shared.groups)
        values = {**self._numbers.next(), **self._branch_fields, "finite": self._finite}
        values["total_norm"] = self._total_norm
        values["report"] = partial(self.runtime.run_info.report, label(node))
        for name in self._lists:
            values[name] = [store.get(param, self.site.key(name)) for param in self.params]
        stores: list[Callable[[], None]] = []
        values |= {"restart": self._restart, "buffers": partial(self._buffers, stores)}
        if node.has(Trait.SUMS):
            values["dot"] = self._dot
        lazy = self.common_inputs(node, self._shared, values["step"])
        result: Flow = node.run(flow, ContainerState(values, self._names, lazy))
        for store_buffer in stores:
            store_buffer()
        # A step that a guard refuses leaves no trace, not even in its count.
        values["step"] -= node.has(Trait.GUARDS) and not any(result.active)
        self._numbers.commit(values)
        return result

    def to_evaluation(self) -> Tensors:
        branches = list(self.branches.values())
        current = self._router.current(max(1, self._numbers.next()["step"] - 1))
        running = branches if current is None else [branches[current]]
        return added((branch.to_evaluation() for branch in running), len(self.params))

    def leaves_absent_rows(self, param: Param, lazy: bool) -> bool:
        by_rows = self.site.node.has(Trait.ROWS)
        passes = by_rows or self._router.divides_parameters()
        return passes and self.children_leave_absent_rows(param, lazy or by_rows)

    def _bind(self, place: str, marker: Child, chain: Chain) -> Stage:
        node = self._router
        members = [i for i, param in enumerate(self.params) if node.routes(place, param.info)]
        params = [self.params[index] for index in members]
        stage = self.bind_child(place, marker, chain, params)
        if node.divides_parameters():
            self.routes[place] = params
        if len(params) < len(self.params):
            stage = Subset(self.params, stage, members)
        self.branches[place] = stage
        return stage

    def _restart(self, active: Sequence[bool]) -> None:
        """Resets the child chains' state, but for that of parameters which sit this step out."""
        moving = {id(param.owner) for param, on in zip(self.params, active, strict=True) if on}
        for reserved in self._inner_slots:
            if id(reserved.param.owner) in moving or reserved.key.startswith(SHARED):
                self.runtime.store.reset(reserved)

    def _buffers(self, stores: list[Callable[[], None]]) -> list[list[Tensor]]:
        """For each parameter, those slots of the child chains that have its shape.

        Those in 8 bits are decoded, and the calls that store them again are added to `stores`.
        """
        found: dict[tuple[int, str], list[Tensor]] = {}
        for reserved in self._inner_slots:
            if reserved.slot.shape is None and not reserved.key.endswith(SCALE):
                own = found.setdefault((id(reserved.param.owner), reserved.param.prefix), [])
                values = self.runtime.store.tensor(reserved)
                if reserved.param.eight_bit and values.dtype is torch.int8:
                    values, store = self.runtime.store.opened(reserved)
                    stores.append(store)
                own.append(values)
        return [found.get((id(param.owner), param.prefix), []) for param in self.params]

    def _dot(self, first: Tensors, second: Tensors) -> float:
        """The inner product of two lists of tensors, over all shards."""
        products = [
            (param.sharding, (a.to(param.dtype) * b).sum())
            for param, a, b in zip(self.params, first, second, strict=True)
            if a is not None and b is not None
        ]
        return float(over_ranks(products)) if products else 0.0

    def _total_norm(self, tensors: Tensors) -> float:
        """The norm of a list of tensors, over all shards. Ranks with copies take their mean."""
        present = {p: t for p, t in zip(self.params, tensors, strict=True) if t is not None}
        total = sum(over_shards(list(present), squared_norms(list(present.values()))))
        if not all(param.sharding for param in present):
            replicas, own = (
                self.runtime.replicas,
                torch.tensor(total, dtype=torch.float64, device="cpu"),
            )
            total = replicas.sum_(own).item() / replicas.size
        return math.sqrt(total)

    def _finite(self, tensors: Tensors) -> bool:
        return math.isfinite(self._total_norm(tensors))
