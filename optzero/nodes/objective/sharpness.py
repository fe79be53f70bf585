"""Sharpness-aware minimisation: descend on the worst loss nearby."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Epsilon,
    Objective,
    Pointwise,
    PointwiseState,
    Reshaping,
    SearchRange,
    Trait,
    WholeVectorState,
    linalg,
    register,
    zeros,
)


@register
class SAM(Reshaping):
    """Sharpness-aware minimisation: descends on the worst loss within the distance `rho`.

    Later nodes get the gradient at `p + rho * g / ‖g‖`, which costs a second evaluation. Foret et
    al., 2021.

    - Foret et al., 2021: <https://arxiv.org/abs/2010.01412>
    """

    rho: Annotated[float, SearchRange(0.01, 0.5, log=True)] = Field(
        0.05, ge=0, description="Radius of the neighbourhood."
    )
    eps: Epsilon = Field(1e-12, gt=0, description="Floor on the norm.")
    shorthand = "rho"
    traits = Trait.PROBES | Trait.SUMS
    example = {"lr": 0.01, "chain": ["SAM", "Adam"]}

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        return objective.with_gradient(lambda at: at.moved(self._uphill(at, state)).gradient)

    def _uphill(self, at: Objective, state: WholeVectorState) -> Tensor:
        """The step to the worst point nearby. Like every step, it is subtracted."""
        return self._on_sphere(at.gradient, state)

    def _on_sphere(self, vector: Tensor, state: WholeVectorState) -> Tensor:
        factor = -self.rho / state.norm(vector).clamp(min=self.eps)
        return torch.mul(vector, factor, out=linalg.empty_like(vector))


@register
class ASAM(SAM):
    """SAM whose neighbourhood scales with each weight: `p + rho * T² g / ‖T g‖`.

    `T = abs(p) + eta`, for biases too. Kwon et al., 2021.

    - Kwon et al., 2021: <https://arxiv.org/abs/2102.11600>
    """

    rho: Annotated[float, SearchRange(0.1, 2, log=True)] = Field(
        0.5, ge=0, description="Radius of the neighbourhood, relative to the weights."
    )
    eta: Annotated[float, SearchRange(1e-3, 0.1, log=True)] = Field(
        0.01, ge=0, description="Added to each magnitude, so that a weight at 0 is perturbed too."
    )
    example = {"lr": 0.01, "chain": ["ASAM", "Adam"]}

    def _uphill(self, at: Objective, state: WholeVectorState) -> Tensor:
        scale = at.point.abs() + self.eta
        return scale * self._on_sphere(scale * at.gradient, state)


@register
class MomentumSAM(Pointwise):
    """Sharpness-aware minimisation along the update, with one gradient for each step.

    It steps by `lr * u`, and has the next gradient taken a further `rho * u / ‖u‖` along. After a
    momentum this is Momentum-SAM (Becker et al., 2024), which unlike SAM needs no second
    evaluation. `opt.eval()` takes the displacement off the parameters.
    """

    rho: Annotated[float, SearchRange(0.01, 3, log=True)] = Field(
        0.3, ge=0, description="Length of the displacement."
    )
    tensorwise: bool = Field(False, description="Whether each tensor is displaced by that length.")
    shorthand = "rho"
    traits = Trait.USES_LR | Trait.MODES
    slots = {"displacement": zeros.rotated}
    example = {"lr": 0.01, "chain": ["HeavyBall", {"MomentumSAM": 0.01}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        norm = state.norm(update, tensorwise=self.tensorwise)
        displacement = update * torch.where(norm == 0, 0, -self.rho / norm)
        step: Tensor = (update * state.lr).add_(state.displacement).sub_(displacement)
        state.displacement = displacement
        return step

    def to_evaluation(self, state: PointwiseState) -> Tensor:
        return state.displacement
