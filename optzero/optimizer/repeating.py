"""Runs many steps on one closure that never changes, as `minimize` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from optzero.core.objective import Objective
from optzero.optimizer.binding import Binding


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
