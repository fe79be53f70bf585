"""The stage for a node that runs its chain in another space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.kinds import Projection
from optzero.core.node import Trait, child_fields, label, walk
from optzero.core.space import Space, Tensors, masked
from optzero.core.state import ProjectionState
from optzero.engine.stages.stage import NodeStage, Runtime, asked
from optzero.engine.stages.subspace import Map, Subspace, hidden
from optzero.engine.state import codes
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.numbers import Numbers
from optzero.engine.state.params import Param
from optzero.engine.state.store import Reserved


@dataclass(frozen=True)
class _Unit:
    """Parameters that are projected together: all of them, or one.

    `sources` picks them from the stage's parameters, and `targets` picks their projections from the
    inner chain's.
    """

    subject: Param  # The parameter, or all of them as one vector, that holds the slots.
    space: Space
    sources: slice
    targets: slice
    slots: dict[str, Tensor]
    numbers: Numbers


class ProjectionStage(NodeStage):
    """Maps the flow down with a `Projection` node, runs the inner chain, and maps its result up."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params, site)
        assert isinstance(site.node, Projection)
        self.node = site.node
        self._projected: list[Param] = []
        if self.node.joint:
            self._units = [self._unit(self.as_vector(), slice(0, len(params)))]
        else:
            self._units = [self._unit(param, slice(i, i + 1)) for i, param in enumerate(params)]
        marker = child_fields(type(self.node))["modules"]
        with runtime.store.noting() as inner_slots:
            self._chain = self.bind_child("modules", marker, self.node.modules, self._projected)
        self._turns = type(self.node).turn_basis is not Projection.turn_basis
        self._carried = self._slots_to_carry(inner_slots) if self._turns else {}
        self._shows_grads = self.node.project_grad or self.node.project_params
        self._check_needs()

    def __call__(self, flow: Flow) -> Flow:
        active, node = flow.active, self.node
        running = [unit for unit in self._units if any(active[unit.sources])]
        if not running:
            return flow
        opened = [(unit, *self._open(unit, flow)) for unit in running]
        states = [(u, state) for u, state, _ in opened if self._node_for(u).has_basis(state)]
        inside = [False] * len(self._projected)
        for unit, state in states:
            inside[unit.targets] = [True] * (unit.targets.stop - unit.targets.start)
            if type(node).observe is not Projection.observe:
                own = self._node_for(unit)
                asked(own, unit.subject, own.observe, state.updates, state)
        down, up = partial(self._down, states), partial(self._up, states)
        view = Map(
            self._chain.space, inside, down, up, label(node), node.project_params, self._shows_grads
        )
        from_gradient = self._shows_grads and (flow.rewritten is None or not node.project_update)
        start = Flow(Subspace(flow.objective, view), None if from_gradient else down(flow.updates))
        result = up(self._chain(start).updates) if states else [None] * len(self.params)
        for unit, state, commit in opened:
            if self._turns:
                own = self._node_for(unit)
                asked(own, unit.subject, own.turn_basis, state)
            commit()
        if len(states) < len(running):
            ready = {id(unit) for unit, _ in states}
            result = list(result)
            for unit in running:
                if id(unit) not in ready:
                    result[unit.sources] = unit.space.filled(result[unit.sources])
        return flow.with_updates(masked(result, active))

    def to_evaluation(self) -> Tensors:
        states = [(unit, self._open(unit, None)[0]) for unit in self._units]
        return self._up(states, self._chain.to_evaluation())

    def _node_for(self, unit: _Unit) -> Any:
        return self.runtime.hyperparameters.node(self.site, unit.subject.groups)

    def _unit(self, subject: Param, sources: slice) -> _Unit:
        members, site, start = self.params[sources], self.site, len(self._projected)
        node: Any = self.runtime.hyperparameters.node(site, subject.groups)
        for param in members:
            self.check_shape(node, param)
        for index, shape in enumerate(
            asked(node, subject, node.shapes, [p.shape for p in members])
        ):
            self._projected.append(subject.derived(tuple(shape), f"{site.path}.{index}/"))
        declared = self.runtime.reserve(site, subject)
        slots = {
            name: self.runtime.store.get(subject, site.key(name))
            for name, slot in declared.items()
            if not slot.host
        }
        targets = slice(start, len(self._projected))
        numbers = self.runtime.numbers(site, [subject], declared)
        return _Unit(subject, Space(members), sources, targets, slots, numbers)

    def _open(self, unit: _Unit, flow: Flow | None) -> tuple[ProjectionState, Callable[[], None]]:
        """The node's state for one unit, and the function that saves it afterwards."""
        values, store_slots = self.runtime.store.widened(unit.slots, unit.subject)
        values |= unit.numbers.next()
        names = values.keys() - {"step"}
        values["shapes"] = [member.shape for member in unit.space.members]
        lazy = self.common_inputs(self.node, unit.subject, values["step"])
        if flow is not None:
            source = flow if self.node.project_update else flow.with_updates(None)
            lazy["updates"] = lambda: self._take(unit, source.updates)
            lazy["params"] = lambda: self._take(unit, flow.objective.params)
            lazy["grads"] = lambda: self._take(unit, flow.objective.grads)
        stores = [store_slots]

        def carried(on_turn: str) -> list[Tensor]:
            own = self._carried.get(
                (id(unit.subject.owner), self._projected[unit.targets][0].prefix), []
            )
            opened = [self.runtime.store.opened(r) for r in own if r.slot.on_turn == on_turn]
            stores.extend(store for _, store in opened)
            return [values for values, _ in opened]

        if self._turns:
            lazy |= {
                "rotated": partial(carried, "rotate"),
                "reordered": partial(carried, "reorder"),
            }

        def commit() -> None:
            for store in stores:
                store()
            unit.numbers.commit(values)

        return ProjectionState(values, names, lazy), commit

    def _take(self, unit: _Unit, tensors: Tensors) -> list[Tensor]:
        subject = unit.subject
        return [
            part.to(subject.device, subject.dtype)
            for part in unit.space.filled(tensors[unit.sources])
        ]

    def _down(self, states: Sequence[tuple[_Unit, ProjectionState]], tensors: Tensors) -> Tensors:
        projected: list[Tensor | None] = [None] * len(self._projected)
        for unit, state in states:
            node, given = self._node_for(unit), self._take(unit, tensors)
            found = asked(node, unit.subject, node.down, given, state)
            _check_shapes(node, "down", unit.subject, found, self._projected[unit.targets])
            projected[unit.targets] = found
        return projected

    def _up(self, states: Sequence[tuple[_Unit, ProjectionState]], projected: Tensors) -> Tensors:
        tensors: list[Tensor | None] = [None] * len(self.params)
        for unit, state in states:
            own = projected[unit.targets]
            if any(one is not None for one in own):
                node, given = self._node_for(unit), Space(self._projected[unit.targets]).filled(own)
                lifted = asked(node, unit.subject, node.up, given, state)
                _check_shapes(node, "up", unit.subject, lifted, self.params[unit.sources])
                pairs = zip(lifted, unit.space.members, strict=True)
                tensors[unit.sources] = [part.to(to.device, to.dtype) for part, to in pairs]
        return tensors

    def _slots_to_carry(self, inner: Sequence[Reserved]) -> dict[tuple[int, str], list[Reserved]]:
        """The chain's slots that depend on the basis, by the owner and prefix of their tensor."""
        found: dict[tuple[int, str], list[Reserved]] = {
            (id(one.owner), one.prefix): [] for one in self._projected
        }
        for reserved in inner:
            param, key, slot = reserved
            if slot.shape == () or key.endswith(codes.SCALE):  # Scales go with their codes.
                continue
            if slot.on_turn is None or (id(param.owner), param.prefix) not in found:
                name = label(self.node)
                raise ConfigError(
                    f"{name} cannot carry the state {key.removeprefix(param.prefix)} into a new "
                    f"basis. Move that node, and any projection around it, out of {name}. In a "
                    "node of your own, declare the slot as `zeros.rotated` if it is like a "
                    "momentum, or as `zeros.reordered` if it is like a mean square."
                )
            found[id(param.owner), param.prefix].append(reserved)
        return found

    def _check_needs(self) -> None:
        """Refuses an inner chain that reads a gradient or parameters that are not projected."""
        reads: set[str] = set()
        stages = self._chain.by_path()
        for path, node in walk(self.node.modules, False, f"{self.site.path}.modules."):
            reads |= stages[path].reads if path in stages else set()
            reads |= {"param"} if node.has(Trait.PROBES) else set()
        if "param" in reads and not self.node.project_params:
            raise hidden(label(self.node), "parameters", "project_params")
        if "grad" in reads and not self._shows_grads:
            raise hidden(label(self.node), "gradient", "project_grad")


def _check_shapes(
    node: Projection, method: str, subject: Param, found: Sequence[Tensor], wanted: Sequence[Param]
) -> None:
    got, promised = [tuple(tensor.shape) for tensor in found], [param.shape for param in wanted]
    if got != promised:
        source = "its `shapes` promises" if method == "down" else "`state.shapes` has"
        raise TypeError(
            f"{label(node)}.{method} gave {subject.name} tensors of shapes {got}, where {source} "
            f"{promised}. Make the two agree."
        )
