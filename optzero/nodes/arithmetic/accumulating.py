"""Nodes that remember the whole run: a running total, and the point where it began."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Pointwise, PointwiseState, Slot, Trait, register, zeros


class _KnowsFirstStep(Pointwise):
    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"first": float(state.step == 1)}

    def _at_first(self, state: PointwiseState, first: Tensor, later: Tensor) -> Tensor:
        return torch.where(first.new_ones(()) == state.first, first, later)


@register
class Accumulate(_KnowsFirstStep):
    """The sum, the maximum or the minimum of all inputs so far, entry by entry."""

    op: Literal["sum", "max", "min"] = Field("sum", description="How the inputs are combined.")
    shorthand = "op"
    example = {"lr": 0.01, "chain": [{"Div": [["Abs", "Accumulate", {"Add": 1e-3}]]}]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        # What is summed may be a direction or a square, so `Eigenbasis` is told neither.
        return {"total": zeros if self.op == "sum" else zeros.reordered}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        combine = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[self.op]
        total = self._at_first(state, update, combine(state.total, update))  # type: ignore[operator]
        state.total = total
        return total


@register
class InitialParams(_KnowsFirstStep):
    """The parameters as they were at this node's first step."""

    traits = Trait.IGNORES_SCALE
    slots = {"origin": zeros.rotated.positional}
    example = {"lr": 0.01, "chain": [{"Add": [[{"Sub": ["Params", "InitialParams"]}]]}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        origin = self._at_first(state, state.param, state.origin)
        state.origin = origin
        return origin
