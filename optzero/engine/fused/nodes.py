"""Binds consecutive pointwise nodes to parameters: reserves their state, and finds their needs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.kinds import Pointwise, Proximal, shares_a_slot
from optzero.core.node import (
    Chain,
    Child,
    Node,
    Role,
    Trait,
    child_fields,
    label,
    map_children,
    walk,
)
from optzero.core.slots import Slot
from optzero.core.state import PointwiseState, ProximalState
from optzero.engine.fused import kernels
from optzero.engine.fused.passes import FusedNode, Needs, Trial
from optzero.engine.fused.sample import Sampler, samples
from optzero.engine.fused.scalars import TensorsAsNumbers
from optzero.engine.lists import grouped
from optzero.engine.stages.stage import Runtime, Stage, runs_as
from optzero.engine.state import codes
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.numbers import coefficient_state, coefficients_of
from optzero.engine.state.params import Param
from optzero.engine.state.store import Reserved, buffers

LONGEST = 12
"""The most nodes that are fused. Each measure reruns those before it, so the time grows as the
square of their number."""


def fusable(chain: Sequence[Node]) -> bool:
    """Whether a chain is short, and every node in it, at any depth, is pointwise."""
    plain = all(runs_as(node, Pointwise) and not samples(node) for _, node in walk(chain))
    return plain and is_short(chain)


def is_short(chain: Sequence[Node]) -> bool:
    return len(list(walk(chain, solvers=False))) <= LONGEST


class FusedNodes:
    """Some pointwise nodes with their pointwise operands, to be run as one.

    Only the first may have operands that cannot be fused. Those are stages of their own, which run
    beforehand; or if the node calls them, between two passes.

    If they are `final`, their result is subtracted from the parameters, and any `Proximal` nodes at
    their end act on the difference. Otherwise a `Proximal` node stands alone, and its input is
    the new parameters.
    """

    def __init__(
        self, runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], final: bool
    ) -> None:
        self.runtime, self.params, self.final = runtime, params, final
        self.sites: list[Site] = []
        """Every node, operands included. `FusedNode.index` is the place here."""
        self.operands: dict[str, Stage] = {}
        self.called: dict[str, Stage] = {}
        sampled = sites and samples(sites[0].node)
        self.sampler = Sampler(runtime, params, sites[0]) if sampled else None
        proximal = next((site for site in sites if isinstance(site.node, Proximal)), None)
        self.lands = final and proximal is not None
        self.fused = [self._fuse(site, final and site is proximal) for site in sites]
        self._all = runtime.store.joined(params)
        for site in filter(lambda site: shares_a_slot(site.node), self.sites):
            self._couple(site)
        self.slots = [[self._reserve(site, param) for site in self.sites] for param in params]
        """For each parameter and each node, the slots that it has declared."""
        self.shared = {
            (index, name): runtime.store.get(self._all, site.key(name))
            for index, site in enumerate(self.sites)
            for name, slot in self.slots[0][index].items()
            if slot.shared
        }
        self.reads, self.pauses = self._needs()
        self._take_tensors: dict[Hashable, bool] = {}

    def take_tensors(self, nodes: Sequence[Node], constants: Hashable) -> bool:
        """Whether the nodes can take coefficients that have a value for each entry."""
        if constants not in self._take_tensors:
            trial = self._trial(nodes, self.slots[0])
            like = trial.streams["update"]
            try:
                trial.coefficients = [
                    {name: _filled(like, value) for name, value in own.items()}
                    for own in trial.coefficients
                ]
                with TensorsAsNumbers(None):
                    trial.needs()
                self._take_tensors[constants] = True
            except (RuntimeError, TypeError, ValueError):  # A node has used one as a Python number.
                self._take_tensors[constants] = False
        return self._take_tensors[constants]

    def to_evaluation(self, index: int, member: int) -> Tensor:
        """What the node at an index would subtract from one parameter, to evaluate it."""
        site, param, store = self.sites[index], self.params[member], self.runtime.store
        values: dict[str, Any] = {}
        for name, slot in buffers(self.slots[member][index]):
            key = site.key(name)
            holder = self._all if slot.shared else param
            reserved = Reserved(holder, holder.prefix + key, slot)
            values[name] = store.number(param, key) if slot.host else store.opened(reserved)[0]
        node: Any = self.runtime.hyperparameters.node(site, param.groups)
        offset: Tensor = node.to_evaluation(_state_type(node)(values))
        return offset

    def _fuse(self, site: Site, lands: bool = False) -> FusedNode:
        runtime, index = self.runtime, len(self.sites)
        self.sites.append(site)
        sampled = not index and self.sampler is not None and not self.sampler.predicts
        apart = sampled or not is_short([site.node])

        def operand(place: str, marker: Child, chain: Chain) -> str | list[FusedNode]:
            at = f"{site.path}.{place}."
            if marker.role is Role.SOLVER:  # The sampler runs it.
                return []
            if not chain or (fusable(chain) and not apart):
                sites = [Site(node, f"{at}{i}", site.in_solver) for i, node in enumerate(chain)]
                return [self._fuse(child) for child in sites]
            name = f"operand {len(self.operands) + len(self.called)}"
            stage = runtime.bind(runtime, chain, self.params, at, site.in_solver)
            (self.called if marker.called else self.operands)[name] = stage
            return name

        operands = map_children(site.node, operand)
        called = frozenset(n for n, kind in child_fields(type(site.node)).items() if kind.called)
        return FusedNode(index, operands, _state_type(site.node), lands, called)

    def _couple(self, site: Site) -> None:
        """Has the groups agree on a node with a shared slot, as on one that sees them as a vector.

        Checkpoints of format 1 hold all the state of such a node in that form.
        """
        settings = self.runtime.hyperparameters
        node = settings.node(site, self._all.groups)
        if node.has(Trait.USES_LR):
            settings.lr(site, self._all.groups)
        own = {name: slot for name, slot in node.declare(()).items() if not slot.shared}
        for name in (*own, "step"):
            self.runtime.store.divide_vector(self.params, site.key(name))

    def _reserve(self, site: Site, param: Param) -> dict[str, Slot]:
        node: Any = type(site.node)
        counted = node.coefficients not in (Pointwise.coefficients, Proximal.coefficients)
        if isinstance(site.node, Proximal) and not site.node.declare(param.whole_shape):
            counted = False
        slots = self.runtime.reserve(site, param, counted, self._keep)
        if any(slot.shape for slot in slots.values()):
            raise TypeError(
                f"{label(site.node)} is pointwise, so its slots cannot have a shape. For one "
                "number for each tensor, use `scalar`."
            )
        return slots

    def _keep(self, param: Param, key: str, slot: Slot) -> None:
        store = self.runtime.store
        if codes.takes(param, slot):
            store.reserve_codes(param, key, slot)
        elif not slot.shared:
            store.reserve(param, key, slot)
        elif param is self.params[0]:
            store.reserve(self._all, key, slot)

    def _needs(self) -> Needs:
        """What the nodes read and measure, under the settings of every group."""
        tried: dict[Hashable, Needs] = {}
        for members in grouped(range(len(self.params)), lambda i: self.params[i].groups):
            groups = self.params[members[0]].groups
            nodes = [self.runtime.hyperparameters.node(site, groups) for site in self.sites]
            key = tuple(map(kernels.constants, nodes))
            if key not in tried:
                tried[key] = self._trial(nodes, self.slots[members[0]]).needs()
        pauses = {needs.pauses for needs in tried.values()}
        if len(pauses) > 1:
            names = ", ".join(label(site.node) for site in self.sites)
            raise ConfigError(
                f"The groups make [{names}] measure different things. Give them the same kind of "
                "norm, or route them apart with Split."
            )
        return Needs(frozenset().union(*(needs.reads for needs in tried.values())), pauses.pop())

    def _trial(self, nodes: Sequence[Node], declared: Sequence[dict[str, Slot]]) -> Trial:
        """A pass over dummy values, on which to try the nodes out."""
        first = self.params[0]
        sample = torch.ones(2, dtype=first.dtype, device="cpu")
        coefficients, slots = [], []
        for node, own in zip(nodes, declared, strict=True):
            numbers = {name: slot.fill for name, slot in own.items() if slot.host}
            numbers |= {"step": 1} if numbers else {}
            state = coefficient_state(node, numbers, first)
            coefficients.append(
                coefficients_of(node, state, 1.0 if node.has(Trait.USES_LR) else None)
            )
            slots.append({name: _dummy(name, s, sample) for name, s in own.items() if not s.host})
        streams = dict.fromkeys(["update", *self.operands], sample)
        return Trial(self.fused, nodes, coefficients, slots, streams, [], sample.dtype, False)


def tensor_slots(name: str, slot: Slot, get: Callable[[str], Tensor]) -> Any:
    """`get(name)` for a slot; or for a ring, a tuple of that for each of its buffers."""
    return tuple(get(part) for part, _ in buffers({name: slot})) if slot.length else get(name)


def _dummy(name: str, slot: Slot, sample: Tensor) -> Any:
    value = (sample if slot.shape is None else sample[0]).to(slot.dtype)
    return tensor_slots(name, slot, lambda _: value)


def _filled(like: Tensor, value: Any) -> Any:
    if isinstance(value, Sequence):
        return tuple(_filled(like, part) for part in value)
    return torch.full_like(like, value)


def _state_type(node: Node) -> type[PointwiseState | ProximalState]:
    return ProximalState if isinstance(node, Proximal) else PointwiseState
