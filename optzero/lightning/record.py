"""Connects a Lightning run to a `Recorder`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from optzero.core.errors import ConfigError, suggest
from optzero.lab.hydra_app import hosted
from optzero.lab.training.console import say
from optzero.lab.training.record import CLOCKS, Record, is_maximized
from optzero.lab.training.recorder import Recorder
from optzero.lab.training.stopping import Ending
from optzero.lightning.callback import Callback
from optzero.optimizer.modular import Modular


class RecordRun(Callback):
    """Records each validation in the Hydra job's folder, for `optzero report` and the tuner.

    It ends a run only in a search that finds the run hopeless, or with `stop_early`.

    Args:
        metric: The name, logged by validation, that ranks the run. All else that validation logs
            is kept for `optzero report --metric`.
        maximize: Whether a higher `metric` is better. By default its last word tells.
        stop_early: End training when the weights or `metric` are not finite, or when `metric` is
            a loss that has risen tenfold.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[RecordRun("val/loss")])  # Fit it under `@hydra.main`.
    """

    def __init__(self, metric: str, maximize: bool | None = None, stop_early: bool = False) -> None:
        self.metric, self.maximize = metric, is_maximized(metric, maximize)
        self.stop_early = stop_early
        self._history: list[dict[str, float]] = []
        self._recorder: Recorder | None = None  # Only while training.
        self._job: Any = None  # Hydra's account of the job, in a process that did not start it.

    def __getstate__(self) -> dict[str, Any]:
        """Under `ddp_spawn` the workers get a pickle of the callback, and have no Hydra job."""
        job = hosted.current_job() or self._job
        return vars(self) | {"_job": job, "_recorder": None, "_held": None}

    def on_train_start(self, trainer: Any, _: Any) -> None:
        if not trainer.enable_validation:
            raise ConfigError("RecordRun ranks runs by validation, and this trainer does none.")
        job = hosted.current_job() or self._job
        folder, resuming = hosted.job_folder(job), trainer.ckpt_path is not None
        chains = [each for each in trainer.optimizers if isinstance(each, Modular)]
        optimizer = next(iter(chains or trainer.optimizers), None)
        if optimizer and (fault := hosted.misplaced_preset(job, optimizer)):
            raise ConfigError(fault)
        known = hosted.description(job, optimizer, resuming)
        record = Record(metric=self.metric, maximize=self.maximize, **known)
        record.history = self._history = self._history if trainer.global_step else []
        record.train_seconds = self._history[-1]["seconds"] if self._history else 0.0
        leads = trainer.is_global_zero
        self._held = hosted.reserve_folder(folder, record, resuming) if leads else ExitStack()
        watched = self.metric if self.stop_early else None
        self._recorder = Recorder(record, folder, writes=leads, stop_early=watched)
        self._recorder.optimizer = optimizer
        self._recorder.save()
        # Only rank 0 need have the folder that the search wrote to.
        self._may_end = trainer.strategy.broadcast(self._recorder.watch is not None)
        self._clock = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Looking at a loss makes an accelerator wait, and ranks must agree, so there it is rare.
        every = 1 if module.device.type == "cpu" and trainer.world_size == 1 else 20
        if not self._may_end or batch_idx % every:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        # Mixed precision skips a step whose loss is not finite, so the weights decide.
        lost = loss is not None and not loss.isfinite().all()
        lost = lost and not all(p.isfinite().all() for p in module.parameters())
        if trainer.strategy.reduce_boolean_decision(lost, all=False):
            reason = f"The weights were not finite at step {trainer.global_step}."
            self._end(trainer, Ending("diverged", reason))

    def on_validation_start(self, trainer: Any, _: Any) -> None:
        if self._recorder:
            self._recorder.record.train_seconds += self._lap()
            self._earlier = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, _: Any) -> None:
        if not self._recorder:
            return
        logged = trainer.callback_metrics
        if self.metric not in logged:
            raise ConfigError(
                f"RecordRun's metric, {self.metric}, is not logged.{suggest(self.metric, logged)} "
                f"These are: {', '.join(logged) or 'none'}."
            )
        metrics = _new_numbers(logged, self._earlier) | {self.metric: float(logged[self.metric])}
        ending = self._recorder.add(trainer.global_step, metrics)
        self._recorder.record.eval_seconds += self._lap()
        if self._may_end:
            self._end(trainer, trainer.strategy.broadcast(ending))

    def on_train_end(self, trainer: Any, _: Any) -> None:
        self._close(trainer, None)

    def on_exception(self, trainer: Any, _: Any, error: BaseException) -> None:
        self._close(trainer, error)

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self._history)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = [point for point in state_dict["history"] if self.metric in point]

    def _end(self, trainer: Any, ending: Ending | None) -> None:
        # Lightning trains on to `min_epochs` and `min_steps`, by when the run may have caught up.
        obliged = trainer.current_epoch + 1 < (trainer.min_epochs or 0)
        obliged = obliged or trainer.global_step < (trainer.min_steps or 0)
        if ending and not obliged and self._recorder and not self._recorder.ending:
            self._recorder.ending, trainer.should_stop = ending, True
            if trainer.is_global_zero:
                say(f"RecordRun is ending the run. {ending.reason}")

    def _close(self, trainer: Any, error: BaseException | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            with self._held:
                recorder.record.step = trainer.global_step
                recorder.close(error)

    def _lap(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before


def _new_numbers(logged: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, float]:
    """What validation has logged. Training's metrics were there `earlier`, and are unchanged."""
    kept = {}
    for name, value in logged.items():
        with suppress(TypeError, ValueError, RuntimeError):  # A callback may put anything there.
            if name not in CLOCKS and value is not earlier.get(name):
                kept[name] = float(value)
    return kept
