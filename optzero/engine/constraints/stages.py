"""The stages for `Proximal` nodes that are not fused into the subtraction.

Such a node acts on the new parameters, which exist only once the whole chain has run. So its place
in the tree holds a `Deferred`, which notes the parameters that pass. The `Landing` at the end of
the chain then runs the node, on a flow whose updates are the new values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.kinds import Proximal
from optzero.core.node import Trait
from optzero.core.space import Tensors, masked
from optzero.core.state import ProximalState
from optzero.engine.fused.batch import coefficients_of
from optzero.engine.stages.stage import NodeStage, Runtime, Stage, asked
from optzero.engine.stages.subsets import Subset
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import Stepped


class ShapedStage(NodeStage):
    """Calls a `Proximal` node that is not elementwise on each parameter's new values."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params, site)
        assert isinstance(site.node, Proximal)
        self._declared = []
        for param in params:
            self.check_shape(site.node, param)  # type: ignore[arg-type]
            counted = not is_pure(site.node, param)
            self._declared.append(self.reserve(site, param, counted))
        pairs = zip(params, self._declared, strict=True)
        self._numbers = [self.numbers(site, [param], slots) for param, slots in pairs]

    def __call__(self, flow: Flow) -> Flow:
        results = list(flow.updates)
        for index, value in enumerate(results):
            if value is not None and value.numel():
                results[index] = self._run(index, value, flow)
        return flow.with_updates(results)

    def to_evaluation(self) -> Tensors:
        if not self.site.node.has(Trait.MODES):
            return super().to_evaluation()
        offsets = []
        for index, param in enumerate(self.params):
            node: Any = self.runtime.hyperparameters.node(self.site, param.groups)
            values = (
                self.runtime.store.widened(self._slots(index), param)[0]
                | self._numbers[index].values
            )
            offsets.append(node.to_evaluation(ProximalState(values)))
        return offsets

    def _slots(self, index: int) -> dict[str, Tensor]:
        store, param = self.runtime.store, self.params[index]
        names = (name for name, slot in self._declared[index].items() if not slot.host)
        return {name: store.get(param, self.site.key(name)) for name in names}

    def _run(self, index: int, value: Tensor, flow: Flow) -> Tensor:
        param, settings = self.params[index], self.runtime.hyperparameters
        node: Any = settings.node(self.site, param.groups)
        numbers = self._numbers[index].next()
        lr = settings.lr(self.site, param.groups) if node.has(Trait.USES_LR) else None
        coefficients = coefficients_of(node, numbers, lr, param.owner.dtype)
        values, store_slots = self.runtime.store.widened(self._slots(index), param)
        values |= numbers | coefficients | {"dtype": param.owner.dtype}
        lazy = self.common_inputs(node, param, values.get("step", 0))
        lazy["param"] = lambda: flow.objective.params[index].to(param.dtype)
        state = ProximalState(values, self._declared[index].keys() - {"step"}, lazy)
        result = self.checked(asked(node, param, node.apply, value, state), value)
        store_slots()
        self._numbers[index].commit(values)
        return result


def is_pure(node: Proximal, param: Param) -> bool:
    """Whether a node keeps nothing from step to step, so that it may be run on any point."""
    return not (node.has(Trait.RANDOM) or node.declare(param.whole_shape))


class Deferred(Stage):
    """Holds a `Proximal` node's place in the tree. Its one child runs the node, later."""

    def __init__(self, site: Site, stage: Stage) -> None:
        super().__init__(stage.runtime, stage.params)
        self.site = site
        self.children = [stage]
        self.due: Sequence[bool] = ()
        """Which parameters have passed in this step. Empty if the chain took another way."""

    def __call__(self, flow: Flow) -> Flow:
        self.due = flow.active
        return flow

    def to_evaluation(self) -> Tensors:
        return self.children[0].to_evaluation()


def deferred_in(stage: Stage) -> Iterator[Deferred]:
    """The places of `Proximal` nodes at or below a stage, in the order in which they act."""
    if isinstance(stage, Deferred):
        yield stage
    for child in stage.children:
        yield from deferred_in(child)


class Landing(Stage):
    """Subtracts the update, passes the new values through deferred nodes, and stores them."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], places: list[Deferred]) -> None:
        super().__init__(runtime, params)
        self._places = []
        indices = {param: index for index, param in enumerate(params)}
        for place in places:
            members = [indices[param] for param in place.params]
            self._places.append((place, members, Subset(params, place.children[0], members)))

    def __call__(self, flow: Flow) -> Flow:
        data = flow.objective.params
        roundings = list(map(self.runtime.store.rounding, self.params, data))
        steps = [
            None if update is None else Stepped.of(own, update.to(p.dtype), rounding)
            for p, own, update, rounding in zip(
                self.params, data, flow.updates, roundings, strict=True
            )
        ]
        values: Tensors = [None if step is None else step.value for step in steps]
        for place, members, stage in self._places:
            due = [False] * len(values)
            for index, passed in zip(members, place.due, strict=False):
                due[index] = passed
            place.due = ()
            results = stage(flow.with_updates(masked(values, due)))
            values = flow.merged(results, flow.with_updates(values)).updates
        for own, step, value, rounding in zip(data, steps, values, roundings, strict=True):
            if step is not None and value is not None:
                step.store(value, own, rounding)
        return flow.stopped()
