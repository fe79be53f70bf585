"""What a search has found: its winner, where the gain comes from, and how sure that is."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from optzero.lab.report.intervals import Estimate, rounded
from optzero.lab.report.ranking import Ranking, rank
from optzero.lab.report.runs import Run
from optzero.lab.report.trials import as_record, score_name
from optzero.lab.report.wording import Column, duration, tally
from optzero.lab.training.ledger import Trial, Tuning, trials_in

Runs = list[Trial]
"""The finished runs of one optimizer, a seed each."""


class Verdict:
    """Compares the app's own optimizer, the same at its best rate, and the best of all.

    It does so on the fresh seeds on which no finalist has crashed or, without any, on the seed of
    the search. After a search with a proxy, the winner is the best run at full size.
    """

    def __init__(self, folder: Path) -> None:
        self.tuning, self.trials = Tuning.load(folder), trials_in(folder)
        self.metric = score_name(self.trials)
        self.searched = [trial for trial in self.trials if trial.in_search]
        self.full = [t for t in self.trials if t.stage == "full" and t.score is not None]
        by_seed = defaultdict(list)
        for trial in self.trials:
            counts = trial.stage == "final" and trial.status in ("finished", "diverged")
            if counts and trial.repeats in self.tuning.finalists:
                by_seed[trial.seed].append(trial)
        self.rounds = [r for r in by_seed.values() if len(r) == len(self.tuning.finalists)]
        self.judged = [trial for each in self.rounds for trial in each] or self.searched
        self.ranked = self._in_order(self.rank(self.judged))
        self.own = next((runs for runs in self.ranked if runs[0].is_own), [])
        method = self.trials[0].contestant if self.trials else None
        alike = (runs for runs in self.ranked if runs[0].contestant == method)
        self.tuned = next((runs for runs in alike if not runs[0].changes), [])
        self.ranking = self.rank(self.full or self.judged)
        self.winner = next(iter(self._in_order(self.ranking)), [])

    def rank(self, trials: Sequence[Trial]) -> Ranking:
        """The app's own optimizer keeps a tie."""
        ordered = sorted(trials, key=lambda trial: not trial.is_own)
        records = ((as_record(t, self.tuning, self.metric), Path(str(t.number))) for t in ordered)
        [ranking] = rank(Run(record, folder, Path()) for record, folder in records)
        for entry in ranking.entries:
            entry.edges = []  # These are no grid: the search itself says what it left open.
        return ranking

    def curves(self, trials: Runs) -> Ranking | None:
        """These runs by the metric that they record, if they all have a curve."""
        if (record := trials[0].record) is None or any(len(t.curve) < 2 for t in trials):
            return None
        once = list({trial.number: trial for trial in trials}.values())
        return replace(self.rank(once), metric=record.metric, maximize=trials[-1].rises)

    @property
    def override(self) -> str:
        """What to add to the app's command to get the winner. Empty for the app's own."""
        return shlex.join(self.winner[0].overrides) if self.winner else ""

    def tally(self) -> str:
        return f"{tally(self.trials)}, in {duration(self.tuning.seconds(self.trials))}."

    def columns(self) -> list[Column]:
        """A row for each optimizer that the verdict compares."""
        proxy = " with the proxy" * bool(self.tuning.proxy)
        rows = [(f"as it was{proxy}", self.own), (f"at its best rate{proxy}", self.tuned)]
        rows += [(f"the best{proxy}", runs) for runs in self.ranked[:1]]
        rows += [("at full size", [t]) for t in sorted(self.full, key=self.tuning.badness)]
        rows = [(role, runs) for role, runs in rows if runs]
        return [
            Column("optimizer", [runs[0].name for _, runs in rows], numeric=False),
            Column("", [role for role, _ in rows], numeric=False),
            Column(self.metric, [f"{_score(runs):.4g}" for _, runs in rows]),
            Column("seconds", [rounded(_seconds(runs), 3) for _, runs in rows]),
        ]

    def sentences(self) -> list[str]:
        """The answer, the most important first."""
        said = list(self._answer()) if self.winner else ["No run has finished, so none has won."]
        if not self.tuning.done:
            said.insert(0, "The search is unfinished. Its own command goes on with it.")
        return [*said, *self.tuning.caveats]

    def _in_order(self, ranking: Ranking) -> list[Runs]:
        by_folder = {str(trial.number): trial for trial in self.trials}
        entries = (entry for entry in ranking.entries if entry.finished)
        return [[by_folder[str(run.folder)] for run in entry.finished] for entry in entries]

    def _answer(self) -> Iterator[str]:
        winner, count = self.winner, len(self.rounds)
        where = f" on {count} fresh seed{'s' * (count > 1)}" * bool(count)
        if count and self.tuning.seed_key is None:
            where = f" in {count} more run(s), with no seed to vary"
        if self.tuning.proxy:
            where = " at full size" if self.full else " with the proxy: no run finished without it"
        score = f"{self.metric} {_score(winner):.4g}{where}"
        if winner[0].is_own:
            yield f"Nothing beat the app's own optimizer, with {score}. Keep it."
        else:
            yield f"The best is {winner[0].name}, with {score}."
        if self.full and not winner[0].is_own:
            own = next((f"has {t.score:.4g}" for t in self.full if t.is_own), "was not run")
            yield f"At that size the app's own optimizer {own}."
        if not self.ranked[0][0].is_own:
            yield from self._gain(self.ranked[0])
        if not self.rounds:
            yield self._on_one_seed()

    def _gain(self, best: Runs) -> Iterator[str]:
        if lost := [t.status for t in self.judged if t.is_own and t.status != "finished"]:
            yield f"The app's own optimizer has {len(lost)} {lost[0]} run(s)."
        pairs = [(ours, own) for ours in best for own in self.own if ours.seed == own.seed]
        if not pairs:
            return
        badness = self.tuning.badness
        gains = [badness(own) - badness(ours) for ours, own in pairs]
        gain = Estimate.of(gains)
        repeatable = len(set(gains)) == 1 and len({ours.score for ours, _ in pairs}) == 1
        size = rounded(gain.mean, 3) if repeatable else f"{gain} (95% interval)"
        yield (
            f"{'With the proxy, the' if self.tuning.proxy else 'The'} app's own optimizer has "
            f"{_score([own for _, own in pairs]):.4g}, so the gain is {size}."
        )
        yield self._split(best)
        if repeatable and len(pairs) > 1:
            yield (
                "Every repeat gave the same result, so the uncertainty is unknown. If the app has "
                "a seed, name it as hydra.sweeper.seed_key."
            )
        elif gain.margin is not None and gain.mean <= gain.margin:
            yield (
                f"It led on {sum(each > 0 for each in gains)} of {len(gains)} seeds, but the "
                "interval includes zero. A larger budget buys more seeds."
            )
        yield self._speed(best)

    def _split(self, best: Runs) -> str:
        """How much of the gain a better rate alone would have given."""
        own, method = self.trials[0], self.trials[0].contestant
        rates = {t.settings.get("lr") for t in self.searched if t.contestant == method}
        if len(rates) < 2 or (self.rounds and not self.tuning.repeats_best_rate):
            return "The search did not tell the rate from the method, so the gain may be either's."
        if best is self.tuned:
            return "All of it comes from the rate: nothing else that was tried did better."
        rest = "other settings" if best[0].contestant == own.contestant else "method"
        if self.tuned is self.own:
            return f"All of it comes from the {rest}: no other rate did better for the app's own."
        by_rate, by_rest = (
            abs(_score(one) - _score(other))
            for one, other in ((self.own, self.tuned), (self.tuned, best))
        )
        share = by_rate / (by_rate + by_rest) if by_rest else 1
        return (
            f"Of that, {rounded(by_rate, 3)} ({share:.0%}) comes from the rate, and "
            f"{rounded(by_rest, 3)} ({1 - share:.0%}) from the {rest}."
        )

    def _on_one_seed(self) -> str:
        best, key = self.ranked[0], self.tuning.seed_key
        seed = f" ({key}={best[0].seed})" * bool(key)  # The app may have had none of its own.
        text = f"All this rests on one seed{seed}, which flatters the best."
        for other in (runs for runs in self.ranked if runs[0].contestant != best[0].contestant):
            gap = rounded(abs(_score(other) - _score(best)), 2)
            text += f" If another seed can move a result by {gap}, {other[0].name} may be as good."
            break
        return text + " From 20 runs on, the last go to fresh seeds." * (not self.tuning.proxy)

    def _speed(self, best: Runs) -> str:
        seconds = [rounded(_seconds(runs), 3) for runs in (best, self.own)]
        said = f"A run takes {seconds[0]} s, against {seconds[1]} s."
        if (curves := self.curves([*self.own, *best])) is None:
            return f"{said} For the gain in steps, add optzero.record or RecordRun to the app."
        entries = [self.rank(runs).entries[0] for runs in (best, self.own)]
        ours, own = (curves.reaches(entry, entries[1]) for entry in entries)
        if ours and own:
            said += (
                f" It reaches the app's own last value in {ours['step']:.0f} steps and "
                f"{rounded(ours['seconds'], 3)} s of training, against {own['step']:.0f} steps and "
                f"{rounded(own['seconds'], 3)} s."
            )
        return said


def _score(runs: Sequence[Trial]) -> float:
    return statistics.fmean(trial.score or 0 for trial in runs)


def _seconds(runs: Sequence[Trial]) -> float:
    return statistics.median(trial.seconds for trial in runs)
