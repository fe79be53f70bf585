"""Overrides, from keyword arguments or the command line. As in Hydra, mappings merge."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optzero.config import limits
from optzero.config.document import Document, Keys, dotted
from optzero.config.hydra_compat import parse_overrides
from optzero.config.load.interpolation import Interpolator, is_interpolation, position, split
from optzero.config.plain import plain
from optzero.core.errors import ConfigError, shown

REMOVE = object()


def parse(arguments: Iterable[str]) -> dict[str, Any]:
    """Reads `key=value`, `+key=value`, `++key=value` and `~key`, by Hydra's grammar."""
    overrides: dict[str, Any] = {}
    for key, value in map(_parsed, arguments):
        overrides.pop(key, None)  # A key that comes twice takes the later place.
        overrides[key] = value
    return overrides


def _parsed(argument: str) -> tuple[str, Any]:
    from hydra.errors import HydraException

    if excess := limits.excess_text(argument):
        raise ConfigError(f"{shown(argument)} {excess} Put it in a file.")
    try:
        (override,) = parse_overrides([argument])
    except (HydraException, ValueError) as error:
        raise ConfigError(
            f"{argument} is not an override: {str(error).splitlines()[0]}. Write key=value or "
            "~key as for Hydra, such as chain=[Adam,{ClipNorm:1}], and quote unusual text."
        ) from None
    if override.is_sweep_override():
        raise ConfigError(f"{argument} is a sweep. Give one value, or a list in brackets.")
    key = override.get_key_element().lstrip("+~")
    return key, REMOVE if override.is_delete() else override.value()


def overridden(
    document: Document, at: Keys, overrides: Mapping[str, Any], beneath: Mapping[str, Any]
) -> Document:
    """The document with the overrides, whose keys may be dotted, merged in below `at`.

    An index may also lead into a list in `beneath`, the config that this one is laid over.
    """
    merger = _Merger(document, at, beneath)
    data = document.data
    for key, value in overrides.items():
        parts = [*map(str, at), *(split(key) or [key])]
        for part in reversed(parts):
            value = {part: value}
        data = merger.merge(data, plain(value), ())
    return replace(document, data=data, lines=merger.lines)


class _Merger:
    """Merges as `OmegaConf.update` does, but runs no resolver, and keeps the lines of the rest."""

    def __init__(self, document: Document, at: Keys, beneath: Mapping[str, Any]) -> None:
        self._document, self._at, self._beneath = document, at, beneath
        self.lines = dict(document.lines)

    def merge(self, old: Any, new: Any, path: Keys) -> Any:
        if not isinstance(new, dict):
            self._forget(path)
            return new
        if is_interpolation(old):
            old = Interpolator(self._document).resolve(old, path)
        if old is None and any(key.lstrip("-").isdigit() for key in new):
            old = self._inherited(path)
        if isinstance(old, list):
            return self._merge_list(old, new, path)
        if isinstance(old, int | float):
            message = f"holds {shown(old)}, which would be lost. Write it as a mapping of fields."
            raise self._document.error(path, message)
        if not isinstance(old, dict):
            self._forget(path)
        merged = dict(old) if isinstance(old, dict) else {}
        for key, value in new.items():
            if value is not REMOVE:
                merged[key] = self.merge(merged.get(key), value, (*path, key))
            elif merged.pop(key, REMOVE) is REMOVE:
                raise ConfigError(f"~{dotted((*path, key))}: the config itself has no such key.")
        return merged

    def _merge_list(self, old: list[Any], new: dict[str, Any], path: Keys) -> list[Any]:
        merged = list(old)
        for key, value in new.items():
            index = position(merged, key)
            if index is None:
                message = f"is a list of {len(merged)}, counted from 0, so it has no {key}."
                raise self._document.error(path, message)
            if value is REMOVE:
                del merged[index]
                self._forget(path)
            else:
                merged[index] = self.merge(merged[index], value, (*path, index))
        return merged

    def _inherited(self, path: Keys) -> Any:
        with suppress(ConfigError):
            return Interpolator(Document(self._beneath)).find(dotted(path[len(self._at) :]))[1]
        return None

    def _forget(self, path: Keys) -> None:
        """Drops the lines at and below a path, so that no error blames the file for an override."""
        self.lines = {keys: at for keys, at in self.lines.items() if keys[: len(path)] != path}
        self.lines[path] = None
