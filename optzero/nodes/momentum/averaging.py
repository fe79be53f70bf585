"""Averages over a window of the last inputs. Until the window is full, over those there are."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor

from optzero.authoring import Pointwise, PointwiseState, SearchRange, Slot, register, ring

_HistorySize = Annotated[
    int, SearchRange(2, 20), Field(ge=1, description="How many inputs, this one included.")
]


class _Window(Pointwise):
    def _length(self) -> int:
        raise NotImplementedError

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {"history": ring(self._length()).rotated}

    def _window(self, update: Tensor, state: PointwiseState) -> list[Tensor]:
        """The last inputs, oldest first, with zeros in place of those before the first."""
        oldest, *others = state.history
        return [*others, oldest.copy_(update)]


@register
class Averaging(_Window):
    """The mean of the last `history_size` inputs."""

    history_size: _HistorySize
    shorthand = "history_size"
    example = {"lr": 0.01, "chain": [{"Averaging": 3}]}

    def _length(self) -> int:
        return self.history_size

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"count": float(min(state.step, self.history_size))}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        first, *others = self._window(update, state)
        return sum(others, first) / state.count


@register
class WeightedAveraging(_Window):
    """The weighted sum of the last inputs, divided by the sum of the weights in use."""

    weights: tuple[float, ...] = Field(
        min_length=1, description="One weight per input, the oldest's first."
    )
    shorthand = "weights"
    example = {"lr": 0.01, "chain": [{"WeightedAveraging": [1.0, 2.0, 3.0]}]}

    @field_validator("weights")
    @classmethod
    def _check_sums(cls, weights: tuple[float, ...]) -> tuple[float, ...]:
        for step, total in enumerate(accumulate(reversed(weights)), 1):
            if abs(total) <= 1e-12 * max(map(abs, weights[-step:])):
                raise ValueError(
                    f"step {step} would divide by the sum of {list(weights[-step:])}, which is 0. "
                    "Change one of those weights."
                )
        return weights

    def _length(self) -> int:
        return len(self.weights)

    def coefficients(self, state: PointwiseState) -> dict[str, Sequence[float]]:
        total = sum(self.weights[-state.step :])
        return {"shares": tuple(weight / total for weight in self.weights)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        mean = torch.zeros_like(update)
        for past, share in zip(self._window(update, state), state.shares, strict=True):
            mean.add_(past, alpha=share)
        return mean


@register
class MedianAveraging(_Window):
    """The median of the last `history_size` inputs. An even count takes the midpoint."""

    history_size: _HistorySize
    shorthand = "history_size"
    example = {"lr": 0.01, "chain": [{"MedianAveraging": 3}]}

    def _length(self) -> int:
        return self.history_size

    def coefficients(self, state: PointwiseState) -> dict[str, float | Sequence[float]]:
        # A kernel cannot index by the step count. So empty places are made to sort last, and all
        # but the middle ranks are clamped to 0.
        size = self.history_size
        count = min(state.step, size)
        middle = {(count - 1) // 2, count // 2}
        return {
            "padding": (math.inf,) * (size - count) + (0.0,) * count,
            "limits": tuple(math.inf if rank in middle else 0.0 for rank in range(size)),
            "share": 1 / len(middle),
        }

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        window = zip(self._window(update, state), state.padding, strict=True)
        ranked = _sorted([past + padding for past, padding in window])
        median = torch.zeros_like(update)
        for values, limit in zip(ranked, state.limits, strict=True):
            median.add_(values.clamp(-limit, limit), alpha=state.share)
        return median


def _sorted(tensors: list[Tensor]) -> list[Tensor]:
    """Sorts each entry across the tensors, with NaN last, by Batcher's odd-even merges.

    Unlike `torch.sort` that is elementwise, so it can run in a kernel.
    """
    count = len(tensors)
    for level in range((count - 1).bit_length()):
        run = 2**level  # Sorted runs of this length are merged in pairs.
        for gap in (run >> shift for shift in range(level + 1)):
            for low in range(gap % run, count - gap):
                leads = (low - gap % run) // gap % 2 == 0
                if leads and low // (2 * run) == (low + gap) // (2 * run):
                    a, b = tensors[low], tensors[low + gap]
                    tensors[low], tensors[low + gap] = a.fmin(b), a.maximum(b)
    return tensors
