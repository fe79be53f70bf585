"""The validated config of one run."""

from typing import Annotated, Any, Literal

import torch
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from optzero.core.errors import ConfigError
from optzero.core.node import WORDS
from optzero.core.validation import faults_of
from optzero.lab.training.identity import unmonitored
from optzero.lab.training.record import is_maximized

Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]

# These change how a run is carried out, but not which run it is.
INCIDENTAL = {"device", "threads", "checkpoint_seconds", "search", "dry_run"}


class Settings(BaseModel):
    """The keys of `configs/run.yaml`, which also holds their defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task: dict[str, Any]
    optimizer: dict[str, Any]
    seed: Annotated[int, Field(ge=0, strict=True)]
    device: str
    threads: Count | None
    steps: Count | None
    seconds: Positive | None
    lr_scale: Positive
    schedule: Literal["constant", "linear", "cosine"]
    warmup: Annotated[int, Field(ge=0, strict=True)]
    eval_every: Count
    metric: str
    maximize: bool
    checkpoint_seconds: Annotated[float, Field(ge=0, strict=True)]
    stop_early: bool = False
    search: list[str]
    dry_run: bool

    @field_validator("device")
    @classmethod
    def _is_device(cls, name: str) -> str:
        try:
            torch.device(name)
        except RuntimeError:
            raise ValueError(f"expected a device such as cpu or cuda:1, not {name}.") from None
        return name

    @classmethod
    def read(cls, config: DictConfig) -> "Settings":
        """Resolves and validates a config that Hydra composed."""
        job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        try:
            data: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise ConfigError(f"{error.full_key} has no value: add {error.full_key}=...") from None
        return cls.from_data(data)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Settings":
        """Validates a resolved config."""
        for key in ("lr", "chain", "nodes", "groups", *WORDS):
            if key in data:
                raise ConfigError(f"{key}: There is no such setting. Did you mean optimizer.{key}?")
        maximize = is_maximized(str(data.get("metric", "loss")), data.get("maximize"))
        try:
            settings = cls.model_validate(data | {"maximize": maximize})
        except ValidationError as error:
            raise ConfigError(faults_of(error, "`optzero run`", cls.model_fields)) from None
        if settings.steps is None and settings.seconds is None:
            raise ConfigError("steps and seconds are both null, so the run would never end.")
        return settings

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be continued."""
        return dict(unmonitored(self.model_dump(exclude=INCIDENTAL)))
