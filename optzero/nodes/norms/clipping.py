"""Nodes that bound or set the size of an update."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Floor,
    PerTensor,
    PerTensorState,
    Pointwise,
    PointwiseState,
    Positive,
    SearchRange,
    Trait,
    register,
)
from optzero.nodes.norms.measuring import ByNorm, MayTakeRows


@register
class ClipNorm(ByNorm):
    """Clips the update's norm: `u * min(1, max_norm / (‖u‖ + 1e-6))` (Pascanu et al., 2013).

    Equal to `torch.nn.utils.clip_grad_norm_`, but it leaves `.grad` alone.

    - Pascanu et al., 2013: <https://arxiv.org/abs/1211.5063>
    """

    max_norm: Positive = Field(description="Largest norm that passes unchanged.")
    shorthand = "max_norm"
    traits = Trait.CLIPS
    example = {"lr": 0.01, "chain": [{"ClipNorm": 0.1}, "HeavyBall"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        [norm] = self.norms(state, update)
        # A sum can be negative, and scaling by it would turn the update round.
        return self.scaled(update, (self.max_norm / (norm.abs() + 1e-6)).clamp(max=1))


@register
class ClipValue(Pointwise):
    """Clamps each entry to `[-max_value, max_value]`, as `torch.nn.utils.clip_grad_value_` does."""

    max_value: Positive = Field(description="Largest absolute value.")
    shorthand = "max_value"
    traits = Trait.CLIPS
    example = {"lr": 0.01, "chain": [{"ClipValue": 0.05}, "HeavyBall"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update.clamp(-self.max_value, self.max_value)


@register
class Normalize(ByNorm):
    """Scales the update to a fixed norm: `u * norm / max(‖u‖, eps)`."""

    norm: Positive = Field(1, description="The norm of the result.")
    eps: Floor = Field(1e-12, description="Floor on the norm that is divided by.")
    shorthand = "norm"
    traits = Trait.IGNORES_SCALE | Trait.CLIPS

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        [norm] = self.norms(state, update)
        return self.scaled(update, self.norm / norm.abs().clamp(min=self.eps))


@register
class TrustRatio(MayTakeRows):
    """Scales each tensor's update by `trust_coefficient * ‖p‖ / ‖u‖`, or by 1 if either norm is 0.

    The layer-wise step of LARS (You et al., 2017) and of LAMB (You et al., 2020).

    - You et al., 2017: <https://arxiv.org/abs/1708.03888>
    - You et al., 2020: <https://arxiv.org/abs/1904.00962>
    """

    trust_coefficient: Annotated[float, SearchRange(1e-3, 1, log=True)] = Field(
        1, gt=0, description="The update's norm as a share of the parameter's."
    )
    max_param_norm: Annotated[float | None, SearchRange(1, 100, log=True)] = Field(
        None, gt=0, description="Cap on `‖p‖`, or null for none."
    )
    shorthand = "trust_coefficient"
    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Adam", "TrustRatio"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        self.check_layout(update)
        weight, step = state.norm(state.param, update, tensorwise=True)
        if self.max_param_norm is not None:
            weight = weight.clamp(max=self.max_param_norm)
        ratio = self.trust_coefficient * weight / step
        return update * torch.where((weight > 0) & (step > 0), ratio, 1)


@register
class AdaptiveGradientClipping(PerTensor):
    """Clips each unit's update to the norm `clipping * max(‖p‖, eps)` (Brock et al., 2021).

    A unit is one index of a tensor's first axis, such as a row of a `Linear` or a filter of a
    `Conv2d`. A vector is one unit.

    - Brock et al., 2021: <https://arxiv.org/abs/2102.06171>
    """

    clipping: Annotated[float, SearchRange(1e-3, 1, log=True)] = Field(
        0.01, gt=0, description="Largest ratio of a unit's update to its weights, in norm."
    )
    eps: Annotated[float, SearchRange(1e-5, 1e-1, log=True)] = Field(
        1e-3, gt=0, description="Floor on `‖p‖`, which lets weights leave zero."
    )
    shorthand = "clipping"
    traits = Trait.CLIPS | Trait.MATRICES
    stacks = True
    example = {"lr": 0.1, "chain": ["AdaptiveGradientClipping", "HeavyBall"]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        units = _units(update)
        limit = self.clipping * _units(state.param).norm(dim=-1, keepdim=True).clamp(min=self.eps)
        factor = (limit / units.norm(dim=-1, keepdim=True)).clamp(max=1)
        return (units * factor).reshape(update.shape)


@register
class Centralize(PerTensor):
    """Subtracts from each unit's update its mean (Yong et al., 2020).

    A unit is one index of a tensor's first axis. Vectors, and tensors whose units have one entry
    and so would never move, pass unchanged.

    - Yong et al., 2020: <https://arxiv.org/abs/2004.01461>
    """

    stacks = True
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": ["Centralize", "HeavyBall"]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        units = _units(update)
        if update.ndim < 3 or units.shape[-1] < 2:
            return update
        return (units - units.mean(-1, keepdim=True)).reshape(update.shape)


def _units(stack: Tensor) -> Tensor:
    """A stack of tensors, with the entries of each unit along the last axis."""
    return stack.unsqueeze(-1) if stack.ndim == 1 else stack.flatten(min(2, stack.ndim - 1))
