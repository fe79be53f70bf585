"""DoG, whose step size comes from the distance travelled."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Pointwise,
    PointwiseState,
    Positive,
    SearchRange,
    Trait,
    register,
    scalar,
    zeros,
)


@register
class DoG(Pointwise):
    """Distance over gradients (Ivgi et al., 2023): SGD that finds its own step size.

    The step is `u * r / sqrt(Σ ‖u‖²)`, where `r` is the furthest that the parameters have been from
    their start, and the sum is over all steps so far. Leave `lr` at 1.

    - Ivgi et al., 2023: <https://arxiv.org/abs/2302.12022>
    """

    first_distance: Annotated[float, SearchRange(1e-6, 1e-2, log=True)] = Field(
        1e-4, gt=0, description="The first `r`, as a share of `1 + ‖p0‖`."
    )
    eps: Positive = Field(1e-8, description="Added to the sum of squares.")
    words = {"eps": "eps"}
    traits = Trait.SIZES_STEPS
    slots = {
        "origin": zeros.positional,
        "distance": scalar(shared=True),
        "squares": scalar(shared=True),
    }
    example = {"lr": 1, "chain": [{"DoG": {"first_distance": 0.01}}]}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"later": float(state.step > 1)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        origin = state.origin.mul_(state.later).add_(state.param, alpha=1 - state.later)
        moved, start, square = state.sum(
            (state.param - origin).square_(), origin.square(), update.square()
        )
        least = self.first_distance * (1 + start.sqrt())
        state.distance = state.distance.maximum(moved.sqrt()).maximum(least)
        state.squares = state.squares + square
        return update * (state.distance / (state.squares + self.eps).sqrt())
