"""Quasi-Newton methods that keep a whole matrix: `H`, their estimate of the inverse Hessian."""

import math
from collections.abc import Mapping
from functools import cache

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Curvature, Dense, Slot, Trait, WholeVectorState, identity, register
from optzero.nodes.quasi_newton.secant import Secant, positive_curvature, rank_one_denominator


class FullMemory(Dense, Secant):
    """The base of quasi-Newton methods that keep a dense inverse Hessian `H`.

    A step costs `n²`. A trust region needs `B = H⁻¹`, which costs `n³` at each step.
    """

    scale_first: bool = Field(
        True, description="Whether `H` starts as `sᵀy / yᵀy` times the identity, or as that alone."
    )
    traits = Trait.WANTS_GRADIENT | Trait.OFFERS_CURVATURE
    alternative = "LBFGS"

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        self.check_fits(shape[0], shape[0])
        return {**self.slots, "inverse": identity(shape[0])}

    def start(self, y: Tensor, sy: float | None, state: WholeVectorState, share: float = 1) -> None:
        """Sets `H` ahead of the first update."""
        scale = share * sy / float(y @ y) if sy and self.scale_first else 1.0
        state.inverse.zero_().diagonal().fill_(scale)

    def direction(self, update: Tensor, state: WholeVectorState) -> Tensor:
        return state.inverse @ update

    def curvature(self, state: WholeVectorState) -> Curvature:
        @cache
        def matrix() -> Tensor:
            found, singular = torch.linalg.inv_ex(state.inverse)
            found = torch.linalg.pinv(state.inverse, hermitian=True) if singular else found
            return (found + found.T) / 2

        return Curvature(lambda v: matrix() @ v, state.last_input, matrix, state.inverse.mv)


class Broyden(FullMemory):
    """The self-scaled Broyden family of updates, which includes BFGS and DFP.

    `H ← (H - HyyᵀH/yᵀHy + φ vvᵀ)/τ + ssᵀ/sᵀy`, with `v = sqrt(yᵀHy) (s/sᵀy - Hy/yᵀHy)`.
    """

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        previous = state.last_input.clone()
        s, y = self.pair(update, state)
        sy = positive_curvature(s, y)
        if sy is None:
            return
        if not (state.pairs and positive_curvature(y, hy := state.inverse @ y)):
            self.start(y, sy, state)  # Also if rounding has made `H` indefinite.
            state.pairs, hy = 0, state.inverse @ y
        # A pair's length does not matter. With `sᵀy = 1`, `h` below is `yᵀHy`.
        s, y, hy = (vector / math.sqrt(sy) for vector in (s, y, hy))
        h = float(y @ hy)
        phi, tau = self.weights(s, h, previous, state)
        basis = torch.stack([s, hy])
        cross = -phi / tau
        mixing = s.new_tensor([[1 + phi * h / tau, cross], [cross, (phi - 1) / (h * tau)]])
        state.inverse.addmm_(basis.T, mixing @ basis, beta=1 / tau)
        state.pairs += 1

    def weights(
        self, s: Tensor, h: float, previous: Tensor, state: WholeVectorState
    ) -> tuple[float, float]:
        """`φ` and `τ`. `previous` is the input from which the step `s` was made."""
        raise NotImplementedError


@register
class BFGS(Broyden):
    """The BFGS quasi-Newton method, with a dense estimate `H` of the inverse Hessian.

    With `s` and `y` the last changes in `p` and `u`, it gives `H u`, after
    `H ← (I - syᵀ/sᵀy) H (I - ysᵀ/sᵀy) + ssᵀ/sᵀy`. Broyden, Fletcher, Goldfarb and Shanno, 1970. A
    pair without positive curvature is skipped.

    - Broyden, 1970: <https://doi.org/10.1093/imamat/6.1.76>
    - Fletcher, 1970: <https://doi.org/10.1093/comjnl/13.3.317>
    - Goldfarb, 1970: <https://doi.org/10.1090/S0025-5718-1970-0258249-6>
    - Shanno, 1970: <https://doi.org/10.1090/S0025-5718-1970-0274029-X>
    """

    example = {"lr": 1.0, "chain": ["BFGS", "StrongWolfe"]}

    def weights(
        self, s: Tensor, h: float, previous: Tensor, state: WholeVectorState
    ) -> tuple[float, float]:
        return 1.0, 1.0


@register
class DFP(Broyden):
    """The DFP quasi-Newton method, with a dense estimate `H` of the inverse Hessian.

    With `s` and `y` the last changes in `p` and `u`, it gives `H u`, after
    `H ← H - HyyᵀH/yᵀHy + ssᵀ/sᵀy`. It needs an accurate line search. Davidon, 1959; Fletcher and
    Powell, 1963. A pair without positive curvature is skipped.

    - Davidon, 1959: <https://doi.org/10.2172/4252678>
    - Fletcher and Powell, 1963: <https://doi.org/10.1093/comjnl/6.2.163>
    """

    example = {"lr": 1.0, "chain": ["DFP", {"StrongWolfe": {"c2": 0.1}}]}

    def weights(
        self, s: Tensor, h: float, previous: Tensor, state: WholeVectorState
    ) -> tuple[float, float]:
        return 0.0, 1.0


@register
class SSBFGS(Broyden):
    """Self-scaled BFGS, which first divides its inverse Hessian `H` by `τ = min(1, sᵀy / sᵀH⁻¹s)`.

    Oren and Luenberger, 1974, with the bound of Al-Baali, 1998.

    - Oren and Luenberger, 1974: <https://doi.org/10.1287/mnsc.20.5.845>
    - Al-Baali, 1998: <https://doi.org/10.1023/A:1022608410710>
    """

    example = {"lr": 1.0, "chain": ["SSBFGS", "StrongWolfe"]}

    def weights(
        self, s: Tensor, h: float, previous: Tensor, state: WholeVectorState
    ) -> tuple[float, float]:
        return 1.0, min(1.0, 1 / _model_curvature(s, h, previous, state.inverse))


@register
class SSBroyden(Broyden):
    """The self-scaled Broyden method, with a dense estimate `H` of the inverse Hessian.

    With `s` and `y` the last changes in `p` and `u`, it gives `H u`, after
    `H ← (H - HyyᵀH/yᵀHy + φ vvᵀ)/τ + ssᵀ/sᵀy`, with `φ` and `τ` chosen each step. Here
    `v = sqrt(yᵀHy) (s/sᵀy - Hy/yᵀHy)`. The self-scaled Broyden method of Al-Baali, 1998, as Urbán,
    Stefanou and Pons, 2025, use it for physics-informed networks.

    - Al-Baali, 1998: <https://doi.org/10.1023/A:1022608410710>
    - Urbán, Stefanou and Pons, 2025: <https://arxiv.org/abs/2405.04230>
    """

    example = {"lr": 1.0, "chain": ["SSBroyden", "StrongWolfe"]}

    def weights(
        self, s: Tensor, h: float, previous: Tensor, state: WholeVectorState
    ) -> tuple[float, float]:
        b = _model_curvature(s, h, previous, state.inverse)
        a, rho_plus = b * h - 1, min(1.0, 1 / b)
        if a <= torch.finfo(s.dtype).eps ** 0.5 or len(s) == 1:  # `v` vanishes, so `φ` is idle.
            return 1.0, rho_plus
        # h*(1 - c), with c = sqrt(a/(1 + a)), written so that it does not cancel.
        rho_minus = min(1.0, 1 / (b * (1 + math.sqrt(a / (1 + a)))))
        theta = max((rho_minus - 1) / a, min(1 / rho_minus, (1 - b) / b))
        sigma = max(1 + a * theta, rho_minus)
        power = sigma ** (1 / (1 - len(s)))
        tau = min(rho_plus * power, sigma) if theta <= 0 else rho_plus * min(power, 1 / theta)
        return (1 - theta) / sigma, tau


def _model_curvature(s: Tensor, h: float, previous: Tensor, inverse: Tensor) -> float:
    """`sᵀH⁻¹s`, for a pair with `sᵀy = 1`. It needs no solve if `s` lies along `H @ previous`."""
    along = inverse @ previous
    factor = (s @ previous) / (along @ previous)
    if (s - factor * along).norm() <= 1e-3 * s.norm():
        b = float(factor * (s @ previous))
    else:
        b = float(s @ torch.linalg.solve_ex(inverse, s).result)
    return b if 1 / h < b < math.inf else 1 / h  # The least that it can be, but for rounding.


@register
class SR1(FullMemory):
    """The symmetric rank-one quasi-Newton method, with a dense inverse Hessian `H`.

    With `s` and `y` the last changes in `p` and `u`, it gives `H u`, after `H ← H + eeᵀ/eᵀy` with
    `e = s - Hy`, unless that denominator is tiny. Davidon, 1959; Broyden, 1967. `H` may be
    indefinite, which suits a trust region best. `scale_first` takes half of `sᵀy / yᵀy`, since the
    whole of it would zero the first denominator.

    - Davidon, 1959: <https://doi.org/10.2172/4252678>
    """

    alternative = "LSR1"
    example = {"lr": 1.0, "chain": ["SR1", "StrongWolfe"]}

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        s, y = self.pair(update, state)
        if state.stuck:
            return
        if not state.pairs:
            self.start(y, positive_curvature(s, y), state, share=0.5)
        error = s - state.inverse @ y
        if denominator := rank_one_denominator(error, y):
            state.inverse.addr_(error / denominator, error)
            state.pairs += 1
