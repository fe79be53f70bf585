"""Accelerated proximal gradient steps, which honour any constraint or penalty."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Objective,
    Search,
    SearchRange,
    Stop,
    WholeVectorState,
    linalg,
    number,
    register,
    zeros,
)


@register
class FISTA(Search):
    """FISTA: accelerated proximal gradient steps, under any constraint or penalty.

    It steps to `prox(y - t ∇f(y))` from `y = p + β (p - p₋)`, with the `Proximal` nodes as `prox`.
    Beck and Teboulle, 2009. The size `t` starts at `lr`, and is halved until `1/t` covers the
    curvature along the step. `β` restarts when the step turns against the momentum (O'Donoghue and
    Candès, 2015). It takes the objective's own gradient, and so ignores its input.

    - Beck and Teboulle, 2009: <https://doi.org/10.1137/080716542>
    """

    grow: Annotated[float, SearchRange(1, 1.5)] = Field(
        1.1, ge=1, description="Factor on `t` after each step. Until a trial fails, its 8th power."
    )
    max_evals: Count = Field(60, description="Most trial points in one step.")
    honours = "all"
    slots = {"last_param": zeros, "weight": number(1.0), "size": number(1.0), "cut": number(False)}
    example = {"lr": 100.0, "chain": ["FISTA", {"L1Prox": 0.001}]}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        here = state.objective
        if state.lr == 0 or not _is_finite(here):
            state.report(Stop.NON_FINITE if state.lr else Stop.NO_STEP)
            return torch.zeros_like(update)
        weight = (1 + math.sqrt(1 + 4 * state.weight**2)) / 2
        ahead = here
        if state.weight > 1:
            ahead = here.moved((state.last_param - here.point) * ((state.weight - 1) / weight))
            ahead = ahead if _is_finite(ahead) else here
        step, reason = self._search(here, ahead, state)
        turned = float((ahead.point - here.point + step) @ step) < 0
        state.weight = weight if step.any() and not turned else 1.0
        state.last_param = here.point
        state.report(reason)
        return step

    def _search(
        self, here: Objective, ahead: Objective, state: WholeVectorState
    ) -> tuple[Tensor, Stop]:
        for _ in range(self.max_evals):
            t = state.size * state.lr
            step = here.point - here.proximal(ahead.point - t * ahead.gradient, t)
            if not step.any():
                state.size = min(state.size * self.grow**8, 1e30)
                return step, Stop.ROUNDING
            if step.isfinite().all() and t * _bend(ahead, here.moved(step)) <= 1:
                state.size = min(state.size * self.grow ** (1 if state.cut else 8), 1e30)
                return step, Stop.ACCEPTED
            state.size, state.cut = max(state.size / 2, 1e-300), True
        return torch.zeros_like(here.point), Stop.MAX_EVALS


def _is_finite(objective: Objective) -> bool:
    return math.isfinite(objective.value) and bool(objective.gradient.isfinite().all())


def _bend(start: Objective, end: Objective) -> float:
    """The mean curvature between two points: from the losses, unless rounding hides it there."""
    if not _is_finite(end):
        return math.inf
    move = end.point - start.point
    distance = linalg.length(move)
    if distance == 0:
        return 0.0
    excess = end.value - start.value - float(start.gradient @ move)
    eps = max(torch.finfo(start.loss.dtype).eps, torch.finfo(move.dtype).eps)
    if abs(excess) <= eps**0.75 * abs(start.value):
        excess = float((end.gradient - start.gradient) @ move) / 2
    return 2 * excess / distance / distance
