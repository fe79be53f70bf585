"""The one place through which an optimizer reaches the program that drives it."""

import sys
from typing import Any

from optzero.hosts import lightning


def meet(optimizer: Any, stepping: bool = False) -> None:
    """Adapts an optimizer and the host on the call stack to each other.

    An optimizer calls this when it is built or saved, and with `stepping` before its first step
    and before a step in eval mode. A host that the program has not imported is never imported.
    """
    if stepping:
        lightning.meet(optimizer)
    if "accelerate" in sys.modules:
        from optzero.hosts import accelerate

        accelerate.meet(optimizer)
    if "transformers.trainer" in sys.modules:
        from optzero.hosts import transformers

        transformers.meet(optimizer, stepping)
