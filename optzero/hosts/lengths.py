"""Gives `total_steps: auto` the length of a trainer's run, unless the user has set one."""

import math
from contextlib import suppress
from weakref import WeakKeyDictionary

from optzero.core.errors import ConfigError, warn
from optzero.hosts.driven import Driven, steps_taken

_TRIAL = 10**7

_supplied: "WeakKeyDictionary[Driven, int | None]" = WeakKeyDictionary()
"""The optimizers whose length is left to the trainer, each with the last that it was given."""


def note(optimizer: Driven) -> None:
    """Sees whether the user has set a length. After a load, the checkpoint's would pass for one."""
    total = optimizer.total_steps
    if total is None and optimizer._binding.blueprint.total_steps == "auto":
        _supplied[optimizer] = None
    elif not steps_taken(optimizer) and total != _supplied.get(optimizer):
        _supplied.pop(optimizer, None)


def is_open(optimizer: Driven) -> bool:
    """Whether the length is the trainer's to give."""
    note(optimizer)
    return optimizer in _supplied


def supply(optimizer: Driven, calls: float, done: int) -> None:
    """Takes in that the run calls `step` so many times in all, and has made `done` of the calls."""
    if not 0 < calls < math.inf:
        if is_open(optimizer):
            raise ConfigError(
                "total_steps is auto, but the trainer cannot tell how long it will run. Set its "
                "max_steps, or give total_steps."
            )
        return
    taken = steps_taken(optimizer)
    if taken and done:  # Both resume one run. Else they count from different starts.
        taken = done = 0
    steps = taken + max(1, int(calls - done) // optimizer.calls_per_update)
    if is_open(optimizer):
        _give(optimizer, steps)
    elif optimizer._binding.blueprint.total_steps not in (None, "auto", steps):
        warn(
            f"total_steps is {optimizer.total_steps}, and this run will bring the optimizer to "
            f"{steps} steps. With `total_steps: auto` the two agree."
        )


def supply_for_trial(optimizer: Driven) -> None:
    """For a trial of a few steps, into which no schedule would fit: a length far beyond it."""
    if is_open(optimizer) and optimizer.total_steps is None:
        _give(optimizer, _TRIAL)


def extrapolate(optimizer: Driven, progress: float, batches: int) -> None:
    """Corrects an open length from the steps taken in `batches`, the share `progress` of the run.

    A critic may step five times for each batch, and its generator on every fifth. The result
    depends only on what checkpoints hold, so a resumed run follows the unbroken one.
    """
    taken = steps_taken(optimizer)
    if not (taken and batches and progress):
        return
    # The batch that is starting runs in full, even if that goes beyond the trainer's limit.
    total = max(round(taken / progress), taken + math.ceil(taken / batches))
    # A new length is checked against every schedule, so small corrections wait until they matter.
    if abs(total - (optimizer.total_steps or 0)) > (total - taken) / 20:
        with suppress(ConfigError):  # An early estimate may be too short for a warm-up.
            _give(optimizer, total)


def _give(optimizer: Driven, steps: int) -> None:
    optimizer.total_steps = _supplied[optimizer] = steps
