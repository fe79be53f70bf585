"""Finds a contestant's best `lr`, on a ladder whose rungs are its first rate times powers of 2."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from optzero.lab.training.ledger import Trial

REACH = 20
"""No rate is tried beyond this many rungs from the start."""

_MOST_TIED = 4
_MOST_LOST = 4


@dataclass
class Ladder:
    start: float
    """The rate at rung 0."""
    scores: dict[float, float]
    """By rung: the score, signed so that less is better. Infinite if the run was ended early."""
    failed: set[float]
    """The rungs at which the app has crashed, which says nothing sure of the rate."""

    @classmethod
    def of(
        cls, start: float, trials: Iterable[Trial], badness: Callable[[Trial], float]
    ) -> "Ladder":
        ladder = cls(start, {}, set())
        for trial in trials:
            rung = ladder.rung(trial.settings.get("lr", start))
            if trial.status == "failed":
                ladder.failed.add(rung)
            elif trial.status != "unfinished":
                ladder.scores[rung] = badness(trial)
        return ladder

    def rung(self, lr: float) -> float:
        return round(math.log2(lr / self.start), 2)

    def lr(self, rung: float) -> float:
        lr = float(self.start * 2**rung)
        return float(f"{lr:.3g}") if rung % 1 else lr

    @property
    def best(self) -> float | None:
        """The rung of the best finished run."""
        finished = [rung for rung, score in self.scores.items() if score < math.inf]
        return min(finished, key=lambda rung: (self.scores[rung], abs(rung)), default=None)

    def wanted(self, step: float) -> list[float]:
        """The rungs to try until the best has a worse one within `step` on each side.

        The more promising side comes first: the one not yet seen, or with the better neighbour.
        """
        if self.best is None:
            lost = [*self.scores, *self.failed]
            hopeless = len(self.failed) > 1 or len(lost) >= _MOST_LOST
            return [min(lost) - 2 * len(lost)] if lost and not hopeless else []
        tied = [rung for rung, score in self.scores.items() if score == self.scores[self.best]]
        if len(tied) > _MOST_TIED:  # The score does not depend on the rate here.
            return []
        gaps = (pair for pair in pairwise(sorted(tied)) if pair[1] - pair[0] >= 2 * step)
        found = [(-math.inf, -2, (low + high) / 2) for low, high in gaps]
        for side, edge in ((1, max(tied)), (-1, min(tied))):
            beyond = (rung for rung in self.scores if side * (rung - edge) > 0)
            nearest = min(beyond, key=lambda rung: abs(rung - edge), default=side * math.inf)
            # One crash is stepped over. Two in a row are taken for a limit of the rate.
            rungs = (edge + side * step * count for count in (1, 2))
            rung = next((rung for rung in rungs if rung not in self.failed), nearest)
            if side * (nearest - rung) > step / 4 and abs(rung) <= REACH:
                found.append((self.scores.get(nearest, -math.inf), -side, rung))
        return [rung for *_, rung in sorted(found)]
