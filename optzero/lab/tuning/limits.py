"""Sets the limits at which a trial is ended early, from the curves of those that have finished.

A run is hopeless if it has not reached where the runs to beat were in half as many steps. But
curves cross, in two ways. A higher rate trails until the rate decays, and then wins: it gets a
margin. A lower rate trails, and then sinks below the other's floor of noise: it is left alone if
the other levelled off soon enough for that.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from optzero.lab.training.ledger import Trial
from optzero.lab.training.stopping import BLOW_UP, Limits

GRACE, LAST_CHECK = 0.3, 0.8
"""No run is called hopeless before the first share of its length, or after the second."""

_CHECKS = 10
_NEAR = 0.1
"""A run is near its end once only this share of its whole gain is still to come."""


def limits_for(lr: float, rival: Trial | None, leader: Trial | None, own: Trial) -> Limits:
    """`rival` is the finished run that this one should beat, and `leader` the best of all."""
    if leader is None or len(leader.curve) < 2:
        return Limits()
    limits = Limits(maximize=leader.rises)
    known = [value for each in (own, leader) if each.score is not None for _, value in each.curve]
    if not limits.maximize and min(known) >= 0 < max(known):
        limits.ceiling = BLOW_UP * max(known)
    if rival is None or len(rival.curve) < 4:
        return limits
    sign = -1 if limits.maximize else 1
    references = [_Progress(each.curve, sign) for each in (rival, leader)]
    length, ratio = rival.curve[-1][0], lr / rival.settings.get("lr", lr)
    if ratio < 1 and references[0].is_near_its_end(length * ratio):
        return limits
    for check in range(_CHECKS):
        step = round(length * (GRACE + (LAST_CHECK - GRACE) * check / _CHECKS), 6)
        if all(each.first_step <= step / 2 for each in references):
            bounds = (each.at(step / 2) + (ratio > 1) * each.margin(step) for each in references)
            limits.bounds.append((step, sign * max(bounds)))
    limits.bounds.append((length * LAST_CHECK, None))
    return limits


class _Progress:
    """The best value of a finished run up to each step, signed so that less is better."""

    def __init__(self, curve: Sequence[tuple[float, float]], sign: int) -> None:
        self._steps = [step for step, _ in curve]
        self._best = list(accumulate((sign * value for _, value in curve), min))
        self._near = _NEAR * (self._best[0] - self._best[-1])
        self.first_step = self._steps[0]

    def at(self, step: float) -> float:
        return self._best[max(0, bisect_right(self._steps, step) - 1)]

    def is_near_its_end(self, step: float) -> bool:
        return self.at(step) - self._best[-1] <= self._near

    def margin(self, step: float) -> float:
        """The gain that the run still had ahead of it, and a share of its whole gain."""
        return self.at(step) - self._best[-1] + self._near
