"""Methods that divide by another second moment than Adam does, or at another time."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Epsilon,
    Floor,
    Pointwise,
    PointwiseState,
    SearchRange,
    Trait,
    register,
    zeros,
)
from optzero.nodes.adam.adam import Moments


class _Debiased(Moments):
    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"bias1": 1 - self.beta1**state.step, "bias2": 1 - self.beta2**state.step}


@register
class LaProp(_Debiased):
    """The debiased average of `u / (sqrt(v) + eps)`, with `v` the debiased average of `u²`.

    Adam in the other order: it divides first, and averages then. Ziyin et al., 2020.
    """

    eps: Epsilon = Field(1e-15, description="Added to the root.")

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        state.mean_square.mul_(self.beta2).addcmul_(update, update, value=1 - self.beta2)
        root = (state.mean_square / state.bias2).sqrt_().add_(self.eps)
        return state.mean.lerp_(update / root, 1 - self.beta1) / state.bias1


@register
class CenteredAdam(_Debiased):
    """Adam that divides by the deviation of `u` from its mean `m`: `v` averages `(u - m)²`.

    This is AdaBelief (Zhuang et al., 2020). As there, `eps` is also added to `v` at each step.

    - Zhuang et al., 2020: <https://arxiv.org/abs/2010.07468>
    """

    eps: Epsilon = Field(1e-16, description="Added to the mean square, and to its root.")

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        surprise = update - state.mean.lerp_(update, 1 - self.beta1)
        state.mean_square.lerp_(surprise.square_(), 1 - self.beta2).add_(self.eps)
        root = (state.mean_square / state.bias2).sqrt_().add_(self.eps)
        return state.mean / root.mul_(state.bias1)


@register
class ADOPT(Moments):
    """The average of `u / max(sqrt(v), eps)`, with `v` the average of the *earlier* `u²`.

    The first step only sets `v = u²`, and gives zero. Before it is averaged, the quotient is
    clamped to the count of later steps to the power `clip_power`. Taniguchi et al., 2024.
    """

    beta2: Beta = Field(0.9999, description="Decay of the mean square.")
    eps: Epsilon = Field(1e-6, description="Floor on the root.")
    clip_power: Annotated[float | None, SearchRange(0, 0.5)] = Field(
        0.25, ge=0, le=1, description="How fast the bound grows with the steps; null for no bound."
    )

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        if state.step == 1:
            return {"bound": 0.0, "rate": 1.0}
        bound = torch.inf if self.clip_power is None else (state.step - 1) ** self.clip_power
        return {"bound": float(bound), "rate": 1 - self.beta2}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        root = state.mean_square.sqrt().clamp_(min=self.eps)
        root.clamp_(min=torch.finfo(update.dtype).tiny)  # The first root is 0, as eps may be.
        state.mean.lerp_((update / root).clamp_(-state.bound, state.bound), 1 - self.beta1)
        state.mean_square.lerp_(update.square(), state.rate)
        return state.mean


@register
class MADGRAD(Pointwise):
    """Moves `1 - momentum` of the way to `z = p₀ - s / (v^(1/3) + eps)`: dual averaging.

    `s` and `v` are the sums of `λ u` and `λ u²`, with `λ = lr * sqrt(t)`, and `p₀` is the starting
    point. Defazio and Jelassi, 2021. Weight decay goes ahead of it, as a penalty.
    """

    momentum: Beta = Field(0.9, description="Share of the way to `z` that is left.")
    eps: Floor = Field(1e-6, description="Added to the root.")
    words = {"momentum": "momentum", "eps": "eps"}
    traits = Trait.USES_LR
    # The parameters less their starting point, which loses less to rounding than that point would.
    slots = {
        "total": zeros.rotated,
        "total_square": zeros.reordered,
        "offset": zeros.rotated.positional,
    }

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"weight": state.lr * state.step**0.5}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        state.total.add_(update, alpha=state.weight)
        state.total_square.addcmul_(update, update, value=state.weight)
        root = state.total_square.log().mul_(1 / 3).exp_().add_(self.eps)  # Faster than `pow`.
        step: Tensor = (state.total / root).add_(state.offset).mul_(1 - self.momentum)
        state.offset.sub_(step)
        return step
