"""Lets an app's scheduler shape the rate, where its numbers were meant for another optimizer.

`OneCycleLR(max_lr=3e-3)` would stall Prodigy, whose `lr` is 1, and a loop that writes Prodigy's
rates into `param_groups` would make AdamW diverge. So each group's `lr` is read as a share of its
peak, and the preset steps at that share of its own rate.
"""

from collections.abc import Sequence
from typing import Any

from optzero.core.blueprint import Blueprint
from optzero.engine.state.hyperparameters import LR_FACTOR


def follow_level(groups: Sequence[dict[str, Any]], blueprint: Blueprint) -> None:
    """Before a step, gives each group the factor that brings its peak to the preset's `lr`.

    The peak is the `max_lr` of `OneCycleLR`. Otherwise it is the highest rate so far, or the
    `lr` that a warm-up is heading for: the app's, unless the rates so far fit the preset's better.
    """
    if blueprint.host is None or blueprint.host.lr is None or not blueprint.lr:
        return
    ours, theirs = blueprint.lr, blueprint.host.lr
    of_rules = [rule.words.get("lr") for rule in blueprint.groups]
    announced = max(float(group.get("max_lr", 0)) for group in groups)
    for group in groups:
        start = float(group.get("initial_lr", group["lr"]))
        peak = max(group.get("peak_lr", 0), start, float(group["lr"]))
        least = theirs if start > ours else min(theirs, ours)
        if group.get("peak_lr", start) in of_rules:  # The config's `groups` gave it.
            least = ours
        group["peak_lr"] = peak
        group[LR_FACTOR] = ours / (announced or max(least, peak))
