"""SciPy's robust losses: a residual `r` costs `f_scale² ρ(z)`, with `z = (r / f_scale)²`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optzero.engine.closure.call import as_real

NEEDS_RESIDUALS = (
    "needs residuals. Have the closure return them, as a tensor with at least one axis, without "
    "calling backward."
)


class _Rho(NamedTuple):
    ratio: Callable[[Tensor], Tensor]
    """`ρ(z) / z`, in a form whose derivative is accurate down to `z = 0`."""
    bend: Callable[[Tensor], Tensor]
    """`ρ'(z) + 2z ρ''(z)`: the cost's curvature in `r`, over that of `r²`."""


def _over(function: Callable[[Tensor], Tensor], series: Callable[[Tensor], Tensor]) -> Any:
    """`function(z) / z`, by its series where the quotient's derivative would cancel."""

    def ratio(z: Tensor) -> Tensor:
        switch = torch.finfo(z.dtype).eps ** 0.25
        large = z.clamp(min=switch)
        return torch.where(z < switch, series(z.clamp(max=switch)), function(large) / large)

    return ratio


LOSSES = {
    "soft_l1": _Rho(lambda z: 2 / ((1 + z).sqrt() + 1), lambda z: (1 + z) ** -1.5),
    "huber": _Rho(
        lambda z: torch.where(z <= 1, 1, 2 * z.clamp(min=1).rsqrt() - 1 / z.clamp(min=1)),
        lambda z: (z <= 1).to(z),
    ),
    "cauchy": _Rho(
        _over(torch.log1p, lambda z: 1 - z / 2 + z**2 / 3 - z**3 / 4),
        lambda z: (1 - z) / (1 + z) ** 2,
    ),
    "arctan": _Rho(
        _over(torch.atan, lambda z: 1 - z**2 / 3), lambda z: (1 - 3 * z**2) / (1 + z**2) ** 2
    ),
}


@dataclass(frozen=True)
class Robust:
    """A robust loss: its name in `LOSSES`, and its `f_scale`."""

    name: str
    scale: float

    def around(self, closure: Callable[..., Any]) -> Callable[..., Tensor]:
        """The closure, with its residuals `softened`."""
        return wraps(closure)(lambda **flag: self.softened(closure(**flag)))

    def softened(self, residuals: object) -> Tensor:
        """Residuals whose plain sum of squares is the robust loss, so that any chain serves."""
        if not (isinstance(residuals, Tensor) and residuals.ndim):
            raise RuntimeError(f"The loss {self.name} {NEEDS_RESIDUALS}")
        real = as_real(residuals)
        real = real.to(torch.promote_types(real.dtype, torch.float32))
        if real.numel() == 1:  # Alone, it would be taken for the loss itself.
            real = torch.cat([real.reshape(1), real.new_zeros(1)])
        return real * LOSSES[self.name].ratio((real / self.scale).square()).sqrt()

    def weights(self, residuals: Tensor) -> Tensor:
        """The factor on each row of the Jacobian with which `JᵀJ` has the loss's curvature."""
        bend = LOSSES[self.name].bend((residuals / self.scale).square())
        return bend.clamp(min=torch.finfo(torch.float64).eps).sqrt()
