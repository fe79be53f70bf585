"""The errors and warnings that optzero raises, and the wording that they share."""

import difflib
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Fault:
    """One thing wrong with a config. `path` leads to it from the config's root."""

    path: tuple[str | int, ...]
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        path = ".".join(map(str, self.path))
        text = f"{path}: {self.message}" if path else self.message
        return f"{place}  {text}" if place else text


class ConfigError(ValueError):
    """A config that cannot be built.

    Args:
        faults: Everything that is wrong with it, or one message. The attribute of that name lists
            them, each with its `path`, `message`, `file` and `line`.

    Examples:
        >>> try:
        ...     optzero.Spec(lr=0.1, chain=["Adam"], nodes={"Adam": {"beta2": 1.5}})
        ... except optzero.ConfigError as error:
        ...     print(error)
        nodes.Adam.beta2: 1.5 is not in [0, 1).
    """

    def __init__(self, faults: str | Iterable[Fault]) -> None:
        self.faults = (Fault((), faults),) if isinstance(faults, str) else tuple(faults)
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    def __repr__(self) -> str:
        """The readable message, since Hydra 1.3 shows users an error's `repr`."""
        return f"{type(self).__name__}: {self}"


class ChainWarning(UserWarning):
    """A chain that runs, but probably not as its author meant. The base of optzero's warnings.

    Examples:
        >>> warnings.simplefilter("error", optzero.ChainWarning)
    """


class LintWarning(ChainWarning):
    """Something in a config does nothing, or its nodes stand in a doubtful order.

    Examples:
        >>> warnings.simplefilter("error", optzero.LintWarning)
        >>> optzero.Spec(lr=0.1, chain=["Adam", "LR", "WeightDecay"])
        Traceback (most recent call last):
        optzero.core.errors.LintWarning: ...
    """


class StateWarning(ChainWarning):
    """State was lost and starts again, or a checkpoint has overruled the optimizer's set-up.

    Examples:
        >>> warnings.simplefilter("error", optzero.StateWarning)
    """


class CompileWarning(ChainWarning):
    """A kernel could not be compiled or run, so its nodes run eagerly.

    Examples:
        >>> warnings.simplefilter("ignore", optzero.CompileWarning)
    """


def warn(message: str, category: type[ChainWarning] = ChainWarning) -> None:
    """Warns from the line that called into optzero, however far in the cause was found.

    Args:
        message: The cause and the remedy.
        category: `ChainWarning`, or a subclass.

    Examples:
        >>> warnings.simplefilter("error")
        >>> warn("The rank is above the size of the matrix. Lower it.")
        Traceback (most recent call last):
        optzero.core.errors.ChainWarning: The rank is above the size of the matrix. Lower it.
    """
    level, frame = 1, inspect.currentframe()
    inside = ("optzero", "functools", "contextlib")
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """A block, for commands, that prints each warning once and without a line of Python source."""
    said = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def shown(value: object) -> str:
    """A value as a message quotes it: on one line, and cut short if it is long."""
    text = "null" if value is None else " ".join(repr(value).splitlines())
    return text if len(text) <= 80 else f"{text[:77]}..."


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name.

    Args:
        name: What was written.
        known: What could have been.

    Returns:
        A sentence that offers the nearest of the known names, or "" if none is near.

    Examples:
        >>> suggest("bet1", ["beta1", "eps"])
        ' Did you mean beta1?'
    """
    by_spelling = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name)[:100].lower(), by_spelling, n=1)
    return f" Did you mean {by_spelling[nearest[0]]}?" if nearest else ""


def not_installed(name: str, extra: str) -> str:
    """The message for a missing optional dependency."""
    return (
        f"{name} is not installed. It comes with optzero's `{extra}` extra: "
        f'run `pip install ".[{extra}]"` in a clone of optzero.'
    )


def optional_import(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(not_installed(module, extra), name=error.name) from error
