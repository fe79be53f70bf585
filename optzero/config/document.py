"""Config data that remembers where it was written, and the faults found in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from optzero.core.errors import ConfigError, Fault

T = TypeVar("T")
Keys = tuple[str | int, ...]


def dotted(path: Keys) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True)
class Document:
    """Plain data, which is never changed in place, and the line of each path in its file."""

    data: Any
    file: str | None = None
    lines: Mapping[Keys, int | None] = field(default_factory=dict)  # None: set by an override
    root: Keys = ()  # Where the data sits in a larger config. Paths start above it.
    blanks: frozenset[Keys] = frozenset()  # Nulls that were not written out: `key:` and no more.
    key_unknown: bool = False  # Whether it is part of a host's config, at a key not known here.

    def fault(self, path: Keys, message: str) -> Fault:
        """A fault on the line of `path`, or else on that of the nearest value around it."""
        starts = (path[:length] for length in range(len(path), -1, -1))
        line = next((self.lines[start] for start in starts if start in self.lines), None)
        return Fault(path, message, self.file, line)

    def error(self, path: Keys, message: str) -> ConfigError:
        return ConfigError([self.fault(path, message)])


@dataclass(frozen=True)
class Given:
    """A value, and where it was written. A higher `rank` wins, as a user does over a preset."""

    value: Any
    path: Keys
    document: Document
    rank: float = 0
    removal: str | None = None  # The override that takes it out, if there is one.

    def __getitem__(self, key: str | int) -> "Given":
        path = (*self.path, key)
        return Given(self.value[key], path, self.document, self.rank, f"~{dotted(path)}")

    def items(self) -> Iterator[tuple[str, "Given"]]:
        return ((key, self[key]) for key in self.value)

    def elements(self) -> list["Given"]:
        return [self[index] for index in range(len(self.value))]

    def holding(self, value: Any) -> "Given":
        """Another value in the same place, such as the validated form of this one."""
        return replace(self, value=value)

    def fault(self, message: str, below: Keys = ()) -> Fault:
        return self.document.fault((*self.path, *below), message)

    def __str__(self) -> str:
        fault = self.fault("")
        return dotted(self.path) + (f" ({fault.file}:{fault.line})" if fault.line else "")


def overrides_removing(*candidates: Given) -> str:
    """The clause "with the override '~a' or '~b'", if an override can remove any of the values."""
    removals = " or ".join(f"'{given.removal}'" for given in candidates if given.removal)
    key_unknown = any(given.document.key_unknown for given in candidates)
    note = " (start the path at the optimizer's own key, as in optimizer.lr)" if key_unknown else ""
    return removals and f" with the override {removals}{note}"


class Findings:
    """Everything that is wrong with a config, or doubtful, each listed once."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []

    def refuse(self, given: Given, message: str, below: Keys = ()) -> None:
        self.faults.append(given.fault(message, below))

    def warn(self, given: Given, message: str) -> None:
        self.warnings.append(given.fault(message))

    def attempt(self, given: Given, make: Callable[[Any], T]) -> T | None:
        """Returns `make(given.value)`. If that raises, records the error there and returns None."""
        try:
            return make(given.value)
        except ConfigError as error:
            for fault in error.faults:
                self.refuse(given, fault.message, fault.path)
        except ValueError as error:
            self.refuse(given, str(error))
        return None

    def raise_faults(self) -> None:
        if self.faults:
            in_order = sorted(self.faults, key=lambda fault: (fault.file or "", fault.line or 0))
            raise ConfigError(dict.fromkeys(in_order))
