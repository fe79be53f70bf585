"""Gradients estimated from the loss alone. Each hands its estimate to all later nodes."""

from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Distribution,
    Objective,
    Reshaping,
    SearchRange,
    Trait,
    WholeVectorState,
    label,
    register,
    warn,
)

# For each formula, the weight of the loss at each multiple of `h`.
_STENCILS = {
    "forward": {0: -1.0, 1: 1.0},
    "backward": {-1: -1.0, 0: 1.0},
    "central": {-1: -1 / 2, 1: 1 / 2},
    "central4": {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12},
}


class _Differences(Reshaping):
    h: Annotated[float, SearchRange(1e-6, 1e-1, log=True)] = Field(
        1e-3, gt=0, description="Step of the differences."
    )
    formula: Literal["forward", "backward", "central", "central4"] = Field(
        "central",
        description="These take 1, 1, 2 and 4 evaluations a direction, and err by h, h, h² and h⁴.",
    )
    traits = Trait.ESTIMATES

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        self._check_resolution(objective)
        return objective.with_gradient(lambda at: self._estimate(at, state))

    def _estimate(self, at: Objective, state: WholeVectorState) -> Tensor:
        raise NotImplementedError

    def _slope(self, at: Objective, direction: Tensor) -> float:
        total = 0.0
        for multiple, weight in _STENCILS[self.formula].items():
            there = at.moved(direction * (-multiple * self.h), gradient=False) if multiple else at
            total += weight * there.value
        return total / self.h

    def _check_resolution(self, objective: Objective) -> None:
        for param, active in zip(objective.params, objective.active, strict=True):
            if active and param.numel():
                largest = param.abs().max()
                if largest + self.h == largest:
                    warn(
                        f"{label(self)} moves weights by {self.h:g}, which {param.dtype} rounds "
                        "away on the largest ones, so their gradient is lost. Raise "
                        f"nodes.{label(self)}.h, or use a wider dtype."
                    )


@register
class FDM(_Differences):
    """The gradient by finite differences along each variable in turn: for small problems."""

    shorthand = "h"
    example = {"lr": 0.01, "chain": ["FDM", "Adam"]}

    def _estimate(self, at: Objective, state: WholeVectorState) -> Tensor:
        slopes = [0.0] * at.space.size
        for index in _movable(at):
            axis = torch.zeros_like(at.point)
            axis[index] = 1
            slopes[index] = self._slope(at, axis)
        return at.point.new_tensor(slopes)


def _movable(at: Objective) -> Iterator[int]:
    start = 0
    for size, active in zip(at.space.sizes, at.active, strict=True):
        if active:
            yield from range(start, start + size)
        start += size


@register
class SPSA(_Differences):
    """Simultaneous perturbation: estimates the gradient from the loss along random directions.

    It is the mean over directions `z` of `z` times the slope along `z`, over `z`'s variance. Its
    expectation is the gradient, at a cost that does not depend on the number of variables. Within a
    step the directions stay the same, so a search sees one function. Spall, 1992.

    - Spall, 1992: <https://doi.org/10.1109/9.119632>
    """

    n_samples: Count = Field(1, description="Directions in each estimate.")
    distribution: Distribution = Field("rademacher", description="Of the directions.")
    shorthand = "n_samples"
    traits = Trait.ESTIMATES | Trait.RANDOM

    def _estimate(self, at: Objective, state: WholeVectorState) -> Tensor:
        # Drawn again from the step's seed, so that no direction has to be kept.
        state.generator.manual_seed(state.generator.initial_seed())
        total = torch.zeros_like(at.point)
        for _ in range(self.n_samples):
            direction = state.sample(self.distribution, total)
            total.add_(direction, alpha=self._slope(at, direction))
        variance = {"uniform": 1 / 3, "sphere": 1 / len(total)}.get(self.distribution, 1)
        return total.div_(self.n_samples * variance)


@register
class MeZO(SPSA):
    """SPSA along normal directions, to fine-tune a model with no backward pass.

    Malladi et al., 2023. No activations are kept if the closure runs under `torch.no_grad()`.
    Unlike the paper's in-place form, a step does hold a few copies of the trainable parameters,
    so that they are put back exactly and any chain can follow.

    - Malladi et al., 2023: <https://arxiv.org/abs/2305.17333>
    """

    distribution: Distribution = Field("normal", description="Of the directions.")
