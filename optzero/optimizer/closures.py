"""Two special uses of a closure: at an optimizer's first step, and over a whole `minimize`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from optzero.core.errors import warn
from optzero.core.node import Trait, any_has
from optzero.core.objective import Objective
from optzero.optimizer.binding import Binding


def first_closure(
    binding: Binding, closure: Callable[..., Any] | None
) -> Callable[..., Any] | None:
    """The closure for the first step. Lazy modules need one call of it to get their shapes."""
    params = binding.params()
    if closure is None and all(param.is_meta and param.grad is None for param in params):
        warn(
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


@contextmanager
def repeating(binding: Binding, closure: Callable[..., Any]) -> Iterator[Callable[[], Objective]]:
    """A block in which every step has this closure, and the closure never changes.

    It gives a function for the objective at the present parameters. That costs no call of
    the closure beyond those of the steps. `.grad` is cleared here, and restored afterwards.
    """
    params = binding.params()
    grads = [param.grad for param in params]

    def objective() -> Objective:
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else torch.zeros_like(grad)
        return binding.ready().look_ahead(closure)

    binding.run_info.repeatable = True
    try:
        with torch.no_grad():
            yield objective
    finally:
        binding.run_info.repeatable = False
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        torch.autograd.graph.increment_version(params)
        binding.rebind()  # The old engine holds evaluations of this closure.
