"""What a run leaves in its folder, written so that a kill never damages it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from optzero.core.errors import ConfigError, suggest, warn

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.json"
PLAN = "plan.json"

CLOCKS = ("step", "seconds")
"""The keys of a point of a history that are no metrics."""

Status = Literal["finished", "unfinished", "stopped", "diverged", "failed"]

_MAXIMIZED = {"accuracy": True, "acc": True, "loss": False, "error": False, "distance": False}


class Record(BaseModel):
    """The contents of `metrics.json`."""

    status: Status = "unfinished"
    reason: str = ""
    task: str
    metric: str
    maximize: bool
    labels: dict[str, str]
    """The overrides that made this run."""
    step: int = 0
    train_seconds: float = 0
    eval_seconds: float = 0
    history: list[dict[str, float]] = []
    """For each evaluation: `step`, `seconds` of training, `train_loss` and the task's metrics."""
    optimizer: dict[str, Any] = {}
    """The optimizer's config as it was built, after `lr_scale`."""
    identity: dict[str, Any] = {}
    machine: str = ""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    @property
    def score(self) -> float | None:
        return self.history[-1][self.metric] if self.status == "finished" else None

    def save(self, folder: Path) -> None:
        with replacing(folder / METRICS) as file:
            file.write(self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, folder: Path) -> "Record":
        try:
            return cls.model_validate_json((folder / METRICS).read_bytes())
        except ValidationError as error:
            raise ConfigError(
                f"{folder / METRICS} is not a record of `optzero run` "
                f"({error.errors()[0]['msg']}). Move it, or use another folder."
            ) from error


class Plan(BaseModel):
    """The contents of `plan.json`: how to repeat a command, and the runs that it should make."""

    arguments: list[str]
    cwd: str
    sweep: bool
    count: int
    runs: list[Record] = []
    """Those that are known beforehand: a search chooses its own as it goes."""
    search: dict[str, Any] = {}
    """What a search must share with this one to continue it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / PLAN) as file:
            file.write(self.model_dump_json(indent=1).encode())

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        try:
            return cls.model_validate_json((folder / PLAN).read_bytes())
        except (OSError, ValidationError) as error:
            raise ConfigError(
                f"{folder} has no readable {PLAN}. Name the top folder of a run or a sweep."
            ) from error


def usual_direction(metric: str) -> bool | None:
    """Whether more of a metric is better, where its last word leaves no doubt."""
    return _MAXIMIZED.get(_last_word(metric))


def _last_word(metric: str) -> str:
    return re.split(r"[\W_]", metric.lower())[-1]


def is_maximized(metric: str, maximize: bool | None) -> bool:
    """`maximize`, or if that is unset, what the metric's last word leaves no doubt of."""
    usual = usual_direction(metric)
    if maximize is None and usual is None:
        raise ConfigError(
            f"maximize: set it to true if a higher {metric} is better, and else to false."
            + suggest(_last_word(metric), _MAXIMIZED)
        )
    if maximize is not None and usual not in (None, maximize):
        best = "highest" if maximize else "lowest"
        warn(f"The {best} {metric} will win, as maximize says. If that is wrong, set it to null.")
    return bool(usual) if maximize is None else maximize


def earlier_record(folder: Path, identity: dict[str, Any]) -> Record | None:
    """The record that this same run left in `folder`. Another run's is never overwritten."""
    if not (folder / METRICS).exists():
        if (folder / CHECKPOINT).exists():
            raise ConfigError(
                f"{folder} holds a {CHECKPOINT}, but no {METRICS} to say which run made it. "
                f"Put {METRICS} back, move the checkpoint away, or use another folder."
            )
        return None
    record = Record.load(folder)
    if record.status == "failed" and not (folder / CHECKPOINT).exists():
        return None  # There is nothing to lose, and the cause may have been mended.
    found = list(changes(record.identity, json.loads(json.dumps(identity))))
    if found:
        raise ConfigError(
            f"{folder} holds a run with other settings: {'; '.join(found)}. "
            "Use another folder. --resume continues that run, with its own settings alone."
        )
    return record


def changes(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            inner = f"{path}.{key}" if path else key
            yield from changes(old.get(key, "unset"), new.get(key, "unset"), inner)
    elif old != new:
        yield f"{path} was {old} and is now {new}"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once all of it is on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save hides a failed write behind an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise ConfigError(
            f"{path} cannot be written: {cause.strerror}. What was saved before is intact. "
            "Make room, or use another folder."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
