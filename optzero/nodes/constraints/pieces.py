"""What the constraints share that act on each tensor, or on each of its rows."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Proximal, ProximalState, Trait, linalg


class ByPieces(Proximal):
    """The base of constraints that act on each row, or each tensor, by itself.

    A row holds the weights of one output. A vector is one row, and so is a whole `tensor`.
    """

    per: Literal["tensor", "row"] = Field(
        "tensor", description="Whether it holds for each tensor, or for each output's weights."
    )

    def has(self, trait: Trait) -> bool:
        return self.per == "row" if trait is Trait.MATRICES else super().has(trait)

    def apply(self, param: Tensor, state: ProximalState) -> Tensor:
        shape = linalg.matrix_shape(param.shape) if self.per == "row" else (1, -1)
        return self.on_rows(param.reshape(shape), state).reshape(param.shape)

    def on_rows(self, rows: Tensor, state: ProximalState) -> Tensor:
        raise NotImplementedError


def norms(rows: Tensor) -> Tensor:
    """A column of Euclidean norms, also where the squares would overflow or underflow."""
    peaks = rows.abs().amax(1, keepdim=True)
    return peaks * (rows / peaks.where(peaks != 0, 1)).square().sum(1, keepdim=True).sqrt()


def onto_simplex(rows: Tensor, total: float) -> Tensor:
    """Each row's nearest point with no negative entry and this sum (Held et al., 1974)."""
    rows = rows - rows.amax(1, keepdim=True)  # Else large entries would round the total away.
    ranked = rows.sort(1, descending=True).values
    counts = torch.arange(1, rows.shape[1] + 1, device=rows.device)
    shift = ((ranked.cumsum(1) - total) / counts).amax(1, keepdim=True)
    kept = (rows - shift).clamp(min=0)
    return kept * (total / kept.sum(1, keepdim=True))  # The shift's rounding adds up over entries.
