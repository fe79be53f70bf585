"""Calls the closure at any point, and leaves the model as it found it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from optzero.core.objective import Objective
from optzero.core.space import Space
from optzero.engine.closure.call import Call, call, takes_backward
from optzero.engine.distributed import Ranks
from optzero.engine.fused.stepping import Step, try_steps
from optzero.engine.lists import copies
from optzero.engine.run_info import RunInfo
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import Rounding
from optzero.engine.state.store import Store
from optzero.engine.torch_compat import copy_all
from optzero.linalg.memory import all_empty_like


class Constraints(Protocol):
    """What an evaluation needs of a chain's constraints."""

    @property
    def box(self) -> tuple[Tensor, Tensor] | None: ...
    def clamp_(self, tensors: Sequence[Tensor], active: Sequence[bool]) -> None: ...
    def proximal(self, objective: Objective, point: Tensor, rate: float) -> Tensor: ...


@dataclass
class ClosureInfo:
    """What an engine knows of the closure's parameters, and of what the chain needs from it."""

    params: Sequence[Param]
    data: list[Tensor]
    """Each parameter's values on this rank. Writing here leaves autograd's graphs usable."""
    store: Store
    run_info: RunInfo
    statistics: Callable[[], list[Tensor]]
    """Gives the buffers that every forward pass updates, such as BatchNorm's."""
    needs_loss: str | None
    """The label of the first node that needs a closure, for messages."""
    probes: str | None
    """The label of the first node that calls the closure again."""
    estimates: str | None
    """The label of the first node that estimates the gradient, and so needs no backward pass."""
    keeps_graph: bool
    """Whether some node differentiates the gradient at every step."""
    replicas: Ranks
    constraints: Constraints | None
    needs_residuals: bool
    """If so, a result of shape `(1,)` is one residual. Otherwise it is the loss."""
    tables: set[Param]
    """The parameters whose sparse gradients need not be made dense."""
    compiled: bool

    def __post_init__(self) -> None:
        self.space = Space(self.params)
        self.leaves = [param.owner for param in self.params]
        self.shapes = [param.shape for param in self.params]
        self.sharded = any(param.sharding for param in self.params)

    def rounding(self, index: int) -> Rounding:
        """How this step rounds the parameter at an index."""
        return self.store.rounding(self.params[index], self.data[index])


class Evaluator:
    """Makes all the calls of the closure in one step: the first, and those at trial points."""

    def __init__(self, info: ClosureInfo, closure: Callable[..., Any]) -> None:
        self.info = info
        self.closure = closure
        self.takes_backward = takes_backward(closure)
        self._random = self._random_state() if info.probes else []

    def first(self) -> Call:
        """The evaluation with which the step begins."""
        info = self.info
        found = self._call(not info.estimates, info.keeps_graph, bool(info.probes))
        if found.piled_up:
            raise RuntimeError(
                f"{info.probes} evaluates the closure again, but the closure adds to gradients "
                "that were there before it, so it is not the whole objective. Zero the gradients "
                "at its start, and do not accumulate them over batches (in Lightning, leave "
                "accumulate_grad_batches at 1)."
            )
        return found

    def take_over(self, other: "Evaluator", first: Call) -> Call:
        """Adapts the first call by an evaluator whose engine was replaced during this step."""
        self._random = other._random
        leaves = self.info.leaves
        thawed = set(leaves) - set(other.info.leaves)
        if not thawed:
            return first
        set_grads = first.set_grads or any(leaf.grad is not None for leaf in thawed)
        return replace(first, set_grads=set_grads, graph=None, grads=[leaf.grad for leaf in leaves])

    def again(self, values: Sequence[Tensor] | None, backward: bool, keep_graph: bool) -> Call:
        """Calls the closure with the parameters at `values`, or if None where the step began.

        It draws the same random numbers as the first call, and restores gradients and running
        statistics.
        """
        leaves, statistics = self.info.leaves, self.info.statistics()
        grads, random = [leaf.grad for leaf in leaves], self._random_state()
        saved = [buffer.clone() for buffer in statistics]
        addresses = list(map(Tensor.data_ptr, self.info.data))
        try:
            self._set_random_state(self._random)
            _zero_anew([leaf for leaf, grad in zip(leaves, grads, strict=True) if grad is not None])
            with self.placed(values):
                found = self._call(backward, keep_graph)
            if addresses != list(map(Tensor.data_ptr, self.info.data)):  # The step holds them.
                raise RuntimeError(
                    "The closure moved a parameter's memory when it was called "
                    "again. Call share_memory_, or resize a storage, between steps."
                )
            if not self.info.replicas.alone:  # DDP may keep gradients in its own buffers.
                found.grads = [None if grad is None else grad.clone() for grad in found.grads]
            return found
        finally:
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad
            for buffer, before in zip(statistics, saved, strict=True):
                buffer.data.copy_(before)
            self._set_random_state(random)

    @contextmanager
    def placed(self, values: Sequence[Tensor] | None) -> Iterator[None]:
        """The parameters hold `values` in this block. None leaves them where the step began."""
        if values is None:
            yield
            return
        origin = self.origin
        try:
            copy_all(self.info.data, list(values))
            yield
        finally:
            copy_all(self.info.data, origin)

    @cached_property
    def origin(self) -> list[Tensor]:
        """A copy of the parameters as they were when the step began."""
        return copies(self.info.data)

    def after(self, step: Tensor, active: Sequence[bool]) -> list[Tensor]:
        """The values, rounding included, that the parameters would have after `step`."""
        info, values = self.info, copies(self.origin)
        each = enumerate(zip(values, info.space.unflatten(step), active, strict=True))
        steps = [Step(own, update, info.rounding(i)) for i, (own, update, moves) in each if moves]
        try_steps(steps, info.compiled)
        if self.info.constraints is not None:
            self.info.constraints.clamp_(values, active)
        return values

    def _call(self, backward: bool, keep_graph: bool, check_piling: bool = False) -> Call:
        closure = partial(self.closure, backward=backward) if self.takes_backward else self.closure
        self.info.run_info.evaluations += 1
        torch.clear_autocast_cache()  # It may hold casts of the parameters at another point.
        before = self._random_state() if self.info.run_info.repeatable else []
        found = call(closure, self.info.leaves, keep_graph, check_piling)
        found.drew = bool(before) and not all(map(torch.equal, before, self._random_state()))
        return found

    @cached_property
    def _devices(self) -> list[torch.device]:
        return list({param.device for param in self.info.params if param.device.type != "cpu"})

    def _random_state(self) -> list[Tensor]:
        others = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *others]

    def _set_random_state(self, states: Sequence[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


def _zero_anew(leaves: Sequence[Any]) -> None:
    """Gives parameters new gradients: zeros and not None, for closures that write into `.grad`."""
    for leaf, blank in zip(leaves, all_empty_like([leaf.grad for leaf in leaves]), strict=True):
        leaf.grad = blank.zero_()
