"""Adam and its near relatives."""

from collections.abc import Mapping

from pydantic import Field
from torch import Tensor

from optzero.authoring import Beta, Epsilon, Pointwise, PointwiseState, Slot, Trait, register, zeros


class Moments(Pointwise):
    """The base of Adam and its relatives, which keep moving averages of `u` and of `u²`."""

    beta1: Beta = Field(0.9, description="Decay of the mean.")
    beta2: Beta = Field(0.999, description="Decay of the mean square.")
    eps: Epsilon = Field(1e-8, description="Added to the root.")
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    traits = Trait.IGNORES_SCALE
    slots = {"mean": zeros.rotated, "mean_square": zeros.reordered}

    def average(self, update: Tensor, state: PointwiseState) -> None:
        """Adds an input to both averages."""
        state.mean.lerp_(update, 1 - self.beta1)
        state.mean_square.mul_(self.beta2).addcmul_(update, update, value=1 - self.beta2)


@register
class Adam(Moments):
    """`m / (sqrt(v) + eps)`, with `m` and `v` the debiased averages of `u` and `u²`.

    Kingma and Ba, 2015; `amsgrad` is from Reddi et al., 2018. Equal to `torch.optim.Adam`.

    - Kingma and Ba, 2015: <https://arxiv.org/abs/1412.6980>
    - Reddi et al., 2018: <https://arxiv.org/abs/1904.09237>
    """

    amsgrad: bool = Field(False, description="Whether to use the largest mean square so far.")
    debias_eps: bool = Field(
        False, description="Whether `eps` is added before debiasing, as in torch's SparseAdam."
    )

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {**self.slots, "peak": zeros.reordered} if self.amsgrad else self.slots

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        root = (1 - self.beta2**state.step) ** 0.5
        floor = self.eps if self.debias_eps else self.eps * root
        return {"scale": root / (1 - self.beta1**state.step), "floor": floor}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        self.average(update, state)
        square = state.peak.clamp_(min=state.mean_square) if self.amsgrad else state.mean_square
        return (state.mean / square.sqrt().add_(state.floor)).mul_(state.scale)


@register
class RMSprop(Pointwise):
    """`u / (sqrt(v) + eps)`, with `v` the moving average of `u²` (Tieleman and Hinton, 2012).

    Equal to `torch.optim.RMSprop`, whose `momentum` is a `HeavyBall` after this node.

    - Tieleman and Hinton, 2012:
      <https://www.cs.toronto.edu/~tijmen/csc321/slides/lecture_slides_lec6.pdf>
    - Graves, 2013: <https://arxiv.org/abs/1308.0850>
    """

    beta: Beta = Field(0.99, description="Decay of the averages, which torch calls `alpha`.")
    eps: Epsilon = Field(1e-8, description="Added to the root.")
    centered: bool = Field(False, description="Whether `v` is the variance (Graves, 2013).")
    words = {"eps": "eps"}
    traits = Trait.IGNORES_SCALE
    slots = {"mean_square": zeros.reordered}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {**self.slots, "mean": zeros.rotated} if self.centered else self.slots

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        square = state.mean_square.mul_(self.beta).addcmul_(update, update, value=1 - self.beta)
        if self.centered:
            mean = state.mean.lerp_(update, 1 - self.beta)
            square = square.addcmul(mean, mean, value=-1).clamp_(min=0)  # Rounding can go below.
        return update / square.sqrt().add_(self.eps)
