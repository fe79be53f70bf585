"""Tells from the call stack which program has called the optimizer."""

import traceback


def called_from(*packages: str) -> bool:
    """Whether any caller of this function is in one of these packages."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(module).startswith(packages) for module in modules)
