"""Tells from the call stack which program has called the optimizer."""

import inspect
import traceback
from typing import Any


def called_from(*packages: str) -> bool:
    """Whether any caller of this function is in one of these packages."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(packages) for module in modules)


def caller(*methods: str) -> Any:
    """The object whose method, named as "module.method", is nearest on the call stack, or None."""
    frame = inspect.currentframe()
    while frame and f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" not in methods:
        frame = frame.f_back
    return frame.f_locals.get("self") if frame else None
