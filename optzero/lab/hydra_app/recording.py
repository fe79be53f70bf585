"""The workings of `optzero.record`: the curve of the running Hydra job, and its early end."""

import math
import threading
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from torch.optim.optimizer import register_optimizer_step_post_hook

from optzero.config.hydra_compat import add_job_callback, job_error
from optzero.core.errors import ConfigError, shown, warn
from optzero.lab.hydra_app import hosted
from optzero.lab.training.console import outcome, say
from optzero.lab.training.ledger import UNNAMED, limits_in
from optzero.lab.training.lock import locked
from optzero.lab.training.record import CLOCKS, METRICS, Record, is_maximized
from optzero.lab.training.stopping import Ending, Limits, Watch

_HIGHEST_ACCURACY = 100
_SAVE_SECONDS = 2


class RunEnded(Exception):
    """Raised by `optzero.record` to leave the training loop. The Hydra job then ends normally."""


class Recorder:
    """The record of one job. It watches optimizers' steps, to describe them and to time them."""

    active: "Recorder | None" = None

    def __init__(self) -> None:
        self._job = hosted.current_job()
        self._folder = hosted.job_folder(self._job)
        self._record: Record | None = None  # From the first point on.
        self.ending: Ending | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._clock: float | None = None  # When the present stretch of training began.
        self._stepped = self._saved = -math.inf
        self._written: int | None = None  # The file's time stamp after it was last saved.
        self._held = ExitStack()
        self._held.enter_context(register_optimizer_step_post_hook(self._on_step))
        Recorder.active = self

    def add(
        self, step: float, value: float, metric: str | None, maximize: bool | None
    ) -> Ending | None:
        """Takes the next point, and says why the run should end, if it should."""
        record = self._record or self._begin(metric, maximize)
        if self.ending:  # The app has caught `RunEnded`, and has gone on.
            return self.ending
        if (metric or UNNAMED) != record.metric:
            self._add_beside(record, step, value, metric or UNNAMED)
            return None
        if record.history and step < record.history[-1]["step"]:
            raise ConfigError(
                f"optzero.record was given step {step:g} after step {record.step}. "
                "Count steps from the start of the run, not from that of each epoch."
            )
        now = time.perf_counter()
        if self._clock is not None:  # What follows the last step is evaluation.
            trained = self._stepped if self._stepped > self._clock else now
            record.train_seconds += trained - self._clock
            record.eval_seconds += now - trained
        record.step, self._step = int(step), step
        if math.isfinite(value):
            point = {"step": step, "seconds": record.train_seconds, record.metric: value}
            record.history.append(point)
        ending = self._watch.see(step, value)
        if self._optimizer is not None and now - self._saved > _SAVE_SECONDS:
            self._save()
        self._clock = time.perf_counter()
        self._finite = math.isfinite(value)
        return ending

    def close(self, error: BaseException | None) -> Record | None:
        """Ends the record, if there is one. `error` is what the app's main function raised."""
        Recorder.active = None
        with self._held:
            if (record := self._record) is None:
                return None
            if self.ending:
                record.status, record.reason = self.ending
            elif isinstance(error, Exception):
                record.status, record.reason = "failed", repr(error)
            elif error is None and not self._finite:
                record.status, record.reason = "diverged", f"{record.metric} is not finite."
            elif error is None:
                record.status = "finished"
            if self._written is not None or not isinstance(error, ConfigError):
                self._save()
            return record

    def _add_beside(self, record: Record, step: float, value: float, name: str) -> None:
        """A further metric joins the point of the first, and has no say in the run's end."""
        if step != self._step:
            raise ConfigError(
                f"optzero.record was given {name} at step {step:g}, where it has no "
                f"{record.metric}. The run is judged by the metric that is recorded first, so "
                "record that one first at each step."
            )
        if self._finite and math.isfinite(value):
            record.history[-1][name] = value
        self._clock = time.perf_counter()

    def _begin(self, metric: str | None, maximize: bool | None) -> Record:
        higher = is_maximized(metric, maximize) if metric else bool(maximize)
        self._leads = _is_alone() or dist.get_rank() == 0
        limits = limits_in(self._folder) or (Limits() if higher else None)
        # A value with no name may be an accuracy, whose rise is no blow-up.
        harmless = _HIGHEST_ACCURACY if metric is None and maximize is None else 0
        self._watch, self._finite = Watch(metric or UNNAMED, limits, harmless), True
        self._record = hosted.job_record(self._job, [], metric or UNNAMED, higher, resuming=False)
        return self._record

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepped = time.perf_counter()
        if self._optimizer is None:
            self._optimizer = optimizer
            self._clock = self._clock or self._stepped

    def _save(self) -> None:
        record, path = self._record, self._folder / METRICS
        if record is None or not self._leads:
            return
        if self._written is None:
            optimizers = [self._optimizer] if self._optimizer else []
            known = hosted.job_record(self._job, optimizers, record.metric, record.maximize, False)
            record.labels, record.optimizer = known.labels, known.optimizer
            record.identity = known.identity
            self._held.enter_context(locked(self._folder))
            hosted.check_free(self._folder, record, resuming=False)
        elif path.exists() and path.stat().st_mtime_ns != self._written:
            warn(f"The app has written {path} itself, so optzero.record leaves it alone.")
            return
        record.save(self._folder)
        self._written, self._saved = path.stat().st_mtime_ns, time.perf_counter()


class _Closer(Callback):
    """Closes the record when its job ends, and turns `RunEnded` into the worst possible score."""

    def on_job_end(self, config: Any, job_return: JobReturn, **_: Any) -> None:
        if Recorder.active is None:
            return
        error = job_error(job_return)
        record = Recorder.active.close(error)
        if record and isinstance(error, RunEnded):
            say(f"optzero.record has ended the run. {outcome(record)}")
            job_return.status = JobStatus.COMPLETED
            job_return.return_value = -math.inf if record.maximize else math.inf


def add_point(
    step: Any, value: Any, metric: str | None, maximize: bool | None, all_ranks: bool
) -> None:
    """Does what `optzero.record` says."""
    numbers = _number("step", step), _number("value", value)
    if not math.isfinite(numbers[0]):
        raise ConfigError(f"optzero.record: step is {step}. Give the number of steps so far.")
    if metric in CLOCKS:
        raise ConfigError(f"optzero.record keeps {metric} itself. Give the metric another name.")
    recorder = _recorder()
    ending = recorder.add(*numbers, metric, maximize) if recorder else None
    if all_ranks and not _is_alone():
        box = [ending]
        dist.broadcast_object_list(box)
        [ending] = box
    elif not _is_alone():
        if recorder and dist.get_rank() == 0:
            warn(
                "optzero.record ends no run of several processes, since the others would wait for "
                "it. Call it on every rank, with all_ranks=True."
            )
        return
    if ending:
        if recorder:
            recorder.ending = ending
        raise RunEnded(ending.reason)


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def _recorder() -> Recorder | None:
    """That of the running job, if there is one."""
    job = hosted.current_job()
    if job is None:
        warn("optzero.record does nothing outside a function marked @hydra.main.")
        return None
    recorder = Recorder.active
    if recorder is not None and recorder._job is not job:  # Its job was interrupted.
        recorder.close(KeyboardInterrupt())
    if Recorder.active is None and not add_job_callback(_Closer, threading.main_thread()):
        warn("optzero.record cannot tell when this job ends, so its run will stay unfinished.")
    return Recorder.active or Recorder()


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"optzero.record: {name} must be one number, not {shown(value)}."
        ) from None
