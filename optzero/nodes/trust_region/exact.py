"""Trust regions that minimise their model exactly, from one decomposition for all trials."""

import torch
from pydantic import Field
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.core.fields import Positive
from optzero.core.kinds import Dense
from optzero.core.registry import register
from optzero.core.slots import zeros
from optzero.core.state import State
from optzero.linalg.krylov import length
from optzero.nodes.trust_region.search import FIRST_RADIUS, Subproblem, TrustRegion


class ExactRegion(TrustRegion, Dense):
    alternative = "TrustCG"

    def check_model(self, curvature: Curvature, size: int) -> None:
        """A model of least squares is decomposed through its factor, which has its own limit."""
        if not curvature.factor:
            self.check_fits(size, size)


@register
class LevenbergMarquardt(ExactRegion):
    """`(B + λD²)⁻¹ u`, with the least `λ ≥ 0` that keeps `‖D s‖` within the radius (Moré, 1978).

    Over GaussNewton this is the method of Levenberg and Marquardt. Over Newton it is the exact
    trust region of Moré and Sorensen, 1983, which leaves saddles even where the gradient is zero.
    """

    radius: Positive | None = Field(None, description=FIRST_RADIUS)
    scale: bool = Field(
        False,
        description="`D²` is the largest `abs(diag(B))` so far, not `I`: units no longer matter.",
    )
    slots = {**TrustRegion.slots, "diagonal": zeros}
    example = {"lr": 1.0, "chain": ["Newton", "LevenbergMarquardt"]}

    def subproblem(self, curvature: Curvature, gradient: Tensor, state: State) -> Subproblem | None:
        self.check_model(curvature, len(gradient))
        if self.scale:
            diagonal = curvature.diagonal().abs().nan_to_num(0, 0)
            state.diagonal = torch.maximum(state.diagonal, diagonal)
        scale = self._scale(state)
        model = curvature.quadratic(gradient, scale)
        if model is None:
            return None

        def solve(radius: float) -> tuple[Tensor, float, float]:
            step, decrease = model.within(radius)
            return step / scale, decrease, length(step)

        return solve

    def measure(self, vector: Tensor, state: State) -> float:
        return length(vector * self._scale(state))

    def _scale(self, state: State) -> Tensor | float:
        return state.diagonal.where(state.diagonal > 0, 1).sqrt() if self.scale else 1.0


@register
class CubicRegularization(ExactRegion):
    """Minimises `-uᵀs + sᵀBs/2 + σ‖s‖³/3`, adapting `σ` (Cartis, Gould and Toint, 2011).

    The weight is `σ = max(‖u‖ / radius², -λ / radius)`, with `λ` the lowest eigenvalue of `B`. So
    whatever the scale of the loss, a step is at most 1.62 times as long as the radius.
    """

    example = {"lr": 1.0, "chain": ["Newton", {"CubicRegularization": {"radius": 100}}]}

    def subproblem(self, curvature: Curvature, gradient: Tensor, state: State) -> Subproblem | None:
        self.check_model(curvature, len(gradient))
        model, slope = curvature.quadratic(gradient), length(gradient)
        if model is None:
            return None

        def solve(radius: float) -> tuple[Tensor, float, float]:
            sigma = max(slope / radius, model.concavity) / radius
            step, decrease = model.cubic(min(max(sigma, 1e-300), 1e300))
            return step, decrease, length(step)

        return solve
