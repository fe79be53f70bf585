"""The recorder behind `optzero run`, `optzero.record` and `RecordRun`."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from optzero.lab.training.health import HealthFile
from optzero.lab.training.record import Record
from optzero.lab.training.stopping import Ending, Limits, Watch

_SAVE_SECONDS = 2


class Recorder:
    """Adds points to a run's record, keeps it on disk, and says when the run should end early.

    A run ends early only if that was asked for: by a search, which leaves its `Limits` in the
    run's folder, or by the user, who names in `stop_early` the loss that may not rise tenfold.
    Among several processes, one `writes`.
    """

    def __init__(
        self, record: Record, folder: Path, *, writes: bool = True, stop_early: str | None = None
    ) -> None:
        self.record, self.folder, self._writes = record, folder, writes
        self.ending: Ending | None = None
        """Why the run has ended early. The caller sets it once it acts on the answer of `add`."""
        self.watch: Watch | None = None
        if (limits := Limits.load(folder)) is not None:
            self.watch = Watch(record.metric, limits)
        elif stop_early is not None:
            is_gain = record.maximize and stop_early == record.metric
            self.watch = Watch(stop_early, Limits() if is_gain else None)
        self.is_finite = True
        """Whether the latest value of the run's metric is."""
        self.optimizer: object = None
        """The run's, once the caller knows it. What its monitor measures is saved too."""
        self._health = HealthFile(folder, resuming=bool(record.history))
        self._saved = -math.inf
        for point in record.history:
            self._judge(point["step"], point)

    def add(self, step: float, metrics: Mapping[str, float]) -> Ending | None:
        """Takes one validation, and says why the run should end, if it should.

        Values that are not finite are left out of the history.
        """
        record = self.record
        record.step = int(step)
        self.is_finite = math.isfinite(metrics[record.metric])
        if self.is_finite:
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            record.history.append({"step": step, "seconds": record.train_seconds, **finite})
        self.save_if_due()
        return self._judge(step, metrics)

    def close(self, error: BaseException | None = None) -> None:
        """Gives the run its status. `error` is what ended it; after Ctrl-C it stays unfinished."""
        record = self.record
        if self.ending:
            record.status, record.reason = self.ending
        elif error is not None:
            if isinstance(error, Exception):
                record.status, record.reason = "failed", repr(error)
        elif not self.is_finite:
            record.status, record.reason = "diverged", f"{record.metric} is not finite."
        elif not record.history:
            record.status, record.reason = "failed", "It ended before its first validation."
        else:
            record.status = "finished"
        self.save()

    def save(self) -> None:
        if self._writes:
            self.record.save(self.folder)
            self._health.update(self.optimizer)
        self._saved = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save()

    def _judge(self, step: float, metrics: Mapping[str, float]) -> Ending | None:
        if self.watch is None or self.watch.name not in metrics:
            return None
        return self.watch.see(step, metrics[self.watch.name])
