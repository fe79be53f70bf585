"""Connects `optzero.record` to a `Recorder` for the running Hydra job."""

import atexit
import math
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.utils import JobReturn, JobStatus
from torch.optim.optimizer import register_optimizer_step_post_hook

from optzero.config.hydra_compat import after_each_job, job_error
from optzero.core.errors import ConfigError, shown, warn
from optzero.lab.hydra_app import hosted
from optzero.lab.training.console import outcome, say
from optzero.lab.training.record import CLOCKS, UNNAMED, Record, is_maximized
from optzero.lab.training.recorder import Recorder
from optzero.lab.training.stopping import Ending
from optzero.optimizer.modular import Modular


class RunEnded(Exception):
    """Raised by `optzero.record`, in a search, to leave the training loop."""


class RecordedJob:
    """A running job. Its optimizers' steps show which optimizer it uses, and when it trains."""

    current: "RecordedJob | None" = None

    def __init__(self, hydra: Any) -> None:
        self.hydra = hydra
        self.recorder: Recorder | None = None  # From the first point on.
        self._optimizer: torch.optim.Optimizer | None = None
        self._step = -math.inf  # That of the last point.
        self._since: float | None = None  # When the present stretch of training began.
        self._stepped = -math.inf
        self._held = ExitStack()
        self._held.enter_context(register_optimizer_step_post_hook(self._on_step))

    def add(
        self, step: float, value: float, metric: str | None, maximize: bool | None
    ) -> Ending | None:
        recorder = self.recorder = self.recorder or self._begin(metric, maximize)
        record, name, ending = recorder.record, metric or UNNAMED, recorder.ending
        if ending:  # The app has caught `RunEnded`, and has gone on.
            return ending
        if name == record.metric:
            if step < self._step:
                raise ConfigError(
                    f"optzero.record was given step {step:g} after step {self._step:g}. "
                    "Count steps from the start of the run, not from that of each epoch."
                )
            self._add_time(record, step)
            self._describe(recorder)
            self._step, ending = step, recorder.add(step, {name: value})
        elif step != self._step:
            raise ConfigError(
                f"optzero.record was given {name} at step {step:g}, where it has no "
                f"{record.metric}. The run is judged by the metric that is recorded first, so "
                "record that one first at each step."
            )
        elif recorder.is_finite and math.isfinite(value):
            record.history[-1][name] = value
        self._since = time.perf_counter()
        return ending

    def close(self, error: BaseException | None) -> None:
        """Saves the record with its status. `error` is what the app's main function raised."""
        RecordedJob.current = None
        with self._held:
            if self.recorder is None:
                return
            self._describe(self.recorder)
            self.recorder.close(error)
        if self._optimizer and (fault := hosted.misplaced_preset(self.hydra, self._optimizer)):
            warn(fault)

    def _begin(self, metric: str | None, maximize: bool | None) -> Recorder:
        higher = is_maximized(metric, maximize) if metric else bool(maximize)
        known = hosted.description(self.hydra, self._optimizer)
        record = Record(metric=metric or UNNAMED, maximize=higher, **known)
        folder, leads = hosted.job_folder(self.hydra), _is_alone() or dist.get_rank() == 0
        if leads:
            self._held.enter_context(hosted.reserve_folder(folder, record))
        return Recorder(record, folder, writes=leads)

    def _describe(self, recorder: Recorder) -> None:
        if recorder.optimizer is not self._optimizer:
            recorder.optimizer = self._optimizer
            for field, value in hosted.description(self.hydra, self._optimizer).items():
                setattr(recorder.record, field, value)

    def _add_time(self, record: Record, step: float) -> None:
        """What follows the last step before a point is evaluation."""
        if self._since is None:
            return
        now = time.perf_counter()
        trained = self._stepped if self._stepped > self._since else now
        if record.history and not record.train_seconds and step > self._step > 0:
            # The steps before the first point were not seen. They count at the pace of these.
            record.train_seconds = (trained - self._since) * self._step / (step - self._step)
            record.history[-1]["seconds"] = record.train_seconds
        record.train_seconds += trained - self._since
        record.eval_seconds += now - trained

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._stepped = time.perf_counter()
        self._since = self._since or self._stepped
        # Of several optimizers, the first chain is the one that is being compared.
        is_first_chain = isinstance(optimizer, Modular) and not isinstance(self._optimizer, Modular)
        if self._optimizer is None or is_first_chain:
            self._optimizer = optimizer


def follow_job() -> RecordedJob | None:
    """Starts to watch the running job's optimizers, unless that has begun. None outside a job."""
    if (hydra := hosted.current_job()) is None:
        return None
    if RecordedJob.current is None or RecordedJob.current.hydra is not hydra:
        _close_interrupted()
        after_each_job(_close)
        RecordedJob.current = RecordedJob(hydra)
    return RecordedJob.current


def add_point(
    step: Any, value: Any, metric: str | None, maximize: bool | None, all_ranks: bool
) -> None:
    """Does what `optzero.record` says."""
    numbers = _number("step", step), _number("value", value)
    if not math.isfinite(numbers[0]):
        raise ConfigError(f"optzero.record: step is {step}. Give the number of steps so far.")
    if metric in CLOCKS:
        raise ConfigError(f"optzero.record keeps {metric} itself. Give the metric another name.")
    if (job := follow_job()) is None:
        warn("optzero.record does nothing outside a function marked @hydra.main.")
    endings = [job.add(*numbers, metric, maximize) if job else None]
    if all_ranks and not _is_alone():
        dist.broadcast_object_list(endings)
    if (ending := endings[0]) is None:
        return
    if not all_ranks and not _is_alone():
        warn(
            "The search would end this run, but its other processes would wait for it. "
            "Call optzero.record on every rank, with all_ranks=True."
        )
        return
    if job and job.recorder:
        job.recorder.ending = ending
    raise RunEnded(ending.reason)


def _close(result: JobReturn) -> None:
    """Closes the record of a job that has ended. `RunEnded` becomes the worst possible score."""
    if (job := RecordedJob.current) is None:
        return
    if job.hydra is not hosted.current_job():
        _close_interrupted()
        return
    error = job_error(result)
    job.close(error)
    if job.recorder and isinstance(error, RunEnded):
        record = job.recorder.record
        say(f"The search has ended this run. {outcome(record)}")
        result.status = JobStatus.COMPLETED
        result.return_value = -math.inf if record.maximize else math.inf


@atexit.register
def _close_interrupted() -> None:
    """Saves the last points of a job that Hydra did not see end, as after Ctrl-C."""
    if RecordedJob.current is not None:
        RecordedJob.current.close(KeyboardInterrupt())


def _is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"optzero.record: {name} must be one number, not {shown(value)}."
        ) from None
