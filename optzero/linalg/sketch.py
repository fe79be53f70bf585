"""Low-rank approximations of a symmetric operator, from its products with random vectors."""

from collections.abc import Callable

import torch
from torch import Tensor

from optzero.linalg.factors import eigh, qr, svd


def nystrom(product: Callable[[Tensor], Tensor], probes: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, falling, and eigenvectors of `Y (ΩᵀY)⁺ Yᵀ`, with `Y = A Ω`.

    `Ω` spans the columns of `probes`. Directions in which `A` is not positive are left out, and
    all are if a product is not finite.
    """
    basis = qr(probes)[0]
    images = torch.stack([product(column) for column in basis.T], dim=1)
    if not images.isfinite().all():
        return images.new_zeros(0), images[:, :0]
    values, vectors = eigh(basis.T @ images)
    kept = values > values.abs().max() * len(values) * torch.finfo(values.dtype).eps
    root = images @ vectors[:, kept] / values[kept].sqrt()
    left, singular, _ = svd(root)
    return singular.square(), left


def deflation(values: Tensor, vectors: Tensor) -> Callable[[Tensor], Tensor]:
    """The preconditioner that brings these eigenvalues down to the smallest of them."""
    change = values[-1:] / values - 1
    return lambda vector: vector + vectors @ (change * (vector @ vectors))
