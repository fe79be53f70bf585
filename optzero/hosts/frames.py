"""Allowances for the frameworks that drive an optimizer."""

import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from optzero.core.errors import warn

F = TypeVar("F", bound=Callable[..., Any])

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def unwrapping(method: F) -> F:
    """Runs the method on the optimizer itself, even if it is called on a wrapper.

    The wrappers of Lightning and Fabric inherit the optimizer's class and pass reads on to it,
    but keep what is written to them.
    """

    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self._itself(), *args, **kwargs)

    return cast(F, call)


def called_from(*packages: str) -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(packages) for module in modules)


def warn_if_lightning_ignores_modes() -> None:
    if called_from(*_LIGHTNING_LOOPS):
        warn(
            "This chain is schedule-free, and Lightning does not call an optimizer's train() and "
            "eval(), so it would validate and save the wrong weights. Add the callback "
            "optzero.lightning.SwitchModes to the Trainer."
        )
