"""One step of an optimizer: the guard, the closure, this step's settings, and the engine."""

from collections.abc import Callable
from typing import Any

import torch

from optzero.engine.autocast import in_special_mode, shielded
from optzero.engine.engine import Engine
from optzero.model.groups import show_rates
from optzero.optimizer.binding import Binding

_NO_TOTAL = (
    "total_steps is auto, and only Lightning and the Trainer of transformers supply it by "
    "themselves. Set `optimizer.total_steps = N` before the first step (after accelerator.prepare: "
    "`optimizer.optimizer.total_steps = N`), or give total_steps in the config."
)
_RUN_OUT = "The schedule of lr has ended at zero, so these steps change nothing. Raise total_steps."


def take_step(binding: Binding, closure: Callable[..., Any] | None) -> Any:
    """Updates the parameters and the state, and returns what the closure first returned."""
    if in_special_mode():
        with shielded(closure) as own:
            return take_step(binding, own)
    if not binding.progress.training:
        binding.leave_eval_mode()
    optimizer = binding.optimizer
    with torch.set_grad_enabled(False):
        guard = binding.guard
        engine = guard.engine if guard and guard.holds(optimizer) else binding.current()
        if engine.runtime.hyperparameters.lacks_total:
            raise RuntimeError(_NO_TOTAL)
        point = engine.evaluate(closure)
        try:
            reshaped = _read_groups(binding, engine, optimizer.param_groups)
            # The closure may have thawed, moved or reshaped a parameter.
            if reshaped or (closure is not None and binding.outdated()):
                engine = binding.rebind()
                _read_groups(binding, engine, optimizer.param_groups)
                point = engine.evaluate(closure, begun=point)
            returned = point.returned
            if binding.monitor.every:
                binding.monitor.follow(engine, point)
            else:
                engine.step(point)
        except BaseException:
            binding.guard = None  # The engine may be half updated. The next is made from `state`.
            raise
    binding.progress.steps += 1
    return returned


def _read_groups(binding: Binding, engine: Engine, groups: list[dict[str, Any]]) -> bool:
    """Gives the engine this step's settings. True if those call for other state."""
    hyperparameters = engine.runtime.hyperparameters
    hyperparameters.seek(binding.progress.steps + 1)
    hyperparameters.read(groups)
    if hyperparameters.adjusts:
        show_rates(hyperparameters, groups)
        if hyperparameters.has_run_out():
            binding.warn_once(_RUN_OUT)
    return hyperparameters.reshaped
