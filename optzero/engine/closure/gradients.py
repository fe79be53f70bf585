"""The objective of a step that has no closure, of which only the gradients are known."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optzero.core.bounds import Bounds
from optzero.core.errors import warn
from optzero.core.objective import Objective
from optzero.core.space import Tensors, masked
from optzero.engine.closure.call import as_real
from optzero.engine.closure.evaluator import ClosureInfo
from optzero.engine.state.params import Param

_grad = attrgetter("grad")


class Gradients(Objective):
    """The parameters where they are, and their `.grad`. `ClosureObjective` adds the loss."""

    grads: Tensors = ()

    def __init__(self, info: ClosureInfo, read: bool = True) -> None:
        self._info, self.space = info, info.space
        self.grads = (
            self._usable(list(map(_grad, info.leaves))) if read else [None] * len(info.data)
        )

    @property
    def returned(self) -> Any:
        """What `step` returns."""
        return None

    @property
    def params(self) -> Sequence[Tensor]:
        return self._info.data

    @property
    def active(self) -> Sequence[bool]:
        return [grad is not None for grad in self.grads]

    @property
    def loss(self) -> Tensor:
        raise TypeError("A node that reads the loss must declare Trait.LOSS.")

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        raise TypeError("A node that tries other points must declare Trait.PROBES.")

    @cached_property
    def bounds(self) -> Bounds | None:
        box = None if self._info.constraints is None else self._info.constraints.box
        return None if box is None else Bounds.around(self.point, *box)

    def proximal(self, point: Tensor, rate: float) -> Tensor:
        constraints = self._info.constraints
        return point if constraints is None else constraints.proximal(self, point, rate)

    def pause(self, paused: Sequence[bool]) -> None:
        """Takes some parameters out of this step, as if they had no gradient."""
        self.grads = masked(self.grads, [not out for out in paused])

    def _usable(self, grads: Tensors) -> Tensors:
        """This rank's part of each gradient, made real, and dense unless it may stay sparse."""
        info, strided = self._info, torch.strided
        if info.sharded:
            pairs = zip(info.params, grads, strict=True)
            grads = [p.sharding.part_of(g) if p.sharding and g is not None else g for p, g in pairs]
        for grad, shape in zip(grads, info.shapes, strict=True):
            if grad is not None and (grad.shape != shape or grad.layout is not strided):
                return list(map(self._converted, info.params, grads))
        return grads

    def _converted(self, param: Param, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        grad, run_info = (
            as_real(grad.to_dense()) if grad.is_complex() else grad,
            self._info.run_info,
        )
        if grad.shape != param.shape:
            raise RuntimeError(
                f"{param.name} has shape {param.shape}, and its gradient {tuple(grad.shape)}. "
                "After changing a parameter's shape, set its grad to None and run backward again."
            )
        by_rows = grad.is_sparse and grad.sparse_dim() == 1
        if by_rows and param in self._info.tables and not run_info.repeatable:
            return _present_rows(grad)
        if grad.layout is not torch.strided and not run_info.warned_of_sparsity:
            run_info.warned_of_sparsity = True
            warn(
                f"{param.name} has a sparse gradient, which optzero makes dense. So momentum and "
                "weight decay move every row at every step, at the cost of the whole table. To "
                "move only the rows that are present, use the preset sparse_adam, or LazyRows."
            )
        return grad.to_dense()


def _present_rows(grad: Tensor) -> Tensor:
    """A sparse gradient with each row once, and none that is all zeros."""
    grad = grad.coalesce()
    rows = grad.values().flatten(1)
    present = (rows.amax(1) != 0) | (rows.amin(1) != 0)
    if present.all():
        return grad
    parts = grad.indices()[:, present], grad.values()[present], grad.shape
    return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False)
