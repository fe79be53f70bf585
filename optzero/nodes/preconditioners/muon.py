"""Orthogonalised updates: the parts of Muon and NorMuon."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Epsilon,
    PerTensor,
    PerTensorState,
    SearchRange,
    Slot,
    Trait,
    full,
    linalg,
    register,
)

_ADAM_RMS = 0.2  # The typical size of an entry of Adam's update (Liu et al., 2025).


@register
class Orthogonalize(PerTensor):
    """`U Vᵀ`, where `U S Vᵀ` is the update as a matrix: its first axis by all the others.

    After momentum this is Muon (Jordan et al., 2024). `newton_schulz` is Muon's iteration, which
    leaves singular values near 1; `polar_express` (Amsel et al., 2025) converges to 1; `svd` is
    exact. A vector is a matrix of one row. Zero singular values stay zero.

    - Jordan et al., 2024: <https://kellerjordan.github.io/posts/muon/>
    - Amsel et al., 2025: <https://arxiv.org/abs/2505.16932>
    """

    method: Literal["newton_schulz", "polar_express", "svd"] = Field(
        "newton_schulz", description="How the factor is computed."
    )
    steps: Annotated[int, SearchRange(3, 8)] = Field(5, ge=1, description="Steps of the iteration.")
    quintic: tuple[float, float, float] = Field(
        (3.4445, -4.775, 2.0315),
        description="`(a, b, c)`: a step of `newton_schulz` maps `s` to `a s + b s³ + c s⁵`.",
    )
    eps: Epsilon = Field(0.0, description="Floor on the norm that the iteration divides by first.")
    scale: Literal["original", "match_rms_adamw", "none"] = Field(
        "original",
        description="Multiplies by `sqrt(max(1, rows/columns))`; by `0.2 * sqrt(max(rows, "
        "columns))`, which lets Muon share AdamW's `lr`; or by 1.",
    )
    precision: Literal["auto", "full", "bfloat16"] = Field(
        "auto",
        description="Of the iteration. `auto` lowers float32 to bfloat16 where that is faster: "
        "on a device with units for it, and on a CPU from 96 rows and columns on.",
    )
    shorthand = "method"
    stacks = True
    traits = Trait.IGNORES_SCALE | Trait.MATRICES

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        matrices = linalg.as_matrices(update)
        if self.method == "svd":
            result: Tensor = state.share(linalg.polar_by_svd, matrices)
        else:
            fixed = self.method == "newton_schulz"
            steps = [self.quintic] * self.steps if fixed else linalg.polar_express(self.steps)
            dtype = torch.bfloat16 if self._lowers(matrices) else update.dtype
            iterate = partial(linalg.polar_by_iteration, quintics=steps, dtype=dtype, eps=self.eps)
            result = state.share(iterate, matrices)
        factor = self._factor(*matrices.shape[1:])
        return (result if factor == 1 else result.mul_(factor)).reshape(update.shape)

    def _lowers(self, matrices: Tensor) -> bool:
        if self.precision != "auto":
            return self.precision == "bfloat16"
        side = min(matrices.shape[1:])
        return matrices.dtype == torch.float32 and linalg.bfloat16_is_faster(matrices.device, side)

    def _factor(self, rows: int, columns: int) -> float:
        if self.scale == "match_rms_adamw":
            return float(_ADAM_RMS * max(rows, columns) ** 0.5)
        return max(1, rows / columns) ** 0.5 if self.scale == "original" else 1.0


@register
class NorMuon(PerTensor):
    """Divides each row by the root of a running average of its mean square, and keeps the norm.

    After `Orthogonalize` this is NorMuon (Li et al., 2025): every neuron gets a step of the same
    size. The matrix keeps the Frobenius norm that it came with, as in the authors' code; the
    paper's fixed size is `Orthogonalize`'s `scale: match_rms_adamw`.

    - Li et al., 2025: <https://arxiv.org/abs/2510.05491>
    """

    beta: Beta = Field(0.95, description="Decay of the rows' mean squares.")
    eps: Epsilon = Field(1e-10, description="Added to the root.")
    shorthand = "beta"
    stacks = True
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": ["Orthogonalize", "NorMuon"]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {"mean_square": full(0.0, (linalg.matrix_shape(shape)[0], 1)).reordered}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        matrices, tiny = linalg.as_matrices(update), torch.finfo(update.dtype).tiny
        lengths = torch.linalg.vector_norm(matrices, dim=2, keepdim=True)
        state.mean_square.lerp_(lengths.square() / matrices.shape[2], 1 - self.beta)
        divisors = state.mean_square.sqrt().add_(self.eps).clamp_(min=tiny)
        before = lengths.norm(dim=1, keepdim=True)
        after = (lengths / divisors).norm(dim=1, keepdim=True).clamp_(min=tiny)
        result: Tensor = matrices / divisors.mul_(after / before.clamp_(min=tiny)).clamp_(min=tiny)
        return result.view(update.shape)
