"""Nodes that recall earlier steps, or compare this one with the last."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Floor,
    Pointwise,
    PointwiseState,
    Slot,
    Trait,
    ones,
    register,
    ring,
    zeros,
)


@register
class Previous(Pointwise):
    """The input of `n` steps ago, or the oldest there is."""

    n: Count = Field(1, description="The delay in steps. Each costs a copy of the update.")
    shorthand = "n"

    def declare(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"inputs": ring(self.n).rotated}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"first": float(state.step == 1), "filling": float(state.step < self.n)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        inputs, one = state.inputs, update.new_ones(())
        oldest = torch.where(one == state.first, update, inputs[0])
        if self.n > 1:  # Until the ring is full, the first input is handed on from slot to slot.
            inputs[1].copy_(torch.where(one == state.filling, oldest, inputs[1]))
        inputs[0].copy_(update)
        return oldest


class _WithLast(Pointwise):
    source: ClassVar[Literal["update", "grad", "param"]] = "update"
    slots = {"previous": zeros.rotated}

    def compare(self, current: Tensor, previous: Tensor) -> Tensor:
        return current - previous

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        current = update if self.source == "update" else getattr(state, self.source)
        result = self.compare(current, state.previous)
        state.previous.copy_(current)
        return result


@register
class LastDifference(_WithLast):
    """`u` less the previous `u`, which starts at 0."""

    example = {"lr": 0.01, "chain": [{"Add": "LastDifference"}]}


@register
class LastGradDifference(_WithLast):
    """`g` less the previous `g`, which starts at 0."""

    source = "grad"
    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Adam", {"Add": "LastGradDifference"}]}


@register
class LastParamDifference(_WithLast):
    """`p` less the previous `p`, which starts at 0."""

    source = "param"
    slots = {"previous": zeros.rotated.positional}
    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Sub": "LastParamDifference"}]}


@register
class LastProduct(_WithLast):
    """`u` times the previous `u`, which starts at 1."""

    slots = {"previous": ones}
    example = {"lr": 0.01, "chain": ["Adam", "LastProduct", "GradSign"]}

    def compare(self, current: Tensor, previous: Tensor) -> Tensor:
        return current * previous


class _Ratio(_WithLast):
    numerator: Literal["cur", "prev"] = Field("cur", description="Which input is on top.")
    shorthand = "numerator"
    slots = {"previous": ones}

    def divide(self, top: Tensor, bottom: Tensor) -> Tensor:
        raise NotImplementedError

    def compare(self, current: Tensor, previous: Tensor) -> Tensor:
        if self.numerator == "cur":
            return self.divide(current, previous)
        return self.divide(previous, current)


@register
class LastRatio(_Ratio):
    """`u` over the previous `u`, which starts at 1. It is 1 where the denominator is 0."""

    example = {"lr": 0.01, "chain": ["Adam", "LastRatio", {"ClipValue": 1.0}, "GradSign"]}

    def divide(self, top: Tensor, bottom: Tensor) -> Tensor:
        return torch.where(bottom == 0, 1, top / bottom)


@register
class LastAbsoluteRatio(_Ratio):
    """`abs(u)` over the previous `abs(u)`, which starts at 1."""

    eps: Floor = Field(1e-8, description="Floor on the denominator.")
    example = {"lr": 0.01, "chain": ["Adam", "LastAbsoluteRatio", {"ClipValue": 1.0}, "GradSign"]}

    def divide(self, top: Tensor, bottom: Tensor) -> Tensor:
        return top.abs() / bottom.abs().clamp(min=self.eps)
