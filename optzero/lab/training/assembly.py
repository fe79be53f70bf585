"""Builds a run's task and optimizer from its settings."""

import copy
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import hydra.utils
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import get_object, get_original_cwd, instantiate
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from torch import nn

from optzero.core.errors import ConfigError, suggest
from optzero.core.validation import faults_of
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.seeding import seed_globals
from optzero.lab.training.settings import Settings
from optzero.optimizer.constructors import build
from optzero.optimizer.modular import Spec

HAS_WHITELIST = hasattr(hydra.utils, "execution_whitelist")
"""From 1.4 on, Hydra asks which targets a config may instantiate."""


def is_chain(optimizer: Mapping[str, Any]) -> bool:
    """Whether a config describes a chain, and not a peer such as `torch.optim.AdamW`."""
    return str(optimizer.get("_target_", "optzero.")).startswith("optzero.")


def with_target(config: Mapping[str, Any]) -> dict[str, Any]:
    """A chain's config as Hydra instantiates it."""
    return {"_target_": "optzero.Optimizer", **config}


def optimizer_config(settings: Settings) -> dict[str, Any]:
    """The optimizer's config with `lr_scale` applied."""
    config = copy.deepcopy(settings.optimizer)
    if settings.lr_scale == 1:
        return config
    if is_chain(config):
        # In the normal form, every rate is under `lr`, wherever the config has written it.
        config = with_target(_validated(config).to_dict())
    if config.get("lr") is None:
        raise ConfigError("lr_scale: the optimizer has no lr to scale. Add ++optimizer.lr=...")
    for holder in (config, *(config.get("groups") or ())):
        if holder.get("lr") is not None:
            # Twelve digits, so that three times 0.1 reads 0.3.
            holder["lr"] = float(f"{float(holder['lr']) * settings.lr_scale:.12g}")
    return config


def checked_config(settings: Settings) -> dict[str, Any]:
    """`optimizer_config`, once the faults that need no model have been looked for."""
    config = optimizer_config(settings)
    if is_chain(config) and settings.lr_scale == 1:  # Else scaling it has validated it.
        _validated(config)
    return config


def make_optimizer(settings: Settings, task: nn.Module) -> torch.optim.Optimizer:
    """The run's optimizer: a chain, or the class that its `_target_` names."""
    config = optimizer_config(settings)
    if not is_chain(config):
        made: torch.optim.Optimizer = _instantiate("optimizer", config, task.parameters())
        return made
    together = "world" if Ranks.from_environment().count > 1 else None
    try:
        return build(task, {"seed": settings.seed, **config}, process_group=together)
    except ConfigError as error:
        raise _under_optimizer(error) from None


def make_task(settings: Settings) -> nn.Module:
    """The task, seeded and on the CPU, so that it starts the same on every device."""
    if "_target_" not in settings.task:
        raise ConfigError("task has no _target_: give the dotted name of a task's class.")
    seed_globals(torch.device("cpu"), settings.seed, "start")
    task = _instantiate("task", settings.task)
    if not isinstance(task, nn.Module) or not callable(getattr(task, "evaluate", None)):
        raise ConfigError(
            f"task._target_: {settings.task['_target_']} made a {type(task).__name__}. "
            "A task is an nn.Module with the methods forward and evaluate."
        )
    if not any(parameter.requires_grad for parameter in task.parameters()):
        raise ConfigError(f"task._target_: {settings.task['_target_']} has nothing to train.")
    return task


@torch.no_grad()
def measure(task: nn.Module, metric: str) -> dict[str, float]:
    """The task's validation metrics, which must include `metric`."""
    found = task.evaluate()  # type: ignore[operator]
    if not isinstance(found, Mapping):
        raise ConfigError("The task's evaluate() must return a dict, such as {'loss': 0.5}.")
    if reserved := {"step", "seconds", "train_loss"} & set(found):
        raise ConfigError(f"Rename the task's metric {min(reserved)}: the loop records its own.")
    if metric not in found:
        raise ConfigError(
            f"metric: the task reports {', '.join(found)}, but not {metric}."
            + suggest(metric, found)
        )
    return {name: float(value) for name, value in found.items()}


def usable_device(settings: Settings) -> torch.device:
    """This process's device. Raises ConfigError if no tensor can be made there."""
    device = torch.device(settings.device)
    if device.type != "cpu" and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # Each backend raises a type of its own.
        cause = str(error).splitlines()[0].split(". ")[0]
        raise ConfigError(f"device: {device} cannot be used ({cause}). Try device=cpu.") from error
    return device


def _validated(config: dict[str, Any]) -> Spec:
    try:
        return Spec.load(config)
    except ConfigError as error:
        raise _under_optimizer(error) from None


def _under_optimizer(error: ConfigError) -> ConfigError:
    """An error's faults with `optimizer.` before their paths, so those work as overrides."""
    return ConfigError(replace(fault, path=("optimizer", *fault.path)) for fault in error.faults)


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
        # Hydra also checks the name under which a re-exported class was defined.
        found = get_object(str(value["_target_"]))
        if hasattr(found, "__qualname__"):
            yield f"{found.__module__}.{found.__qualname__}"
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def _instantiate(key: str, config: dict[str, Any], *args: Any) -> Any:
    # A console script, unlike `python -m`, does not see modules in the current folder.
    here = get_original_cwd() if HydraConfig.initialized() else os.getcwd()
    if here not in sys.path:
        sys.path.append(here)
    try:
        # Running the code that a user names for a task or a peer is what they ask for.
        trusted = {"_execution_whitelist_": list(_targets(config))} if HAS_WHITELIST else {}
        return instantiate(config, *args, _convert_="all", **trusted)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        cause = cause or error
        if isinstance(cause, ValidationError):
            names = inspect.signature(get_object(config["_target_"])).parameters
            fields = dict.fromkeys(names, FieldInfo())
            raise ConfigError(faults_of(cause, f"The {key}", fields, (key,))) from error
        plain = isinstance(cause, ValueError | ImportError)
        raise ConfigError(f"{key}: {cause if plain else repr(cause)}") from error
