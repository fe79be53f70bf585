"""Dion: orthonormal steps of low rank."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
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


@register
class Dion(PerTensor):
    """Dion: orthonormal steps of low rank, with error feedback.

    It gives `sqrt(rows/columns) P Qᵀ`, from one step of power iteration on the momentum
    `B = M + U`. `P` is an orthonormal basis of `B Q`, and the new `Q` is `R = Bᵀ P` with unit
    columns. What the step leaves out stays in the momentum: `M = B - (1 - momentum) P Rᵀ`. Ahn et
    al., 2025. `U` is the update as a matrix, its first axis by all the others, and `Q` starts at
    random. A `B` of lower rank than `rank` gives a step of its own rank.
    """

    rank: Annotated[int, SearchRange(4, 512, log=True)] = Field(
        128, ge=1, description="Rank of a step, at most the length of the shorter side."
    )
    momentum: Beta = Field(0.95, description="Share that is kept of what a step has used.")
    shorthand = "rank"
    words = {"momentum": "momentum"}
    stacks = True
    traits = Trait.IGNORES_SCALE | Trait.MATRICES | Trait.RANDOM
    example = {"lr": 0.01, "chain": [{"Dion": 2}]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        rows, columns = linalg.matrix_shape(shape)
        return {"velocity": zeros, "right": full(0.0, (columns, min(self.rank, rows, columns)))}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        if state.step == 1:
            state.right = state.sample("normal", state.right)
        buffer = linalg.as_matrices(state.velocity.add_(update))
        scaled = linalg.peak_scaled(buffer)  # So that no length below over- or underflows.
        left = state.share(linalg.orthonormalized, scaled.bmm(state.right))
        right = scaled.mT.bmm(left)
        buffer.baddbmm_(left, right.mT * buffer.abs().amax((1, 2), True), alpha=self.momentum - 1)
        rows, columns = buffer.shape[1:]
        lengths = torch.linalg.vector_norm(right, dim=1, keepdim=True)
        # Rounding alone would choose the direction of so short a column.
        lost = lengths <= lengths.amax(2, keepdim=True) * torch.finfo(update.dtype).eps ** 0.75
        state.right = torch.where(lost, state.right, right / lengths)
        step: Tensor = left.bmm(state.right.masked_fill(lost, 0).mT)
        return step.mul_((rows / columns) ** 0.5).view(update.shape)
