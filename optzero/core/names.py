"""The tables in which a config's names are looked up, and how packages add to them.

Nodes look up their children here, so this module cannot know the class `Node`.
`optzero.core.registry` offers the same table with its type.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar, overload

from optzero.core.errors import suggest, warn

T = TypeVar("T", bound=Callable[..., Any])
N = TypeVar("N", bound=type)

ENTRY_POINTS = "optzero.nodes"


def spelling(name: str) -> str:
    """What is left of a type's name once case and underscores are ignored."""
    return name.replace("_", "").lower()


class Registrable:
    """The base of `Node`: a class that `register` takes."""


class Registry(Mapping[str, N]):
    """A read-only mapping from name to node class. Look-ups ignore case and underscores."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # Both by `spelling`.
        self._spellings: dict[str, N] = {}
        self._plugins: list[EntryPoint] | None = None  # Those that are still to be loaded.

    def __getitem__(self, name: str) -> N:
        if name not in self:
            raise KeyError(f"There is no node called {name}.{suggest(name, self)}")
        return self._spellings[spelling(str(name))]

    def __contains__(self, name: object) -> bool:
        self.load_plugins()
        return spelling(str(name)) in self._spellings

    def __iter__(self) -> Iterator[str]:
        self.load_plugins()
        return iter(sorted(self._names.values()))

    def __len__(self) -> int:
        self.load_plugins()
        return len(self._names)

    def _add(self, node: N) -> None:
        """A user's node replaces a built-in one, so that no upgrade takes a name from a user."""
        names = (node.__name__, *vars(node).get("aliases", ()))
        for name in names:
            holder = self._spellings.get(spelling(name))
            if _is_built_in(holder) and not _is_built_in(node):
                warn(
                    f"{node.__module__}.{name} replaces optzero's own node of that name, in "
                    "presets too. To have both, rename it."
                )
            else:
                _check_free(name, holder, node)
        for name in names:
            self._names[spelling(name)], self._spellings[spelling(name)] = name, node

    def load_plugins(self) -> None:
        """Registers what installed packages list as entry points, at the first look-up.

        A plugin that looks a node up while it is itself being imported waits for a later look-up.
        """
        waiting = entry_points(group=ENTRY_POINTS) if self._plugins is None else self._plugins
        self._plugins = []
        for entry in waiting:
            try:
                if _being_imported(entry.module.partition(".")[0]):
                    self._plugins.append(entry)
                elif callable(loaded := entry.load()):
                    register(loaded, name=None if isinstance(loaded, type) else entry.name)
            except Exception as error:
                warn(f"The plugin {entry.value} failed to load, so its nodes are missing: {error}")


nodes: Registry[Any] = Registry()
functions: dict[str, Callable[..., Any]] = {}


@overload
def register(thing: T, *, name: str | None = None) -> T: ...
@overload
def register(*, name: str) -> Callable[[T], T]: ...
def register(thing: Any = None, *, name: str | None = None) -> Any:
    """Makes a node class, or a function, usable from configs. Also a decorator.

    Args:
        thing: A subclass of a kind of node, which goes by its class's name, or a function.
        name: What configs call a function. By default its own name.

    Returns:
        `thing`, unchanged.

    Raises:
        ValueError: If another user's node, or another function, has the name. A built-in node
            gives way, with a warning.

    Examples:
        >>> @optzero.register
        ... def cube(tensor):
        ...     return tensor**3
        >>> spec = optzero.Spec(lr=0.1, chain=[{"UnaryLambda": "cube"}])
    """
    if thing is None:
        return lambda decorated: register(decorated, name=name)
    if isinstance(thing, type) and issubclass(thing, Registrable):
        if name not in (None, thing.__name__):
            raise ValueError(f"A node goes by its class's name. List {name!r} in its `aliases`.")
        nodes._add(thing)
    elif callable(thing) and not isinstance(thing, type):
        name = name or getattr(thing, "__name__", "<lambda>")
        if name == "<lambda>":
            raise ValueError("This function has no name. Call register(function, name=...).")
        _check_free(name, functions.get(name), thing)
        functions[name] = thing
    else:
        raise TypeError(f"register takes a subclass of a node kind or a function, not {thing!r}.")
    return thing


def _being_imported(package: str) -> bool:
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    return any(getattr(getattr(m, "__spec__", None), "_initializing", False) for m in modules)


def _is_built_in(node: type | None) -> bool:
    return node is not None and node.__module__.startswith("optzero.nodes.")


def _check_free(name: str, holder: Any, newcomer: Any) -> None:
    """A definition may replace its own earlier self, as when a notebook's cell runs again."""

    def origin(thing: Any) -> str:
        return f"{thing.__module__}.{getattr(thing, '__qualname__', thing)}"

    if holder is not None and origin(holder) != origin(newcomer):
        raise ValueError(f"The name {name} is taken by {origin(holder)}. Choose another.")
