"""The tuner's trials as runs of a report, scored by the number that the app returned."""

import math
from collections.abc import Sequence

from optzero.lab.training.assembly import is_chain, with_target
from optzero.lab.training.ledger import OWN, Trial, Tuning
from optzero.lab.training.record import Record

CHANGES = "optimizer.changes"
"""The label that lists a trial's fields and edits."""


def score_name(trials: Sequence[Trial]) -> str:
    """The name of the recorded metric, if its last value is what the app returns, else `score`."""
    scored = [(trial, trial.score) for trial in trials if trial.score is not None]
    same = all(t.curve and math.isclose(t.curve[-1][1], s, rel_tol=1e-5) for t, s in scored)
    return next((t.record.metric for t, _ in scored if same and t.record), "score")


def as_record(trial: Trial, tuning: Tuning, metric: str) -> Record:
    kept = trial.record or Record(task="", metric=metric, maximize=False, labels={})
    history = [dict(point) for point in kept.history]
    if trial.score is not None:
        history = history or [{"step": trial.facts.steps, "seconds": trial.seconds}]
        history[-1][metric] = trial.score
    optimizer = with_target(trial.optimizer)
    if tuning.foreign_keys and is_chain(optimizer):
        optimizer["unknown_keys"] = "warn"
    lr = trial.settings.get("lr", trial.optimizer.get("lr", ""))
    return kept.model_copy(
        update={
            "status": trial.status,
            "reason": trial.reason,
            "task": tuning.task + " with the proxy" * bool(tuning.proxy and trial.in_search),
            "metric": metric,
            "maximize": tuning.maximize,
            "labels": {
                "optimizer": OWN if trial.is_own else trial.contestant,
                "optimizer.lr": str(lr),
                CHANGES: ", ".join(trial.changes),
            },
            "step": kept.step or trial.facts.steps,
            "train_seconds": kept.train_seconds or trial.seconds,
            "history": history,
            "optimizer": {key: value for key, value in optimizer.items() if key != "_partial_"},
            "identity": {"seed": trial.seed},
        }
    )
