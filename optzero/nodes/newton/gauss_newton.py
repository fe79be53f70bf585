"""The curvature of a sum of squares, from first derivatives alone."""

import math
from functools import cache

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Curvature,
    Dense,
    Factor,
    NonNegative,
    Stop,
    Trait,
    WholeVector,
    WholeVectorState,
    register,
)


@register
class GaussNewton(WholeVector, Dense):
    """The Gauss-Newton method for sums of squares.

    It gives `(JᵀJ + reg*I)⁺ u / 2`, for a closure that returns residuals `r` with Jacobian `J`. The
    loss is `sum(r**2)`, so for the gradient this is the shortest `x` that minimises `‖J x - r‖`
    (Nocedal and Wright, 2006, section 10.3). It comes from the singular values of `J`, never from
    `JᵀJ`. Ahead of TrustCG not even `J` is formed.

    - Nocedal and Wright, 2006: <https://doi.org/10.1007/978-0-387-40065-5>
    """

    reg: NonNegative = Field(0.0, description="A fixed damping, added to the diagonal of `JᵀJ`.")
    traits = Trait.LOSS | Trait.OFFERS_CURVATURE | Trait.RESIDUALS
    honours = "separable"
    alternative = "the chain [GaussNewton, TrustCG]"
    example = {"lr": 1.0, "chain": ["GaussNewton", "StrongWolfe"]}

    def curvature(self, state: WholeVectorState) -> Curvature:
        residual, gradient = state.objective.residual, state.grad
        bounds = state.objective.bounds
        if bounds is not None and bounds.l1_slope is not None:  # It is no part of `Jᵀr`.
            gradient = gradient - bounds.l1_slope
        size, gram = len(gradient), cache(residual.gram)

        @cache
        def factor() -> Factor:
            self.check_fits(len(residual.values) + size * bool(self.reg), size)
            matrix, values = residual.jacobian(), residual.values
            if self.reg:
                damping = torch.full_like(gradient, math.sqrt(self.reg)).diag()
                matrix = torch.cat([matrix, damping])
                values = torch.cat([values, torch.zeros_like(gradient)])
            return Factor(math.sqrt(2) * matrix, math.sqrt(2) * values, gradient)

        def product(vector: Tensor) -> Tensor:
            multiply = None if factor.cache_info().currsize else gram()
            if multiply is None:
                return factor().matrix @ vector @ factor().matrix
            return 2 * multiply(vector).add(vector, alpha=self.reg)

        return Curvature(product, gradient, factor=factor)

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        curvature, bounds = self.curvature(state), state.objective.bounds
        model = curvature.quadratic(update) if update.isfinite().all() else None
        if model is None:
            state.report(Stop.NON_FINITE)
            return torch.zeros_like(update)
        state.report(
            Stop.CONVERGED if model.values.count_nonzero() == len(update) else Stop.SINGULAR
        )
        return model.newton() if bounds is None else bounds.newton_step(curvature, update)
