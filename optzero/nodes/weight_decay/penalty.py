"""Weight decay as a part of the objective, for chains that look at the loss itself."""

from collections.abc import Callable
from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    DerivedObjective,
    NonNegative,
    Objective,
    Reshaping,
    Residual,
    Tensors,
    Traced,
    Trait,
    WholeVectorState,
    masked,
    register,
)


@register
class L2Penalty(Reshaping):
    """Adds `weight_decay * ‖p‖² / 2` to the loss, in value, gradient and curvature alike.

    This is the weight decay for searches and second-order methods. WeightDecay changes only the
    update, so a search would judge its steps by a loss that lacks the penalty.
    """

    weight_decay: NonNegative = Field(0.0, description="Strength of the penalty.")
    shorthand = "weight_decay"
    words = {"weight_decay": "weight_decay"}
    traits = Trait.DECAYS | Trait.SUMS
    example = {"lr": 1.0, "weight_decay": 0.1, "chain": ["L2Penalty", "LBFGS", "StrongWolfe"]}

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        strength = self.weight_decay
        return _Penalised(objective, strength, state.sum) if strength else objective


class _Penalised(DerivedObjective):
    def __init__(self, parent: Objective, strength: float, total: Callable[..., Tensor]) -> None:
        super().__init__(parent)
        self._strength, self._total = strength, total

    @cached_property
    def loss(self) -> Tensor:
        loss = self.parent.loss
        return loss + (self._strength / 2 * self._total(self._moving.square())).to(loss.device)

    @cached_property
    def grads(self) -> Tensors:
        gradient = self.parent.gradient.add(self._moving, alpha=self._strength)
        return masked(self.space.unflatten(gradient), self.active)

    @cached_property
    def _moving(self) -> Tensor:
        return self.space.flatten(masked(self.params, self.active))

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return _Penalised(self.parent.moved(step, gradient), self._strength, self._total)

    @cached_property
    def traced(self) -> Traced:
        inner = self.parent.traced
        with torch.enable_grad():
            point = inner.trace.attached(self._moving)
            loss = inner.loss + self._strength / 2 * point.square().sum()
            return Traced(loss, inner.gradient + self._strength * point, inner.trace)

    @cached_property
    def residual(self) -> Residual:
        inner = self.parent.residual
        with torch.enable_grad():
            further = (self._strength / 2) ** 0.5 * inner.trace.attached(self._moving)
            return Residual(torch.cat([inner.attached, further]), inner.trace)
