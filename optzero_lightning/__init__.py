"""The callback that Lightning gives every trainer, through its `callbacks_factory` entry points.

It stands outside the package `optzero`, so that a run without optzero imports none of it.
"""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import Any


class _Lookout:
    def on_fit_start(self, trainer: Any, _: Any) -> None:
        # The optimizers exist by now. If optzero is not imported, none of them is its.
        if "optzero" in sys.modules:
            import_module("optzero.hosts.lightning").follow(trainer)


@cache
def _callback_class(package: str, fabric: str) -> type:
    # Lightning would announce this callback in the log of every run.
    logger = logging.getLogger(f"{fabric}.utilities.registry")
    logger.addFilter(lambda record: "entry point 'optzero'" not in record.getMessage())
    bases = _Lookout, import_module(package).Callback
    return type("OptzeroLookout", bases, {"__reduce__": lambda _: (_callback, (package, fabric))})


def _callback(package: str, fabric: str) -> Any:
    return _callback_class(package, fabric)()


def for_lightning() -> list[Any]:
    """The callbacks for a trainer of the package `lightning`."""
    return [_callback("lightning.pytorch", "lightning.fabric")]


def for_pytorch_lightning() -> list[Any]:
    """The callbacks for a trainer of the package `pytorch_lightning`."""
    return [_callback("pytorch_lightning", "lightning_fabric")]
