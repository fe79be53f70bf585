"""Step sizes that come from a formula, with no trial points."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Real,
    SearchRange,
    Stop,
    Trait,
    WholeVector,
    WholeVectorState,
    number,
    register,
)
from optzero.nodes.quasi_newton.secant import Secant, is_positive


@register
class BarzilaiBorwein(Secant):
    """The Barzilai-Borwein step size.

    It gives `u` times `sᵀs / sᵀy` or `sᵀy / yᵀy`, with `s` and `y` the last changes in `p` and `u`.
    Barzilai and Borwein, 1988. Without positive curvature it takes their geometric mean,
    `‖s‖ / ‖y‖`. The loss does not fall at every step, and a line search would spoil that.

    - Barzilai and Borwein, 1988: <https://doi.org/10.1093/imanum/8.1.141>
    """

    formula: Literal["long", "short", "geometric"] = Field(
        "long", description="The first ratio, the second, or their geometric mean."
    )
    shorthand = "formula"
    slots = {**Secant.slots, "size": number(1.0)}
    traits = Trait.WANTS_GRADIENT | Trait.SIZES_STEPS | Trait.SUMS
    example = {"lr": 1.0, "chain": ["BarzilaiBorwein"]}

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        s, y = self.pair(update, state)
        sy, ss, yy = map(float, state.sum(s * y, s * s, y * y))
        size = math.sqrt(ss) / math.sqrt(yy) if yy else math.inf
        if is_positive(sy, ss, yy, s.dtype) and self.formula != "geometric":
            size = ss / sy if self.formula == "long" else sy / yy
        if 0 < size < math.inf:
            state.size = size
            state.pairs += 1

    def direction(self, update: Tensor, state: WholeVectorState) -> Tensor:
        return update * state.size


@register
class PolyakStepSize(WholeVector):
    """Polyak's step size, from the loss `f` and its known minimum `f_star`.

    It gives `u` times `(f - f_star) / gᵀu`: the step at which the tangent of the loss reaches
    `f_star`. Polyak, 1969; with `max_size`, the SPS of Loizou et al., 2021, for minibatches. It
    takes no step if the loss is already at `f_star` or below, or if `u` points uphill.

    - Polyak, 1969: <https://doi.org/10.1016/0041-5553(69)90061-5>
    - Loizou et al., 2021: <https://arxiv.org/abs/2002.10542>
    """

    f_star: Real = Field(0.0, description="The lowest loss there is, or a bound just under it.")
    max_size: Annotated[float, Field(gt=0), SearchRange(1e-2, 1e2, log=True)] | None = Field(
        None, description="Largest factor on the input. Set it unless the loss can reach `f_star`."
    )
    traits = Trait.LOSS | Trait.SIZES_STEPS | Trait.SUMS
    example = {"lr": 1.0, "chain": [{"PolyakStepSize": {"max_size": 0.5}}]}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        gap, slope = state.objective.value - self.f_star, float(state.sum(state.grad * update))
        if gap <= 0 or slope <= 0:
            state.report(Stop.REACHED_F_STAR if gap <= 0 else Stop.NOT_DOWNHILL)
            return torch.zeros_like(update)
        return update * min(gap / slope, self.max_size or math.inf)
