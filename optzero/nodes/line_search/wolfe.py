"""The line search of Moré and Thuente."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, model_validator

from optzero.authoring import Objective, SearchRange, Stop, register
from optzero.nodes.line_search.line import Line, LineSearch, Outcome, is_finite

SHRINK = 0.66
"""The share of its width that a bracket may keep after two trials, before it is bisected."""


class Sample(NamedTuple):
    t: float
    value: float
    slope: float

    def tilted(self, slope: float) -> "Sample":
        return Sample(self.t, self.value - slope * self.t, self.slope - slope)


@register
class StrongWolfe(LineSearch):
    """A line search for a step that meets the strong Wolfe conditions.

    With `φ(t)` the loss at step size `t`, they are `φ(t) <= φ(0) + c1*t*φ'(0)` and
    `abs(φ'(t)) <= c2*abs(φ'(0))`. Moré and Thuente, 1994. Where the loss changes by less than its
    rounding error, the change is estimated from the slopes (Hager and Zhang, 2005). A trial that is
    not finite counts as too far.

    It stops with `wolfe`; or with `boundary`, if the loss is still falling at a bound; or with
    `max_evals` or `rounding`, taking its lowest trial if that is below the start; or at once with
    `stationary`, `no_step` or `non_finite`.

    - Moré and Thuente, 1994: <https://doi.org/10.1145/192115.192132>
    - Hager and Zhang, 2005: <https://doi.org/10.1137/030601880>
    """

    c2: Annotated[float, SearchRange(0.05, 0.95)] = Field(
        0.9, gt=0, lt=1, description="Share of the slope that may remain. Conjugate gradients: 0.1."
    )
    example = {"lr": 1.0, "chain": ["LBFGS", "StrongWolfe"]}

    @model_validator(mode="after")
    def _can_be_met(self) -> "StrongWolfe":
        if self.c1 > self.c2:
            raise ValueError(
                f"c1 ({self.c1}) is over c2 ({self.c2}), so no step may meet both. Lower c1."
            )
        return self

    def search(self, line: Line, t: float) -> Outcome:
        required = self.c1 * line.slope
        lowest = Sample(0.0, 0.0, line.slope)
        bracket, best_point = Bracket(lowest), line.origin.point
        tilt = required  # The paper's first phase minimises φ(t) - c1*t*φ'(0).
        for _ in range(self.max_evals):
            # A step too short to change the parameters is not worth an evaluation.
            while bracket.holds(t) and torch.equal((trial := line.at(t)).point, best_point):
                t = bracket.best.t + 10 * (t - bracket.best.t)
            if not bracket.holds(t):
                return Outcome(Stop.ROUNDING, lowest.t, lowest.value)
            sample = _sample(line, t, trial)
            sufficient = sample.value <= required * t
            if sufficient and abs(sample.slope) <= self.c2 * -line.slope:
                return Outcome(Stop.WOLFE, t, sample.value)
            if sufficient and t >= line.reach and sample.slope < 0:
                return Outcome(Stop.BOUNDARY, t, sample.value)
            if sample.value < lowest.value and trial.value <= line.origin.value:
                lowest = sample
            if sufficient and sample.slope >= 0:
                tilt = 0.0
            misleading = not sufficient and sample.value <= bracket.best.value
            t = min(bracket.narrow(sample, tilt if misleading else 0.0), line.reach)
            best_point = trial.point if bracket.best is sample else best_point
        return Outcome(Stop.MAX_EVALS, lowest.t, lowest.value, untried=t)


def _sample(line: Line, t: float, trial: Objective) -> Sample:
    origin = line.origin
    if not is_finite(trial):
        return Sample(t, math.inf, math.nan)
    change, slope = trial.value - origin.value, line.slope_at(trial)
    if not math.isfinite(slope):
        return Sample(t, math.inf, math.nan)
    eps = max(torch.finfo(origin.loss.dtype).eps, torch.finfo(line.direction.dtype).eps)
    by_slopes = t * (line.slope + slope) / 2
    # Far more than one rounding, since the terms of a loss often cancel.
    is_noise = max(abs(change), abs(by_slopes)) <= eps**0.75 * abs(origin.value)
    return Sample(t, by_slopes if is_noise else change, slope)


class Bracket:
    """The best trial, and once there is one, a trial on the other side of a minimum."""

    def __init__(self, start: Sample) -> None:
        self.best = start
        self._other: Sample | None = None
        self._widths = (math.inf, math.inf)

    def holds(self, t: float) -> bool:
        ends = self.best.t, self._other.t if self._other else math.inf
        return min(ends) < t < max(ends)

    def narrow(self, sample: Sample, tilt: float) -> float:
        """Adds a trial to the bracket, and returns the next step to try, for `φ(t) - tilt*t`."""
        best, new = self.best.tilted(tilt), sample.tilted(tilt)
        t = _next_trial(best, new, self._other.tilted(tilt) if self._other else None)
        if new.value > best.value:
            self._other = sample
        else:
            self._other = self.best if _opposed(new.slope, best.slope) else self._other
            self.best = sample
        if self._other:
            width = abs(self._other.t - self.best.t)
            if width >= SHRINK * self._widths[0] or not self.holds(t):
                t = (self.best.t + self._other.t) / 2
            self._widths = self._widths[1], width
        return t


def _next_trial(best: Sample, new: Sample, other: Sample | None) -> float:
    """The next step size, by the four cases in section 4 of Moré and Thuente. NaN means bisect."""
    span = new.t - best.t
    if new.value == math.inf:
        return best.t + span * (0.5 if best.t else 0.1)
    cubic = _cubic_minimum(best, new)
    if new.value > best.value:
        quadratic = (
            best.t + span * _ratio(best.slope, best.slope - (new.value - best.value) / span) / 2
        )
        if math.isnan(cubic):
            return quadratic
        return cubic if abs(cubic - best.t) < abs(quadratic - best.t) else (cubic + quadratic) / 2
    secant = best.t + span * _ratio(best.slope, best.slope - new.slope)
    if _opposed(new.slope, best.slope):
        return cubic if abs(cubic - new.t) >= abs(secant - new.t) else secant
    farthest = other.t if other else new.t + 4 * span
    if abs(new.slope) >= abs(best.slope):
        return _cubic_minimum(new, other) if other else farthest
    cubic = cubic if (cubic - new.t) * span > 0 else farthest
    if other:
        limit = new.t + SHRINK * (other.t - new.t)
        return min(cubic, secant, limit, key=lambda t: abs(t - new.t))
    return min(max(cubic, secant, new.t + 1.1 * span if best.t else new.t), farthest)


def _cubic_minimum(a: Sample, b: Sample) -> float:
    """Where the cubic through two samples has its local minimum. NaN if it has none."""
    span = b.t - a.t
    mixed = a.slope + b.slope - 3 * (b.value - a.value) / span
    scale = max(abs(mixed), abs(a.slope), abs(b.slope))  # Keeps the squares in range.
    square = _ratio(mixed, scale) ** 2 - _ratio(a.slope, scale) * _ratio(b.slope, scale)
    if not square > 0:
        return math.nan
    root = math.copysign(scale * math.sqrt(square), span)
    return a.t + span * _ratio(root - a.slope + mixed, 2 * root - a.slope + b.slope)


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.nan


def _opposed(a: float, b: float) -> bool:
    return a < 0 < b or b < 0 < a
