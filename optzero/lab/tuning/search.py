"""Chooses the next run, from the runs so far and from nothing else.

So a search resumes from its files, and can be replayed on stored runs. It makes the first run of
these that is still to be made, and for which there is room:

1. The app's own optimizer, as it is and at rates a factor of 4 apart, until the best is bracketed.
2. Each other contestant at that rate, which means the same to them all through `lr_like`.
3. The leader at twice and half its rate, and then the others that are in reach.
4. Other settings of the leader.
5. The best few and the app's own on fresh seeds, or the leader without the proxy.
"""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from optzero.lab.training.ledger import Stage, Trial, Tuning
from optzero.lab.tuning.contestants import Contestant, Settings
from optzero.lab.tuning.direction import PROBE_RUNG, wants_probe
from optzero.lab.tuning.host import Config
from optzero.lab.tuning.ladder import Ladder
from optzero.lab.tuning.limits import limits_for
from optzero.lab.tuning.refine import USUAL_FIELDS, refinements

Wish = tuple[Stage, Contestant, Settings]

FULL_RUNS = 3
"""The runs without the proxy."""

_FEWEST_SEEDS, _MOST_SEEDS = 2, 10
_FINAL_SHARE = 0.3


@dataclass
class Search:
    tuning: Tuning
    contestants: Mapping[str, Contestant]
    """By name, the app's own first."""
    trials: list[Trial]
    """In order, with those that are still running. The caller adds each that it starts."""
    app_seed: int = 0
    seed: int = 0
    patterns: Sequence[str] = USUAL_FIELDS
    stop_early: bool = True
    knows_direction: bool = True

    def next(self, left: int) -> Trial | None:
        """The next of `left` more runs. None if the search is over, or must wait for a result."""
        if not self.trials:
            rate = {"lr": self.own.lr} if self.own.lr else {}
            return self._trial("own", self.own, rate, self.own.config)
        last = self._full_runs_left(left) if self.tuning.proxy else len(self._repeats(left, True))
        # Finding comes before confirming, but an answer for a proxy is no answer.
        room = left - last if self.tuning.proxy else left
        if trial := self._first_new(self._bracketing(room) if room > 0 else ()):
            return trial
        # A new leader is of use only if it can be confirmed in its turn.
        confirming = any(trial.stage == "final" for trial in self.trials)
        spare = left - last - confirming * _FEWEST_SEEDS * len(self.finalists(left))
        # And a rate that is still being tried may call for two more.
        spare -= 2 * sum(t.stage == "bracket" and t.status == "unfinished" for t in self.trials)
        if trial := self._first_new(self._refining() if spare > 0 else ()):
            return trial
        if any(t.in_search and t.status == "unfinished" for t in self.trials):
            return None
        if self.tuning.proxy:
            return self._first_new(self._at_full_size() if last else ())
        for trial, seed in self._repeats(left):
            kept = trial.model_dump(include={"contestant", "settings", "optimizer", "overrides"})
            number = self.trials[-1].number + 1
            return Trial(stage="final", number=number, seed=seed, repeats=trial.number, **kept)
        return None

    @property
    def own(self) -> Contestant:
        return next(iter(self.contestants.values()))

    def ranked(self, stage: Stage | None = None) -> list[Trial]:
        """The finished runs of the search or of one stage, best first. The earlier wins a tie."""
        runs = (t for t in self.trials if (t.stage == stage if stage else t.in_search))
        return sorted((t for t in runs if t.score is not None), key=self.tuning.badness)

    def finalists(self, left: int) -> list[Trial]:
        """The app's own, the same at its best rate, the leader and, in a long search, its rivals.

        The best of many runs on one seed is partly the luckiest. So the rivals are the best of
        another contestant, and the best with no change but its rate.
        """
        ranked, total = self.ranked(), len(self.trials) + left
        plain = [trial for trial in ranked if not trial.changes]
        own = [trial for trial in plain if trial.contestant == self.own.name]
        others = [trial for trial in ranked if trial.contestant != ranked[0].contestant]
        rivals = [*others[: total >= 30], *plain[: total >= 40]]
        chosen = {t.number: t for t in (self.trials[0], *own[:1], *ranked[:1], *rivals)}
        return [trial for trial in chosen.values() if trial.status in ("finished", "unfinished")]

    def caveats(self) -> list[str]:
        """What the search has left open."""
        ladders = {name: self._ladder(each) for name, each in self.contestants.items()}
        leaders = {self.own.name, *(trial.contestant for trial in self.ranked()[:1])}
        leaders |= {name for name, each in self.contestants.items() if not self._shares(each)}
        begun = {trial.contestant for trial in self.trials}
        found = {
            "The budget ran out before any run of": [n for n in ladders if n not in begun],
            "The budget ran out before the best lr was bracketed for": [
                name
                for name, ladder in ladders.items()
                if name in leaders and self.contestants[name].lr and ladder.wanted(2)
            ],
            "The app failed in every run of": [
                name for name, ladder in ladders.items() if ladder.failed and not ladder.scores
            ],
        }
        return [f"{words} {', '.join(names)}." for words, names in found.items() if names]

    def variant(self, contestant: Contestant, settings: Settings) -> Config | None:
        return contestant.variant(settings, self.own.lr if self.tuning.overwrites_lr else None)

    def _bracketing(self, room: int) -> Iterator[Wish]:
        tunable = (c for c in self.contestants.values() if c.lr and self.variant(c, {"lr": c.lr}))
        guide = next((each for each in tunable if self._shares(each)), self.own)
        ladder = self._ladder(guide)
        begun = {trial.contestant for trial in self.trials}
        firsts = ((each, self._first_rate(each, ladder)) for each in self.contestants.values())
        entering: list[Wish] = [
            ("bracket", each, rate) for each, rate in firsts if not self._has_run_near(each, rate)
        ]
        if not self.knows_direction and wants_probe(ladder, self.trials):
            yield "probe", guide, {"lr": ladder.lr(PROBE_RUNG)}
        # The last runs go to the leader's rate, but a first rival comes before all else.
        if len(begun) == 1 and room <= 2:
            yield from entering
        yield from self._rates(guide, 2) if ladder.scores or ladder.failed else self._spread(guide)
        yield from entering if room > 2 or len(begun) == 1 else ()
        for each in self.contestants.values():
            yield from self._rates(each, 2) if room > 2 and not self._shares(each) else ()
        order = list(dict.fromkeys(trial.contestant for trial in self.ranked()))
        for name in order[:1]:
            yield from self._rates(self.contestants[name], 1)
        yield from entering
        lost = [name for name in self.contestants if name not in order]
        for name in (*order[1:2], self.own.name, *lost):
            diverged = all(t.status != "stopped" for t in self.trials if t.contestant == name)
            yield from self._rates(self.contestants[name], 1) if name in order or diverged else ()

    def _refining(self) -> Iterator[Wish]:
        for leader in self.ranked()[:1]:
            each = self.contestants[leader.contestant]
            runs = [trial for trial in self.trials if trial.contestant == each.name]
            if "lr" in self.patterns and not leader.changes:
                yield from self._rates(each, 0.5)
            fields = [d for p in self.patterns for d in each.dimensions if d.matches(p)]
            draw = random.Random(f"{self.seed} {len(self.trials)}")
            for settings in refinements(fields, leader.settings, runs, draw):
                yield "refine", each, settings

    def _at_full_size(self) -> Iterator[Wish]:
        """The leader at its rate and at half, since a larger or longer run tends to want less."""
        for leader in self.ranked()[:1]:
            contestant, lr = self.contestants[leader.contestant], leader.settings.get("lr")
            yield "full", contestant, leader.settings
            if lr is not None:
                yield "full", contestant, leader.settings | {"lr": lr / 2}
                if any(t.stage == "full" and t.status == "unfinished" for t in self.trials):
                    return
                if all(best.settings["lr"] < lr for best in self.ranked("full")[:1]):
                    yield "full", contestant, leader.settings | {"lr": lr / 4}
                yield "full", self.own, self.trials[0].settings
                yield "full", contestant, leader.settings | {"lr": lr * 2}

    def _full_runs_left(self, left: int) -> int:
        made = sum(trial.stage == "full" for trial in self.trials)
        # A search that has been extended may have another leader to try.
        since = next(n for n, trial in enumerate(reversed(self.trials)) if trial.in_search)
        if left > FULL_RUNS or not since:
            return min(FULL_RUNS, left, len(self.trials) + left - 2)
        return min(left, FULL_RUNS - min(made, since))

    def _repeats(self, left: int, within_share: bool = False) -> list[tuple[Trial, int]]:
        """The finalists and seeds still to run: as many seeds as they can all have."""
        finalists = self.finalists(left)
        if len(finalists) < 2:
            return []
        made = {(trial.repeats, trial.seed) for trial in self.trials if trial.stage == "final"}
        share = _FINAL_SHARE * (len(self.trials) + left) / len(finalists)
        counts = range(min(_MOST_SEEDS, math.floor(share)), _FEWEST_SEEDS - 1, -1)
        for count in counts if within_share else range(_MOST_SEEDS, 0, -1):
            seeds = range(self.app_seed + 1, self.app_seed + 1 + count)
            due = [(t, seed) for seed in seeds for t in finalists if (t.number, seed) not in made]
            if len(due) <= left:
                return due
        return []

    def _shares(self, contestant: Contestant) -> bool:
        """Whether its `lr` means what that of the app's own optimizer does."""
        like = contestant.config.get("lr_like") and contestant.lr == self.own.lr
        return contestant is self.own or bool(like)

    def _first_rate(self, contestant: Contestant, guide: Ladder) -> Settings:
        if contestant.lr is None:
            return {}
        return {"lr": guide.lr(guide.best or 0) if self._shares(contestant) else contestant.lr}

    def _has_run_near(self, contestant: Contestant, rate: Settings) -> bool:
        """Within a factor of 2. A run beside the first ones may have had a rate far off."""
        rates = (t.settings.get("lr", 1) for t in self.trials if t.contestant == contestant.name)
        return any(0.49 < lr / rate.get("lr", 1) < 2.01 for lr in rates)

    def _ladder(self, contestant: Contestant) -> Ladder:
        runs = (t for t in self.trials if t.contestant == contestant.name and t.in_search)
        plain = (trial for trial in runs if not trial.changes and trial.stage != "probe")
        return Ladder.of(contestant.lr or 1, plain, self.tuning.badness)

    def _rates(self, contestant: Contestant, step: float) -> Iterator[Wish]:
        ladder = self._ladder(contestant)
        for rung in ladder.wanted(step) if contestant.lr else ():
            yield "bracket", contestant, {"lr": ladder.lr(rung)}

    def _spread(self, guide: Contestant) -> Iterator[Wish]:
        """Rates to run beside the first, of which there is no result yet."""
        for factor in (1, 4, 1 / 4, 16) if guide.lr else ():
            yield "bracket", guide, {"lr": (guide.lr or 0) * factor}

    def _first_new(self, wishes: Iterable[Wish]) -> Trial | None:
        made = [(t.in_search, t.contestant, t.settings) for t in self.trials if t.stage != "final"]
        for stage, contestant, settings in wishes:
            if (stage != "full", contestant.name, settings) in made:
                continue
            if contestant is self.own and settings == self.trials[0].settings:
                return self._trial(stage, contestant, settings, contestant.config, repeats=0)
            if config := self.variant(contestant, settings):
                return self._trial(stage, contestant, settings, config)
        return None

    def _trial(
        self,
        stage: Stage,
        contestant: Contestant,
        settings: Settings,
        config: Config,
        repeats: int | None = None,
    ) -> Trial:
        trial = Trial(
            number=self.trials[-1].number + 1 if self.trials else 0,
            stage=stage,
            contestant=contestant.name,
            settings=settings,
            optimizer=config,
            seed=self.app_seed,
            repeats=repeats,
        )
        ranked = self.ranked()
        if self.stop_early and stage in ("bracket", "refine") and "lr" in settings and ranked:
            # It must keep up with its own best run or, in its first, with others at a like rate.
            rivals = [each for each in ranked if each.contestant == contestant.name]
            if self._shares(contestant) and self._shares(self.contestants[ranked[0].contestant]):
                rivals += ranked[:1]
            rival = next(iter(rivals), None)
            trial.limits = limits_for(settings["lr"], rival, ranked[0], self.trials[0])
        return trial
