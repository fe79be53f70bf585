"""A model of the Hessian, as a search or a solver sees it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor


class Curvature:
    """A square operator `B` on vectors like `like`. `curvature @ v` multiplies by it.

    `dense` forms the matrix, where there is a better way than a product per column. `solve`
    applies the inverse, and is None unless the model can do that cheaply.
    """

    def __init__(
        self,
        product: Callable[[Tensor], Tensor],
        like: Tensor,
        dense: Callable[[], Tensor] | None = None,
        solve: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._product = product
        self._like = like
        self._dense = dense
        self.solve = solve
        self.products = 0

    @classmethod
    def of(cls, matrix: Tensor) -> "Curvature":
        return cls(matrix.mv, matrix.diagonal(), dense=lambda: matrix)

    def __matmul__(self, vector: Tensor) -> Tensor:
        self.products += 1
        return self._product(vector)

    @cached_property
    def matrix(self) -> Tensor:
        return self._dense() if self._dense else self.by_columns()

    def by_columns(self) -> Tensor:
        basis = torch.diag(torch.ones_like(self._like))
        return torch.stack([self @ vector for vector in basis], dim=1)
