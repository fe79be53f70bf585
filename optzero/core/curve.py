"""The curve of every warm-up and decay: a linear rise, a plateau and a fall."""

import math
from typing import Literal

Decay = Literal["linear", "cosine", "power", "exponential", "inverse_sqrt"]


def curve(
    step: float,
    *,
    warmup: float = 0,
    decay: Decay | None = None,
    hold_until: float | None = None,
    total: float | None = None,
    start: float = 0.0,
    peak: float = 1.0,
    end: float = 0.0,
    power: float = 1,
) -> float:
    """The value at a step of a curve that rises from `start` to `peak`, and falls to `end`.

    As with torch's schedulers, the first step of the fall still gets `peak`, and the step after
    `total` is the first that gets `end`.

    Args:
        step: Counted from 1.
        warmup: The first step that gets `peak`.
        decay: The shape of the fall. With None the curve stays at `peak`.
        hold_until: The last step before the fall. By default `warmup`.
        total: The last step of the fall. `inverse_sqrt` never ends, and ignores it.
        start: The value that step 0 would get.
        peak: The value of the plateau.
        end: The value after the fall.
        power: An exponent on the share of the fall that is left.

    Returns:
        The value at `step`.

    Examples:
        >>> [curve(step, warmup=2, decay="linear", total=4) for step in range(1, 6)]
        [0.5, 1.0, 1.0, 0.5, 0.0]
    """
    if step < warmup:
        return start + (peak - start) * step / warmup
    held = warmup if hold_until is None else hold_until
    fallen = step - 1 - held
    if decay is None or fallen <= 0:
        return peak
    if decay == "inverse_sqrt":
        return end + (peak - end) * math.sqrt(max(held, 1) / (max(held, 1) + fallen))
    if total is None:
        raise ValueError(f"A {decay} decay needs `total`, its last step.")
    left = max(0.0, 1 - fallen / (total - held))
    if decay == "exponential":
        return float(peak**left * end ** (1 - left)) if peak > 0 else 0.0
    height = (1 - math.cos(math.pi * left)) / 2 if decay == "cosine" else left
    return float(end + (peak - end) * height**power)
