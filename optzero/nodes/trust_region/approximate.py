"""Trust regions that follow a path towards Newton's step until it leaves the region."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Curvature,
    Dense,
    SearchRange,
    WholeVectorState,
    linalg,
    register,
)
from optzero.nodes.trust_region.search import (
    Subproblem,
    TrustRegion,
    predicted_decrease,
    steepest,
)


@register
class TrustCG(TrustRegion):
    """A trust region whose subproblem is solved by truncated conjugate gradients.

    It runs conjugate gradients on `B s = u` up to the boundary or negative curvature. Steihaug,
    1983, and Toint, 1981. It only multiplies by the curvature `B`, so it holds a few vectors and no
    matrix. It solves loosely far from a minimum, and more closely as `u` shrinks, which keeps
    convergence superlinear (Nocedal and Wright, 2006, algorithm 7.2).

    - Steihaug, 1983: <https://doi.org/10.1137/0720042>
    - Nocedal and Wright, 2006: <https://doi.org/10.1007/978-0-387-40065-5>
    """

    tol: Annotated[float, SearchRange(1e-8, 0.5, log=True)] = Field(
        0.1, ge=0, lt=1, description="Stops at a residual of `min(tol, sqrt(‖u‖))` times `‖u‖`."
    )
    maxiter: Count = Field(500, description="Most iterations for one trial, each with one product.")
    example = {"lr": 1.0, "chain": ["NewtonCG", "TrustCG"]}

    def subproblem(
        self, curvature: Curvature, gradient: Tensor, state: WholeVectorState
    ) -> Subproblem:
        tol = min(self.tol, math.sqrt(linalg.length(gradient)))

        def solve(radius: float) -> tuple[Tensor, float, float]:
            step, _ = linalg.conjugate_gradients(
                curvature.__matmul__, gradient, tol, self.maxiter, radius=radius
            )
            if not step.any():
                return steepest(gradient)(radius)
            return step, predicted_decrease(curvature, gradient, step), linalg.length(step)

        return solve


@register
class Dogleg(TrustRegion, Dense):
    """A trust region whose subproblem is solved along the dogleg path, for the curvature `B`.

    It goes along `u` to the model's lowest point, then straight towards `B⁻¹ u` (Powell, 1970). It
    forms the matrix only if the curvature has no inverse of its own, and then takes negative
    eigenvalues by their magnitude. The step is never worse for the model than the first leg alone.

    - Powell, 1970: <https://doi.org/10.1016/B978-0-12-597050-1.50006-3>
    """

    alternative = "TrustCG"
    example = {"lr": 1.0, "chain": ["Newton", "Dogleg"]}

    def subproblem(
        self, curvature: Curvature, gradient: Tensor, state: WholeVectorState
    ) -> Subproblem | None:
        if not gradient.any():
            return None
        newton = self._newton(curvature, gradient)
        slope = linalg.length(gradient)
        unit = gradient / slope
        bend = float(unit @ (curvature @ unit))
        if newton is None or not math.isfinite(bend):
            return None

        def solve(radius: float) -> tuple[Tensor, float, float]:
            reach = min(radius, slope / bend) if bend > 0 else radius
            cauchy = unit * reach, reach * (slope - bend * reach / 2), reach
            if linalg.length(newton) <= radius:
                step = newton
            elif reach < radius:
                step = linalg.to_boundary(cauchy[0], newton - cauchy[0], radius)
            else:
                return cauchy
            decrease = predicted_decrease(curvature, gradient, step)
            return (step, decrease, linalg.length(step)) if decrease >= cauchy[1] else cauchy

        return solve

    def _newton(self, curvature: Curvature, gradient: Tensor) -> Tensor | None:
        if curvature.solve:
            return curvature.solve(gradient)
        if not curvature.factor:
            self.check_fits(len(gradient), len(gradient))
        model = curvature.quadratic(gradient)
        return model.newton() if model else None
