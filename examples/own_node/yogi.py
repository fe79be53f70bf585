"""A node of one's own: its fields are its schema, its slots its state, and `apply` its maths."""

from torch import Tensor

from optzero.authoring import (
    Beta,
    Epsilon,
    Field,
    Pointwise,
    PointwiseState,
    full,
    register,
    zeros,
)


@register
class Yogi(Pointwise):
    """Adam whose second moment changes additively (Zaheer et al., 2018), debiased as Adam is."""

    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="One less the rate at which the second moment moves.")
    eps: Epsilon = Field(1e-3, description="Added to the root.")
    slots = {"mean": zeros, "second": full(1e-6)}
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"bias1": 1 - self.beta1**state.step, "bias2": 1 - self.beta2**state.step}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        square = update.square()
        state.mean.lerp_(update, 1 - self.beta1)
        state.second += (1 - self.beta2) * (square - state.second).sign() * square
        return state.mean / state.bias1 / ((state.second / state.bias2).sqrt() + self.eps)
