"""What a search of the tuner keeps on disk: `tuning.json`, and a `trial.json` for each run."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationInfo, model_validator

from optzero.lab.training.files import Stored
from optzero.lab.training.migrations import upgraded_trial, upgraded_tuning
from optzero.lab.training.record import UNNAMED, Record, Status
from optzero.lab.training.stopping import Limits

TRIAL = "trial.json"
TUNING = "tuning.json"

FORMAT = 2
"""The format of new searches."""

ABANDONED = "abandoned-"
"""How the name begins of a folder with a search whose scores no longer count."""

OWN = "app's own"
"""What the app's own optimizer is called. As the app has it, it is always trial 0."""

Stage = Literal["own", "bracket", "probe", "refine", "final", "full"]
"""`bracket` varies the method and the rate, and `refine` the rest. `probe` hardly trains, to show
which way the score is better. `final` is on a fresh seed, and `full` without the proxy."""

_OURS = "a file of optzero's tuner"


class Facts(BaseModel):
    """What the steps of a run's optimizers showed, if they were taken in the job's process."""

    steps: int = 0
    chain: bool = False
    """Whether any of the optimizers was optzero's."""
    rate: float = 0
    """The sum, over the first few steps, of the largest `lr` in `param_groups`."""
    rates: list[float] = []
    """The largest `lr` in `param_groups` at steps 1, 2, 4, 8 and so on."""


class Trial(Stored):
    """One run of a search: what to run, and how it went."""

    number: int = 0
    stage: Stage
    contestant: str
    settings: dict[str, float]
    """`lr`, and each field in which this optimizer differs from its contestant."""
    optimizer: dict[str, Any] = {}
    """The config, as the app gets it."""
    overrides: list[str] = []
    """The overrides that put `optimizer` into the app's config."""
    seed: int = 0
    repeats: int | None = None
    """The number of the trial that this one repeats, on a fresh seed or at full size."""
    limits: Limits = Limits()

    crashes: int = 0
    status: Status = "unfinished"
    reason: str = ""
    score: float | None = None
    seconds: float = 0
    """The time that the app's main function took."""
    cost: float | None = None
    """The seconds from its launch to its end."""
    facts: Facts = Facts()
    record: Record | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, data: Any) -> Any:
        return upgraded_trial(data)

    @property
    def is_own(self) -> bool:
        """Whether it runs the app's own optimizer as the app has it."""
        return 0 in (self.number, self.repeats)

    @property
    def in_search(self) -> bool:
        """Whether it has the seed and the size on which the search compares its runs."""
        return self.stage not in ("final", "full")

    @property
    def name(self) -> str:
        """The trial in a few words, as in `soap, lr 0.01, weight_decay 0.1`."""
        if self.is_own:
            return OWN
        rate = [f"lr {self.settings['lr']:.4g}"] if "lr" in self.settings else []
        return ", ".join([self.contestant, *rate, *self.changes])

    @property
    def changes(self) -> list[str]:
        """Its settings other than `lr`, in words."""
        return [f"{name} {value:.5g}" for name, value in self.settings.items() if name != "lr"]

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
        self.write(folder / TRIAL)
        self.limits.save(folder)

    @classmethod
    def load(cls, folder: Path) -> "Trial":
        return cls.read(folder / TRIAL, _OURS)


class Tuning(Stored):
    """One search. Its trials are in the numbered folders beside its file."""

    format: int = FORMAT
    task: str
    maximize: bool
    seed_key: str | None = None
    command: list[str] = []
    identity: dict[str, Any] = {}
    """What a command must share with this search to continue it."""
    sources: dict[str, str] = {}
    """A digest of each of the app's Python files that its runs have imported, and the value of
    each `$NAME` that its config reads."""
    proxy: list[str] = []
    budget: tuple[float | None, int | None] = (None, None)
    """In seconds and in trials."""
    spent: float | None = None
    """The seconds for which it has run. Without them, the trials' `cost` counts."""
    foreign_keys: bool = False
    """Whether the app's optimizer has keys that a chain does not know."""
    overwrites_lr: bool = False
    """Whether the app has been seen to put rates of its own into `param_groups`."""
    finalists: list[int] = []
    """The trials that are repeated on fresh seeds, trial 0 first. Empty until that begins."""
    keeps_contestants: bool = False
    """Whether it goes on with the chains in `identity`, whatever the presets have become."""
    repeats_best_rate: bool = True
    """Whether the app's own optimizer at its best rate is among the finalists."""
    done: bool = False
    caveats: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, data: Any, info: ValidationInfo) -> Any:
        return upgraded_tuning(data) if info.mode == "json" else data

    def badness(self, trial: Trial) -> float:
        """The score with the sign that makes less better, or infinity if there is none."""
        if trial.score is None:
            return math.inf
        return -trial.score if self.maximize else trial.score

    def seconds(self, trials: list[Trial]) -> float:
        """For how long the search has run."""
        return sum(trial.cost or 0 for trial in trials) if self.spent is None else self.spent

    def save(self, folder: Path) -> None:
        self.write(folder / TUNING)

    @classmethod
    def load(cls, folder: Path) -> "Tuning":
        return cls.read(folder / TUNING, _OURS)


def trials_in(folder: Path) -> list[Trial]:
    paths = (path for path in folder.glob(f"*/{TRIAL}") if path.parent.name.isdigit())
    return sorted((Trial.load(path.parent) for path in paths), key=lambda trial: trial.number)
