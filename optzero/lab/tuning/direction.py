"""Notices a search that minimizes what should be maximized, or the reverse.

A recorded curve tells at no cost. Without one, a search whose scores look suspect spends one run
at a rate so low that it hardly trains. If that run wins, the score is better the other way.
"""

import math
from collections.abc import Sequence

import numpy as np

from optzero.lab.training.ledger import Trial, Tuning
from optzero.lab.training.record import UNNAMED
from optzero.lab.tuning.ladder import Ladder

PROBE_RUNG = -16

_MOST_EXAMPLES = 50_000


def wants_probe(ladder: Ladder, trials: Sequence[Trial]) -> bool:
    """Whether the best rate is far from the app's, or is another and the scores are accuracies."""
    if not ladder.best or _returns_its_curve(trials):
        return False
    scores = [score for score in ladder.scores.values() if score < math.inf]
    return not -4 < ladder.best < 6 or _are_shares(scores)


def wrong_direction(tuning: Tuning, trials: Sequence[Trial], is_given: bool) -> str | None:
    """What shows that the search is after the worst optimizer, if anything does."""
    scored = [trial for trial in trials if trial.score is not None and trial.in_search]
    if _returns_its_curve(trials):
        run = scored[0]
        assert run.record is not None
        is_sure = run.record.metric != UNNAMED or run.record.maximize or not is_given
        if is_sure and run.rises != tuning.maximize:
            better = "higher" if run.rises else "lower"
            return (
                f"The app returns the {run.record.metric} that it records, where {better} is better"
            )
    for probe in (trial for trial in scored if trial.stage == "probe" and not is_given):
        start = probe.settings["lr"] / 2**PROBE_RUNG
        trained = [t for t in scored if probe.settings["lr"] < t.settings.get("lr", 0) <= start]
        badness = list(map(tuning.badness, trained))
        if (
            badness
            and tuning.badness(probe) <= min(badness)
            and tuning.badness(probe) < max(badness)
        ):
            return (
                f"At a rate so low that it hardly trains, the app returns {probe.score:.4g}, and "
                f"with its own optimizer {trained[0].score:.4g}. So the run that learnt least wins"
            )
    return None


def _returns_its_curve(trials: Sequence[Trial]) -> bool:
    """Whether the score is the last or the best recorded value. One run may show that by chance."""
    scored = [(trial, trial.score) for trial in trials if trial.score is not None]
    for trial, score in scored:
        values = [value for _, value in trial.curve]
        if not values or (len(values) < 2 and trial.record and trial.record.metric == UNNAMED):
            return False
        best = max(values) if trial.rises else min(values)
        if not any(math.isclose(score, value, rel_tol=1e-6) for value in (values[-1], best)):
            return False
    return len({score for _, score in scored}) > 1


def _are_shares(scores: Sequence[float]) -> bool:
    """Whether all are counts over one number of examples, as accuracies are and losses are not."""
    shares = np.array(scores) / (100 if max(scores) > 1 else 1)
    if not np.all((shares >= 0) & (shares <= 1)):
        return False
    counts = np.arange(1, _MOST_EXAMPLES)[:, None] * shares
    # With many examples any number is near a count, so the error must also be small in itself.
    near = np.abs(counts - counts.round()) <= np.minimum(2e-7 * counts, 2e-4)
    return bool(near.all(axis=1).any())
