"""Adafactor: a second moment that costs one row and one column for each matrix."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Epsilon,
    NonNegative,
    PerTensor,
    PerTensorState,
    SearchRange,
    Slot,
    Trait,
    full,
    linalg,
    register,
    zeros,
)
from optzero.nodes.preconditioners.bases import rms


@register
class Adafactor(PerTensor):
    """`u / sqrt(r c / mean(r))`, with `r` and `c` averages of the row and column means of `u²`.

    Shazeer and Stern, 2018. That is clipped to a root mean square of `d`, and multiplied by the
    parameter's and by `min(lr, 1/sqrt(t))`. Since the step is not proportional to `lr`, the node
    applies `lr` and the decay itself. With `factored: last_axes` it equals `torch.optim.Adafactor`.

    - Shazeer and Stern, 2018: <https://arxiv.org/abs/1804.04235>
    """

    beta2_decay: Annotated[float, SearchRange(-1, -0.5)] = Field(
        -0.8, le=0, description="Step `t` has the weight `t` to this power in the averages."
    )
    eps1: Epsilon | None = Field(
        None, description="Floor on the root, and on `mean(r)`. By default the dtype's epsilon."
    )
    eps2: NonNegative = Field(1e-3, description="Floor on the parameter's root mean square.")
    d: Annotated[float, SearchRange(1, 4)] = Field(
        1.0, gt=0, description="Bound on the root mean square, before the scaling."
    )
    weight_decay: NonNegative = Field(0.0, description="Strength of the decoupled decay.")
    factored: Literal["matrix", "last_axes"] = Field(
        "matrix",
        description="Of many axes: the first by all the others, or the last two, as in torch.",
    )
    relative: bool = Field(
        True, description="If false, the node gives the clipped direction, without `lr` or decay."
    )
    words = {"weight_decay": "weight_decay"}
    stacks = True
    traits = Trait.USES_LR | Trait.IGNORES_SCALE | Trait.DECAYS

    def has(self, trait: Trait) -> bool:
        if trait in (Trait.USES_LR, Trait.DECAYS):
            return self.relative
        return self.factored == "matrix" if trait is Trait.MATRICES else super().has(trait)

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        if len(shape) < 2:
            return {"mean_square": zeros.reordered}
        count, rows, columns = self._matrices(shape)
        return {
            "rows": full(0.0, (count, rows, 1)).reordered,
            "columns": full(0.0, (count, 1, columns)).reordered,
        }

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        limits = torch.finfo(update.dtype)
        floor = limits.eps if self.eps1 is None else max(self.eps1, limits.tiny**0.5)
        weight, square = state.step**self.beta2_decay, update.square()
        if update.ndim < 3:
            variance = state.mean_square.lerp_(square, weight).clone()
        else:
            square = square.view(len(update), *self._matrices(update.shape[1:]))
            rows = state.rows.lerp_(square.mean(3, keepdim=True), weight)
            columns = state.columns.lerp_(square.mean(2, keepdim=True), weight)
            variance = rows / rows.mean(2, keepdim=True).clamp_(min=floor) * columns
        result: Tensor = variance.clamp_(min=floor**2).rsqrt_().view(update.shape).mul_(update)
        if not self.relative:
            return result.div_((rms(result) / self.d).clamp_(min=1))
        size = rms(state.param).clamp_(min=self.eps2) * min(state.lr, state.step**-0.5)
        result.mul_(size / (rms(result) / self.d).clamp_(min=1))
        if self.weight_decay:
            result.add_(state.param, alpha=state.lr * self.weight_decay)
        return result

    def _matrices(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """How many matrices a tensor is seen as, and their shape."""
        if self.factored == "matrix":
            return 1, *linalg.matrix_shape(shape)
        return math.prod(shape[:-2]), shape[-2], shape[-1]
