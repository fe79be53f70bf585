"""Torch's factorisations, which fail on an accelerator only where they would on the CPU.

cuSOLVER and its kin fail more often than LAPACK. They may then raise another class of error, or
return NaNs. The CPU then tries the same matrices, and its result or its `LinAlgError` stands.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor


def eigh(matrices: Tensor, triangle: str = "L") -> Sequence[Tensor]:
    """`torch.linalg.eigh`, tried again on the CPU if an accelerator's solver fails.

    Args:
        matrices: A symmetric matrix, or a stack of them.
        triangle: "L" or "U": the half that is read.

    Returns:
        The eigenvalues, rising, and the eigenvectors.

    Examples:
        >>> linalg.eigh(torch.tensor([[2.0, 1], [1, 2]]))[0]
        tensor([1., 3.])
    """
    return _factors(partial(torch.linalg.eigh, UPLO=triangle), matrices)


def svd(matrices: Tensor) -> Sequence[Tensor]:
    """The thin `torch.linalg.svd`, tried again on the CPU if an accelerator's solver fails.

    Args:
        matrices: A matrix, or a stack of them.

    Returns:
        `U`, `S` and `Vᵀ`.

    Examples:
        >>> linalg.svd(torch.tensor([[3.0, 4]]))[1]
        tensor([5.])
    """
    return _factors(partial(torch.linalg.svd, full_matrices=False), matrices)


def qr(matrices: Tensor) -> Sequence[Tensor]:
    """The thin `Q` and `R` of `torch.linalg.qr`."""
    return _factors(torch.linalg.qr, matrices)


def _factors(factorise: Callable[[Tensor], Sequence[Tensor]], matrices: Tensor) -> Sequence[Tensor]:
    if matrices.is_cpu:
        return factorise(matrices)
    try:
        factors = factorise(matrices)
        if not torch.stack([~factor.isfinite().all() for factor in factors]).any():
            return factors
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        pass
    return [factor.to(matrices.device) for factor in factorise(matrices.cpu())]
