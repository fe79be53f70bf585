"""Overrides, from keyword arguments or the command line. As in Hydra, mappings merge."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from optzero.config.document import Document, Keys, dotted
from optzero.config.hydra_compat import override_value
from optzero.config.load.interpolation import Interpolator, is_interpolation, position, split
from optzero.config.load.reader import DuplicateKeys, read_text
from optzero.config.plain import plain
from optzero.core.errors import ConfigError, Fault, shown

REMOVE = object()

# Quoted text and interpolations are matched only to be passed over.
_TIGHT_KEY = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"?|\$\{.*|([{,]\s*\w+:)(?=\S)""")


def parse(arguments: Iterable[str]) -> dict[str, Any]:
    """Reads `key=value`, with or without Hydra's `+` or `++`, and `~key`."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not key.lstrip("+~") or not (equals or key.startswith("~")):
            raise ConfigError(f"{argument} is not an override. Write key=value or ~key.")
        try:
            value = REMOVE if key.startswith("~") else _value(text)
        except ConfigError as error:
            raise ConfigError([Fault((key,), error.faults[0].message)]) from None
        key = key.lstrip("+~")
        overrides.pop(key, None)  # The later one takes its turn later.
        overrides[key] = value
    return overrides


def _value(text: str) -> Any:
    """As in a YAML file, but `{a:1}` needs no space. What YAML refuses may be Hydra's grammar."""
    try:
        return read_text(_TIGHT_KEY.sub(lambda m: m[0] + " " * bool(m[1]), text)).data
    except DuplicateKeys:  # Hydra would drop one of the two.
        raise
    except ConfigError:
        with suppress(ValueError):
            return override_value(text, _bare)
        raise


def _bare(text: str) -> Any:
    with suppress(ConfigError):
        return read_text(text).data
    return text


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
        """What an override wrote is on no line of the file."""
        self.lines = {keys: at for keys, at in self.lines.items() if keys[: len(path)] != path}
        self.lines[path] = None
