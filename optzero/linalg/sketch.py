"""Low-rank approximations of a symmetric operator, from its products with random vectors."""

from collections.abc import Callable

import torch
from torch import Tensor

from optzero.linalg.factors import eigh, qr, svd


def nystrom(product: Callable[[Tensor], Tensor], probes: Tensor) -> tuple[Tensor, Tensor]:
    """Approximates a symmetric `A` by `Y (ΩᵀY)⁺ Yᵀ`, with `Y = A Ω`.

    Args:
        product: Multiplies by `A`.
        probes: A matrix whose columns `Ω` spans.

    Returns:
        The eigenvalues, falling, and the eigenvectors. Directions in which `A` is not positive are
        left out, and all are if a product is not finite.

    Examples:
        >>> linalg.nystrom(torch.tensor([[4.0, 0], [0, 16]]).mv, torch.eye(2))[0]
        tensor([16.,  4.])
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
    """The preconditioner that brings some eigenvalues down to the smallest of them.

    Args:
        values: The eigenvalues, falling.
        vectors: Their eigenvectors, as columns.

    Returns:
        A function that applies it to a vector.

    Examples:
        >>> linalg.deflation(torch.tensor([4.0, 1]), torch.eye(2))(torch.ones(2))
        tensor([0.2500, 1.0000])
    """
    change = values[-1:] / values - 1
    return lambda vector: vector + vectors @ (change * (vector @ vectors))
