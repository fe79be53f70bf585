"""Torch's factorisations, which fail on an accelerator only where they would on the CPU.

cuSOLVER and its kin fail more often than LAPACK. They may then raise another class of error, or
return NaNs. The CPU then tries the same matrices, and its result or its `LinAlgError` stands.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor


def eigh(matrices: Tensor, triangle: str = "L") -> Sequence[Tensor]:
    """The eigenvalues and eigenvectors of `torch.linalg.eigh`."""
    return _factors(partial(torch.linalg.eigh, UPLO=triangle), matrices)


def svd(matrices: Tensor) -> Sequence[Tensor]:
    """The thin `U`, `S` and `Vᵀ` of `torch.linalg.svd`."""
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
