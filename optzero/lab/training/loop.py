"""The training loop."""

import math
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optzero.core.curve import curve
from optzero.core.errors import ConfigError
from optzero.lab.training.assembly import is_chain, measure
from optzero.lab.training.files import replacing
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.record import CHECKPOINT, Record, Status
from optzero.lab.training.recorder import Recorder
from optzero.lab.training.seeding import seed_globals
from optzero.lab.training.settings import Settings
from optzero.lab.training.stopping import BLOW_UP, Ending
from optzero.optimizer.modular import Modular


class _Ended(Exception):
    """Ends a run before its budget is spent."""

    def __init__(self, reason: str, status: Status = "diverged") -> None:
        super().__init__(reason)
        self.ending = Ending(status, reason)


class Loop:
    """Trains `task` to the end of its budget, keeping `record` and the checkpoint up to date."""

    def __init__(
        self,
        settings: Settings,
        task: nn.Module,
        optimizer: torch.optim.Optimizer,
        record: Record,
        folder: Path,
        ranks: Ranks,
    ) -> None:
        self.settings = settings
        self.task = task
        self.optimizer = optimizer
        self.record = record
        self.folder = folder
        self.ranks = ranks
        self.device = next(task.parameters()).device
        self.forward = ranks.replicate(task)
        self.base_lrs = [group["lr"] for group in optimizer.param_groups]
        self.losses: list[float] = []
        if isinstance(optimizer, Modular) and optimizer.spec._blueprint.total_steps == "auto":
            if settings.steps is None:
                raise ConfigError("optimizer.total_steps is auto, so give the run `steps`.")
            optimizer.total_steps = max(1, settings.steps // optimizer.calls_per_update)

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        by_steps = self.record.step / (self.settings.steps or math.inf)
        by_seconds = self.record.train_seconds / (self.settings.seconds or math.inf)
        return max(by_steps, by_seconds)

    def run(self, on_step: Callable[[], None] = lambda: None) -> None:
        watched = "loss" if self.settings.stop_early else None
        recorder = Recorder(self.record, self.folder, writes=self.ranks.leads, stop_early=watched)
        recorder.optimizer = self.optimizer
        try:
            self._train(recorder, on_step)
        except _Ended as ended:
            recorder.ending = ended.ending
        except KeyboardInterrupt:
            recorder.save()
            raise
        recorder.close()

    def restore(self) -> None:
        """Continues from the checkpoint in the folder."""
        path = self.folder / CHECKPOINT
        try:
            if not zipfile.is_zipfile(path):
                raise ValueError("it is cut short or damaged, as by a copy that did not finish.")
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self.task.load_state_dict(saved["task"])
            self.optimizer.load_state_dict(saved["optimizer"])
            for name, value in saved["progress"].items():
                setattr(self.record, name, value)
            self.losses = saved["losses"]
        except Exception as error:
            raise ConfigError(
                f"{path} cannot be resumed: {error}\nDelete it to start this run again."
            ) from error

    def _train(self, recorder: Recorder, on_step: Callable[[], None]) -> None:
        record = self.record
        self._set_mode(training=True)
        if not record.history:
            self._evaluate(recorder)
        recorder.save()  # A checkpoint never lies in a folder without its record.
        checkpointed = time.monotonic()
        while self.progress < 1:
            seconds = self._step()
            # Ranks must agree on the clock, or some would stop or save while others go on.
            seconds, unsaved = self.ranks.largest(seconds, time.monotonic() - checkpointed)
            record.train_seconds += seconds
            if record.step % self.settings.eval_every == 0 or self.progress >= 1:
                self._evaluate(recorder)
            if unsaved >= self.settings.checkpoint_seconds:
                self._checkpoint()
                checkpointed = time.monotonic()
            recorder.save_if_due()
            on_step()
        # The last checkpoint holds the weights that were scored, also for schedule-free methods.
        self._set_mode(training=False)
        self._checkpoint()
        first, last = (record.history[index].get("loss", 0) for index in (0, -1))
        if last > BLOW_UP * first > 0:
            raise _Ended(f"The loss rose from {first:.3g} to {last:.3g}.")

    def _step(self) -> float:
        """Takes one step, and returns the seconds that it took."""
        step = self.record.step
        seed_globals(self.device, self.settings.seed, step, "batch")
        start = time.perf_counter()
        batch, weight = self.ranks.share(self._batch(step))
        if self.ranks.count > 1:
            seed_globals(self.device, self.settings.seed, step, self.ranks.rank)
        try:
            with self._scheduled():
                loss = self.optimizer.step(self._closure(batch, weight))  # type: ignore[arg-type]
        except Exception as error:
            # A factorisation may be the first to notice.
            if self._is_finite(batch):
                raise
            raise _Ended(f"Values were not finite at step {step + 1}: {error}") from error
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        seconds = time.perf_counter() - start
        self.record.step += 1
        self.losses.append(float(_loss_of(torch.as_tensor(loss).detach())))
        if not math.isfinite(self.losses[-1]):
            raise _Ended(f"The training loss was {self.losses[-1]} at step {step + 1}.")
        return seconds

    def _batch(self, step: int) -> tuple[Tensor, ...]:
        draw: Any = getattr(self.task, "batch", None)
        batch = () if draw is None else draw(step)
        if not isinstance(batch, tuple | list) or not all(isinstance(t, Tensor) for t in batch):
            raise ConfigError("The task's batch(step) must return a tuple of tensors.")
        return tuple(tensor.to(self.device) for tensor in batch)

    def _closure(self, batch: tuple[Tensor, ...], weight: float) -> Callable[[], Tensor]:
        # A chain differentiates the result itself, as far as it needs to: not at all for a search,
        # twice for Newton's method, by residual for Gauss-Newton. DDP must see a backward pass.
        if is_chain(self.settings.optimizer) and self.ranks.count == 1:
            return lambda: self.task(*batch)

        def closure() -> Tensor:
            with torch.enable_grad():
                self.optimizer.zero_grad()
                loss = weight * _loss_of(self.forward(*batch))
                loss.backward()
            return self.ranks.mean(loss)

        return closure

    @contextmanager
    def _scheduled(self) -> Iterator[None]:
        """Scales `lr` for one step only, so that checkpoints hold the config's own value."""
        settings = self.settings
        decay = None if settings.schedule == "constant" else settings.schedule
        factor = curve(self.record.step + 1, warmup=settings.warmup + 1)
        factor *= curve(1 + self.progress, decay=decay, total=1)  # The budget may be in seconds.
        for group, lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = lr * factor
        yield
        for group, lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = lr

    def _evaluate(self, recorder: Recorder) -> None:
        record = self.record
        seed_globals(self.device, self.settings.seed, "evaluate")
        start = time.perf_counter()
        # Schedule-free optimizers move the parameters to their average and back, which rounds.
        # Every rank does so, and so they stay equal.
        self._set_mode(training=False)
        metrics = measure(self.task, record.metric) if self.ranks.leads else {}
        self._set_mode(training=True)
        metrics = self.ranks.leaders(metrics)
        record.eval_seconds += time.perf_counter() - start
        for name, value in metrics.items():
            if not math.isfinite(value) and name in ("loss", record.metric):
                raise _Ended(f"The validation {name} was {value} at step {record.step}.")
        if self.losses:
            metrics = {"train_loss": sum(self.losses) / len(self.losses), **metrics}
            self.losses.clear()
        ending = self.ranks.leaders(recorder.add(record.step, metrics))
        if ending and self.progress < 1:
            raise _Ended(ending.reason, ending.status)

    def _set_mode(self, training: bool) -> None:
        self.forward.train(training)
        switch = getattr(self.optimizer, "train" if training else "eval", None)
        if switch is not None:
            switch()

    @torch.no_grad()
    def _is_finite(self, batch: tuple[Tensor, ...]) -> bool:
        tensors = [t for p in self.task.parameters() for t in (p, p.grad) if t is not None]
        return all(t.isfinite().all() for t in (*tensors, _loss_of(self.task(*batch))))

    def _checkpoint(self) -> None:
        progress = {"step", "train_seconds", "eval_seconds", "history"}
        state = {
            "task": self.task.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "progress": self.record.model_dump(include=progress),
            "losses": self.losses,
        }
        if self.ranks.leads:
            with replacing(self.folder / CHECKPOINT) as file:
                torch.save(state, file)


def _loss_of(result: Tensor) -> Tensor:
    return result.square().sum() if result.ndim else result
