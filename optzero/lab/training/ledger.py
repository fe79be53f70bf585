"""What a search of the tuner keeps on disk: `tuning.json`, and a `trial.json` for each run."""

import math
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from optzero.core.errors import ConfigError
from optzero.lab.training.record import UNNAMED, Record, Status, replacing
from optzero.lab.training.stopping import Limits

TRIAL = "trial.json"
TUNING = "tuning.json"

OWN = "app's own"
"""What the app's own optimizer is called. It is always trial 0."""

Stage = Literal["own", "bracket", "refine", "final"]
M = TypeVar("M", bound=BaseModel)


class Facts(BaseModel):
    """What the steps of a run's optimizers showed, if they were taken in the job's process."""

    steps: int = 0
    chain: bool = False
    """Whether any of the optimizers was optzero's."""
    rate: float = 0
    """The sum, over the first few steps, of the largest `lr` in `param_groups`."""
    gradient_norm: float | None = None
    embeddings: bool = False


class Trial(BaseModel):
    """One run. The sweeper writes what to run, and the job adds how it went."""

    number: int = 0
    stage: Stage
    contestant: str
    settings: dict[str, float]
    """`lr`, and each field and edit in which this optimizer differs from its contestant."""
    optimizer: dict[str, Any]
    applied: dict[str, Any] = {}
    """`optimizer` as the app got it, which may have `lr_scale`. Empty for the app's own."""
    overrides: list[str] = []
    """Those that put `applied` into the app's config."""
    seed: int = 0
    repeats: int | None = None
    """In the last stage, the number of the trial that this one repeats on a fresh seed."""
    limits: Limits = Limits()
    deadline: float = math.inf
    """When the search's time is up, in seconds since the epoch."""

    starts: int = 0
    late: bool = False
    """Whether its job began after the deadline, and so did not run the app."""
    status: Status = "unfinished"
    reason: str = ""
    score: float | None = None
    seconds: float = 0
    cost: float | None = None
    """This run's share of the search's time, once the sweeper has taken in its result."""
    facts: Facts = Facts()
    record: Record | None = None

    model_config = ConfigDict(ser_json_inf_nan="constants")

    @property
    def name(self) -> str:
        """As in `soap, lr 0.01, cautious`."""
        if 0 in (self.number, self.repeats):
            return OWN
        return ", ".join([self.contestant, f"lr {self.settings['lr']:.4g}", *self.changes])

    @property
    def changes(self) -> list[str]:
        """Its settings other than `lr`, in words."""
        others = ((name, value) for name, value in self.settings.items() if name != "lr")
        return [name if name == "cautious" else f"{name} {value:.5g}" for name, value in others]

    @property
    def curve(self) -> list[tuple[float, float]]:
        if (record := self.record) is None:
            return []
        return [(p["step"], p[record.metric]) for p in record.history if record.metric in p]

    @property
    def rises(self) -> bool:
        """Whether more is better in `curve`. If it has no name, only a good run's course tells."""
        assert self.record is not None
        if self.record.metric != UNNAMED or self.record.maximize:
            return self.record.maximize
        first, *later = (value for _, value in self.curve)
        return max(later) - first > first - min(later)

    def save(self, folder: Path) -> None:
        _save(self, folder / TRIAL)
        self.limits.save(folder)

    @classmethod
    def load(cls, folder: Path) -> "Trial":
        return _load(cls, folder / TRIAL)


class Tuning(BaseModel):
    """One search. Its trials are in the numbered folders beside its file."""

    task: str
    maximize: bool
    seed_key: str | None = None
    command: list[str] = []
    identity: dict[str, Any] = {}
    """What a command must share with this search to continue it."""
    budget: tuple[float | None, int | None] = (None, None)
    """In seconds and in trials."""
    foreign_keys: bool = False
    """Whether the app's optimizer has keys that a chain does not know."""
    overwrites_lr: bool = False
    """Whether the app has been seen to put rates of its own into `param_groups`."""
    finalists: list[int] = []
    """The trials that the last stage still repeats, trial 0 first. Empty until it begins."""
    challengers: int = 0
    """How many it began with, beside trial 0."""
    done: bool = False
    caveats: list[str] = []

    model_config = ConfigDict(ser_json_inf_nan="constants")

    def badness(self, trial: Trial) -> float:
        """The score with the sign that makes less better, or infinity if there is none."""
        if trial.score is None:
            return math.inf
        return -trial.score if self.maximize else trial.score

    def save(self, folder: Path) -> None:
        _save(self, folder / TUNING)

    @classmethod
    def load(cls, folder: Path) -> "Tuning":
        return _load(cls, folder / TUNING)


def trials_in(folder: Path) -> list[Trial]:
    paths = (path for path in folder.glob(f"*/{TRIAL}") if path.parent.name.isdigit())
    return sorted((Trial.load(path.parent) for path in paths), key=lambda trial: trial.number)


def _save(model: BaseModel, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(model.model_dump_json(indent=1).encode())


def _load(kind: type[M], path: Path) -> M:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise ConfigError(
            f"{path} is not a file of optzero's tuner ({error.errors()[0]['msg']}). "
            "Move it, or use another folder."
        ) from error
