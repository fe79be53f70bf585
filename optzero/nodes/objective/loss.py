"""Nodes that read the loss `f`."""

import math

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Epsilon,
    Pointwise,
    PointwiseState,
    Real,
    Slot,
    Trait,
    WholeVector,
    WholeVectorState,
    action,
    label,
    number,
    register,
)


class _ByLoss(Pointwise):
    alpha: Real = Field(1.0, description="Factor on the loss.")
    shorthand = "alpha"
    traits = Trait.LOSS


@register
class FillLoss(_ByLoss):
    """A tensor filled with `alpha` times the loss, in place of the update."""

    traits = Trait.LOSS | Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["FillLoss", "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.zeros_like(update).add_(state.loss * self.alpha)


class _ScaleByLoss(_ByLoss):
    min_value: Epsilon = Field(1e-16, description="Floor on `abs(alpha * f)`.")

    def factor(self, state: PointwiseState) -> Tensor:
        return (state.loss * self.alpha).abs().clamp(min=self.min_value)


@register
class MulByLoss(_ScaleByLoss):
    """Multiplies the update by the loss `f`: `u * max(abs(alpha * f), min_value)`."""

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update * self.factor(state)


@register
class DivByLoss(_ScaleByLoss):
    """Divides the update by the loss `f`: `u / max(abs(alpha * f), min_value)`."""

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update / self.factor(state)


@register
class SaveBest(WholeVector):
    """Keeps the lowest loss at which a step began, and the parameters there. `u` is unchanged.

    `opt.node("SaveBest").best_loss` reads the one, and `opt.node("SaveBest").restore()` puts the
    other back. After a homotopy it compares the changed loss, so put it first.
    """

    traits = Trait.LOSS | Trait.OBSERVES | Trait.SUMS
    slots = {"best_loss": number(math.inf), "best_params": Slot(exact=True)}
    example = {"lr": 0.01, "chain": ["SaveBest", "Adam"]}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        if -math.inf < state.objective.value < state.best_loss:
            state.best_loss = state.objective.value
            state.best_params = state.param
        return update

    @action
    def restore(self, state: WholeVectorState) -> None:
        """Sets the parameters to the best ones. Other nodes keep their state."""
        if state.best_loss == math.inf:
            raise RuntimeError(
                f"{label(self)} has nothing to restore, since no step has begun at a finite loss. "
                "Call step(closure) first."
            )
        state.assign(state.best_params)
