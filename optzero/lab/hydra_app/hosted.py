"""The record of a run in somebody else's Hydra app, so that `optzero report` can rank it."""

import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from optzero.config.load.presets import preset_names
from optzero.core.errors import ConfigError
from optzero.lab.hydra_app.trial import override_labels
from optzero.lab.training.assembly import with_target
from optzero.lab.training.record import METRICS, Record
from optzero.optimizer.modular import Modular


def current_job() -> Any:
    """The `hydra` branch of the running job's config, or None."""
    return HydraConfig.get() if HydraConfig.initialized() else None


def job_folder(job: Any) -> Path:
    if job is None:
        raise ConfigError(
            "A record takes its folder and its labels from the Hydra job, and none is running. "
            "Train inside a function marked @hydra.main, or leave the callback out."
        )
    return Path(job.runtime.output_dir)


def job_record(
    hydra: Any,
    optimizers: Sequence[torch.optim.Optimizer],
    metric: str,
    maximize: bool,
    resuming: bool,
) -> Record:
    """Overrides of the optimizer are labelled as in `optzero run`, wherever the app keeps it.

    The optimizer described is the first, if any is known.
    """
    optimizer = optimizers[0] if optimizers else None
    config = _config_of(optimizer) if optimizer else {}
    labels = {"optimizer": type(optimizer).__name__ if optimizer else "unknown"}
    groups = [group for group in hydra.runtime.choices if re.match("optzero(/keep)?@", group)]
    if optimizers and not any(isinstance(each, Modular) for each in optimizers):
        _refuse_presets({name: hydra.runtime.choices[name] for name in groups}, labels["optimizer"])
    group = groups[0] if len(groups) == 1 and isinstance(optimizer, Modular) else None
    for key, value in override_labels(hydra.overrides.task).items():
        if group and key.startswith(place := f"{group.partition('@')[2]}."):
            if resuming:  # The checkpoint's settings have replaced the overrides.
                held = OmegaConf.select(OmegaConf.create(config), key.removeprefix(place))
                value = "default" if held is None else str(held)
            key = f"optimizer.{key.removeprefix(place)}"
        labels[key] = value
    if group:
        labels["optimizer"] = labels.pop(group, str(hydra.runtime.choices[group]))
    return Record(
        task=labels.get("task", hydra.job.name),
        metric=metric,
        maximize=maximize,
        labels=labels,
        optimizer=config,
        identity={"seed": labels.get("seed", ""), "overrides": labels, "optimizer": config},
    )


def check_free(folder: Path, record: Record, resuming: bool) -> None:
    """Neither another run's record nor a file of the app's own is overwritten."""
    if (folder / METRICS).exists():
        earlier = Record.load(folder)
        empty = earlier.status == "failed" and not earlier.history
        if not resuming and not empty and earlier.identity != record.identity:
            raise ConfigError(f"{folder} holds a run with other settings. Use another folder.")


def _refuse_presets(choices: dict[str, str], used: str) -> None:
    for group, choice in choices.items():
        if choice in preset_names():
            raise ConfigError(
                f"+{group}={choice} did not reach the trainer, which uses {used}. After the @, "
                "give the key at which the app's config has its optimizer, as in model.optimizer."
            )


def _config_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    if isinstance(optimizer, Modular):
        return with_target(optimizer.spec.to_dict())
    kind = type(optimizer)
    taken = inspect.signature(kind).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in taken}
    plain = json.loads(json.dumps(defaults, default=str))
    return {"_target_": f"{kind.__module__}.{kind.__qualname__}", **plain}
