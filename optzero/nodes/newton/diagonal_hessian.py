"""Adam-like methods that divide by an estimate of the Hessian's diagonal."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Count,
    Epsilon,
    Inner,
    Pointwise,
    PointwiseState,
    SearchRange,
    Static,
    Trait,
    UsesHessian,
    WholeVector,
    WholeVectorState,
    linalg,
    register,
    zeros,
)
from optzero.nodes.newton.estimates import RandomHvp


@register
class AdaHessian(Pointwise):
    """Adam whose mean square is that of the Hessian's diagonal `D`: `m / (v^(power / 2) + eps)`.

    Yao et al., 2021, without their averaging of `D` over each convolution kernel.

    - Yao et al., 2021: <https://arxiv.org/abs/2006.00719>
    """

    diagonal: Inner = Field(
        (RandomHvp.model_validate({"distribution": "rademacher", "zHz": True}),),
        description="The chain that gives `D`. By default, Hutchinson's estimate at every step.",
    )
    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="Decay of the mean square.")
    eps: Epsilon = Field(1e-4, description="Added to the divisor.")
    hessian_power: Annotated[float, SearchRange(0.5, 1), Static()] = Field(
        1.0, gt=0, le=1, description="1 steps as Newton's method does, and near 0 as SGD does."
    )
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    slots = {"mean": zeros, "mean_square": zeros}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        root = (1 - self.beta2**state.step) ** (self.hessian_power / 2)
        return {"scale": root / (1 - self.beta1**state.step), "floor": self.eps * root}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        diagonal = state.diagonal
        state.mean.lerp_(update, 1 - self.beta1)
        state.mean_square.mul_(self.beta2).addcmul_(diagonal, diagonal, value=1 - self.beta2)
        root = state.mean_square.pow(self.hessian_power / 2)
        return (state.mean / root.add_(state.floor)).mul_(state.scale)


@register
class SophiaH(UsesHessian, WholeVector):
    """Sophia: momentum divided by an estimate `D` of the Hessian's diagonal, and clipped.

    It gives `m / max(gamma * D, eps)`, clipped to [-1, 1], so that flat or concave weights step by
    sign. `m` averages `u`. At t = 1, 1 + `update_freq` and so on, `D` averages `z * H z` over
    random `z`. Liu et al., 2024, algorithm 3 with Hutchinson's estimator.

    - Liu et al., 2024: <https://arxiv.org/abs/2305.14342>
    """

    beta1: Beta = Field(0.96, description="Decay of the mean.")
    beta2: Beta = Field(0.99, description="Decay of the diagonal, at each estimate.")
    gamma: Annotated[float, SearchRange(1e-3, 100, log=True)] = Field(
        0.01, gt=0, description="Factor on the diagonal. Raise it to clip fewer entries."
    )
    eps: Epsilon = Field(1e-12, gt=0, description="Floor on the divisor.")
    update_freq: Count = Field(10, description="Steps from one estimate to the next.")
    n_samples: Count = Field(1, description="Hessian products in each estimate.")
    distribution: Literal["normal", "rademacher"] = Field("normal", description="Of `z`.")
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    traits = Trait.HESSIAN | Trait.RANDOM | Trait.CLIPS
    slots = {"mean": zeros, "diagonal": zeros}
    example = {"lr": 0.01, "chain": ["SophiaH"], "nodes": {"SophiaH": {"gamma": 10.0}}}

    def has(self, trait: Trait) -> bool:
        # Between estimates, keeping the graph would cost more than evaluating again for each.
        return super().has(trait) and not (trait is Trait.HESSIAN and self.update_freq > 1)

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        state.mean.lerp_(update, 1 - self.beta1)
        if (state.step - 1) % self.update_freq == 0:
            hessian, gain = self.hessian(state.objective), (1 - self.beta2) / self.n_samples
            total = torch.mul(state.diagonal, self.beta2, out=linalg.empty_like(update))
            for _ in range(self.n_samples):
                probe = state.sample(self.distribution, update)
                total.addcmul_(probe, hessian @ probe, value=gain)
            state.diagonal = total

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        out, zero = linalg.empty_like(update), update.new_zeros(())
        divisor = torch.clamp(state.diagonal, min=self.eps / self.gamma, out=out)
        return torch.addcdiv(zero, state.mean, divisor, value=1 / self.gamma, out=out).clamp_(-1, 1)
