"""Decides, from a run's curve so far, whether the run is worth going on with."""

import math
from pathlib import Path
from typing import NamedTuple

from pydantic import ConfigDict

from optzero.core.errors import ConfigError
from optzero.lab.training.files import Stored
from optzero.lab.training.record import Status

BLOW_UP = 10
"""A run whose loss is this many times its first has diverged."""

_LIMITS = "limits.json"


class Limits(Stored):
    """What a search demands of one run's curve. With the defaults, it need only be finite."""

    model_config = ConfigDict(extra="forbid")

    maximize: bool = False
    ceiling: float | None = None
    """A value above this means that the run has diverged."""
    bounds: list[tuple[float, float | None]] = []
    """Rising steps, each with what the run's best value must match from then on, or None."""

    def save(self, folder: Path) -> None:
        """Lets the recorder end the run that will start in `folder`."""
        self.write(folder / _LIMITS)

    @classmethod
    def load(cls, folder: Path) -> "Limits | None":
        """None outside a search. A file of that name may also be the app's own."""
        try:
            return cls.read(folder / _LIMITS)
        except (OSError, ConfigError):
            return None


class Ending(NamedTuple):
    status: Status
    reason: str


class Watch:
    """Follows one metric. With no `limits`, a loss may rise to `BLOW_UP` times its first value."""

    def __init__(self, name: str, limits: Limits | None) -> None:
        self.name, self._limits = name, limits
        self._first: float | None = None
        self._best = math.inf

    def see(self, step: float, value: float) -> Ending | None:
        """Takes the next point of the curve, and says why the run should end, if it should."""
        if not math.isfinite(value):
            return Ending("diverged", f"{self.name} was {value} at step {step:g}.")
        if self._first is None:
            self._first = value
        if self._limits is None:
            self._limits = Limits(ceiling=BLOW_UP * value if value > 0 else None)
        limits = self._limits
        if limits.ceiling is not None and value > limits.ceiling:
            origin = f" from {self._first:.3g}" * (self._first < value)
            return Ending("diverged", f"{self.name} rose{origin} to {value:.3g} at step {step:g}.")
        sign = -1 if limits.maximize else 1
        self._best = min(self._best, sign * value)
        bound = next((each for start, each in reversed(limits.bounds) if start <= step), None)
        if bound is not None and self._best > sign * bound:
            return Ending(
                "stopped",
                f"Its best {self.name} by step {step:g} was {sign * self._best:.4g}, and it "
                f"needed {bound:.4g} to stay in reach of the best run.",
            )
        return None
