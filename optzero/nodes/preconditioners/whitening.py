"""Fits a Kronecker product of factors `Qᵀ Q` that whitens its input (Li, 2018).

Everything is a stack. A factor is upper triangular, or else one column that holds a diagonal.
"""

import torch
from torch import Tensor

from optzero.authoring import linalg

_PANEL_ROWS = 128


def sandwiched(left: Tensor, matrices: Tensor, right: Tensor) -> Tensor:
    """`left @ matrices @ rightᵀ`."""
    half = left * matrices if _is_diagonal(left) else left.bmm(matrices)
    return half * right.mT if _is_diagonal(right) else half.bmm(right.mT)


def multiplied(matrices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """What `sandwiched` gives for two factors, in about half of the time."""
    for factor in (left, right):
        matrices = (factor * matrices if _is_diagonal(factor) else _product(factor, matrices)).mT
    return matrices


def solved(matrices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left⁻ᵀ @ matrices @ right⁻¹`."""
    for factor in (right, left):
        if _is_diagonal(factor):
            matrices = (matrices / factor.mT).mT
        else:
            matrices = torch.linalg.solve_triangular(factor, matrices, upper=True, left=False).mT
    return matrices


def fitted(factor: Tensor, signal: Tensor, probe: Tensor, rate: float) -> Tensor:
    """One step of the factor towards rows of `signal` and `probe` with equal Gram matrices."""
    tiny = torch.finfo(factor.dtype).tiny
    if _is_diagonal(factor):
        have, want = (rows.square().sum(2, keepdim=True) for rows in (signal, probe))
        bound = (have + want).amax(1, keepdim=True).clamp_(min=tiny)
        return factor - rate * (have - want) / bound * factor
    have, want = (linalg.symmetric_product(rows, rows.mT) for rows in (signal, probe))
    bound = _norm_from_below(have + want).clamp_(min=tiny)
    change = _product(have.sub_(want).triu_().div_(bound), factor, both=True)
    return factor.sub(change, alpha=rate)


def squared(factor: Tensor) -> Tensor:
    """`Qᵀ Q`."""
    return factor.square() if _is_diagonal(factor) else linalg.symmetric_product(factor.mT, factor)


def _product(upper: Tensor, right: Tensor, both: bool = False) -> Tensor:
    """`upper @ right`. A CPU skips the zeros of the first, or of `both`, by panels of rows."""
    size = upper.shape[1]
    if size < 2 * _PANEL_ROWS or not upper.is_cpu:
        return upper.bmm(right)
    product = right.new_zeros(right.shape)
    for start in range(0, size, _PANEL_ROWS):
        rows, first = slice(start, start + _PANEL_ROWS), start if both else 0
        product[:, rows, first:] = upper[:, rows, start:].bmm(right[:, start:, first:])
    return product


def _is_diagonal(factor: Tensor) -> bool:
    return factor.shape[2] == 1


def _norm_from_below(stack: Tensor) -> Tensor:
    """The spectral norm of positive semi-definite matrices, by a short power iteration."""
    start = stack.diagonal(dim1=1, dim2=2).argmax(1)[:, None, None]
    vector = linalg.peak_scaled(stack.bmm(linalg.peak_scaled(stack.take_along_dim(start, 2))))
    length = vector.square().sum(1, keepdim=True).clamp_(min=1)
    return vector.mT.bmm(stack.bmm(vector)) / length
