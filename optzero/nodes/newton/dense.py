"""Newton's method with the whole Hessian."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Bounds,
    Curvature,
    Dense,
    NonNegative,
    Slot,
    Stop,
    Trait,
    WholeVectorState,
    linalg,
    register,
)
from optzero.nodes.newton.system import NewtonSystem


@register
class Newton(NewtonSystem, Dense):
    """Newton's method with the dense Hessian `H`: `(H + reg*I)⁻¹ u`.

    It solves by Cholesky where the matrix is positive definite, and else by eigenvalues. Negative
    ones count by their magnitude, so that the result leads downhill (Nocedal and Wright, 2006,
    section 3.4). The part of `u` in which there is no curvature is left as it is.

    - Nocedal and Wright, 2006: <https://doi.org/10.1007/978-0-387-40065-5>
    """

    reg: NonNegative = Field(0.0, description="Added to the Hessian's diagonal.")
    indefinite: Literal["flip", "keep"] = Field(
        "flip", description="Negative eigenvalues: `keep` heads for saddles and maxima too."
    )
    traits = Trait.HESSIAN | Trait.OFFERS_CURVATURE
    alternative = "NewtonCG"
    solving_fields = ("indefinite",)
    example = {"lr": 1.0, "chain": ["Newton", "StrongWolfe"]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        self.check_fits(shape[0], shape[0])
        return self.slots

    def curvature(self, state: WholeVectorState) -> Curvature:
        self.warn_unused(state)
        return self._formed(self.hessian(state.objective), state)

    def solve(self, hessian: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        curvature = self._formed(hessian, state)
        hessian.products = 0  # Counted as the matrix's columns, however it was formed.
        return self._solved(curvature, target, state)

    def solve_within(
        self, bounds: Bounds, hessian: Curvature, target: Tensor, state: WholeVectorState
    ) -> Tensor:
        def solve(face: Curvature, slope: Tensor) -> Tensor:
            # A variable that is held has an empty row, which must not make the matrix singular.
            empty = (face.matrix == 0).all(0) & (slope == 0)
            return self._solved(Curvature.of(face.matrix + empty.to(slope).diag()), slope, state)

        curvature = self._formed(hessian, state)
        hessian.products = 0
        return bounds.newton_step(curvature, target, solve)

    def _solved(self, curvature: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        solution = linalg.solve_definite(curvature.matrix, target)
        if solution is not None and solution.isfinite().all():
            state.report(Stop.CONVERGED)
            return solution
        model = curvature.quadratic(target)
        if model is None:
            state.report(Stop.NON_FINITE_CURVATURE)
            return target.clone()
        state.report(Stop.NEGATIVE_CURVATURE if (model.values < 0).any() else Stop.SINGULAR)
        return model.newton(flip=self.indefinite == "flip")

    def _formed(self, hessian: Curvature, state: WholeVectorState) -> Curvature:
        matrix = hessian.matrix
        state.hessian_products += len(matrix)
        return Curvature.of(torch.diagonal_scatter(matrix, matrix.diagonal() + self.reg))
