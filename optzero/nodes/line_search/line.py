"""The objective along one direction, and what every line search does before and after."""

import math
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Objective, Search, SearchRange, Stop, WholeVectorState, number


class Line:
    """The change in the loss along one direction.

    `φ(t) = f(p - t*direction) - f(p)`. Its `slope` is `φ'(0)`. Under bounds, the direction loses
    what pushes against one, and the line ends at `t = reach`.
    """

    def __init__(self, origin: Objective, direction: Tensor) -> None:
        self.origin = origin
        self.bounds = bounds = origin.bounds
        self.direction = direction if bounds is None else bounds.projected(direction)
        self.reach = math.inf if bounds is None else bounds.reach(self.direction)
        self.slope = self.slope_at(origin)

    def at(self, t: float, gradient: bool = True) -> Objective:
        return self.origin.moved(self.step(t), gradient)

    def step(self, t: float) -> Tensor:
        return self.direction * t if self.bounds is None else self.bounds.clamp(self.direction * t)

    def fitted(self, t: float) -> tuple["Line", float]:
        """A line and a first trial within the bounds: towards the projection of this trial."""
        line, slack = self, 1 + 16 * torch.finfo(self.direction.dtype).eps
        if t > self.reach:
            bent = Line(self.origin, self.step(t) / t)
            line = bent if bent.slope < 0 else self
        return line, line.reach if t * slack >= line.reach else t

    def slope_at(self, objective: Objective) -> float:
        slope = -float(objective.gradient @ self.direction)
        if self.direction.dtype != torch.float64 and not 1e-30 < abs(slope) < 1e30:
            return -float(objective.gradient.cpu().double() @ self.direction.cpu().double())
        return slope


class Outcome(NamedTuple):
    reason: str
    t: float = 0.0  # The step to take. Zero if none lowers the loss.
    change: float = 0.0  # `φ(t)`.
    untried: float = math.inf  # The step that a search which ran out would have tried next.


class LineSearch(Search):
    c1: Annotated[float, SearchRange(1e-5, 0.3, log=True)] = Field(
        1e-4, gt=0, lt=1, description="Share of the slope's promised decrease that is required."
    )
    max_evals: Annotated[int, SearchRange(1, 50, log=True)] = Field(
        20, ge=1, description="Most trial points in one step."
    )
    initial: Literal["unit", "quadratic"] = Field(
        "unit",
        description="The first trial: `lr` times the input, or times the step that would repeat "
        "the last decrease on a parabola. Use the latter for directions with no natural length.",
    )
    honours = "separable"
    slots = {"decrease": number(0.0), "resume_at": number(0.0)}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        objective = state.objective
        line, remark = Line(objective, update), ""
        if 0 < line.slope < math.inf:
            line, remark = Line(objective, -update), "direction reversed"
        elif not -math.inf < line.slope < 0 and update.any():
            line, remark = Line(objective, objective.gradient), "along the gradient"
        if not (math.isfinite(objective.value) and math.isfinite(line.slope)):
            outcome, remark = Outcome(Stop.NON_FINITE), ""
        elif line.slope == 0 or state.lr == 0:
            outcome, remark = (
                Outcome(Stop.NO_STEP if objective.projected_gradient.any() else Stop.STATIONARY),
                "",
            )
        else:
            line, t = line.fitted(self._first_trial(line, state))
            outcome = self.search(line, t)
        state.report(outcome.reason, remark)
        state.decrease = -outcome.change
        # Else a search that is allowed few trials would repeat the same failures at every step.
        ran_out = outcome.t == 0 and outcome.untried < math.inf
        state.resume_at = outcome.untried * _largest(line.direction) if ran_out else 0.0
        return line.step(outcome.t) if outcome.t else torch.zeros_like(update)

    def search(self, line: Line, t: float) -> Outcome:
        """Searches a line that goes downhill, from the trial step `t`."""
        raise NotImplementedError

    def _first_trial(self, line: Line, state: WholeVectorState) -> float:
        t = float(state.lr)
        if self.initial == "quadratic" and state.decrease > 0:
            t *= 2 * state.decrease / -line.slope  # Nocedal and Wright, 2006, equation 3.60.
        return min(t, state.resume_at / _largest(line.direction)) if state.resume_at else t


def is_finite(trial: Objective) -> bool:
    """Whether the loss and the point are both finite. A loss that levels off can hide the point."""
    return math.isfinite(_largest(trial.point)) and math.isfinite(trial.value)


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())
