"""A quadratic model in the basis of its eigenvectors, where its best steps are easily found."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from optzero.linalg.factors import eigh, svd
from optzero.linalg.krylov import length

_NOISE = 10
"""A sum is taken for zero below this many machine epsilons of its terms' magnitudes."""


@dataclass(frozen=True)
class Quadratic:
    """The decrease `gᵀs - sᵀBs / 2`, where `B = V diag(values) Vᵀ` and `g = V slopes`.

    `V` is `vectors`, which may leave out directions in which both `B` and `g` vanish. Variables
    are sorted by scale before a decomposition, and rounding noise is judged direction by
    direction, so that badly scaled variables keep their small eigenvalues.

    Examples:
        >>> model = linalg.Quadratic.of_matrix(torch.tensor([[2.0]]), torch.tensor([8.0]))
        >>> model.newton(), model.within(radius=1)
        (tensor([4.]), (tensor([1.]), 7.0))
        >>> model.cubic(sigma=1)[0]
        tensor([2.])
        >>> linalg.Quadratic.of_factor(torch.tensor([[2.0]]), torch.tensor([8.0])).newton()
        tensor([2.])
    """

    values: Tensor
    vectors: Tensor
    slopes: Tensor

    @classmethod
    def of_matrix(cls, matrix: Tensor, gradient: Tensor) -> "Quadratic":
        """The model whose `B` is the symmetric part of `matrix`, and whose `g` is `gradient`."""
        matrix = matrix / 2 + matrix.T / 2
        order = _by_size(matrix.abs().amax(0))
        live = matrix[order][:, order]
        values, vectors = eigh(live)
        terms = (vectors.abs() * (live.abs() @ vectors.abs())).sum(0)
        kept = values.abs() > _noise(terms)
        return cls._projecting(values[kept], _placed(vectors[:, kept], order, gradient), gradient)

    @classmethod
    def of_factor(
        cls, factor: Tensor, gradient: Tensor, residual: Tensor | None = None
    ) -> "Quadratic":
        """The model whose `B` is `FᵀF` for this `factor`. Forming that would lose half the digits.

        If `gradient` is `Fᵀ` times `residual`, saying so spares the slopes the same loss.
        """
        norms = factor.abs().amax(0)
        order = _by_size(norms)
        live = factor[:, order]
        left, singular, right = svd(live)
        kept = singular > _noise(right.abs() @ live.norm(dim=0))
        singular, vectors = singular[kept].cpu().double(), _placed(right[kept].T, order, gradient)
        if residual is None:
            return cls._projecting(singular.square(), vectors, gradient)
        slopes = singular * (residual @ left[:, kept]).cpu()
        return cls(singular.square(), vectors, slopes)

    @classmethod
    def _projecting(cls, values: Tensor, vectors: Tensor, gradient: Tensor) -> "Quadratic":
        """What `vectors` miss of the gradient becomes one more of them, with no curvature."""
        slopes = gradient @ vectors
        rest = gradient - vectors @ slopes
        rest = rest - vectors @ (rest @ vectors)
        size = length(rest)
        if len(values) < len(gradient) and size > 0:
            unit = rest / size
            if size > torch.finfo(rest.dtype).eps ** 0.5 * float(unit.abs() @ gradient.abs()):
                values = torch.cat([values, values.new_zeros(1)])
                vectors = torch.cat([vectors, unit[:, None]], dim=1)
                slopes = torch.cat([slopes, slopes.new_full((1,), size)])
        return cls(values.double().cpu(), vectors, slopes.double().cpu())

    @property
    def concavity(self) -> float:
        """The magnitude of the lowest eigenvalue, if that is negative, and else 0."""
        return abs(float(self.values.min().clamp(max=0))) if len(self.values) else 0.0

    def newton(self, flip: bool = True) -> Tensor:
        """`B⁻¹ g`, with `flip` by the eigenvalues' magnitudes. Where `B` is flat, `g` itself."""
        values = self.values.abs() if flip else self.values
        return self._step(self.slopes / values.where(values != 0, 1))[0]

    def within(self, radius: float) -> tuple[Tensor, float]:
        """The best step no longer than `radius`, and its decrease (Moré and Sorensen, 1983)."""
        return self._shifted(
            lambda shift: (radius, 0.0), lambda gaps, floor: self.slopes.abs() / radius - gaps
        )

    def cubic(self, sigma: float) -> tuple[Tensor, float]:
        """The best step less a cost of `sigma` times `‖s‖³ / 3`, and its decrease less that."""

        def bounds(gaps: Tensor, floor: float) -> Tensor:
            pull = sigma * self.slopes.abs()
            root = torch.hypot(gaps - floor, 2 * pull.sqrt())
            return 2 * (pull - gaps * floor) / (gaps + floor + root)

        step, decrease = self._shifted(lambda shift: (shift / sigma, 1 / sigma), bounds)
        size = length(step)
        return step, decrease - sigma * size * size * size / 3

    def _shifted(
        self,
        reach: Callable[[float], tuple[float, float]],
        bounds: Callable[[Tensor, float], Tensor],
    ) -> tuple[Tensor, float]:
        """`(B + λI)⁻¹ g` for the least `λ ≥ floor` at which it is no longer than `reach(λ)`.

        `floor` makes `B` semidefinite. `reach` gives its derivative too, and `bounds` the
        `λ - floor` that each direction would need by itself. From there Newton's method rises
        to the root of `1/‖s‖ - 1/reach`, which is concave.
        """
        floor = self.concavity
        gaps, moving = self.values + floor, self.slopes != 0
        excess = float(bounds(gaps, floor)[moving].max().clamp(min=0)) if moving.any() else 0.0
        for _ in range(100):
            shifted = (gaps + excess).where(moving, 1)
            coordinates = self.slopes / shifted
            size, (wanted, rate) = length(coordinates), reach(floor + excess)
            if not 0 < wanted * (1 + 1e-12) < size < math.inf:
                break
            slope = float(((coordinates / size).square() / shifted).sum())
            excess += (size / wanted - 1) / (slope + rate * size / wanted / wanted)
        if floor > 0 and excess == 0 and size < wanted:
            # The hard case: the gradient has no part along the most negative curvature.
            coordinates[self.values.argmin()] = wanted * math.sqrt(1 - (size / wanted) ** 2)
        return self._step(coordinates)

    def _step(self, coordinates: Tensor) -> tuple[Tensor, float]:
        decrease = coordinates @ (self.slopes - self.values * coordinates / 2)
        return self.vectors @ coordinates.to(self.vectors), float(decrease)


def solve_definite(matrix: Tensor, target: Tensor) -> Tensor | None:
    """Solves a linear system by Cholesky.

    Args:
        matrix: Symmetric.
        target: The right-hand side.

    Returns:
        The solution, or None unless the matrix is positive beyond rounding.

    Examples:
        >>> linalg.solve_definite(4 * torch.eye(2), torch.ones(2))
        tensor([0.2500, 0.2500])
    """
    lower, failed = torch.linalg.cholesky_ex(matrix)
    if failed or (lower.diagonal().square() <= len(matrix) * _noise(matrix.diagonal())).any():
        return None
    return torch.cholesky_solve(target[:, None], lower)[:, 0]


def _noise(magnitudes: Tensor) -> Tensor:
    return _NOISE * torch.finfo(magnitudes.dtype).eps * magnitudes


def _by_size(sizes: Tensor) -> Tensor:
    """The indices of the entries that are not zero, largest first."""
    return sizes.argsort(descending=True, stable=True)[: int(sizes.count_nonzero())]


def _placed(rows: Tensor, order: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(len(like), rows.shape[1]).index_copy_(0, order, rows)
