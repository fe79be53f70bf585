"""Quasi-Newton methods that keep their last few pairs, and no matrix over the variables."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.core.fields import SearchRange
from optzero.core.node import Trait
from optzero.core.registry import register
from optzero.core.slots import Slot, full, number
from optzero.core.state import State
from optzero.nodes.quasi_newton.secant import Secant, positive_curvature, rank_one_denominator


class LimitedMemory(Secant):
    """Pair number `k` lies in row `k % history_size` of the rings `s` and `y`."""

    history_size: Annotated[int, SearchRange(3, 100, log=True)] = Field(
        10, ge=1, description="How many pairs of step and change in gradient are kept."
    )
    shorthand = "history_size"
    traits = Trait.WANTS_GRADIENT | Trait.OFFERS_CURVATURE

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        ring = full(0.0, (self.history_size, *shape))
        return {**self.slots, "s": ring, "y": ring, "gamma": number(1.0)}

    def rows(self, state: State) -> list[int]:
        """The rows in use, oldest first."""
        first = max(0, state.pairs - self.history_size)
        return [k % self.history_size for k in range(first, state.pairs)]


@register
class LBFGS(LimitedMemory):
    """`H u`, with `H` made by the BFGS updates of the last pairs from `γI`, `γ = sᵀy / yᵀy`.

    Liu and Nocedal, 1989, in the compact form of Byrd, Nocedal and Schnabel, 1994. A pair without
    positive curvature is skipped. If a search finds no step, the history is dropped.
    """

    example = {"lr": 1.0, "chain": ["LBFGS", "StrongWolfe"]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        # The products of the rings with each other and with the input, in the rings' order.
        square, column = full(0.0, (self.history_size,) * 2), full(0.0, (self.history_size,))
        return {**super().declare(shape), "sy": square, "yy": square, "su": column, "yu": column}

    def observe(self, update: Tensor, state: State) -> None:
        used = min(state.pairs, self.history_size)
        su, yu = state.s[:used] @ update, state.y[:used] @ update
        # `y` is a difference of inputs, so its products need no further pass over the rings.
        changes = su - state.su[:used], yu - state.yu[:used]
        state.su[:used], state.yu[:used] = su, yu
        s, y = self.pair(update, state)
        sy = positive_curvature(s, y)
        if sy is None:
            return
        # A pair's length does not matter to BFGS. With `sᵀy = 1`, `D` is the identity.
        row, scale = state.pairs % self.history_size, 1 / math.sqrt(sy)
        state.gamma = sy / float(y @ y)
        state.s[row], state.y[row] = s.mul_(scale), y.mul_(scale)
        state.sy[:used, row] = changes[0] * scale
        state.yy[:used, row] = state.yy[row, :used] = changes[1] * scale
        state.yy[row, row] = 1 / state.gamma
        state.su[row], state.yu[row] = s @ update, y @ update
        state.pairs += 1

    def direction(self, update: Tensor, state: State) -> Tensor:
        used = min(state.pairs, self.history_size)
        return self._inverse_product(update, state.su[:used], state.yu[:used], state)

    def curvature(self, state: State) -> Curvature:
        gamma, used = state.gamma if state.pairs else 1.0, min(state.pairs, self.history_size)
        s, y = state.s[:used], state.y[:used]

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
            return self._inverse_product(v, s @ v, y @ v, state) if used else v.clone()

        return Curvature(
            lambda v: v / gamma + (y @ v) @ y - (removed() @ v) @ removed(),
            state.last_input,
            solve=solve,
        )

    def _inverse_product(self, v: Tensor, sv: Tensor, yv: Tensor, state: State) -> Tensor:
        """`γv + S p - γY q`, with `q = R⁻¹Sᵀv` and `p = R⁻ᵀ(q + γYᵀY q - γYᵀv)`."""
        used, gamma = len(sv), state.gamma
        oldest = state.pairs % used
        upper = state.sy[:used, :used].roll((-oldest, -oldest), (0, 1))

        def solved(matrix: Tensor, right: Tensor, is_upper: bool) -> Tensor:
            right = right.roll(-oldest)[:, None]
            found = torch.linalg.solve_triangular(matrix, right, upper=is_upper, unitriangular=True)
            return found[:, 0].roll(oldest)

        q = solved(upper, sv, is_upper=True)
        p = solved(upper.T, q + gamma * (state.yy[:used, :used] @ q - yv), is_upper=False)
        partial = torch.addmv(v, state.y[:used].T, q, beta=gamma, alpha=-gamma)
        return partial.addmv_(state.s[:used].T, p)


@register
class LSR1(LimitedMemory):
    """`B⁻¹u`, with `B` made by the symmetric rank-one updates of the last pairs from `I/γ`.

    Byrd, Nocedal and Schnabel, 1994. `γ` is half of `sᵀy / yᵀy`, since the whole of it would make
    the first `B` singular. `B` may be indefinite, which suits a trust region best.
    """

    example = {"lr": 1.0, "chain": ["LSR1", "StrongWolfe"]}

    def observe(self, update: Tensor, state: State) -> None:
        s, y = self.pair(update, state)
        length = float(s.norm())
        if not (0 < length < math.inf and y.isfinite().all()):
            return
        row = state.pairs % self.history_size
        state.s[row], state.y[row] = s / length, y / length
        if sy := positive_curvature(s, y):
            state.gamma = sy / float(y @ y) / 2
        state.pairs += 1

    def direction(self, update: Tensor, state: State) -> Tensor:
        return self._operators(state)[1](update)

    def curvature(self, state: State) -> Curvature:
        product, solve = self._operators(state)
        return Curvature(product, state.last_input, solve=solve)

    def _operators(self, state: State) -> tuple[Callable[[Tensor], Tensor], ...]:
        """Products with `B = I/γ + Eᵀ diag(1/d) E`, and with its inverse by Woodbury's formula."""
        gamma, rows = state.gamma, self.rows(state)
        errors = torch.zeros_like(state.s[: len(rows)])
        denominators = errors.new_ones(len(rows))

        def product(v: Tensor) -> Tensor:
            return v / gamma + (errors @ v / denominators) @ errors

        def solve(v: Tensor) -> Tensor:
            middle = denominators.diag() + gamma * errors @ errors.T
            weights, singular = torch.linalg.solve_ex(middle, gamma * errors @ v)
            return gamma * (v if singular else v - weights @ errors)

        for row in rows:
            error = state.y[row] - product(state.s[row])
            if denominator := rank_one_denominator(error, state.s[row]):
                errors[row], denominators[row] = error, denominator
        return product, solve
