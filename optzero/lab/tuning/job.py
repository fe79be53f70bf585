"""Runs the app's main function for one trial, in whichever process the launcher has chosen."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from optzero.core.errors import shown
from optzero.lab.hydra_app import hosted
from optzero.lab.hydra_app.recording import follow_job
from optzero.lab.training.ledger import Trial
from optzero.lab.training.record import Record
from optzero.lab.tuning.observer import observing

NO_NUMBER = "The app's main function must return the number to tune"


@dataclass
class Job:
    """Stands in for `main`, and writes how it went into the trial's file. Only a kill escapes."""

    main: Callable[[DictConfig], Any]

    def __call__(self, config: DictConfig) -> float | None:
        folder = hosted.job_folder(hosted.current_job())
        trial = Trial.load(folder)
        trial.starts += 1
        trial.late = time.time() > trial.deadline
        trial.save(folder)
        if trial.late:
            return None
        recorder, result, error, start = follow_job(), None, None, time.perf_counter()
        assert recorder is not None
        try:
            with observing(closely=trial.stage == "own") as trial.facts:
                result = self.main(config)
        except BaseException as raised:
            if _is_interruption(raised):
                recorder.close(KeyboardInterrupt())
                trial.starts -= 1
                trial.save(folder)
                raise
            # Without its frames, which would keep the run's tensors alive.
            error, trace = RuntimeError(_brief(raised)), traceback.format_exc()
        trial.seconds = time.perf_counter() - start
        recorder.close(error)
        trial.record = Record.found_in(folder)
        if (
            trial.record
            and trial.record.status in ("stopped", "diverged", "failed")
            and (error is None or trial.record.status != "failed")
        ):
            trial.status, trial.reason = trial.record.status, trial.record.reason
        elif error is not None:
            (folder / "error.txt").write_text(trace, encoding="utf-8")
            trial.status, trial.reason = "failed", f"{error} See {folder.name}/error.txt."
        else:
            _score(trial, result)
        trial.save(folder)
        return trial.score


def _score(trial: Trial, result: Any) -> None:
    try:
        score = float(None if isinstance(result, str | bool) else result)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        what = "nothing" if result is None else shown(result)
        trial.status, trial.reason = "failed", f"{NO_NUMBER}, and it returned {what}."
        return
    if math.isfinite(score):
        trial.status, trial.score = "finished", score
    else:
        trial.status, trial.reason = "diverged", f"The app returned {score}."


def _is_interruption(error: BaseException) -> bool:
    """Lightning turns Ctrl-C into a `SystemExit`, and SIGTERM into a subclass of it."""
    if type(error) is SystemExit:
        return isinstance(error.__context__, KeyboardInterrupt)
    return not isinstance(error, Exception)


def _brief(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300].rstrip('.')}."
