"""The catalogue. Every registered node is an attribute of this module."""

import importlib
import pkgutil

from optzero.core.node import Node
from optzero.core.registry import registry

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def __getattr__(name: str) -> type[Node]:
    if name[:1].isupper():
        try:
            return registry[name]
        except KeyError as error:
            raise AttributeError(error.args[0]) from None
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(registry)
