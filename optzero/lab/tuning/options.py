"""The validated settings under `hydra.sweeper`."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from optzero.config.plain import plain
from optzero.core.errors import ConfigError
from optzero.core.validation import faults_of
from optzero.lab.training.settings import Count
from optzero.lab.tuning.host import as_override

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*(min|s|m|h|d)\s*"

Whole = Annotated[int, Field(ge=0, strict=True)]


class Options(BaseModel):
    """The plugin `hydra_plugins/optzero_sweeper` holds the defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str | None
    budget: float | None
    """In seconds."""
    n_trials: Annotated[int, Field(ge=3, strict=True)] | None
    presets: Annotated[list[str], Field(min_length=1)]
    proxy: list[str]
    direction: Literal["minimize", "maximize"] | None
    seed_key: str | None
    n_jobs: Count | None
    devices: Annotated[list[Whole], Field(min_length=1)] | None
    seed: Whole
    search: list[str] | None
    stop_early: Annotated[bool, Field(strict=True)]

    @field_validator("budget", mode="before")
    @classmethod
    def _as_seconds(cls, budget: Any) -> float | None:
        if budget is None:
            return None
        text = str(budget).strip().lower()
        if not re.fullmatch(f"(?:{_PART})+", text):
            raise ValueError(
                "expected a time with its unit, such as 90s, 20m or 1h30m (a count of runs goes "
                "in n_trials)."
            )
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
        if not 0 < seconds < math.inf:
            raise ValueError("expected a time above zero.")
        return seconds

    @field_validator("presets", "search", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("proxy", mode="before")
    @classmethod
    def _as_overrides(cls, proxy: Any) -> Any:
        """Hydra's grammar has no bare `=` inside a list, so a mapping is easier to type."""
        if isinstance(proxy, dict):
            return [f"{key}={as_override(value)}" for key, value in proxy.items()]
        return shlex.split(proxy) if isinstance(proxy, str) else proxy or []

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        try:
            options = cls.model_validate(plain(dict(given)))
        except ValidationError as error:
            faults = faults_of(error, "The tuner", cls.model_fields, ("hydra", "sweeper"))
            raise ConfigError(faults) from None
        if options.budget is None and options.n_trials is None:
            raise ConfigError(
                "The tuner needs a budget. Add hydra.sweeper.n_trials=10, or "
                "hydra.sweeper.budget=1h."
            )
        return options
