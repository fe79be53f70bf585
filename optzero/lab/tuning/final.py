"""The last stage: a race on fresh seeds between the best of the search and the app's own.

The search saw one seed, so its best runs are partly the luckiest, and they tend to be variants of
one another. The race therefore also admits what the search would have answered sooner. After each
seed the worst challenger leaves, until two remain.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from optzero.lab.training.ledger import Trial, Tuning

FEWEST_FINAL_RUNS = 4
MOST_SEEDS = 10
_MOST_CHALLENGERS = 6
_SHARE = 0.3


def plan(runs: float) -> tuple[int, int]:
    """How many challengers a search of so many `runs` admits, and the runs of their race."""
    challengers = 1 if runs < 17.5 else min(_MOST_CHALLENGERS, 2 + int(runs - 10) // 20)
    lengths = [_length(challengers, seeds) for seeds in range(2, MOST_SEEDS + 1)]
    return challengers, max((n for n in lengths if n <= _SHARE * runs), default=lengths[0])


def affordable(challengers: int, runs: float) -> int:
    """As many of the challengers as can race on two seeds within `runs`, and at least one."""
    return max((n for n in range(1, challengers + 1) if _length(n, 2) <= runs), default=1)


def _remaining(challengers: int, seeds_done: int) -> int:
    return max(min(challengers, 2), challengers - seeds_done)


def _length(challengers: int, seeds: int) -> int:
    return sum(1 + _remaining(challengers, done) for done in range(seeds))


@dataclass
class Race:
    tuning: Tuning
    trials: Sequence[Trial]
    app_seed: int

    def __post_init__(self) -> None:
        self._seeds = range(self.app_seed + 1, self.app_seed + 1 + MOST_SEEDS)
        self._done = {(t.repeats, t.seed): t for t in self.trials if t.stage == "final"}

    def begin(self, ranked: Sequence[Trial], challengers: int) -> None:
        """Chooses the finalists among the search's finished runs, which come best first."""
        ranked = [trial for trial in ranked if trial.number]
        unrefined = [trial for trial in ranked if trial.stage != "refine"]
        rivals = [trial for trial in ranked if trial.contestant != ranked[0].contestant]
        two_of_each: list[Trial] = []
        for trial in ranked:
            if sum(each.contestant == trial.contestant for each in two_of_each) < 2:
                two_of_each.append(trial)
        wanted = [*ranked[:1], *unrefined[:1], *rivals[:1], *two_of_each]
        numbers = list(dict.fromkeys(trial.number for trial in wanted))[:challengers]
        self.tuning.finalists = list(dict.fromkeys([0, *numbers, *self._earlier_winner()]))
        self.tuning.challengers = len(self.tuning.finalists) - 1

    def thin(self) -> None:
        """Drops the worst challengers, by their mean over the search's seed and the fresh ones."""
        own, *challengers = self.tuning.finalists
        shared = [
            seed
            for seed in self._seeds
            if all((number, seed) in self._done for number in self.tuning.finalists)
        ]
        searched = {trial.number: trial for trial in self.trials}

        def total(number: int) -> float:
            runs = [searched[number], *(self._done[number, seed] for seed in shared)]
            return sum(map(self.tuning.badness, runs))

        count = _remaining(self.tuning.challengers, len(shared))
        self.tuning.finalists = [own, *sorted(challengers, key=total)[:count]]

    def repeats(self, seconds: float, room: float, run_cost: float) -> list[Trial]:
        """The runs that fit the `seconds` and the count left. A seed is given to all or to none."""
        finalists = [t for t in self.trials if t.number in self.tuning.finalists]
        # A finalist's latest run tells best what its next will cost.
        costs = {t.number if t.repeats is None else t.repeats: t.cost or 0 for t in self.trials}
        batch: list[Trial] = []
        for seed in self._seeds if len(finalists) > 1 else ():
            missing = [trial for trial in finalists if (trial.number, seed) not in self._done]
            seconds -= sum(costs[trial.number] for trial in missing)
            room -= len(missing)
            begun = len(missing) < len(finalists)
            if missing and (room < 0 or seconds < -run_cost * (1 if begun else 0.5)):
                break
            batch += [_repeat(trial, seed) for trial in missing]
        return batch

    def _earlier_winner(self) -> list[int]:
        """In an extended search, the best of those that went furthest in the last race."""
        scores: dict[int, list[float]] = {}
        for (number, _), trial in self._done.items():
            scores.setdefault(number or 0, []).append(self.tuning.badness(trial))
        most = max(map(len, scores.values()), default=0)
        means = {n: statistics.fmean(each) for n, each in scores.items() if len(each) == most}
        return sorted((n for n in means if means[n] < math.inf), key=means.__getitem__)[:1]


def _repeat(trial: Trial, seed: int) -> Trial:
    kept = trial.model_dump(include={"contestant", "settings", "optimizer"})
    return Trial(stage="final", seed=seed, repeats=trial.number, **kept)
