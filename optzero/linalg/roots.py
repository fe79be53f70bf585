"""Factorisations of stacks of matrices. None raises: a matrix that fails gives NaNs."""

from collections.abc import Callable

import torch
from torch import Tensor


def guarded(
    function: Callable[[Tensor], Tensor], stack: Tensor, shape: tuple[int, ...] = ()
) -> Tensor:
    """`function(stack)`, with failures retried one by one in float64.

    `shape` is that of one matrix of the result, if it differs from the input's.
    """

    def attempt(matrices: Tensor) -> Tensor:
        try:
            if finite(matrices).all():
                return function(matrices)
        except torch.linalg.LinAlgError:
            pass
        return matrices.new_full((len(matrices), *(shape or matrices.shape[1:])), torch.nan)

    result = attempt(stack)
    for index in (~finite(result)).nonzero().flatten().tolist():
        # On the host, since some devices have no float64.
        result[index] = attempt(stack[index, None].cpu().double())[0].to(result)
    return result


def finite(stack: Tensor) -> Tensor:
    """For each matrix, whether all of its entries are finite."""
    return (stack * 0).sum((1, 2)) == 0  # Several times faster than `isfinite` and `all`.


def peak_scaled(stack: Tensor) -> Tensor:
    """Each matrix over its largest magnitude, so that sums of squares stay in range."""
    peak = stack.abs().amax((1, 2), keepdim=True)
    return stack / peak.clamp_(min=torch.finfo(stack.dtype).tiny)


def inverse_root(stack: Tensor, root: float, pseudo: bool = False) -> Tensor:
    """Positive semi-definite matrices to the power `-1/root`.

    Eigenvalues that are lost in the rounding of the largest are raised to that level, or with
    `pseudo` left out. A zero matrix, which says nothing of any direction, gives the identity.
    """

    def power(matrices: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(matrices)
        largest, limits = values[:, -1:], torch.finfo(stack.dtype)
        noise = largest * limits.eps
        scales = values.maximum(noise).pow(-0.5 / root)
        if pseudo:
            scales = scales.where(values > noise * max(values.shape[1], 8), 0)
        half = vectors * scales.where(noise > limits.tiny, 1)[:, None]
        return half.bmm(half.mT)

    return guarded(power, stack)


def eigenbasis(stack: Tensor) -> Tensor:
    """The eigenvectors of symmetric matrices, as columns, that of the largest eigenvalue first."""
    return guarded(lambda matrices: torch.linalg.eigh(matrices)[1].flip(2), stack)


def orthonormalized(stack: Tensor) -> Tensor:
    """The Q of each square matrix's QR decomposition."""
    return guarded(lambda matrices: torch.linalg.qr(matrices)[0], stack)


def leading_subspace(stack: Tensor, rank: int, left: bool) -> Tensor:
    """The first `rank` left or right singular vectors of each matrix, as rows."""

    def vectors(matrices: Tensor) -> Tensor:
        of_left, _, of_right = torch.linalg.svd(matrices, full_matrices=False)
        found: Tensor = of_left.mT if left else of_right
        return found[:, :rank]

    return guarded(vectors, stack, (rank, stack.shape[1 if left else 2]))
