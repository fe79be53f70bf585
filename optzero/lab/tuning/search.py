"""Decides which runs to make next. It holds no state of its own, so a search resumes from files."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from optzero.lab.training.ledger import OWN, Stage, Trial, Tuning
from optzero.lab.tuning import final
from optzero.lab.tuning.bracket import Bracket, is_rough, next_rates
from optzero.lab.tuning.contestants import USUAL_FIELDS, Contestant
from optzero.lab.tuning.limits import limits_for
from optzero.lab.tuning.refine import Refiner


@dataclass
class Search:
    tuning: Tuning
    trials: list[Trial]
    """All that are done. The caller adds those of each batch, with their `cost`."""
    contestants: Mapping[str, Contestant]
    own: dict[str, Any]
    """The config of the app's own optimizer."""
    app_seed: int = 0
    seed: int = 0
    patterns: Sequence[str] = USUAL_FIELDS
    stop_early: bool = True

    def next_batch(self, size: int) -> list[Trial]:
        """Up to `size` runs that can be made side by side, or none if the search is over."""
        batch = [] if self.trials else [self._own_trial()]
        race = final.Race(self.tuning, self.trials, self.app_seed)
        if self.trials and not self.tuning.finalists:
            left, brackets = self.runs_left(), self._brackets()
            challengers, reserved = final.plan(left + self._runs_made())
            # The last stage shrinks until the brackets have taken shape. It gives way altogether
            # until each contestant has run, and one has finished.
            room = left - (final.FEWEST_FINAL_RUNS if is_rough(brackets) else reserved)
            untried = sum(not bracket.scores for bracket in brackets)
            wishes = self._searching(brackets, hurry=room < 2 * untried + size)
            unopposed = not any(trial.number for trial in self._ranked())
            room = max(room, min(left, max(untried, unopposed)))
            batch = list(islice(wishes, max(0, min(size, math.floor(room + 0.5)))))
            if not batch:
                race.begin(self._ranked(), final.affordable(challengers, round(left)))
        if not batch:
            race.thin()
            batch = race.repeats(self.seconds_left(), self._count_left(), self.run_cost())[:size]
        first = max((trial.number + 1 for trial in self.trials), default=0)
        for number, trial in enumerate(batch, start=first):
            trial.number = number
        return batch

    @property
    def leader(self) -> Trial | None:
        """The best run on the search's own seed."""
        return next(iter(self._ranked()), None)

    @property
    def spent(self) -> float:
        return sum(trial.cost or 0 for trial in self.trials)

    def runs_left(self) -> float:
        """How many more whole runs the budget holds."""
        return min(self._count_left(), self.seconds_left() / self.run_cost(), 1e9)

    def seconds_left(self) -> float:
        seconds, _ = self.tuning.budget
        return math.inf if seconds is None else seconds - self.spent

    def run_cost(self) -> float:
        """What a whole run of a leading optimizer takes from the budget."""
        costs = [trial.cost or 0 for trial in self._ranked()[:3] or self.trials]
        return max(statistics.fmean(costs or [0]), 1e-9)

    def caveats(self) -> list[str]:
        """What the first stage left undone."""
        brackets = self._brackets()
        found = {
            "The budget ran out before any run of": [b for b in brackets if not b.scores],
            "The budget ran out before the best lr was found for": [
                b for b in brackets if b.scores and b.wanted()
            ],
            "The app failed in every run of": [
                b for b in brackets if 0 < b.crashes == len(b.scores)
            ],
        }
        return [
            f"{words} {', '.join(b.contestant.name for b in named)}."
            for words, named in found.items()
            if named
        ]

    def _count_left(self) -> float:
        _, count = self.tuning.budget
        return math.inf if count is None else count - len(self.trials)

    def _runs_made(self) -> float:
        seconds, count = self.tuning.budget
        by_time = seconds is not None and (count is None or seconds / self.run_cost() < count)
        return self.spent / self.run_cost() if by_time else len(self.trials)

    def _searched(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage != "final"]

    def _ranked(self) -> list[Trial]:
        finished = (trial for trial in self._searched() if trial.score is not None)
        return sorted(finished, key=self.tuning.badness)

    def _brackets(self) -> list[Bracket]:
        searched = self._searched()
        return [
            Bracket.of(each, searched, self.tuning.badness) for each in self.contestants.values()
        ]

    def _own_trial(self) -> Trial:
        twin = next((each for each in self.contestants.values() if each.is_own), None)
        return Trial(
            stage="own",
            contestant=twin.name if twin else OWN,
            settings={"lr": twin.lr} if twin else {},
            optimizer=self.own,
            seed=self.app_seed,
        )

    def _searching(self, brackets: list[Bracket], hurry: bool) -> Iterator[Trial]:
        rates = list(next_rates(brackets, hurry))
        wishes = [(contestant, {"lr": lr}) for contestant, lr in rates]
        made = [trial.optimizer for trial in self._searched()]
        stage: Stage = "bracket" if rates else "refine"
        for contestant, settings in wishes or self._refinements():
            config = contestant.variant(settings)
            if config is None or (stage == "refine" and config in made):
                continue
            made.append(config)
            trial = Trial(
                stage=stage,
                contestant=contestant.name,
                settings=settings,
                optimizer=config,
                seed=self.app_seed,
            )
            if self.stop_early:
                rival = self._rival(contestant, settings["lr"])
                trial.limits = limits_for(settings["lr"], rival, self.leader, self.trials[0])
            yield trial

    def _rival(self, contestant: Contestant, lr: float) -> Trial | None:
        """The run with which another must keep up: the best of the same contestant.

        For a first run it is the leader, if that started at the same rate and did best at ten
        times as much. The contestant is then tried there too, however this run ends.
        """
        if any(trial.contestant == contestant.name for trial in self.trials):
            return next((t for t in self._ranked() if t.contestant == contestant.name), None)
        leader = self.leader
        guide = self.contestants.get(leader.contestant) if leader else None
        return leader if leader and guide and guide.lr == lr < leader.settings["lr"] / 9 else None

    def _refinements(self) -> Iterator[tuple[Contestant, dict[str, float]]]:
        """Of the best two contestants. The second, if in reach, gets one run in four."""
        names = list(dict.fromkeys(trial.contestant for trial in self._ranked()))
        leaders = [name for name in names if name in self.contestants][:2]
        runs = Counter(trial.contestant for trial in self.trials if trial.stage == "refine")
        due = len(leaders) == 2 and 3 * (runs[leaders[1]] + 1) <= runs[leaders[0]]
        if due and self._in_reach(*leaders):
            leaders.reverse()
        draw = random.Random(f"{self.seed} {len(self.trials)}")
        facts = self.trials[0].facts.model_copy()
        facts.steps = max(trial.facts.steps for trial in self._ranked()[:1] + self.trials[:1])
        brackets = {bracket.contestant.name: bracket for bracket in self._brackets()}
        for name in leaders:
            refiner = Refiner(
                brackets[name], self._searched(), self.tuning.badness, self.patterns, facts
            )
            yield from ((self.contestants[name], each) for each in refiner.proposals(draw))

    def _in_reach(self, first: str, second: str) -> bool:
        """Whether fields and edits have moved the first's score by as much as the second trails."""
        order = [t for t in self._ranked() if t.contestant == second or t.stage == "refine"]
        names = [trial.contestant for trial in order]
        return first in names[names.index(second) :]
