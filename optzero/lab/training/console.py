"""What a run shows in the terminal."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from optzero.core.errors import ConfigError
from optzero.lab.training.record import Record


def say(text: str, *, error: bool = False) -> None:
    """Prints `text` as it stands: it may hold users' labels, and paths to be copied."""
    Console(stderr=error, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


@contextmanager
def quietly() -> Iterator[None]:
    """A block in which nothing below a warning is logged."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        yield
    finally:
        logging.disable(before)


def describe(error: BaseException) -> str:
    """An error as a message with no traceback."""
    if isinstance(error, ConfigError):
        return str(error)
    if isinstance(error, OmegaConfBaseException):
        place = f"{error.full_key}: " if error.full_key else ""
        return place + str(error).splitlines()[0]
    if isinstance(error, HydraException):
        cause = error.__cause__
        because = describe(cause) if isinstance(cause, OmegaConfBaseException) else ""
        typed = getattr(error, "override", None)
        place = f"Hydra cannot read {typed.lstrip('+')}:" if typed else ""
        return "\n".join(filter(None, [place, str(error), because]))
    return f"{type(error).__name__}: {error}\nSet HYDRA_FULL_ERROR=1 to see the traceback."


def outcome(record: Record) -> str:
    """One line on how a run has ended."""
    if record.status != "finished":
        return f"{record.status.capitalize()}. {record.reason}"
    return (
        f"Finished {record.step} steps in {record.train_seconds:.1f} s "
        f"(and {record.eval_seconds:.1f} s of evaluation): {_metrics(record.history[-1])}"
    )


@contextmanager
def progress_bar(record: Record, shown: bool) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share of the run that is done."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[metrics]}", markup=False),
        refresh_per_second=4,
        disable=not shown,
    ) as bar:
        row = bar.add_task(record.task, total=1, metrics="")

        def advance(share: float) -> None:
            metrics = f"step {record.step}, {_metrics(record.history[-1])}"
            bar.update(row, completed=min(share, 1), metrics=metrics)

        yield advance


def _metrics(point: Mapping[str, float]) -> str:
    own = (name for name in point if name not in ("step", "seconds", "train_loss"))
    return ", ".join(f"{name} {point[name]:.4g}" for name in own)
