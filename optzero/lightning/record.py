"""Records a Lightning run for `optzero report`."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from optzero.core.errors import ConfigError, suggest
from optzero.lab.hydra_app import hosted
from optzero.lab.training.console import say
from optzero.lab.training.ledger import limits_in
from optzero.lab.training.lock import locked
from optzero.lab.training.record import CLOCKS, Record, Status, is_maximized
from optzero.lab.training.stopping import Ending, Limits, Watch
from optzero.lightning.callback import Callback


class RecordRun(Callback):
    """Writes `metrics.json` into the Hydra job's folder, so that `optzero report` ranks the run.

    `metric` is a name that validation logs. What else it logs is kept beside it, for
    `optzero report --metric`. The optimizer described is the trainer's first.

    Training ends at once if the weights are no longer finite. With `stop_early`, it also ends when
    `metric` is not finite, or is a loss that has risen tenfold. Under the tuner, it ends when the
    run is diverging or hopeless.
    """

    stop_early = False

    def __init__(self, metric: str, maximize: bool | None = None, stop_early: bool = False) -> None:
        self.stop_early = stop_early
        self.metric, self.maximize = metric, is_maximized(metric, maximize)
        self._history: list[dict[str, float]] = []
        self._record: Record | None = None  # Only while training.
        self._job: Any = None  # Hydra's account of the job, in a process that did not start it.

    def __getstate__(self) -> dict[str, Any]:
        """Under `ddp_spawn` the workers get a pickle of the callback, and have no Hydra job."""
        return vars(self) | {"_job": hosted.current_job() or self._job, "_held": None}

    def on_train_start(self, trainer: Any, _: Any) -> None:
        if not trainer.enable_validation:
            raise ConfigError("RecordRun ranks runs by validation, and this trainer does none.")
        job = hosted.current_job() or getattr(self, "_job", None)
        self._folder = hosted.job_folder(job)
        resuming = trainer.ckpt_path is not None
        record = hosted.job_record(job, trainer.optimizers, self.metric, self.maximize, resuming)
        with ExitStack() as held:
            if trainer.is_global_zero:
                held.enter_context(locked(self._folder))
                hosted.check_free(self._folder, record, resuming)
            self._held = held.pop_all()
        record.history = self._history = self._history if trainer.global_step else []
        record.train_seconds = self._history[-1]["seconds"] if self._history else 0.0
        self._record, self._clock = record, time.perf_counter()
        limits = limits_in(self._folder)
        self._ending: Ending | None = None
        self._watch: Watch | None = None
        if limits is not None or self.stop_early:
            self._watch = Watch(self.metric, limits or (Limits() if self.maximize else None))
            for point in self._history:
                self._watch.see(point["step"], point[self.metric])
        self._save(trainer, "unfinished")

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Looking at a loss makes an accelerator wait, and ranks must agree, so there it is rare.
        if batch_idx % (1 if module.device.type == "cpu" and trainer.world_size == 1 else 20):
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Mixed precision skips a step whose loss is not finite, so the weights decide.
        lost = loss is not None and not loss.isfinite().all()
        lost = lost and not all(p.isfinite().all() for p in module.parameters())
        if trainer.strategy.reduce_boolean_decision(lost, all=False):
            reason = f"The weights were not finite at step {trainer.global_step}."
            self._end(trainer, Ending("diverged", reason))

    def on_validation_start(self, trainer: Any, _: Any) -> None:
        if self._record:
            self._record.train_seconds += self._lap()
            self._earlier = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, _: Any) -> None:
        if not self._record:
            return
        logged = trainer.callback_metrics
        if self.metric not in logged:
            raise ConfigError(
                f"RecordRun's metric, {self.metric}, is not logged.{suggest(self.metric, logged)} "
                f"These are: {', '.join(logged) or 'none'}."
            )
        point = {"step": trainer.global_step, "seconds": self._record.train_seconds}
        point |= _new_numbers(logged, self._earlier)
        self._history.append(point | {self.metric: float(logged[self.metric])})
        self._record.eval_seconds += self._lap()
        if self._watch is not None:
            ending = self._watch.see(trainer.global_step, self._history[-1][self.metric])
            self._end(trainer, trainer.strategy.broadcast(ending))
        self._save(trainer, "unfinished")

    def on_train_end(self, trainer: Any, _: Any) -> None:
        if self._ending:
            self._save(trainer, *self._ending)
        elif not self._history:
            self._save(trainer, "failed", "it ended before its first validation.")
        elif not math.isfinite(self._history[-1][self.metric]):
            self._save(trainer, "diverged", f"{self.metric} is not finite.")
        else:
            self._save(trainer, "finished")
        self._close()

    def on_exception(self, trainer: Any, _: Any, error: BaseException) -> None:
        if isinstance(error, Exception):  # Else it was interrupted, and stays unfinished.
            self._save(trainer, "failed", repr(error))
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = [point for point in state_dict["history"] if self.metric in point]

    def _end(self, trainer: Any, ending: Ending | None) -> None:
        # Lightning trains on to `min_epochs` and `min_steps`, by when the run may have caught up.
        obliged = trainer.current_epoch + 1 < (trainer.min_epochs or 0)
        obliged = obliged or trainer.global_step < (trainer.min_steps or 0)
        if ending and not obliged and not self._ending:
            self._ending, trainer.should_stop = ending, True
            if trainer.is_global_zero:
                say(f"RecordRun is ending the run. {ending.reason}")

    def _close(self) -> None:
        if self._record is not None:
            self._held.close()
        self._record = None

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before

    def _save(self, trainer: Any, status: Status, reason: str = "") -> None:
        if (record := self._record) and trainer.is_global_zero:
            record.status, record.reason, record.step = status, reason, trainer.global_step
            record.save(self._folder)


def _new_numbers(logged: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, float]:
    """What validation has logged. Training's metrics were there `earlier`, and are unchanged."""
    kept = {}
    for name, value in logged.items():
        with suppress(TypeError, ValueError, RuntimeError):  # A callback may put anything there.
            new = name not in CLOCKS and value is not earlier.get(name)
            if new and math.isfinite(number := float(value)):
                kept[name] = number
    return kept
