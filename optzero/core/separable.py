"""Bounds and L1 penalties: the constraints that treat each variable by itself."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


class Separable(NamedTuple):
    """Each entry `p` is kept within `[lower, upper]`, and costs `l1 * abs(p)`.

    Attributes:
        lower: The least value of an entry.
        upper: The greatest.
        l1: The strength of the penalty.

    Examples:
        >>> Separable(0, 0.3).rounded(torch.bfloat16)
        Separable(lower=0.0, upper=0.298828125, l1=0.0)
    """

    lower: float = -math.inf
    upper: float = math.inf
    l1: float = 0.0

    def rounded(self, dtype: torch.dtype) -> "Separable":
        """A copy with each bound moved inwards to a number that `dtype` can hold."""
        return Separable(*_rounded_numbers(self.lower, self.upper, dtype), self.l1)


def rounded_inwards(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The least and greatest numbers of `dtype` within bounds. If none is, `lower` twice."""
    low, high = lower.to(dtype), upper.to(dtype)
    endless = torch.full_like(low, math.inf)
    first = low.where(low.to(lower.dtype) >= lower, low.nextafter(endless))
    last = high.where(high.to(upper.dtype) <= upper, high.nextafter(-endless))
    return first.where(first <= last, low), last.where(first <= last, low)


@lru_cache(maxsize=256)
def _rounded_numbers(lower: float, upper: float, dtype: torch.dtype) -> tuple[float, float]:
    exact = torch.tensor([lower, upper], dtype=torch.float64, device="cpu")
    low, high = rounded_inwards(exact[0], exact[1], dtype)
    return float(low), float(high)
