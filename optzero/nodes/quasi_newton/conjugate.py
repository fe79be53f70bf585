"""Nonlinear conjugate gradients. Only `β` differs between them."""

import math
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from optzero.authoring import SearchRange, Trait, WholeVector, WholeVectorState, register, zeros
from optzero.nodes.quasi_newton.secant import first_scale


def _searched(name: str) -> dict[str, Any]:
    return {"lr": 1.0, "chain": [name, {"StrongWolfe": {"c2": 0.1, "initial": "quadratic"}}]}


class ConjugateGradient(WholeVector):
    """The base of the nonlinear conjugate gradient methods.

    The direction is `d ← u + β d`. Since `d` is subtracted, it is the negative of the papers'
    direction.
    """

    restart_overlap: Annotated[float, Field(gt=0), SearchRange(0.1, 1)] | None = Field(
        None,
        description="`β` is 0 when successive inputs overlap by this share of `‖u‖²` or more. "
        "Powell, 1977, takes 0.2. It is always 0 where the result would point uphill.",
    )
    traits = Trait.WANTS_GRADIENT
    slots = {"last_input": zeros, "direction": zeros}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        bounds = state.objective.bounds
        update = update if bounds is None else bounds.projected(update)
        last, y = state.last_input, update - state.last_input
        same_face = bounds is None or bool(((update == 0) == (last == 0)).all())
        direction = update
        # An unchanged input means that the search found nothing along the last direction.
        if state.step > 1 and same_face and y.any() and not self._overlap(update, last):
            conjugate = update + self.beta(update, last, y, state.direction) * state.direction
            direction = conjugate if 0 < float(conjugate @ update) < math.inf else update
        state.last_input, state.direction = update, direction
        return direction if state.step > 1 else direction * first_scale(update, state)

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        """From the input, the last input, their difference and the last direction."""
        raise NotImplementedError

    def _overlap(self, u: Tensor, last: Tensor) -> bool:
        share = self.restart_overlap
        return share is not None and bool((u @ last).abs() >= share * (u @ u))


@register
class FletcherReeves(ConjugateGradient):
    """Nonlinear conjugate gradients by the rule of Fletcher and Reeves.

    The direction is `d ← u + β d`, with `β = ‖u‖² / ‖u₋‖²` and `u₋` the last input. Fletcher and
    Reeves, 1964.

    - Fletcher and Reeves, 1964: <https://doi.org/10.1093/comjnl/7.2.149>
    - Powell, 1977: <https://doi.org/10.1007/BF01593790>
    """

    example = _searched("FletcherReeves")

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        return (u @ u) / (last @ last)


@register
class PolakRibiere(ConjugateGradient):
    """Nonlinear conjugate gradients by the rule of Polak and Ribière.

    The direction is `d ← u + β d`, with `β = max(0, uᵀ(u - u₋) / ‖u₋‖²)` and `u₋` the last input.
    Polak and Ribière, 1969, with the bound of Gilbert and Nocedal, 1992.

    - Polak and Ribière, 1969: <https://doi.org/10.1051/m2an/196903R100351>
    - Gilbert and Nocedal, 1992: <https://doi.org/10.1137/0802003>
    - Powell, 1977: <https://doi.org/10.1007/BF01593790>
    """

    example = _searched("PolakRibiere")

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        return ((u @ y) / (last @ last)).clamp(min=0)


@register
class HestenesStiefel(ConjugateGradient):
    """Nonlinear conjugate gradients by the rule of Hestenes and Stiefel.

    The direction is `d ← u + β d`, with `β = -uᵀy / dᵀy` and `y` the change in the input. Hestenes
    and Stiefel, 1952.

    - Hestenes and Stiefel, 1952: <https://doi.org/10.6028/jres.049.044>
    - Powell, 1977: <https://doi.org/10.1007/BF01593790>
    """

    example = _searched("HestenesStiefel")

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        return -(u @ y) / (d @ y)


@register
class DaiYuan(ConjugateGradient):
    """Nonlinear conjugate gradients by the rule of Dai and Yuan.

    The direction is `d ← u + β d`, with `β = -‖u‖² / dᵀy` and `y` the change in the input. Dai and
    Yuan, 1999.

    - Dai and Yuan, 1999: <https://doi.org/10.1137/S1052623497318992>
    - Powell, 1977: <https://doi.org/10.1007/BF01593790>
    """

    example = _searched("DaiYuan")

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        return -(u @ u) / (d @ y)


@register
class HagerZhang(ConjugateGradient):
    """Nonlinear conjugate gradients by the rule of Hager and Zhang.

    The direction is `d ← u + β d`, with `β = -(y - 2d‖y‖²/dᵀy)ᵀu / dᵀy` and `y` the change in the
    input. Hager and Zhang, 2005. `β` is at least `-1 / (‖d‖ min(0.01, ‖u₋‖))`, `u₋` being the last
    input.

    - Hager and Zhang, 2005: <https://doi.org/10.1137/030601880>
    - Powell, 1977: <https://doi.org/10.1007/BF01593790>
    """

    example = _searched("HagerZhang")

    def beta(self, u: Tensor, last: Tensor, y: Tensor, d: Tensor) -> Tensor:
        dy = d @ y
        floor = -1 / (d.norm() * last.norm().clamp(max=0.01))
        return (-(y @ u - 2 * (y @ y) / dy * (d @ u)) / dy).maximum(floor)
