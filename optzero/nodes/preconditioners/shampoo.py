"""Shampoo: Adagrad's full matrix, approximated by one factor for each axis."""

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Count,
    Epsilon,
    Inner,
    PerTensor,
    PerTensorState,
    SearchRange,
    Slot,
    Trait,
    identity,
    linalg,
    register,
    zeros,
)
from optzero.nodes.preconditioners.refresh import FAILURES, adopt, is_due, restrained


class OuterProducts(PerTensor):
    """The fields of a node that adds up outer products of its input."""

    decay: Annotated[float, Field(gt=0, le=1), SearchRange(0.8, 1)] | None = Field(
        None, description="Multiplies the statistics before they gain a term."
    )
    beta: Beta | None = Field(None, description="Makes the statistics averages with this decay.")
    inner: Inner = Field((), description="Its output is preconditioned, in place of the input.")
    stacks = True
    traits = Trait.IGNORES_SCALE

    def weights(self) -> tuple[float, float]:
        """What the old statistic is multiplied by, and the new term."""
        decay = self.decay or 1.0
        return (decay, 1.0) if self.beta is None else (decay * self.beta, 1 - self.beta)


@register
class Shampoo(OuterProducts):
    """Shampoo: preconditions each axis of a tensor by a matrix of its own.

    It gives `L^(-1/4) U R^(-1/4)` for a matrix, with `L` the sum of `U Uᵀ` and `R` that of `Uᵀ U`.
    Gupta et al., 2018. In general each of the `k` axes of size 2 to `max_dim` has a statistic,
    which is raised to `-1/(2k)`. A tensor with no such axis gets diagonal Adagrad. A factorisation
    that fails is retried in float64; then the last root is kept; the third in a row is an error.

    Roots that are kept for several steps amplify directions that are new since, by up to
    `reg^(-1/2)`. So between refreshes a result keeps its direction, and is shortened to at most
    about twice the length that fresh roots would give.

    - Gupta et al., 2018: <https://arxiv.org/abs/1802.09568>
    """

    reg: Epsilon = Field(1e-6, description="Statistics start at this times the identity.")
    update_freq: Count = Field(10, description="Steps from one computation of roots to the next.")
    exp_override: Annotated[float, Field(gt=0), SearchRange(1, 8)] | None = Field(
        None, description="Takes the place of `2k` in the power."
    )
    merge_small: bool = Field(
        True, description="Merges the smallest axes up to `max_dim`, but leaves at least two."
    )
    max_dim: int = Field(2000, ge=1, description="Longer axes are not preconditioned.")
    precondition_1d: bool = Field(True, description="Whether vectors get a matrix, or Adagrad.")
    adagrad_eps: Epsilon = Field(1e-8, description="Added to the root in diagonal Adagrad.")
    traits = Trait.IGNORES_SCALE | Trait.MATRICES
    example = {"lr": 0.1, "chain": ["Shampoo"]}

    def has(self, trait: Trait) -> bool:
        return super().has(trait) and not (trait is Trait.IGNORES_SCALE and self.exp_override)

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        _, sizes, axes = self._layout(shape)
        if not axes:
            return {"total": zeros}
        statistics = {f"statistic{axis}": identity(sizes[axis], self.reg) for axis in axes}
        return statistics | {f"root{axis}": identity(sizes[axis]) for axis in axes} | FAILURES

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        order, sizes, axes = self._layout(update.shape[1:])
        keep, gain = self.weights()
        if not axes:
            root = state.total.mul_(keep).addcmul_(update, update, value=gain).sqrt()
            return state.inner / root.add_(self.adagrad_eps).clamp_(torch.finfo(root.dtype).tiny)

        statistics = [getattr(state, f"statistic{axis}") for axis in axes]
        roots = [getattr(state, f"root{axis}") for axis in axes]
        merged = update.permute(order).reshape(-1, *sizes)
        for axis, statistic in zip(axes, statistics, strict=True):
            linalg.add_gram_(statistic, linalg.unfolded(merged, axis), keep, gain)
        order_of_root = self.exp_override or 2 * len(axes)
        if fresh := is_due(state.step, self.update_freq):
            power = partial(linalg.inverse_root, root=order_of_root)
            adopt(self, state, roots, [state.share(power, matrix) for matrix in statistics])

        permuted = state.inner.permute(order)
        result: Tensor = permuted.reshape(-1, *sizes)
        for axis, root in zip(axes, roots, strict=True):
            result = linalg.multiplied(result, root, axis)
        if not fresh:
            growths = [
                linalg.growth(statistic, root, order_of_root, linalg.unfolded(result, axis))
                for axis, statistic, root in zip(axes, statistics, roots, strict=True)
            ]
            result = restrained(result, growths, order_of_root)
        return result.reshape(permuted.shape).movedim(tuple(range(len(order))), order)

    def _layout(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...], list[int]]:
        """How to permute a stack, the sizes to reshape to, and which axes have a statistic."""
        order, sizes = _merged(tuple(shape), self.max_dim if self.merge_small else 0)
        if len(shape) < 2 and not self.precondition_1d:
            return order, sizes, []
        return order, sizes, [axis for axis, size in enumerate(sizes) if 2 <= size <= self.max_dim]


@cache
def _merged(shape: tuple[int, ...], limit: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Moves the smallest axes to the end and makes them one, of at most `limit` entries."""
    # Among equals the later axes go first, so that a conv weight becomes its matrix view.
    by_size = sorted(range(len(shape)), key=lambda axis: (shape[axis], -axis))
    small: list[int] = []
    for count in range(2, len(shape)):
        if math.prod(shape[axis] for axis in by_size[:count]) <= limit:
            small = sorted(by_size[:count])
    rest = [axis for axis in range(len(shape)) if axis not in small]
    sizes = [shape[axis] for axis in rest]
    sizes += [math.prod(shape[axis] for axis in small)] if small else []
    return (0, *(axis + 1 for axis in rest + small)), tuple(sizes)
