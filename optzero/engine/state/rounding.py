"""The one place where a computed value is rounded to the 16 bits in which it is stored.

Rounding to the nearest loses every step that is under half the gap between neighbouring values.
Compensated rounding keeps what was lost in a buffer, and adds it to the next step. Stochastic
rounding goes up or down by chance, so that it is right on average, and needs no buffer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LOW_PRECISION = (torch.float16, torch.bfloat16)
ROUNDING = "rounding"
"""The key of what a 16-bit parameter lacks of its exact value, under compensated rounding."""

_BELOW_A_TIE = 1 - 2**-8
_FLOAT32_EPS = 2.0**-23
NAN_BITS = 0x7FC00000
"""Those of a float32 NaN to which noise can be added. The bits of another may overflow."""


class Rounding(NamedTuple):
    """How new values get into a parameter. With neither part, they go to the nearest."""

    error: Tensor | None = None
    """What earlier steps have lost. It is added back, and replaced by what this step loses."""
    noise: Tensor | None = None
    """For each entry, an integer from `dither.noise`. It is used if there is no `error`."""


def store(target: Tensor, values: Tensor, noise: Tensor | None) -> None:
    """`target.copy_(values)`. Given `noise`, a 16-bit target is rounded stochastically."""
    if noise is not None and target.dtype in LOW_PRECISION:
        values = _by_chance(values.float(), target.dtype, noise)
    target.copy_(values)


def subtract(param: Tensor, update: Tensor, rounding: Rounding) -> None:
    """`param -= update`, in place."""
    error, noise = rounding
    if error is None:
        if noise is None or param.dtype not in LOW_PRECISION:
            param.sub_(update)
        else:
            store(param, param.to(update.dtype) - update, noise)
        return
    before, lost = param.to(update.dtype), error.to(update.dtype)
    # The error of rounding to this weight is at most half the gap to its neighbour. A larger one
    # is left from a value that has since been overwritten. Nothing else shows a write to `.data`.
    belongs = _nearest(before + lost * _BELOW_A_TIE, param.dtype) == before
    change = lost.where(belongs, 0) - update
    # An error of exactly half the gap would otherwise round the weight away, with no update at all.
    exact = before.where(update == 0, before + change)
    error.copy_(_finite(change - (_nearest(exact, param.dtype) - before)))
    param.copy_(exact)


class Stepped(NamedTuple):
    """What `subtract` would leave in a parameter and in its rounding error, not yet stored."""

    value: Tensor
    """Their sum, in the update's dtype."""
    param: Tensor
    error: Tensor | None

    @classmethod
    def of(cls, param: Tensor, update: Tensor, rounding: Rounding) -> "Stepped":
        if rounding.error is None:
            value = param - update
            return cls(value, value, None)
        param, error = param.clone(), rounding.error.clone()
        subtract(param, update, Rounding(error))
        return cls(param.to(update.dtype) + error.to(update.dtype), param, error)

    def store(self, value: Tensor, param: Tensor, rounding: Rounding) -> None:
        """Writes `value`. Where it is still `self.value`, the result is that of `subtract`."""
        if rounding.error is None or self.error is None:
            store(param, value, rounding.noise)
            return
        unchanged, error = value == self.value, _finite(value - _nearest(value, param.dtype))
        rounding.error.copy_(self.error.where(unchanged, error))
        param.copy_(self.param.where(unchanged, value))


def _finite(error: Tensor) -> Tensor:
    """An infinite entry, as in a mask, has no rounding error. A NaN must not outlast its cause."""
    if type(error) is Tensor:
        return error.nan_to_num_(0, 0, 0)
    return error.where(error.abs() < torch.inf, 0)  # In a kernel, a third of the instructions.


def _nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values that a 16-bit dtype has, in their own dtype. Huge ones may give NaN."""
    if type(values) is Tensor:
        return values.to(dtype).to(values.dtype)
    # They are being traced, and a compiler may skip a cast down and up again.
    return _without_last_bits(values.float(), dtype).to(values.dtype)


def _without_last_bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Taking values from a large number, and the result from it again, rounds them.

    The large number is an exact product, so fusing that with a sum changes nothing.
    """
    large = _size(values, dtype) * (torch.finfo(dtype).eps / _FLOAT32_EPS)  # Its last bit is a gap.
    return large - (large - values)


def _by_chance(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Float32 values, each rounded to one of its two neighbours in a dtype, as `noise` decides."""
    if dtype is torch.bfloat16:  # Its bits are the upper half of a float32's.
        bits = (values.view(torch.int32) + noise).where(values == values, NAN_BITS)
        return (bits >> 16).to(torch.int16).view(dtype)
    eps, size = torch.finfo(dtype).eps, _size(values, dtype)
    # Up to half a gap either way. Float32 has only 13 more bits, in which the ends would tie.
    share = (noise - 2**15).float() * (2.0**-16 * (1 - 2**-12))
    large = size * (eps / _FLOAT32_EPS)
    # This share of a value is 0.6 to 1.25 gaps, so the sum rounds it to exactly one.
    gap = large.add(size, alpha=0.625 * eps).sub_(large)
    shift = 1.5 / _FLOAT32_EPS
    rounded = values.addcmul(share, gap).add_(gap, alpha=shift).sub_(gap, alpha=shift)
    return rounded.where(rounded == rounded, values)  # Infinite and huge values give NaN.


def _size(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Normal numbers with the same gaps. Only float16 leaves its normal range before float32."""
    tiny = torch.finfo(dtype).tiny
    return values.where(values.abs() >= tiny, 1.5 * tiny) if dtype is torch.float16 else values
