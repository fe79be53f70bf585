"""Changes the leader's settings one at a time, and builds on each change that helps."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from optzero.core.fields import SearchRange
from optzero.lab.training.ledger import Facts, Trial
from optzero.lab.tuning.contestants import Contestant
from optzero.lab.tuning.edits import EDITS

USUAL_FIELDS = ("lr", "*.momentum", "*.beta*", "weight_decay")
"""What is searched if `search` is not given."""

_HORIZON = 0.05
"""A beta or a momentum is first moved towards a horizon of this share of the run."""

_RANDOM_MOVES = 30


@dataclass(frozen=True)
class Axis:
    """One searched number. A step multiplies it, or the horizon of a beta, by √10."""

    span: SearchRange
    default: float
    whole: bool = False

    def moved(self, value: float, steps: float) -> float:
        """The value after so many steps, within the range. A linear range has four steps."""
        low, high = self.span.low, self.span.high
        factor = 10 ** (steps / 2)
        if self._is_decay:
            value = round(1 - float(f"{(1 - value) / factor:.2g}"), 12)
        elif not self.span.log:
            value = float(f"{value + steps * (high - low) / 4:.3g}")
        elif value or steps > 0:  # From 0, which switches a thing off, it goes to the middle.
            value = float(f"{value * factor or math.sqrt(low * high):.3g}")
        value = min(max(value, min(low, self.default)), max(high, self.default))
        return round(value) if self.whole else value

    def misfit(self, steps: int) -> float:
        """By how many steps a beta could move towards the horizon that suits the run's length."""
        if not (self._is_decay and steps and self.default < 1):
            return 0
        suited = min(max(1 - 1 / (_HORIZON * steps), self.span.low), self.span.high)
        return 2 * math.log10((1 - max(self.default, self.span.low)) / (1 - suited))

    @property
    def _is_decay(self) -> bool:
        """A beta acts through its horizon, `1 / (1 - beta)`."""
        return 0.5 <= self.span.low < self.span.high < 1


def refinements(
    contestant: Contestant,
    best: dict[str, float],
    trials: Sequence[Trial],
    patterns: Sequence[str],
    facts: Facts,
    draw: random.Random,
) -> Iterator[dict[str, float]]:
    """Settings near the `best` of a contestant's `trials`, the most promising first.

    Each edit and each field is tried once. Then those that helped go further, and the others go
    the other way. After that, a few move at once, at random.
    """
    axes = {
        each.name: Axis(each.span, _number(each.value, each.span), each.whole)
        for pattern in patterns
        for each in contestant.dimensions
        if each.matches(pattern) and each.name != "lr"
    }
    fields = sorted(axes, key=lambda name: -abs(axes[name].misfit(facts.steps)))
    starts = {name: start for name, edit in EDITS.items() if (start := edit.start(facts))}
    for name, (first, span) in starts.items():
        if span is not None and name in best:
            axes[name] = Axis(span, first, EDITS[name].whole)
    tried = {item for trial in trials for item in trial.settings.items()}

    def steps(name: str) -> list[dict[str, float]]:
        axis, now = axes[name], best.get(name, axes[name].default)
        side = 1 if (now - axis.default or axis.misfit(facts.steps)) >= 0 else -1
        values = (axis.moved(now, side), axis.moved(now, -side))
        fresh = (v for v in values if v not in (now, axis.default) and (name, v) not in tried)
        return [best | {name: value} for value in fresh]

    for name in filter(None, chain.from_iterable(zip_longest(fields, starts))):
        if not any(name == other for other, _ in tried):
            yield from [best | {name: starts[name][0]}] if name in starts else steps(name)[:1]
    for name in sorted(axes, key=lambda name: name not in best):
        yield from steps(name)
    if "lr" in patterns and contestant.lr:
        axes["lr"] = Axis(SearchRange(best["lr"] / 2, best["lr"] * 2, log=True), best["lr"])
    for _ in range(_RANDOM_MOVES * bool(axes)):
        names = draw.sample(list(axes), min(len(axes), draw.randint(1, 3)))
        sizes = {name: draw.choice((-1, 1)) * draw.uniform(0.2, 0.7) for name in names}
        yield best | {n: axes[n].moved(best.get(n, axes[n].default), sizes[n]) for n in names}


def _number(value: object, span: SearchRange) -> float:
    """A field that is switched off, or holds a word, is searched from the low end of its range."""
    return value if isinstance(value, int | float) and math.isfinite(value) else span.low
