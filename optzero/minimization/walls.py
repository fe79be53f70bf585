"""Copes with bounds on which the derivative is infinite, as that of `sqrt(x)` is at 0.

No search accepts a point whose gradient is not finite. So a variable that belongs on such a bound
only creeps towards it, and the searches, which keep trying to reach it, move the others no further.
"""

import math

import torch
from torch import Tensor

from optzero.core.node import Trait, any_has
from optzero.engine.engine import Engine
from optzero.minimization.tolerances import Reading


def stop_short(engine: Engine, start: Reading, before: Reading, here: Reading) -> bool:
    """After a step that gained next to nothing, moves each such bound up to a creeping variable.

    Returns whether there was one. The variable rests there, until the gradient pulls it inside.
    """
    box, point, eps = engine.region.box, here.point, torch.finfo(here.point.dtype).eps
    gained = abs(here.value - before.value) > eps**0.5 * abs(here.value)
    if box is None or here.gradient is None or gained or not any_has(engine.chain, Trait.PROBES):
        return False
    (lower, upper), near = box, eps**0.75 * point.abs().maximum(start.point.abs())
    is_low = point - lower < upper - point
    gap = point - lower.where(is_low, upper)
    crept = (gap != 0) & (gap.abs() <= near)
    if not crept.any():
        return False
    on_bound = here.objective.moved(gap.where(crept, 0))
    crept &= ~on_bound.gradient.isfinite()
    if not (crept.any() and math.isfinite(on_bound.value)):
        return False
    _confine(engine, here, point.where(crept & is_low, lower), point.where(crept & ~is_low, upper))
    return True


def step_inside(engine: Engine, here: Reading) -> bool:
    """Moves each bound a little inwards on which a variable has no finite gradient.

    Returns whether there was one.
    """
    if (box := engine.region.box) is None or here.gradient is None or not math.isfinite(here.value):
        return False
    (lower, upper), point, eps = box, here.point, torch.finfo(here.point.dtype).eps
    steep, gap = ~here.gradient.isfinite() & (lower < upper), eps * (point.abs() + eps)
    low, high = steep & (point == lower), steep & (point == upper)
    if not (low | high).any():
        return False
    _confine(engine, here, (lower + gap).where(low, lower), (upper - gap).where(high, upper))
    engine.move_inside()
    return True


def _confine(engine: Engine, here: Reading, lower: Tensor, upper: Tensor) -> None:
    lows, highs = here.space.unflatten(lower), here.space.unflatten(upper)
    bounds = {
        engine.params[index].owner: (lows[index].to(old), highs[index].to(old))
        for index, (old, _) in engine.region.intervals.items()
    }
    engine.confine(bounds)
