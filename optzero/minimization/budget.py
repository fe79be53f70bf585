"""Counts the calls of the closure, and ends a run whose calls or seconds are spent."""

import time
from collections.abc import Callable
from typing import Any

import torch

from optzero.engine.closure.call import takes_backward
from optzero.engine.engine import Engine
from optzero.minimization.result import Reason


class Spent(BaseException):
    """Leaves a step, through whatever nodes are running, when a budget has run out."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Budget:
    """The `max_evals` and `max_seconds` of one run. The first call is made however late it is."""

    def __init__(self, engine: Engine, max_evals: int | None, max_seconds: float | None) -> None:
        self.calls = 0
        self._ranks, self._params = engine.runtime.replicas, engine.params
        self._max_evals = max_evals
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds

    def counted(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The closure, made to raise `Spent` in place of a call that is over the budget."""

        def call(**flag: bool) -> Any:
            if self.calls == self._max_evals:
                raise Spent("max_evals")
            if self.calls and self._is_late():
                raise Spent("max_seconds")
            self.calls += 1
            return closure(**flag)

        return (lambda backward: call(backward=backward)) if takes_backward(closure) else call

    def _is_late(self) -> bool:
        """By the clock of any rank, since all must leave a step together."""
        if self._deadline is None:
            return False
        vote = torch.tensor(float(time.monotonic() > self._deadline))
        return bool(self._ranks.sum_(vote.to(self._params[0].device)))
