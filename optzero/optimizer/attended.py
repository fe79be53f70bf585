"""The steps that need more than `take_step`: the first, a piece's, and those of a guarded chain."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from optzero.core.node import Trait, any_has
from optzero.hosts.keep.stepping import follow_level, further_iterations, needs_attention
from optzero.hosts.meeting import meet
from optzero.optimizer.binding import Binding
from optzero.optimizer.skips import Skips
from optzero.optimizer.step import take_step


def attended_step(binding: Binding, closure: Callable[..., Any] | None) -> Any:
    """Takes a step, and sets `binding.routine` if later ones need none of this."""
    optimizer = binding.optimizer
    if not binding.started:
        binding.notice_turns()
    turns = binding.turns
    with turns.all_pieces(optimizer) if turns else nullcontext() as due:
        if not binding.started:
            meet(optimizer, stepping=True)
            closure = _first_closure(binding, closure)
            binding.skips = Skips() if any_has(binding.blueprint.chain, Trait.GUARDS) else None
            binding.monitor.sees_a_part = bool(binding.partition and binding.partition.divided)
            binding.started = True
            binding.routine = not (turns or binding.skips or needs_attention(binding.blueprint))
        if turns and due:
            binding.current()  # The counts must be in the state.
            turns.begin(due, binding.progress, optimizer.state)
        follow_level(optimizer.param_groups, binding.blueprint)
        returned = take_step(binding, closure)
        for _ in further_iterations(binding.blueprint, binding.run_info.stops):
            take_step(binding, closure)
    if binding.skips:
        binding.skips.count(binding.run_info.stops, binding.blueprint.chain, binding.progress.steps)
    return returned


def _first_closure(
    binding: Binding, closure: Callable[..., Any] | None
) -> Callable[..., Any] | None:
    """The closure for the first step. Lazy modules need one call of it to get their shapes."""
    params = binding.params()
    if closure is None and all(param.is_meta and param.grad is None for param in params):
        raise RuntimeError(
            "The optimizer's parameters are on the meta device, so nothing trains: `to_empty` "
            "gives a model new ones. Build the optimizer after it."
        )
    if closure is None or not any(map(is_lazy, params)):
        return closure
    with torch.inference_mode(False), torch.enable_grad():
        result = closure()
    if not any_has(binding.blueprint.chain, Trait.PROBES):
        return lambda: result
    binding.optimizer.zero_grad()
    return closure
