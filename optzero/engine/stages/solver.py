"""Lets a node run a child chain on a function of the node's own, as NewtonSolver does."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.objective import Objective, Trials
from optzero.core.space import Space, Tensors
from optzero.engine.stages.stage import Stage

Function = Callable[[Tensor], tuple[Tensor, Callable[[], Tensor]]]
"""From a point to the loss there, and to a call that gives the gradient."""


class Solver:
    """What a node finds in its state for a `Solver` field. `prefixes` start its state's keys."""

    def __init__(self, stage: Stage, *prefixes: str) -> None:
        self._stage = stage
        self._prefixes = prefixes

    def reset(self) -> None:
        for prefix in self._prefixes:
            self._stage.runtime.store.restart(prefix)

    def descend(self, function: Function, start: Tensor) -> Iterator[Objective]:
        """The objective at `start`, and then after each step, for as long as it is asked."""
        kept = Trials()
        trials = weakref.proxy(kept)  # It holds the objectives, which must not hold it in turn.
        objective: Objective = _Formula(function, start, self._stage.space, trials)
        while True:
            yield objective
            point = objective.point - objective.space.flatten(self._stage(Flow(objective)).updates)
            objective = trials.take(point) or _Formula(function, point, objective.space, trials)


class _Formula(Objective):
    """The objective of a function given in code, at one point."""

    def __init__(self, function: Function, point: Tensor, space: Space, trials: Trials) -> None:
        self._function = function
        self._trials = trials
        self.point = point
        self.space = space

    @property
    def params(self) -> Sequence[Tensor]:
        return [self.point]

    @property
    def active(self) -> Sequence[bool]:
        return [True]

    @cached_property
    def _evaluated(self) -> tuple[Tensor, Callable[[], Tensor]]:
        return self._function(self.point)

    @cached_property
    def loss(self) -> Tensor:
        loss = self._evaluated[0]
        self.value = float(loss)
        self._trials.add(self)
        return loss

    @cached_property
    def grads(self) -> Tensors:
        return [self._evaluated[1]()]

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return _Formula(self._function, self.point - step, self.space, self._trials)
