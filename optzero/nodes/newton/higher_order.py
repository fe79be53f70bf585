"""Newton's method applied to its own step."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Curvature,
    Dense,
    Epsilon,
    Function,
    NoGraph,
    SearchRange,
    Slot,
    Stop,
    Trait,
    WholeVectorState,
    label,
    lacks_double_backward,
    linalg,
    number,
    register,
)
from optzero.nodes.newton.system import SolvesOrOffers

_NOISE = 4  # Roundings per row.


@register
class NewtonNewton(SolvesOrOffers, Dense):
    """Newton's method applied to its own step, with derivatives of higher order.

    It solves `H x = g`, then `J x' = x` with `J` the Jacobian of `x(p)`, for `order - 1` solves. It
    seeks a root of Newton's step, and so converges quickly also where the Hessian vanishes at the
    minimum (Schröder, 1870). The right-hand side is the gradient, whatever the update. A singular
    system is solved by least squares. Its curvature is the product of its matrices.

    - Schröder, 1870: <https://doi.org/10.1007/BF01444024>
    """

    reg: Epsilon = Field(1e-6, description="Added to each matrix's diagonal.")
    order: Annotated[int, SearchRange(2, 4)] = Field(
        3, ge=2, description="The highest derivative used. 2 is Newton's method."
    )
    search_negative: bool = Field(
        False,
        description="If the last matrix is symmetric with negative eigenvalues, gives the mean of "
        "`abs(λ)*q` over their pairs, each signed along the right-hand side.",
    )
    vectorize: bool = Field(
        True, description="Forms a matrix in one batched pass, where that fits in max_entries."
    )
    eigval_fn: Function | None = Field(
        None, description="Maps the last matrix's eigenvalues; singular values if not symmetric."
    )
    traits = Trait.HESSIAN | Trait.OFFERS_CURVATURE
    slots = {"hessian_products": number(0)}
    alternative = "NewtonCG"
    solving_fields = ("search_negative", "eigval_fn")
    example = {"lr": 1.0, "chain": [{"NewtonNewton": {"reg": 0.01}}, "Backtracking"]}
    exempt = {
        "vectorize": "It trades memory for speed, and leaves the result as it is.",
        "search_negative": "The last matrix of the suite's problem is not symmetric.",
    }

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        self.check_fits(shape[0], shape[0])
        return self.slots

    def curvature(self, state: WholeVectorState) -> Curvature:
        self.warn_unused(state)
        return Curvature.of(reduce(torch.matmul, self._systems(state)[0]))

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        matrices, target = self._systems(state)
        if all(tensor.isfinite().all() for tensor in (matrices[-1], target)):
            solution, reason = self._last(matrices[-1], target)
            if solution.isfinite().all():
                state.report(reason)
                return solution
        state.report(Stop.NON_FINITE)
        return torch.zeros_like(update)

    def _systems(self, state: WholeVectorState) -> tuple[list[Tensor], Tensor]:
        """Every matrix, and the right-hand side of the last."""
        matrices = []
        try:
            traced = state.objective.traced
            x, shift = traced.gradient, self.reg * torch.ones_like(state.grad).diag()
            with torch.enable_grad():
                for later in reversed(range(self.order - 1)):
                    # A batched pass holds every derivative of its order at once.
                    batched = self.vectorize and len(x) ** (self.order - later) <= self.max_entries
                    matrix = traced.trace.jacobian(x, batched, later > 0) + shift
                    matrices.append(matrix.detach())
                    x = _solved(matrix, x) if later else x
        except RuntimeError as error:
            if not (isinstance(error, NoGraph) or lacks_double_backward(error)):
                raise
            raise NoGraph(
                f"{label(self)} needs exact derivatives of order {self.order}, but {error}. "
                "Use Newton or NewtonCG, which can work from differences of gradients."
            ) from error
        state.hessian_products += len(matrices) * len(x)
        return matrices, x.detach()

    def _last(self, matrix: Tensor, target: Tensor) -> tuple[Tensor, str]:
        tolerance = math.sqrt(torch.finfo(matrix.dtype).eps) * matrix.abs().max()
        symmetric = (matrix - matrix.T).abs().max() <= tolerance
        if not (self.eigval_fn or (symmetric and self.search_negative)):
            return _solved(matrix, target), Stop.CONVERGED
        if symmetric:
            values, left = linalg.eigh(matrix)
            right = left.T
        else:
            left, values, right = linalg.svd(matrix)
        values, along = self.eigval_fn(values) if self.eigval_fn else values, target @ left
        if symmetric and self.search_negative and (values < 0).any():
            signed = values.abs().where(along >= 0, -values.abs())
            return (left * signed)[:, values < 0].mean(dim=1), Stop.NEGATIVE_CURVATURE
        return (along / values).where(values != 0, 0) @ right, Stop.CONVERGED


def _solved(matrix: Tensor, target: Tensor) -> Tensor:
    """By LU, since a matrix that is symmetric here need not have symmetric derivatives."""
    noise = _NOISE * len(matrix) * torch.finfo(matrix.dtype).eps
    factors = torch.linalg.lu_factor_ex(matrix.detach()).LU.abs()
    # A pivot that is noise beside what was subtracted to make it stands for zero, at any scale.
    singular = (factors.diag() <= noise * (factors.tril(-1) * factors.T).sum(1)).any()
    if singular and matrix.isfinite().all():
        return torch.linalg.pinv(matrix, rtol=noise) @ target
    return torch.linalg.solve_ex(matrix, target).result
