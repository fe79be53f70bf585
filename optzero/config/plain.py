"""Copies what Python callers pass into dicts, lists and scalars. Nodes and functions stay."""

import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from optzero.config import limits
from optzero.config.document import Keys
from optzero.core.errors import ConfigError, Fault
from optzero.core.functions import function_name
from optzero.core.node import Node
from optzero.core.validation import Settings


def is_omegaconf(value: object) -> bool:
    """Whether it is a DictConfig or a ListConfig, found without importing OmegaConf."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and omegaconf.OmegaConf.is_config(value)


def plain(data: Any, root: Keys = (), named: bool = False) -> Any:
    """A deep copy as dicts, lists and scalars, within the limits. Errors' paths start at `root`.

    With `named`, a registered function becomes the name by which a config asks for it.
    """
    count = 0

    def copy(value: Any, path: Keys) -> Any:
        nonlocal count
        count += 1
        if excess := limits.excess(count, len(path)):
            raise ConfigError([Fault(path[:8], excess)])
        if is_omegaconf(value):
            value = _one_level(value, path)
        if isinstance(value, Settings) and not isinstance(value, Node):
            value = set_fields(value)
        if isinstance(value, Mapping):
            return {_name(key, path): copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, torch.dtype):
            return str(value).removeprefix("torch.")
        if isinstance(value, Enum):
            return value.value
        if isinstance(getattr(value, "ndim", None), int):  # Tensors, and NumPy's types.
            return copy(value.tolist(), path)
        return (named and callable(value) and function_name(value)) or value

    return copy(data, root)


def set_fields(settings: Settings) -> dict[str, Any]:
    """The fields that were given, in the order in which their class declares them."""
    return {name: value for name, value in settings if name in settings.model_fields_set}


def _name(key: object, path: Keys) -> str:
    if isinstance(key, bool):
        message = (
            f"a key is the boolean {key}, as YAML reads on, off, yes and no. Put it in quotes."
        )
        raise ConfigError([Fault(path, message)])
    return str(key)


def _one_level(container: Any, path: Keys) -> Any:
    """The container's values, resolved against the whole config that it belongs to."""
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    def resolved(key: Any) -> Any:
        try:
            return container[key]
        except MissingMandatoryValue:
            cause = "??? marks a value that must be given."
        except (OmegaConfBaseException, RecursionError) as error:
            cause = f"cannot be resolved: {str(error).splitlines()[0]}"
        raise ConfigError([Fault((*path, key), cause)])

    if isinstance(container, Mapping):
        return {key: resolved(key) for key in container}
    return [resolved(index) for index in range(len(container))]
