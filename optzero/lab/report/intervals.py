"""Means with their 95% intervals, by Student's t."""

import statistics
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optzero.core.errors import optional_import


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the interval, or None if there are too few samples."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        margin = _margin("ttest_1samp", samples, 0) if len(samples) > 1 else None
        return cls(statistics.fmean(samples), margin)

    @classmethod
    def of_difference(
        cls, one: Mapping[Hashable, float], other: Mapping[Hashable, float]
    ) -> "Estimate":
        """`one` less `other`, both by seed: in pairs if the seeds agree, and else as Welch does."""
        if one.keys() == other.keys():
            return cls.of([one[seed] - other[seed] for seed in one])
        first, second = list(one.values()), list(other.values())
        enough = min(len(first), len(second)) > 1
        margin = _margin("ttest_ind", first, second, equal_var=False) if enough else None
        return cls(statistics.fmean(first) - statistics.fmean(second), margin)

    def __str__(self) -> str:
        margin = "" if self.margin is None else f" ± {rounded(self.margin, 2)}"
        return rounded(self.mean, 3) + margin


def rounded(value: float, digits: int) -> str:
    """To so many significant digits, with no exponent for ordinary sizes."""
    return f"{float(f'{value:.{digits}g}'):g}"


def _margin(test: str, *samples: Any, **options: Any) -> float:
    stats = optional_import("scipy.stats", extra="lab")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Of samples that are all equal.
        low, high = getattr(stats, test)(*samples, **options).confidence_interval(0.95)
    return float(high - low) / 2 if high > low else 0.0  # Equal samples give NaN.
