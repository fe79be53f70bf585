"""Adam's older relatives, each equal to the optimizer of that name in `torch.optim`."""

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
    number,
    register,
    zeros,
)
from optzero.nodes.adam.adam import Moments


@register
class NAdam(Moments):
    """Adam whose numerator looks one step ahead: `mu' m / (1 - P mu') + (1 - mu) u / (1 - P)`.

    `mu = beta1 * (1 - 0.96^(t * momentum_decay) / 2)`, `mu'` is its next value, and `P` the product
    of its values so far. Dozat, 2016. Equal to `torch.optim.NAdam`.

    - Dozat, 2016: <https://openreview.net/forum?id=OM0jvwB8jIp57ZJjtNEZ>
    """

    momentum_decay: Annotated[float, SearchRange(1e-4, 0.1, log=True)] = Field(
        4e-3, ge=0, description="How fast the momentum rises from half of `beta1` to all of it."
    )
    slots = {**Moments.slots, "mu_product": number(1.0)}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        mu, next_mu = (
            self.beta1 * (1 - 0.96 ** (step * self.momentum_decay) / 2)
            for step in (state.step, state.step + 1)
        )
        state.mu_product *= mu
        root = (1 - self.beta2**state.step) ** 0.5
        return {
            "of_mean": root * next_mu / (1 - state.mu_product * next_mu),
            "of_update": root * (1 - mu) / (1 - state.mu_product),
            "floor": self.eps * root,
        }

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        self.average(update, state)
        ahead = (state.mean * state.of_mean).add_(update, alpha=state.of_update)
        return ahead.div_(state.mean_square.sqrt().add_(state.floor))


@register
class RAdam(Moments):
    """Adam, scaled down while its mean square rests on few samples: a warmup with no setting.

    Until the effective number of samples passes 5, it gives the debiased mean alone.
    Liu et al., 2020. Equal to `torch.optim.RAdam`.

    - Liu et al., 2020: <https://arxiv.org/abs/1908.03265>
    """

    traits = Trait.NONE  # Its first steps are in proportion to the input.

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        bias1, bias2 = 1 - self.beta1**state.step, 1 - self.beta2**state.step
        limit = 2 / (1 - self.beta2) - 1
        rho = limit - 2 * state.step * self.beta2**state.step / bias2
        if rho <= 5:
            return {"of_root": 0.0, "floor": bias1}
        variance = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        of_root = bias1 / (variance * bias2) ** 0.5
        return {"of_root": of_root, "floor": self.eps * of_root}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        self.average(update, state)
        return state.mean / state.mean_square.sqrt().mul_(state.of_root).add_(state.floor)


@register
class Adamax(Pointwise):
    """The debiased mean of `u`, over `s = max(beta2 * s, abs(u) + eps)`.

    Kingma and Ba, 2015, section 7.1. Equal to `torch.optim.Adamax`.

    - Kingma and Ba, 2015: <https://arxiv.org/abs/1412.6980>
    """

    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="Decay of the largest magnitude.")
    eps: Epsilon = Field(1e-8, description="Added to each magnitude.")
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    traits = Trait.IGNORES_SCALE
    slots = {"mean": zeros.rotated, "largest": zeros.reordered}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"scale": 1 / (1 - self.beta1**state.step)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        state.mean.lerp_(update, 1 - self.beta1)
        state.largest = torch.maximum(state.largest * self.beta2, update.abs().add_(self.eps))
        return (state.mean / state.largest).mul_(state.scale)


@register
class Adadelta(Pointwise):
    """`u * sqrt((d + eps) / (v + eps))`: `v` averages `u²`, and `d` the squares of past results.

    Zeiler, 2012. Equal to `torch.optim.Adadelta`.

    - Zeiler, 2012: <https://arxiv.org/abs/1212.5701>
    """

    rho: Beta = Field(0.9, description="Decay of both averages.")
    eps: Epsilon = Field(1e-6, gt=0, description="Added to both, so it sizes the first steps.")
    words = {"eps": "eps"}
    slots = {"mean_square": zeros.reordered, "result_square": zeros.reordered}
    example = {"lr": 1, "chain": ["Adadelta"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        state.mean_square.mul_(self.rho).addcmul_(update, update, value=1 - self.rho)
        ratio = (state.result_square + self.eps).div_(state.mean_square + self.eps)
        result = ratio.sqrt_().mul_(update)
        state.result_square.mul_(self.rho).addcmul_(result, result, value=1 - self.rho)
        return result
