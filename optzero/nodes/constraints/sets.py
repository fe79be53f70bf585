"""Projections onto balls, spheres, simplices and matrices of bounded gain."""

import math
from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor

from optzero.authoring import Positive, Proximal, ProximalState, Separable, Trait, linalg, register
from optzero.nodes.constraints.pieces import ByPieces, norms, onto_simplex


@register
class Ball(ByPieces):
    """Projects the new parameters onto the ball in which their `ord`-norm is at most `radius`.

    It aims a rounding error inside, so that the stored parameters are within the ball in any dtype.
    """

    radius: Positive = Field(1.0, description="The largest norm.")
    ord: Annotated[float, Field(allow_inf_nan=True)] = Field(
        2.0, description="The norm: 1, which gives exact zeros, 2 or inf."
    )
    shorthand = "radius"
    example = {"lr": 0.01, "chain": ["Adam", {"Ball": 2.0}]}

    @field_validator("ord")
    @classmethod
    def _is_known(cls, ord: float) -> float:
        if ord not in (1, 2, math.inf):
            raise ValueError(f"expected 1, 2 or inf, not {ord:g}.")
        return ord

    def separable(self) -> Separable | None:
        return Separable(-self.radius, self.radius) if self.ord == math.inf else None

    def shrinks(self) -> bool:
        return True

    def on_rows(self, rows: Tensor, state: ProximalState) -> Tensor:
        if box := self.separable():
            return rows.clamp(*box.rounded(state.dtype)[:2])
        stored = torch.finfo(state.dtype)
        radius = self.radius * (1 - stored.eps / 2 - 4 * torch.finfo(rows.dtype).eps)
        if self.ord == 2:
            inside = rows / (norms(rows) / radius).clamp(min=1)
        else:
            fits = rows.abs().sum(1, keepdim=True) <= radius
            inside = rows.where(fits, onto_simplex(rows.abs(), radius).copysign(rows))
        if state.dtype is torch.float16:  # Its smallest numbers round by more than a share `eps`.
            gap = stored.tiny * stored.eps
            inside = inside.where(inside.abs() >= stored.tiny, (inside / gap).trunc() * gap)
        return inside


@register
class Sphere(ByPieces):
    """Projects the new parameters onto the sphere of Euclidean norm `radius`.

    Zero goes to the point with equal entries.
    """

    radius: Positive = Field(1.0, description="The norm.")
    shorthand = "radius"
    example = {"lr": 0.01, "chain": ["Adam", {"Sphere": 2.0}]}

    def on_rows(self, rows: Tensor, state: ProximalState) -> Tensor:
        rows = rows.where(rows.any(1, keepdim=True), 1)
        return rows / norms(rows) * self.radius


@register
class Simplex(ByPieces):
    """Projects the new parameters onto the simplex: no entry negative, and a sum of `total`."""

    total: Positive = Field(1.0, description="The sum.")
    shorthand = "total"
    example = {"lr": 0.01, "chain": ["Adam", {"Simplex": {"total": 0.2, "per": "row"}}]}

    def on_rows(self, rows: Tensor, state: ProximalState) -> Tensor:
        return onto_simplex(rows, self.total)


@register
class SpectralCap(Proximal):
    """Lowers each singular value that is over `max` to it, at the cost of an SVD in every step.

    A tensor is the matrix of its first axis by all the others, and a vector is one row.
    """

    max: Positive = Field(1.0, description="The largest singular value.")
    shorthand = "max"
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": ["Adam", {"SpectralCap": 1.5}]}

    def apply(self, param: Tensor, state: ProximalState) -> Tensor:
        if not param.isfinite().all():
            return torch.full_like(param, torch.nan)
        matrix = param.reshape(linalg.matrix_shape(param.shape))
        wide = matrix.cpu().double() if param.device.type == "mps" else matrix.double()
        left, values, right = linalg.svd(wide)
        # Rounding raises the norm by an amount that depends on the entries. So the result is
        # checked as it will be stored, and aimed lower if need be.
        slack, margin = 8 * torch.finfo(wide.dtype).eps, torch.finfo(state.dtype).eps / 4
        while True:
            cap = self.max * max(0.0, 1 - margin - 2 * slack)
            capped = ((left * values.clamp(max=cap)) @ right if values[0] > cap else wide).to(param)
            stored = capped.to(state.dtype).to(wide)
            if torch.linalg.matrix_norm(stored, 2) <= self.max * (1 - slack):
                return capped.reshape(param.shape)
            margin *= 4
