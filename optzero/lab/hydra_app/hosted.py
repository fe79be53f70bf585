"""Describes a job of a user's Hydra app in a record, so that `optzero report` can rank it."""

import inspect
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from optzero.config.load.presets import preset_names
from optzero.core.errors import ConfigError
from optzero.lab.hydra_app.grid import override_labels
from optzero.lab.training.assembly import with_target
from optzero.lab.training.identity import UNSET, app_identity, as_json, variables
from optzero.lab.training.lock import locked
from optzero.lab.training.record import Record, changes
from optzero.optimizer.modular import Modular

_UNSEEN = "unknown"


def current_job() -> Any:
    """The `hydra` branch of the running job's config, or None."""
    return HydraConfig.get() if HydraConfig.initialized() else None


def job_folder(job: Any) -> Path:
    """The job's output folder. Raises ConfigError outside a job."""
    if job is None:
        raise ConfigError(
            "A record takes its folder and its labels from the Hydra job, and none is running. "
            "Train inside a function marked @hydra.main, or leave the callback out."
        )
    return Path(job.runtime.output_dir)


def description(
    job: Any, optimizer: torch.optim.Optimizer | None, resuming: bool = False
) -> dict[str, Any]:
    """The fields of a `Record` that say which run this is. `optimizer` is None until it is known.

    Overrides of a preset are labelled as in `optzero run`, wherever the app keeps its optimizer.
    """
    config = _config_of(optimizer) if optimizer else {}
    labels = {"optimizer": type(optimizer).__name__ if optimizer else _UNSEEN}
    groups = _groups(job) if optimizer is None or isinstance(optimizer, Modular) else {}
    group = next(iter(groups)) if len(groups) == 1 else ""
    place = group.partition("@")[2]
    for key, value in override_labels(job.overrides.task).items():
        if place and key.startswith(f"{place}."):
            own = key.removeprefix(f"{place}.")
            if resuming:  # The checkpoint's settings have replaced the overrides.
                value = str(OmegaConf.select(OmegaConf.create(config), own, default="default"))
            key = f"optimizer.{own}"
        labels[key] = value
    if group:
        labels["optimizer"] = labels.pop(group, groups[group])
    identity = app_identity(job_folder(job), job.output_subdir, labels, config)
    read = variables(identity["config"])
    identity["config"] |= {name: value for name, value in read.items() if value != UNSET}
    return {
        "task": labels.get("task", job.job.name),
        "labels": labels,
        "overrides": list(job.overrides.task),
        "optimizer": config,
        "optimizer_key": place,
        "identity": identity,
    }


def reserve_folder(folder: Path, record: Record, resuming: bool = False) -> ExitStack:
    """Locks the folder until the result is closed. Another run's record is never overwritten."""
    with ExitStack() as held:
        held.enter_context(locked(folder))
        earlier = Record.found_in(folder)
        if earlier and earlier.history and not resuming:
            known = earlier.labels["optimizer"] if record.labels["optimizer"] == _UNSEEN else None
            labels = record.labels | ({"optimizer": known} if known else {})
            found = changes(earlier.labels, labels) or changes(
                earlier.identity.get("config"), record.identity["config"]
            )
            if found:
                raise ConfigError(
                    f"{folder} holds a run with other settings: {'; '.join(found)}. "
                    "Use another folder."
                )
        return held.pop_all()


def misplaced_preset(job: Any, optimizer: torch.optim.Optimizer) -> str | None:
    """What to say if the command chose a preset, and `optimizer` is none."""
    for group, choice in _groups(job).items():
        if choice in preset_names() and not isinstance(optimizer, Modular):
            return (
                f"+{group}={choice} did not reach the trainer, which uses "
                f"{type(optimizer).__name__}. After the @, give the key at which the app's config "
                "has its optimizer, as in model.optimizer."
            )
    return None


def _groups(job: Any) -> dict[str, str]:
    """The job's choices from optzero's config groups."""
    choices = job.runtime.choices.items()
    return {key: str(name) for key, name in choices if re.match("optzero(/keep)?@", key)}


def _config_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, Modular):
        return with_target(as_json(optimizer.spec.to_dict()))
    kind = type(optimizer)
    taken = inspect.signature(kind).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in taken}
    return {"_target_": f"{kind.__module__}.{kind.__qualname__}", **as_json(defaults)}
