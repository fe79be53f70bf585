"""Resolves `${...}` in configs that did not come through OmegaConf.

The grammar is OmegaConf's. What an expression may reach is decided here: the config itself and
three resolvers, within the limits. Other resolvers of the process, such as `eval`, never run.
"""

import os
import re
from functools import partial
from typing import Any

from optzero.config import limits
from optzero.config.document import Document, Keys, dotted
from optzero.config.hydra_compat import interpolate
from optzero.config.load.reader import read_text
from optzero.core.errors import ConfigError, shown, suggest

_REFERENCE = re.compile(r"\$\{\s*([^${}:\s]+)\s*\}")
_NULL_DEFAULT = re.compile(r",\s*~?\s*\}")  # YAML's spellings of null, which the grammar lacks.


class _Absent(ConfigError):
    """A reference to nothing, which `oc.select` forgives."""


def is_interpolation(value: object) -> bool:
    return isinstance(value, str) and "${" in value


def split(key: str) -> list[str]:
    """The parts of `a.b[0]` or `a.b.0`."""
    return [part for part in re.split(r"[.\[\]]", key.strip()) if part]


def position(items: list[Any], part: str) -> int | None:
    """The index that one part of a dotted key names, if the list has it."""
    if re.fullmatch(r"-?[0-9]{1,9}", part) and -len(items) <= int(part) < len(items):
        return int(part) % len(items)
    return None


class Interpolator:
    """Resolves only what is asked for, so the rest of an experiment's config may be anything."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps = 0

    def find(self, key: str, asker: Keys = (), depth: int = 0) -> tuple[Keys, Any]:
        """The path and the unresolved value that a key leads to, through any references."""
        self._step(asker, depth)
        dots = len(key) - len(key.lstrip("."))
        if dots > len(asker):
            raise self._absent(asker, f"{key} leads out of the config.")
        path: Keys = ()
        value = self._document.data
        for part in [*map(str, asker[:-dots] if dots else ()), *split(key)]:
            index = position(value, part) if isinstance(value, list) else part
            if index is None or (not isinstance(value, list) and part not in _keys(value)):
                hint = suggest(part, _keys(value))
                raise self._absent(asker, f"the config has no {dotted((*path, part))}.{hint}")
            path, value = (*path, index), value[index]
            if isinstance(value, str) and (match := _REFERENCE.fullmatch(value)):
                path, value = self.find(match[1], path, depth + 1)
        return path, value

    def resolve(self, value: Any, path: Keys, depth: int = 0) -> Any:
        """A copy of the value at `path`, with every interpolation in it replaced."""
        self._step(path, depth)
        if isinstance(value, dict):
            return {key: self.resolve(item, (*path, key), depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, (*path, i), depth + 1) for i, item in enumerate(value)]
        if isinstance(value, str) and value == "???":
            raise self._document.error(path, "??? marks a value that must be given.")
        return self._interpolate(value, path, depth + 1) if is_interpolation(value) else value

    def _interpolate(self, text: str, path: Keys, depth: int) -> Any:
        from omegaconf.errors import OmegaConfBaseException

        try:
            value = interpolate(
                _NULL_DEFAULT.sub(",null}", self._bounded(text, path)),
                lambda key: self._value_at(*self.find(key, path, depth), depth),
                partial(self._call, path, depth),
            )
        except ConfigError:
            raise
        except (OmegaConfBaseException, RecursionError, ValueError):
            form = "${key} or ${resolver:arguments}. Put an argument with unusual signs in quotes."
            raise self._document.error(path, f"{shown(text)} is not of the form {form}") from None
        return self._bounded(value, path)

    def _value_at(self, path: Keys, value: Any, depth: int) -> Any:
        return self._bounded(self.resolve(value, path, depth), path)

    def _call(self, path: Keys, depth: int, name: str, first: Any = "", *defaults: Any) -> Any:
        """Runs one of the allowed resolvers."""
        self._step(path, depth)
        if name not in ("oc.env", "oc.select", "oc.decode"):
            raise self._document.error(
                path,
                f"optzero does not run the resolver {shown(name)}: it knows oc.env, oc.select and "
                "oc.decode. Load the file with OmegaConf or Hydra, and pass the result.",
            )
        if len(defaults) > (0 if name == "oc.decode" else 1):
            remedy = "Write a number with a decimal point, a list in brackets, and text in quotes."
            raise self._document.error(path, f"{name} is given too many arguments. {remedy}")
        if name == "oc.decode":
            return self._decoded(first, path)
        if name == "oc.env":
            if str(first) not in os.environ and not defaults:
                raise self._document.error(path, f"the environment variable {first} is not set.")
            return os.environ.get(str(first), *defaults)
        try:
            found = self.find(str(first), path, depth)
        except _Absent:
            return defaults[0] if defaults else None
        return self._value_at(*found, depth)

    def _decoded(self, text: Any, path: Keys) -> Any:
        try:
            return read_text(text).data if isinstance(text, str) else text
        except ConfigError as error:
            raise self._document.error(path, error.faults[0].message) from None

    def _bounded(self, value: Any, path: Keys) -> Any:
        if isinstance(value, str) and (excess := limits.excess_text(value)):
            raise self._document.error(path, excess)
        return value

    def _absent(self, path: Keys, message: str) -> _Absent:
        return _Absent([self._document.fault(path, message)])

    def _step(self, path: Keys, depth: int) -> None:
        self._steps += 1
        if depth > limits.DEPTH:
            message = f"refers to itself, or through more than the limit of {limits.DEPTH} steps."
            raise self._document.error(path, message)
        if excess := limits.excess(self._steps, depth):
            raise self._document.error(path, excess)


def _keys(value: object) -> Any:
    return value.keys() if isinstance(value, dict) else ()
