"""Prodigy, which finds its own step size."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Epsilon,
    Pointwise,
    PointwiseState,
    SearchRange,
    Trait,
    Transform,
    register,
    scalar,
    zeros,
)


@register
class Prodigy(Pointwise):
    """Adam with the step size `lr * d`, where `d` estimates the distance to a solution from below.

    `d` starts at `d0` and only grows: to `d_coef * r / ‖s‖₁`, where `r` and `s` average
    `d² lr <u, p0 - p>` and `d² lr u`. Adam's averages are of `d u`. Leave `lr` at 1, and give it
    any schedule. Mishchenko and Defazio, 2024, algorithm 4. Equal to the `prodigyopt` package.

    - Mishchenko and Defazio, 2024: <https://arxiv.org/abs/2306.06101>
    """

    then: Transform = Field(
        (), description="Acts on the direction before `lr * d` scales it: weight decay goes here."
    )
    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="Decay of the mean square.")
    beta3: Beta | None = Field(None, description="Decay of `r` and `s`; null for `sqrt(beta2)`.")
    eps: Epsilon = Field(1e-8, description="Added to the root, times `d`.")
    d0: Annotated[float, SearchRange(1e-8, 1e-4, log=True)] = Field(
        1e-6, gt=0, description="The first estimate."
    )
    d_coef: Annotated[float, SearchRange(0.25, 4, log=True)] = Field(
        1.0, gt=0, description="Factor on the estimate: the one to tune, instead of `lr`."
    )
    growth_rate: Annotated[float, Field(gt=1), SearchRange(1.01, 2)] | None = Field(
        None, description="Most that `d` is multiplied by in a step, once it has left `d0`."
    )
    use_bias_correction: bool = Field(False, description="Whether Adam's averages are debiased.")
    safeguard_warmup: bool = Field(
        False, description="Whether `s` leaves out `lr`, so that a warmup cannot inflate `d`."
    )
    shorthand = "then"
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    traits = Trait.USES_LR | Trait.SIZES_STEPS
    slots = {
        "mean": zeros,
        "mean_square": zeros,
        "origin": zeros.positional,
        "s": zeros,
        "r": scalar(shared=True),
        "d": scalar(shared=True).reported,
        "largest_estimate": scalar(shared=True),
    }
    example = {"lr": 1, "chain": ["Prodigy"], "nodes": {"Prodigy": {"d0": 1e-3}}}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        debias = (1 - self.beta2**state.step) ** 0.5 / (1 - self.beta1**state.step)
        rate = state.lr * (debias if self.use_bias_correction else 1)
        return {"rate": rate, "later": float(state.step > 1)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        d = state.d.where(state.d > 0, self.d0)
        size = d * state.rate
        state.origin.mul_(state.later).add_(state.param, alpha=1 - state.later)
        # Every average is kept in units of d0, whose square would come near float32's underflow.
        scaled = update * (d / self.d0)
        self._estimate(scaled, d, size, state)
        state.mean.lerp_(scaled, 1 - self.beta1)
        state.mean_square.mul_(self.beta2).addcmul_(scaled, scaled, value=1 - self.beta2)
        root = state.mean_square.sqrt().add_(self.eps * state.d / self.d0)
        return state.then(state.mean / root) * size

    def _estimate(self, scaled: Tensor, d: Tensor, size: Tensor, state: PointwiseState) -> None:
        decay = self.beta2**0.5 if self.beta3 is None else self.beta3
        state.s.mul_(decay).addcmul_(scaled, d if self.safeguard_warmup else size)
        gain, total = state.sum((state.origin - state.param).mul_(scaled).mul_(size), state.s.abs())
        state.r = decay * state.r + gain
        estimate = torch.where(total > 0, self.d_coef * state.r / total, 0)
        # As with Python's `max`, a NaN is passed over: it shows in the update.
        largest = state.largest_estimate.clamp(min=self.d0).fmax(estimate)
        state.largest_estimate = largest
        if self.growth_rate is not None:
            largest = largest.where(d == self.d0, largest.minimum(d * self.growth_rate))
        state.d = largest
