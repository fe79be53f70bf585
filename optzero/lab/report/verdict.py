"""What a search of the tuner has found: its winner, by how much it wins, and what mattered."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from optzero.lab.report.intervals import Estimate, rounded
from optzero.lab.report.ranking import Entry, Ranking, rank
from optzero.lab.report.runs import Run
from optzero.lab.report.trials import as_record, score_name
from optzero.lab.report.wording import Column
from optzero.lab.training.ledger import OWN, Trial, Tuning, trials_in


class Verdict:
    """Judges the finalists on the fresh seeds that all of them have had."""

    def __init__(self, folder: Path) -> None:
        self.tuning = Tuning.load(folder)
        self.trials = trials_in(folder)
        self.metric = score_name(self.trials)
        self.searched = [trial for trial in self.trials if trial.stage != "final"]
        by_seed = defaultdict(list)
        for trial in self.trials:
            if trial.repeats in self.tuning.finalists and trial.status != "unfinished":
                by_seed[trial.seed].append(trial)
        self.rounds = [r for r in by_seed.values() if len(r) == len(self.tuning.finalists)]
        self.judged = [trial for each in self.rounds for trial in each] or self.searched
        self.ranking = self.rank(self.judged)
        self.own = next(e for e in self.ranking.entries if e.labels["optimizer"] == OWN)
        best = self.ranking.winner
        if best and not self.own.broken and best.mean(self.metric) == self.own.mean(self.metric):
            self.ranking.entries.sort(key=lambda entry: entry is not self.own)  # It keeps a tie.
            for place, entry in enumerate(self.ranking.entries, start=1):
                entry.rank = entry.rank and place

    def rank(self, trials: Sequence[Trial], **labels: str) -> Ranking:
        """`labels` are for the app's own optimizer, where it stands for a contestant."""
        runs = []
        for trial in trials:
            record = as_record(trial, self.tuning, self.metric)
            record.labels |= labels if trial.number == 0 else {}
            runs.append(Run(record, Path(str(trial.number)), Path()))
        [ranking] = rank(runs)
        for entry in ranking.entries:
            entry.edges = []  # These are no grid: the search itself says what it left open.
        return ranking

    def runs_of(self, entry: Entry) -> dict[int, Trial]:
        """An entry's finished trials, by seed."""
        numbers = {str(run.folder) for run in entry.finished}
        return {trial.seed: trial for trial in self.judged if str(trial.number) in numbers}

    @property
    def winner(self) -> Trial | None:
        best = self.ranking.winner
        return next(iter(self.runs_of(best).values())) if best else None

    @property
    def override(self) -> str:
        """What to add to the app's command to get the winner. Empty for the app's own."""
        return shlex.join(self.winner.overrides) if self.winner else ""

    @property
    def curves(self) -> Ranking | None:
        """The finalists' ranking, for drawing the metric that they recorded."""
        record = self.winner.record if self.winner and self.winner.curve else None
        return replace(self.ranking, metric=record.metric) if record else None

    def dropped(self) -> list[str]:
        """A sentence on each finalist that left the last stage early."""
        repeats = defaultdict(list)
        for trial in self.trials:
            if trial.repeats not in (None, *self.tuning.finalists) and trial.status != "unfinished":
                repeats[trial.repeats].append(trial)
        said = []
        for runs in repeats.values() if self.rounds else ():
            scores = (run.status if run.score is None else f"{run.score:.4g}" for run in runs)
            seeds = f"{len(runs)} seed{'s' * (len(runs) > 1)}"
            said.append(f"Dropped after {seeds}: {runs[0].name} ({', '.join(scores)}).")
        return said

    def sentences(self) -> list[str]:
        """The answer, the most important first."""
        said = list(self._answer())
        if not self.tuning.done:
            said.insert(0, "The search is unfinished. Its own command goes on with it.")
        if not self.rounds and self.winner is not None:
            said.append(
                "No run was repeated on a fresh seed, so this rests on the seed of the search, "
                "which flatters its winner."
            )
        return [*said, *self.tuning.caveats]

    def mattered(self) -> list[Column]:
        """For the best contestant: how far each setting moved the score, all else being equal."""
        finished = sorted(
            (t for t in self.searched if t.score is not None), key=self.tuning.badness
        )
        best = next((t for t in (self.winner, *finished) if t and t.settings), None)
        if best is None:
            return []
        bests = {t.contestant: t for t in reversed(finished) if t.settings and t.stage != "refine"}
        rows = [("optimizer", best.contestant, f"{len(bests)} of them", _spread([*bests.values()]))]
        family = [trial for trial in self.searched if trial.contestant == best.contestant]
        for name in dict.fromkeys(name for trial in family for name in trial.settings):
            alike = defaultdict(list)
            for trial in family:
                alike[frozenset(i for i in trial.settings.items() if i[0] != name)].append(trial)
            values = [trial.settings[name] for trial in family if name in trial.settings]
            ends = dict.fromkeys(_setting(name, pick(values)) for pick in (min, max))
            chosen = _setting(name, best.settings[name]) if name in best.settings else "unchanged"
            spreads = [s for s in map(_spread, alike.values()) if s is not None]
            rows.append((name, chosen, " to ".join(ends), max(spreads, default=None)))
        rows.sort(key=lambda row: math.inf if row[3] is None else -row[3])
        effects = ["–" if row[3] is None else rounded(row[3], 2) for row in rows]
        titles = ("setting", "best", "tried")
        return [
            *(Column(t, [str(row[i]) for row in rows], False) for i, t in enumerate(titles)),
            Column(f"effect on {self.metric}", effects),
        ]

    def mattered_note(self) -> str:
        best = self.ranking.winner
        spread = best.spread(self.metric) if best else None
        noise = f" Another seed moves the winner's by about {rounded(spread, 2)}." if spread else ""
        return (
            f"An effect is the widest gap in {self.metric} between finished runs that differ in "
            f"that setting alone, on one seed.{noise}"
        )

    def _answer(self) -> Iterator[str]:
        best, winner = self.ranking.winner, self.winner
        if best is None or winner is None:
            yield "No run has finished, so there is no winner."
            return
        where = f"on {len(self.rounds)} fresh seed{'s' * (len(self.rounds) > 1)}"
        if self.tuning.seed_key is None:
            where = f"in {len(self.rounds)} more run(s), with no seed to vary"
        where = where if self.rounds else "in the search"
        score = f"{self.metric} {best.mean(self.metric):.4g}"
        if best is self.own:
            yield f"Nothing beat the app's own optimizer, with {score} {where}. Keep it."
            return
        yield f"The best is {winner.name}, with {score} {where}."
        ours, theirs = self.runs_of(best), self.runs_of(self.own)
        if len(theirs) < len(self.own.runs):
            yield f"The app's own optimizer did not finish every run: {self.own.status}."
        if pairs := [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]:
            yield self._gain(pairs)
            yield self._speed(pairs)

    def _gain(self, pairs: list[tuple[Trial, Trial]]) -> str:
        badness = self.tuning.badness
        gains = [badness(own) - badness(ours) for ours, own in pairs]
        gain = Estimate.of(gains)
        base = statistics.fmean(own.score or 0 for _, own in pairs)
        text = f"The app's own optimizer has {base:.4g}, so the gain is {gain}"
        if gain.margin is None:
            return f"{text}. One run tells nothing of its uncertainty."
        if all(len({trial.score for trial in side}) == 1 for side in zip(*pairs, strict=True)):
            return (
                f"{text.partition(' ±')[0]}. Every repeat gave the same result, so the uncertainty "
                "is unknown. If the app has a seed, name it as hydra.sweeper.seed_key."
            )
        if gain.mean > gain.margin:
            return f"{text} (95% interval)."
        return (
            f"{text} (95% interval). It led in {sum(each > 0 for each in gains)} of {len(gains)} "
            "pairs of runs, but the interval includes zero: nothing has been shown to beat the "
            "app's own optimizer. A larger budget buys more seeds."
        )

    def _speed(self, pairs: list[tuple[Trial, Trial]]) -> str:
        whole = [Estimate.of([t.seconds for t in side]) for side in zip(*pairs, strict=True)]
        cost = f"A whole run takes {whole[0]} s, against {whole[1]} s."
        if not all(len(trial.curve) > 1 for pair in pairs for trial in pair):
            return f"{cost} For the gain in steps and seconds, add optzero.record to the app."
        found = [(_reaching(ours, own), _reaching(own, own)) for ours, own in pairs]
        both = [(ours, own) for ours, own in found if ours and own]
        target = f"the app's own final {self.curves.metric if self.curves else self.metric}"
        if not both:
            return f"Its curve never reaches {target}. {cost}"
        steps, seconds = (
            [Estimate.of([point[clock] for point in side]) for side in zip(*both, strict=True)]
            for clock in ("step", "seconds")
        )
        some = f", on the {len(both)} of {len(pairs)} seeds where it does" * (
            len(both) < len(pairs)
        )
        return (
            f"It reaches {target} in {steps[0]} steps, against {steps[1]}, and in {seconds[0]} s "
            f"of training, against {seconds[1]} s{some}. {cost}"
        )


def _reaching(trial: Trial, goal: Trial) -> dict[str, float] | None:
    """The first point of a run that is as good as the last of `goal`."""
    assert trial.record is not None
    sign, name = -1 if trial.rises else 1, trial.record.metric
    good = (p for p in trial.record.history if sign * (p[name] - goal.curve[-1][1]) <= 0)
    return next(good, None)


def _spread(trials: list[Trial]) -> float | None:
    scores = [trial.score for trial in trials if trial.score is not None]
    return max(scores) - min(scores) if len(scores) > 1 else None


def _setting(name: str, value: float) -> str:
    return "on" if name == "cautious" else f"{value:.4g}"
