"""Hands batches of trials to Hydra's launcher, and takes in their results."""

import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from hydra.plugins.launcher import Launcher

from optzero.core.errors import ConfigError
from optzero.lab.training.ledger import Trial, Tuning
from optzero.lab.training.record import METRICS
from optzero.lab.tuning.host import Host, as_override

MOST_STARTS = 3
"""A trial whose process has died this many times is taken to be the cause."""


@dataclass
class Runner:
    launcher: Launcher
    folder: Path
    arguments: list[str]
    """The user's own overrides."""
    host: Host
    tuning: Tuning

    def __post_init__(self) -> None:
        self._clock = time.monotonic()

    def run(self, batch: list[Trial], seconds: float = math.inf) -> list[Trial]:
        """Runs those of the trials that have no result, and shares the time out among them all.

        A launcher may make jobs wait. Those that have not begun within `seconds` are left out.
        """
        deadline = time.time() + seconds - (time.monotonic() - self._clock)
        for trial in batch:
            if trial.status == "unfinished":
                trial.deadline, trial.late = deadline if trial.number else math.inf, False
                self._prepare(trial)
        batch = self._complete(batch)
        now, total = time.monotonic(), sum(trial.seconds for trial in batch)
        # Results from before a kill took their time then: at least that of the longest.
        wall = max([now - self._clock, *(trial.seconds for trial in batch)])
        self._clock = now
        for trial in batch:
            trial.cost = wall * (trial.seconds / total if total else 1 / len(batch))
            trial.save(self._place(trial))
        return batch

    def again(self, trial: Trial) -> Trial:
        """Throws a trial's result away, and runs it anew."""
        (self._place(trial) / METRICS).unlink(missing_ok=True)
        plan = {"number", "stage", "contestant", "settings", "optimizer", "seed", "limits"}
        [redone] = self.run([Trial(**trial.model_dump(include=plan))])
        redone.cost = (redone.cost or 0) + (trial.cost or 0)
        redone.save(self._place(redone))
        return redone

    def _prepare(self, trial: Trial) -> None:
        if 0 not in (trial.number, trial.repeats):
            config, lr = trial.optimizer, self.host.lr
            if self.tuning.overwrites_lr and lr:
                scale = float(f"{config.get('lr_scale', 1) * config['lr'] / lr:.6g}")
                config = config | {"lr": lr, "lr_scale": scale}
            trial.applied, trial.overrides = config, self.host.overrides(config)
        trial.save(self._place(trial))

    def _complete(self, batch: list[Trial]) -> list[Trial]:
        """If a worker dies, the trials without a result run one by one, to find the culprit."""
        self._launch([t for t in batch if t.status == "unfinished" and not t.starts])
        done = []
        for trial in (Trial.load(self._place(each)) for each in batch):
            while trial.status == "unfinished" and not trial.late and trial.starts < MOST_STARTS:
                self._launch([trial])
                trial = Trial.load(self._place(trial))
            if trial.late:
                shutil.rmtree(self._place(trial))
                continue
            if trial.status == "unfinished":
                trial.status = "failed"
                trial.reason = f"Its process died {MOST_STARTS} times, as when memory runs out."
            done.append(trial)
        return done

    def _launch(self, trials: list[Trial]) -> None:
        """Raises if the launcher could not even start a trial, since that is no trial's fault."""
        if not trials:
            return
        cause: Exception | None = None
        try:
            self.launcher.launch(list(map(self._overrides, trials)), trials[0].number)
        except Exception as error:
            cause = error
        if all(Trial.load(self._place(t)).starts == t.starts for t in trials):
            why = f": {cause!r}" if cause else ". It must share a file system with its jobs."
            raise ConfigError(
                f"The launcher did not start trial {trials[0].number}{why}"
            ) from cause

    def _overrides(self, trial: Trial) -> list[str]:
        key = self.tuning.seed_key
        return [
            *self.arguments,
            *trial.overrides,
            *([f"++{key}={trial.seed}"] if key else []),
            f"hydra.sweep.dir={as_override(str(self.folder))}",
            f"hydra.sweep.subdir='{trial.number}'",
        ]

    def _place(self, trial: Trial) -> Path:
        return self.folder / str(trial.number)
