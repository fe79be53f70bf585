"""Adam and its near relatives."""

from pydantic import Field
from torch import Tensor

from optzero.core.fields import Beta, Epsilon
from optzero.core.kinds import Pointwise
from optzero.core.node import Trait
from optzero.core.registry import register
from optzero.core.slots import zeros
from optzero.core.state import State


@register
class Adam(Pointwise):
    """`m / (sqrt(v) + eps)`, with `m` and `v` the debiased averages of `u` and `u²`.

    Kingma and Ba, 2015. Equal to `torch.optim.Adam`.
    """

    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="Decay of the mean square.")
    eps: Epsilon = Field(1e-8, description="Added to the root.")
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    traits = Trait.IGNORES_SCALE
    slots = {"mean": zeros, "mean_square": zeros}

    def coefficients(self, state: State) -> dict[str, float]:
        root = (1 - self.beta2**state.step) ** 0.5
        return {"scale": root / (1 - self.beta1**state.step), "floor": self.eps * root}

    def apply(self, update: Tensor, state: State) -> Tensor:
        state.mean.lerp_(update, 1 - self.beta1)
        state.mean_square.mul_(self.beta2).addcmul_(update, update, value=1 - self.beta2)
        return (state.mean / state.mean_square.sqrt().add_(state.floor)).mul_(state.scale)
