"""Trust regions that minimise their model exactly, from one decomposition for all trials."""

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Curvature, Dense, Positive, WholeVectorState, linalg, register, zeros
from optzero.nodes.trust_region.search import FIRST_RADIUS, Subproblem, TrustRegion


class ExactRegion(TrustRegion, Dense):
    alternative = "TrustCG"

    def check_model(self, curvature: Curvature, size: int) -> None:
        """A model of least squares is decomposed through its factor, which has its own limit."""
        if not curvature.factor:
            self.check_fits(size, size)


@register
class LevenbergMarquardt(ExactRegion):
    """A trust region whose subproblem is solved exactly, by damping the curvature `B`.

    The step `s` is `(B + λD²)⁻¹ u`, with the least `λ ≥ 0` that keeps `‖D s‖` within the radius
    (Moré, 1978). Over GaussNewton this is the method of Levenberg and Marquardt. Over Newton it is
    the exact trust region of Moré and Sorensen, 1983, which leaves saddles even where the gradient
    is zero.

    - Moré, 1978: <https://doi.org/10.1007/BFb0067700>
    - Moré and Sorensen, 1983: <https://doi.org/10.1137/0904038>
    - Levenberg, 1944: <https://doi.org/10.1090/qam/10666>
    - Marquardt, 1963: <https://doi.org/10.1137/0111030>
    """

    radius: Positive | None = Field(None, description=FIRST_RADIUS)
    scale: bool = Field(
        False,
        description="`D²` is the largest `abs(diag(B))` so far, not `I`: units no longer matter.",
    )
    slots = {**TrustRegion.slots, "diagonal": zeros}
    example = {"lr": 1.0, "chain": ["Newton", "LevenbergMarquardt"]}

    def subproblem(
        self, curvature: Curvature, gradient: Tensor, state: WholeVectorState
    ) -> Subproblem | None:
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
            return step / scale, decrease, linalg.length(step)

        return solve

    def measure(self, vector: Tensor, state: WholeVectorState) -> float:
        return linalg.length(vector * self._scale(state))

    def _scale(self, state: WholeVectorState) -> Tensor | float:
        return state.diagonal.where(state.diagonal > 0, 1).sqrt() if self.scale else 1.0


@register
class CubicRegularization(ExactRegion):
    """Adaptive cubic regularisation of the model whose curvature is `B`.

    It minimises `-uᵀs + sᵀBs/2 + σ‖s‖³/3`, adapting `σ` (Cartis, Gould and Toint, 2011). The weight
    is `σ = max(‖u‖ / radius², -λ / radius)`, with `λ` the lowest eigenvalue of `B`. So whatever the
    scale of the loss, a step is at most 1.62 times as long as the radius.

    - Cartis, Gould and Toint, 2011: <https://doi.org/10.1007/s10107-009-0286-5>
    """

    example = {"lr": 1.0, "chain": ["Newton", {"CubicRegularization": {"radius": 100}}]}

    def subproblem(
        self, curvature: Curvature, gradient: Tensor, state: WholeVectorState
    ) -> Subproblem | None:
        self.check_model(curvature, len(gradient))
        model, slope = curvature.quadratic(gradient), linalg.length(gradient)
        if model is None:
            return None

        def solve(radius: float) -> tuple[Tensor, float, float]:
            sigma = max(slope / radius, model.concavity) / radius
            step, decrease = model.cubic(min(max(sigma, 1e-300), 1e300))
            return step, decrease, linalg.length(step)

        return solve
