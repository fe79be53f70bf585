"""Nodes that govern how a step changes the norm of the weights."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    PerTensor,
    PerTensorState,
    Pointwise,
    PointwiseState,
    SearchRange,
    Share,
    Trait,
    linalg,
    register,
    scalar,
)


@register
class UpdateFloor(PerTensor):
    """Keeps the update from becoming tiny beside the weights: `u * max(1, ratio * ‖p‖ / ‖u‖)`.

    A row is one index of a tensor's first axis, and a vector is one row. Zeros stay zeros.
    """

    ratio: Annotated[float, SearchRange(0.03, 1, log=True)] = Field(
        gt=0, description="The least norm of the update, as a share of that of the weights."
    )
    per: Literal["tensor", "row"] = Field("tensor", description="What has a norm of its own.")
    shorthand = "ratio"
    stacks = True
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": ["Adam", {"UpdateFloor": 2.0}]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        matrices, axes = linalg.as_matrices(update), (2,) if self.per == "row" else (1, 2)
        size, weight = (
            torch.linalg.vector_norm(own, dim=axes, keepdim=True)
            for own in (matrices, linalg.as_matrices(state.param))
        )
        factor = torch.where(size == 0, 1, self.ratio * weight / size).clamp_(min=1)
        return (matrices * factor).view(update.shape)


@register
class RadialBrake(PerTensor):
    """Damps the part of the update that makes a weight's norm grow.

    It multiplies the part of `u` along `p` by `outward`, in each tensor whose norm it would grow. A
    step across `p` lengthens it too, in the second order. `pin` takes that back: the new norm is
    what the part along `p` alone would give. That holds for a step of `lr` times the result, or of
    the result itself after `LR`, so a factor such as `Warmup` belongs before this node.
    """

    outward: Share = Field(0.5, description="Factor on a step away from the origin.")
    inward: Share = Field(1, description="Factor on a step towards the origin.")
    pin: bool = Field(False, description="Whether only the part along `p` may change its norm.")
    shorthand = "outward"
    stacks = True
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": ["Adam", "RadialBrake"]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        step, weights = update.reshape(len(update), -1), state.param.reshape(len(update), -1)
        square = _dot(weights, weights)
        along = torch.where(square == 0, 0, _dot(step, weights) / square)
        # The step is subtracted, so a negative part along `p` leads outward.
        braked = torch.where(along < 0, along * self.outward, along * self.inward)
        result = step.addcmul(weights, braked - along)
        if self.pin:
            lr, across = state.pending_lr, step.addcmul(weights, along, value=-1)
            target, excess = (1 - lr * braked).square() * square, _dot(across, across)
            reached = target + lr**2 * excess
            shrink = (target / reached).sqrt()
            # (p - shrink * (p - lr * result)) / lr, with (1 - shrink) / lr free of cancellation.
            pull = lr * excess / (reached * (1 + shrink))
            pinned = (result * shrink).addcmul_(weights, pull)
            result = torch.where((square == 0) | (reached == 0), result, pinned)
        return result.view(update.shape)


@register
class Hyperball(Pointwise):
    """Keeps each tensor on the sphere of its first norm.

    It steps by `lr * R * u / ‖u‖`, then returns to the sphere of radius `R`, tensor by tensor. `R`
    is the tensor's norm at its first step, so no weight decay is needed. A tensor that starts at
    zero has no sphere, and steps by `lr * u`. Wen et al., 2025.
    """

    relative: bool = Field(True, description="If false, the step before the return is `lr * u`.")
    traits = Trait.USES_LR
    slots = {"radius": scalar(0.0)}
    example = {"lr": 0.01, "chain": ["Adam", "Hyperball"]}

    def has(self, trait: Trait) -> bool:
        return self.relative if trait is Trait.IGNORES_SCALE else super().has(trait)

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"first": float(state.step == 1)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        param = state.param
        pp, pu, uu = state.sum(param.square(), param * update, update.square(), tensorwise=True)
        state.radius = state.radius + pp.sqrt() * state.first
        rate: Tensor | float = state.lr
        if self.relative:
            rate = torch.where(uu == 0, 0, state.radius * state.lr / uu.sqrt())
        reached = (pp - 2 * rate * pu + rate * rate * uu).clamp(min=0).sqrt()  # ‖p - rate u‖
        shrink = torch.where(reached == 0, 1, state.radius / reached)
        step = param * (1 - shrink) + update * (rate * shrink)
        return torch.where(state.radius == 0, update * state.lr, step)


def _dot(rows: Tensor, others: Tensor) -> Tensor:
    return (rows * others).sum(1, keepdim=True)
