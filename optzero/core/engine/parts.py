"""Stages that run another stage on a different view of their parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from optzero.core.engine.params import Param
from optzero.core.engine.stage import Context, Stage
from optzero.core.engine.subspace import Map, Subspace
from optzero.core.flow import Flow
from optzero.core.space import Tensors


class _Viewed(Stage):
    stage: Stage

    def __call__(self, flow: Flow) -> Flow:
        active = self._among(flow.active)
        if not any(active):
            return flow.stopped()
        objective = Subspace(flow.objective, Map(self.stage.space, active, self._down, self._up))
        updates = None if flow.rewritten is None else self._down(flow.rewritten)
        return flow.with_updates(self._up(self.stage(Flow(objective, updates)).updates))

    def to_evaluation(self) -> Tensors:
        return self._up(self.stage.to_evaluation())

    def _among(self, items: Sequence[Any]) -> Sequence[Any]:
        return items

    def _down(self, tensors: Tensors) -> Tensors:
        return self._among(tensors)

    def _up(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError


class Part(_Viewed):
    """Runs a stage on some of the parameters. The others have no update in its result."""

    def __init__(self, params: Sequence[Param], stage: Stage, members: list[int]) -> None:
        super().__init__(stage.context, params)
        self.stage = stage
        self._members = members

    def _among(self, items: Sequence[Any]) -> Sequence[Any]:
        return [items[index] for index in self._members]

    def _up(self, tensors: Tensors) -> Tensors:
        by_index = dict(zip(self._members, tensors, strict=True))
        return [by_index.get(index) for index in range(len(self.params))]


class Gathered(_Viewed):
    """Runs a stage on the whole of sharded parameters. Its state is whole on every rank."""

    def __init__(
        self, context: Context, params: Sequence[Param], bind: Callable[[Sequence[Param]], Stage]
    ) -> None:
        super().__init__(context, params)
        self.stage = bind([replace(p, shape=p.whole_shape, sharding=None) for p in params])

    def _down(self, tensors: Tensors) -> Tensors:
        return [
            p.sharding.gather(part, p.whole_shape) if p.sharding and part is not None else part
            for p, part in zip(self.params, tensors, strict=True)
        ]

    def _up(self, tensors: Tensors) -> Tensors:
        return [
            p.sharding.part_of(whole) if p.sharding and whole is not None else whole
            for p, whole in zip(self.params, tensors, strict=True)
        ]
