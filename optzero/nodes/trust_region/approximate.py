"""Trust regions that follow a path towards Newton's step until it leaves the region."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.core.fields import Count, SearchRange
from optzero.core.kinds import Dense
from optzero.core.registry import register
from optzero.core.state import State
from optzero.linalg.krylov import conjugate_gradients, length, to_boundary
from optzero.nodes.trust_region.search import (
    Subproblem,
    TrustRegion,
    predicted_decrease,
    steepest,
)


@register
class TrustCG(TrustRegion):
    """Runs conjugate gradients on `B s = u` up to the boundary or negative curvature.

    Steihaug, 1983, and Toint, 1981. It only multiplies by the curvature `B`, so it holds a few
    vectors and no matrix. It solves loosely far from a minimum, and more closely as `u` shrinks,
    which keeps convergence superlinear (Nocedal and Wright, 2006, algorithm 7.2).
    """

    tol: Annotated[float, SearchRange(1e-8, 0.5, log=True)] = Field(
        0.1, ge=0, lt=1, description="Stops at a residual of `min(tol, sqrt(‖u‖))` times `‖u‖`."
    )
    maxiter: Count = Field(500, description="Most iterations for one trial, each with one product.")
    example = {"lr": 1.0, "chain": ["NewtonCG", "TrustCG"]}

    def subproblem(self, curvature: Curvature, gradient: Tensor, state: State) -> Subproblem:
        tol = min(self.tol, math.sqrt(length(gradient)))

        def solve(radius: float) -> tuple[Tensor, float, float]:
            step, _ = conjugate_gradients(
                curvature.__matmul__, gradient, tol, self.maxiter, radius=radius
            )
            if not step.any():
                return steepest(gradient)(radius)
            return step, predicted_decrease(curvature, gradient, step), length(step)

        return solve


@register
class Dogleg(TrustRegion, Dense):
    """Goes along `u` to the model's lowest point, then straight towards `B⁻¹ u` (Powell, 1970).

    It forms the matrix only if the curvature has no inverse of its own, and then takes negative
    eigenvalues by their magnitude. The step is never worse for the model than the first leg alone.
    """

    alternative = "TrustCG"
    example = {"lr": 1.0, "chain": ["Newton", "Dogleg"]}

    def subproblem(self, curvature: Curvature, gradient: Tensor, state: State) -> Subproblem | None:
        if not gradient.any():
            return None
        newton = self._newton(curvature, gradient)
        slope = length(gradient)
        unit = gradient / slope
        bend = float(unit @ (curvature @ unit))
        if newton is None or not math.isfinite(bend):
            return None

        def solve(radius: float) -> tuple[Tensor, float, float]:
            reach = min(radius, slope / bend) if bend > 0 else radius
            cauchy = unit * reach, reach * (slope - bend * reach / 2), reach
            if length(newton) <= radius:
                step = newton
            elif reach < radius:
                step = to_boundary(cauchy[0], newton - cauchy[0], radius)
            else:
                return cauchy
            decrease = predicted_decrease(curvature, gradient, step)
            return (step, decrease, length(step)) if decrease >= cauchy[1] else cauchy

        return solve

    def _newton(self, curvature: Curvature, gradient: Tensor) -> Tensor | None:
        if curvature.solve:
            return curvature.solve(gradient)
        if not curvature.factor:
            self.check_fits(len(gradient), len(gradient))
        model = curvature.quadratic(gradient)
        return model.newton() if model else None
