"""What a run leaves in its folder: its record, and the plan of the command that made it."""

import re
from pathlib import Path
from typing import Any, Literal

from optzero.core.errors import ConfigError, suggest, warn
from optzero.lab.training.files import Stored
from optzero.lab.training.identity import as_json, differences
from optzero.lab.training.migrations import upgrade_plan, upgrade_record

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.json"
SPARE_METRICS = "optzero-metrics.json"
"""Where the record goes if the app writes a `metrics.json` of its own."""
PLAN = "plan.json"

UNNAMED = "value"
"""The metric of a run that gave `optzero.record` no name."""

CLOCKS = ("step", "seconds")
"""The keys of a point of a history that are no metrics."""

Status = Literal["finished", "unfinished", "stopped", "diverged", "failed"]

_MAXIMIZED = {"accuracy": True, "acc": True, "loss": False, "error": False, "distance": False}


class Record(Stored):
    """The contents of `metrics.json`."""

    status: Status = "unfinished"
    reason: str = ""
    task: str
    metric: str
    maximize: bool
    labels: dict[str, str]
    """What the overrides that made this run set, by key."""
    overrides: list[str] = []
    """The job's overrides as they were typed, in a user's app."""
    step: int = 0
    train_seconds: float = 0
    eval_seconds: float = 0
    history: list[dict[str, float]] = []
    """For each evaluation: `step`, `seconds` of training, `train_loss` and the task's metrics."""
    optimizer: dict[str, Any] = {}
    """The optimizer's config as it was built, after `lr_scale`."""
    optimizer_key: str = ""
    """Where a user's app has the preset in its config. The labels call that key `optimizer`."""
    identity: dict[str, Any] = {}
    """The run's whole config. Runs are seeds of one setting if theirs differ only in `seed`."""
    machine: str = ""

    @property
    def score(self) -> float | None:
        return self.history[-1][self.metric] if self.status == "finished" else None

    def save(self, folder: Path) -> None:
        path = _record_file(folder)
        if path.name == METRICS and path.exists() and self.found_in(folder) is None:
            warn(f"{path} is not a record of optzero's, so the record goes to {SPARE_METRICS}.")
            path = folder / SPARE_METRICS
        self.write(path)

    @classmethod
    def load(cls, folder: Path) -> "Record":
        data = cls.read(_record_file(folder), "a record of `optzero run`").model_dump()
        upgrade_record(data, folder)
        return cls(**data)

    @classmethod
    def found_in(cls, folder: Path) -> "Record | None":
        """The folder's record, if it has one that can be read."""
        try:
            return cls.load(folder)
        except (ConfigError, OSError):
            return None


def _record_file(folder: Path) -> Path:
    spare = folder / SPARE_METRICS
    return spare if spare.exists() else folder / METRICS


class Plan(Stored):
    """The contents of `plan.json`: how to repeat a command, and the runs that it should make."""

    arguments: list[str]
    cwd: str
    sweep: bool
    count: int
    runs: list[Record] = []
    """The runs that are known beforehand. A search chooses its own as it goes."""
    search: dict[str, Any] = {}
    """What a search must share with this one to continue it."""

    def save(self, folder: Path) -> None:
        self.write(folder / PLAN)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        try:
            data = cls.read(folder / PLAN).model_dump()
        except (OSError, ConfigError) as error:
            raise ConfigError(
                f"{folder} has no readable {PLAN}. Name the top folder of a run or a sweep."
            ) from error
        upgrade_plan(data)
        return cls(**data)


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
    if found := changes(record.identity, as_json(identity)):
        raise ConfigError(
            f"{folder} holds a run with other settings: {'; '.join(found)}. "
            "Use another folder. --resume continues that run, with its own settings alone."
        )
    return record


def changes(old: Any, new: Any) -> list[str]:
    """How two configs differ, in words."""
    return [f"{key} was {was} and is now {now}" for key, was, now in differences(old, new)]
