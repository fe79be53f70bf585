"""Quasi-Newton methods that keep their last few pairs, and no matrix over the variables."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Bounds,
    Curvature,
    SearchRange,
    Slot,
    Trait,
    WholeVectorState,
    full,
    number,
    register,
)
from optzero.nodes.quasi_newton.secant import (
    Secant,
    positive_curvature,
    rank_one_denominator,
    smooth_part,
)

_KEPT = 0.25
"""The share of its descent that a step of LBFGS must keep when it is projected into the bounds."""


class LimitedMemory(Secant):
    """The base of quasi-Newton methods that keep only their last pairs `(s, y)`.

    Pair number `k` is `ring[k % history_size]`, whose two rows are `s` and `y`.
    """

    history_size: Annotated[int, SearchRange(3, 100, log=True)] = Field(
        10, ge=1, description="How many pairs of step and change in gradient are kept."
    )
    shorthand = "history_size"
    traits = Trait.WANTS_GRADIENT | Trait.OFFERS_CURVATURE

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        ring = full(0.0, (self.history_size, 2, *shape))
        return {**self.slots, "ring": ring, "gamma": number(1.0)}

    def rows(self, state: WholeVectorState) -> list[int]:
        """The places of the ring that are in use, oldest first."""
        first = max(0, state.pairs - self.history_size)
        return [k % self.history_size for k in range(first, state.pairs)]


@register
class LBFGS(LimitedMemory):
    """Limited-memory BFGS, which keeps the last pairs `(s, y)` of changes in `p` and `u`.

    It gives `H u`, with `H` made by the BFGS updates of the last pairs from `γI`, `γ = sᵀy / yᵀy`.
    Liu and Nocedal, 1989, in the compact form of Byrd, Nocedal and Schnabel, 1994. A pair without
    positive curvature is skipped. If a search finds no step, the history is dropped.

    Under bounds, `y` leaves out the variables that rest on one, so that `H` is the model of the
    others, and its step is projected (Bertsekas, 1982).

    - Liu and Nocedal, 1989: <https://doi.org/10.1007/BF01589116>
    - Byrd, Nocedal and Schnabel, 1994: <https://doi.org/10.1007/BF01582063>
    - Bertsekas, 1982: <https://doi.org/10.1137/0320018>
    """

    example = {"lr": 1.0, "chain": ["LBFGS", "StrongWolfe"]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        # In the ring's order: `R⁻¹`, with `R` the upper triangle of `SᵀY`; `YᵀY`; `Sᵀu` and `Yᵀu`.
        square, tall = full(0.0, (self.history_size,) * 2), full(0.0, (self.history_size, 2))
        return {**super().declare(shape), "r_inverse": square, "yy": square, "products": tall}

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        s, y = self.pair(update, state)
        if (bounds := state.objective.bounds) is not None:
            y.mul_(s.bool() | bounds.inside)
        if sy := positive_curvature(s, y):
            # A pair's length does not matter to BFGS. With `sᵀy = 1`, `D` is the identity.
            row, scale = state.pairs % self.history_size, 1 / math.sqrt(sy)
            torch.mul(torch.stack([s, y]), scale, out=state.ring[row])
            state.gamma = sy / float(y @ y)
            state.pairs += 1
        ring = state.ring[: state.pairs]
        used, last = len(ring), state.products[: state.pairs]
        products = ring @ smooth_part(update, state)
        if sy:
            # A whole `y` is a difference of inputs, so it needs no further pass over the ring.
            with_s, with_y = (ring @ y if bounds else products - last).mul_(scale).unbind(1)
            with_s[row], with_y[row] = 0.0, 1 / state.gamma
            state.yy[:used, row] = state.yy[row, :used] = with_y
            # The inverse of a triangle loses its oldest row, and gains a column.
            r_inverse = state.r_inverse[:used, :used]
            r_inverse[row] = 0.0
            r_inverse[:, row] = -(r_inverse @ with_s)
            r_inverse[row, row] = 1.0
        last.copy_(products)

    def direction(self, update: Tensor, state: WholeVectorState) -> Tensor:
        return self._inverse_product(update, state.products[: state.pairs], state)

    def within(self, bounds: Bounds, update: Tensor, state: WholeVectorState) -> Tensor:
        """The projection of the free variables' step, unless the bounds cut most of it off."""
        slope = bounds.projected(update)
        target = self._inverse_product(slope, state.ring[: state.pairs] @ slope, state)
        step = bounds.clamp(target.mul_(slope.bool() | bounds.inside))
        if float(step @ slope) >= _KEPT * float(target @ slope) > 0:
            return step
        return super().within(bounds, update, state)

    def curvature(self, state: WholeVectorState) -> Curvature:
        gamma, ring = state.gamma if state.pairs else 1.0, state.ring[: state.pairs]
        s, y = ring.unbind(1)

        @cache
        def removed() -> Tensor:
            """The rows `a` of `B = I/γ + Σ yyᵀ - Σ aaᵀ` (Nocedal and Wright, procedure 7.6)."""
            rows, a = self.rows(state), torch.zeros_like(s)
            overlaps = s @ y.T
            for count, row in enumerate(rows):
                overlaps[row, rows[count:]] = 0
                bs = s[row] / gamma + overlaps[row] @ y - (a @ s[row]) @ a
                if (sbs := float(s[row] @ bs)) > 0:
                    a[row] = bs / math.sqrt(sbs)
            return a

        def solve(v: Tensor) -> Tensor:
            return self._inverse_product(v, ring @ v, state) if len(ring) else v.clone()

        @cache
        def low_rank() -> tuple[float, Tensor, Tensor]:
            signs = y.new_ones(len(y))
            return gamma, torch.cat([y, removed()]), torch.cat([signs, -signs])

        return Curvature(
            lambda v: v / gamma + (y @ v) @ y - (removed() @ v) @ removed(),
            state.last_input,
            solve=solve,
            low_rank=low_rank,
        )

    def _inverse_product(self, v: Tensor, products: Tensor, state: WholeVectorState) -> Tensor:
        """`γv + S p - γY q`, with `q = R⁻¹Sᵀv` and `p = R⁻ᵀ(q + γYᵀY q - γYᵀv)`."""
        used, gamma, (sv, yv) = len(products), state.gamma, products.unbind(1)
        r_inverse = state.r_inverse[:used, :used]
        q = r_inverse @ sv
        p = q.add(state.yy[:used, :used] @ q - yv, alpha=gamma) @ r_inverse
        weights = torch.stack([p, q * -gamma], dim=1).flatten()
        return torch.addmv(v, state.ring[:used].flatten(0, 1).T, weights, beta=gamma)


@register
class LSR1(LimitedMemory):
    """Limited-memory SR1, which keeps the last pairs `(s, y)` of changes in `p` and `u`.

    It gives `B⁻¹u`, with `B` made by the symmetric rank-one updates of the last pairs from `I/γ`.
    Byrd, Nocedal and Schnabel, 1994. `γ` is half of `sᵀy / yᵀy`, since the whole of it would make
    the first `B` singular. `B` may be indefinite, which suits a trust region best.

    - Byrd, Nocedal and Schnabel, 1994: <https://doi.org/10.1007/BF01582063>
    """

    example = {"lr": 1.0, "chain": ["LSR1", "StrongWolfe"]}

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        s, y = self.pair(update, state)
        length = float(s.norm())
        if not (0 < length < math.inf and y.isfinite().all()):
            return
        state.ring[state.pairs % self.history_size] = torch.stack([s, y]) / length
        if sy := positive_curvature(s, y):
            state.gamma = sy / float(y @ y) / 2
        state.pairs += 1

    def direction(self, update: Tensor, state: WholeVectorState) -> Tensor:
        solve = self.curvature(state).solve
        assert solve is not None
        return solve(update)

    def curvature(self, state: WholeVectorState) -> Curvature:
        """Products with `B = I/γ + Eᵀ diag(1/d) E`, and with its inverse by Woodbury's formula."""
        gamma, rows = state.gamma, self.rows(state)
        errors = torch.zeros_like(state.ring[: len(rows), 0])
        denominators = errors.new_ones(len(rows))

        def product(v: Tensor) -> Tensor:
            return v / gamma + (errors @ v / denominators) @ errors

        def solve(v: Tensor) -> Tensor:
            middle = denominators.diag() + gamma * errors @ errors.T
            weights, singular = torch.linalg.solve_ex(middle, gamma * errors @ v)
            return gamma * (v if singular else v - weights @ errors)

        for row in rows:
            s, y = state.ring[row]
            error = y - product(s)
            if denominator := rank_one_denominator(error, s):
                errors[row], denominators[row] = error, denominator
        parts = gamma, errors, denominators
        return Curvature(product, state.last_input, solve=solve, low_rank=lambda: parts)
