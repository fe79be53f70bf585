"""Runs `Proximal` nodes, which act on the new parameters.

Those exist only once the whole chain has run. So a node's place in the tree holds a `Deferred`,
which notes the parameters that pass, and a `Landing` ends the chain. That subtracts the update, and
runs each node's ordinary stage on a flow whose updates are the new values.
"""

from collections.abc import Sequence

from optzero.core.flow import Flow
from optzero.core.space import Tensors, masked
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.stages.subsets import Subset
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import Stepped
from optzero.engine.watch import STEP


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
        if watch := self.runtime.watch:
            for param, update, step, value in zip(
                self.params, flow.updates, steps, values, strict=True
            ):
                if step is not None and update is not None and value is not None:
                    watch.look(STEP, [param], [update + (step.value - value)])
        for own, step, value, rounding in zip(data, steps, values, roundings, strict=True):
            if step is not None and value is not None:
                step.store(value, own, rounding)
        return flow.stopped()
