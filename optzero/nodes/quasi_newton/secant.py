"""What the methods share that compare each step with the change in the gradient."""

import math

import torch
from torch import Tensor

from optzero.authoring import Bounds, Trait, WholeVector, WholeVectorState, number, zeros


class Secant(WholeVector):
    """The base of the quasi-Newton methods.

    It learns from pairs: `s`, the change in the parameters, and `y`, that in the input.
    """

    traits = Trait.WANTS_GRADIENT
    honours = "separable"
    slots = {
        "last_param": zeros,
        "last_input": zeros,
        "pairs": number(0),  # How many have been learnt since the last restart.
        "stuck": number(False),
    }

    def pair(self, update: Tensor, state: WholeVectorState) -> tuple[Tensor, Tensor]:
        """`s` and `y` since the last call. At the first step `s` is zero."""
        s = state.param - (state.last_param if state.step > 1 else state.param)
        update = smooth_part(update, state)
        y = update - state.last_input
        state.last_param, state.last_input = state.param, update
        state.stuck = not state.sum(s != 0)
        return s, y

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        if state.stuck:  # The search found nothing along the last direction, and would not again.
            state.pairs = 0
        bounds = state.objective.bounds
        if not state.pairs:
            update = update if bounds is None else bounds.projected(update)
            return update * first_scale(update, state)
        if bounds is None or not self.has(Trait.OFFERS_CURVATURE):
            return self.direction(update, state)
        return self.within(bounds, update, state)

    def within(self, bounds: Bounds, update: Tensor, state: WholeVectorState) -> Tensor:
        """In place of `direction`, under bounds."""
        return bounds.newton_step(self.curvature(state), update)

    def direction(self, update: Tensor, state: WholeVectorState) -> Tensor:
        """The result, once a pair has been learnt."""
        raise NotImplementedError


def smooth_part(update: Tensor, state: WholeVectorState) -> Tensor:
    """The input less the slope of an L1 penalty, whose jumps are no curvature."""
    bounds = state.objective.bounds
    return update if bounds is None or bounds.l1_slope is None else update - bounds.l1_slope


def first_scale(update: Tensor, state: WholeVectorState) -> float:
    """The factor on the first step, before any curvature is known.

    It is `min(1, 1/sum(abs(u)))`, but not so small that the largest entry falls under epsilon.
    """
    sizes = update.abs()
    largest = float(state.max(sizes))
    if not 0 < largest < math.inf:
        return 1.0
    share = 1 / float(state.sum(sizes / largest))  # The plain sum may overflow.
    return min(1.0, max(share, torch.finfo(update.dtype).eps) / largest)


def positive_curvature(s: Tensor, y: Tensor) -> float | None:
    """`sᵀy`, if it is finite and positive by more than its rounding error."""
    sy = float(s @ y)
    return sy if is_positive(sy, float(s @ s), float(y @ y), s.dtype) else None


def is_positive(sy: float, ss: float, yy: float, dtype: torch.dtype) -> bool:
    return 0 < torch.finfo(dtype).eps * math.sqrt(ss) * math.sqrt(yy) < sy < math.inf


def rank_one_denominator(error: Tensor, along: Tensor) -> float | None:
    """`errorᵀalong`, if SR1 can safely divide by it (Nocedal and Wright, 2006, rule 6.26)."""
    product = float(error @ along)
    floor = torch.finfo(error.dtype).eps ** 0.5 * float(error.norm()) * float(along.norm())
    return product if 0 < floor < abs(product) < math.inf else None
