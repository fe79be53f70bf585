"""Armijo's line search."""

import math
from typing import Annotated

import torch
from pydantic import Field

from optzero.authoring import SearchRange, Stop, register
from optzero.nodes.line_search.line import Line, LineSearch, Outcome, is_finite


@register
class Backtracking(LineSearch):
    """A backtracking line search, which shortens the step until the loss falls enough.

    With `φ(t)` the loss at step size `t`, it asks for `φ(t) <= φ(0) + c1*t*φ'(0)`. Its trials need
    no gradient. Armijo, 1966. It stops with `armijo`; or with `max_evals` or `rounding`, taking its
    lowest trial if that is below the start; or at once with `stationary`, `no_step` or
    `non_finite`.

    - Armijo, 1966: <https://doi.org/10.2140/pjm.1966.16.1>
    """

    shrink: Annotated[float, SearchRange(0.1, 0.9)] = Field(
        0.5, gt=0, lt=1, description="Factor on the step after each rejected trial."
    )
    example = {"lr": 1.0, "chain": ["BFGS", "Backtracking"]}

    def search(self, line: Line, t: float) -> Outcome:
        lowest = Outcome(Stop.MAX_EVALS)
        for _ in range(self.max_evals):
            trial = line.at(t, gradient=False)
            if torch.equal(trial.point, line.origin.point):
                return lowest._replace(reason=Stop.ROUNDING)
            change = trial.value - line.origin.value if is_finite(trial) else math.inf
            if change <= self.c1 * t * line.slope:
                return Outcome(Stop.ARMIJO, t, change)
            if change < lowest.change:
                lowest = Outcome(Stop.MAX_EVALS, t, change)
            t *= self.shrink
        return lowest._replace(untried=t)
