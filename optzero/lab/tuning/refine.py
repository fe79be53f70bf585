"""Changes the leader's settings one at a time, and builds on each change that helps."""

import math
import random
from collections.abc import Iterator, Sequence

from optzero.lab.hydra_app.search_space import Dimension
from optzero.lab.training.ledger import Trial

USUAL_FIELDS = ("lr", "weight_decay", "*.momentum", "*.beta*")
"""What is searched, in this order, if `search` is not given."""

_RANDOM_MOVES = 30


def refinements(
    fields: Sequence[Dimension], best: dict[str, float], runs: Sequence[Trial], draw: random.Random
) -> Iterator[dict[str, float]]:
    """Settings near the `best` of a contestant's `runs`.

    Each field but `lr` goes up, or else down, for as long as that helps. After that a few move at
    once, by less than a step.
    """
    usual = {each.name: each for each in fields}
    tried = {item for run in runs for item in run.settings.items()}

    def at(name: str) -> float:
        return best.get(name, _start(usual[name]))

    for name, field in usual.items():
        for side in (1, -1) if name != "lr" else ():
            value = moved(field, at(name), side)
            is_onward = side * (at(name) - _start(field)) >= 0 and value != at(name)
            if is_onward and (name, value) not in tried:
                yield best | {name: value}
    for _ in range(_RANDOM_MOVES * bool(usual)):
        names = draw.sample(list(usual), min(len(usual), draw.randint(1, 3)))
        sizes = {name: draw.choice((-1, 1)) * draw.uniform(0.2, 0.7) for name in names}
        yield best | {name: moved(usual[name], at(name), sizes[name]) for name in names}


def moved(field: Dimension, value: float, steps: float) -> float:
    """A step multiplies a scale, or the horizon of a beta, by √10. A linear range has four."""
    low, high, factor = field.span.low, field.span.high, 10 ** (steps / 2)
    if field.name == "lr":  # It has been bracketed, perhaps far from where it started.
        return float(f"{value * 2**steps:.3g}")
    if 0.5 <= low < high < 1:
        value = round(1 - float(f"{(1 - value) / factor:.2g}"), 12)
    elif not field.span.log:
        value = float(f"{value + steps * (high - low) / 4:.3g}")
    elif value or steps > 0:  # From 0, which switches a thing off, it goes to the middle.
        value = float(f"{value * factor or math.sqrt(low * high):.2g}")
    value = min(max(value, min(low, _start(field))), max(high, _start(field)))
    return round(value) if field.whole else value


def _start(field: Dimension) -> float:
    """A field that is switched off, or holds a word, is searched from the low end of its range."""
    value = field.value
    return value if isinstance(value, int | float) and math.isfinite(value) else field.span.low
