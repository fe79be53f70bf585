"""Measures how far a matrix has outgrown an inverse root that was taken of it earlier."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from optzero.linalg.roots import peak_scaled
from optzero.linalg.symmetric import mirror_

_PROBES = 16


def growth(total: Tensor, power: Tensor, root: float, columns: Tensor) -> Tensor:
    """How many times larger each matrix now is than when an inverse root of it was taken.

    Args:
        total: The matrices now, `A`, as `add_gram_` leaves them.
        power: The matrices then, `B`, to the power `-1/root`.
        root: That root.
        columns: Directions to measure along. Many are first mixed into a few, in a fixed way, so
            this costs far less than a product of two matrices.

    Returns:
        The Rayleigh quotient of each `B^(-1/2) A B^(-1/2)` along the columns.

    Examples:
        >>> one = torch.ones(1, 1, 1)
        >>> linalg.growth(12 * one, linalg.inverse_root(4 * one, 2), 2, one).round()
        tensor([3.])
    """
    if columns.shape[2] > _PROBES:
        columns = columns @ _mixture(columns.shape[2], columns.dtype, columns.device)
    whitened = columns = peak_scaled(columns)
    times = math.ceil(root / 2)
    for _ in range(times):
        whitened = power.bmm(whitened)
    length = _inner(columns, columns)
    quotient = _inner(whitened, mirror_(total).bmm(whitened)) / length
    if excess := 2 * times - root:  # An odd root has been applied once too often.
        quotient /= (_inner(columns, power.bmm(columns)) / length) ** excess
    return quotient


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2))


@lru_cache(maxsize=64)
def _mixture(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    draws = torch.Generator("cpu").manual_seed(0)
    noise = torch.randn(columns, _PROBES, generator=draws, dtype=torch.float32, device="cpu")
    return noise.to(device, dtype)
