"""A model of the Hessian, as a search or a solver sees it."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.linalg.quadratic import Quadratic

_PIECE = 2**16
"""Columns of a low-rank model that are masked at once, so that the whole is never copied."""


class Factor(NamedTuple):
    """A least-squares model: its curvature is `FᵀF`, and its gradient is `Fᵀ r`.

    Attributes:
        matrix: `F`.
        residual: `r`.
        gradient: `Fᵀ r`.

    Examples:
        >>> f, r = torch.tensor([[3.0], [4.0]]), torch.ones(2)
        >>> factor = Factor(f, r, f.T @ r)
        >>> Curvature(lambda v: f.T @ (f @ v), factor.gradient, factor=lambda: factor).diagonal()
        tensor([25.])
    """

    matrix: Tensor
    residual: Tensor
    gradient: Tensor


class Curvature:
    """A square operator `B` on vectors, such as a Hessian. `curvature @ v` multiplies by it.

    Args:
        product: Computes `B v`.
        like: A vector of the size, dtype and device that it takes.
        dense: Forms the matrix, where there is a better way than a product per column.
        solve: Applies the inverse, if the model can do that cheaply.
        factor: Gives a square root of `B`, if the model is one of least squares.
        low_rank: Gives `γ`, `W` and `d`, if `B` is `I/γ + Wᵀ diag(1/d) W` for a few rows `W`.

    Examples:
        >>> curvature = Curvature.of(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))
        >>> curvature @ torch.ones(2), curvature.diagonal()
        (tensor([3., 3.]), tensor([2., 2.]))
        >>> curvature.on_face(torch.tensor([True, False])).by_columns().tolist()
        [[2.0, 0.0], [0.0, 0.0]]
        >>> curvature.quadratic(torch.ones(2)).newton()
        tensor([0.3333, 0.3333])
    """

    def __init__(
        self,
        product: Callable[[Tensor], Tensor],
        like: Tensor,
        dense: Callable[[], Tensor] | None = None,
        solve: Callable[[Tensor], Tensor] | None = None,
        factor: Callable[[], Factor] | None = None,
        low_rank: Callable[[], tuple[float, Tensor, Tensor]] | None = None,
    ) -> None:
        self._product = product
        self._like = like
        self._dense = dense
        self.solve = solve
        self.factor = factor
        self._low_rank = low_rank
        self.products = 0

    @classmethod
    def of(cls, matrix: Tensor) -> "Curvature":
        """The curvature that a dense `matrix` stands for."""
        return cls(matrix.mv, matrix.diagonal(), dense=lambda: matrix)

    def __matmul__(self, vector: Tensor) -> Tensor:
        self.products += 1
        return self._product(vector)

    @cached_property
    def matrix(self) -> Tensor:
        """The dense matrix, formed once."""
        return self._dense() if self._dense else self.by_columns()

    def by_columns(self) -> Tensor:
        """The dense matrix, from one product for each column."""
        basis = torch.diag(torch.ones_like(self._like))
        return torch.stack([self @ vector for vector in basis], dim=1)

    def on_face(self, free: Tensor, held: Tensor | None = None) -> "Curvature":
        """The model of the `free` variables, with zeros in the rows and columns of the others.

        The others have taken the step `held`, which changes the residual of a least-squares model.
        """
        if free.all():
            return self
        whole, low_rank = self.factor, self._low_rank

        @cache
        def factor() -> Factor:
            assert whole is not None
            matrix, residual, gradient = whole()
            if held is not None:
                residual, gradient = residual - matrix @ held, gradient - self @ held
            return Factor(matrix * free, residual, gradient.where(free, 0))

        def solve(vector: Tensor) -> Tensor:
            """Applies the inverse of the free block, by Woodbury's formula."""
            assert low_rank is not None
            gamma, rows, divisors = low_rank()
            vector, pieces = (
                vector * free,
                zip(rows.split(_PIECE, 1), free.split(_PIECE), strict=True),
            )
            gram = sum((piece * kept) @ piece.T for piece, kept in pieces)
            middle = divisors.diag() + gamma * gram
            weights, singular = torch.linalg.solve_ex(middle, gamma * (rows @ vector))
            return gamma * (vector if singular else vector - weights @ rows * free)

        return Curvature(
            lambda vector: (self @ vector.where(free, 0)).where(free, 0),
            self._like,
            lambda: self.matrix.where(free & free[:, None], 0),
            solve if low_rank else None,
            factor if whole else None,
        )

    def diagonal(self) -> Tensor:
        """The diagonal of the matrix."""
        return self.factor().matrix.square().sum(0) if self.factor else self.matrix.diagonal()

    def quadratic(self, gradient: Tensor, scale: Tensor | float = 1.0) -> Quadratic | None:
        """The model with this `gradient`, in the variables times `scale`. None if not finite."""
        if self.factor is None:
            matrix = (self.matrix / scale).T / scale
            return Quadratic.of_matrix(matrix, gradient / scale) if _finite(matrix) else None
        factor = self.factor()
        matrix = factor.matrix / scale
        residual = factor.residual if torch.equal(gradient, factor.gradient) else None
        return Quadratic.of_factor(matrix, gradient / scale, residual) if _finite(matrix) else None


def _finite(matrix: Tensor) -> bool:
    return bool(matrix.isfinite().all())
