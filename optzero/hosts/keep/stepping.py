"""What a step does for an app whose loop and scheduler were written for another optimizer.

`OneCycleLR(max_lr=3e-3)` would stall Prodigy, whose `lr` is 1, and a loop that writes Prodigy's
rates into `param_groups` would make AdamW diverge. So where the preset's own `lr` holds, each
group's `lr` is read as a share of its peak, and the preset steps at that share of its rate.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optzero.config.resolve.lr_like import LABEL
from optzero.core.blueprint import Blueprint
from optzero.core.node import label, walk
from optzero.core.stops import Stop
from optzero.engine.state.hyperparameters import LR_FACTOR, taken_words

_PEAK = "peak_lr"
_NO_PROGRESS = (Stop.STATIONARY, Stop.NO_STEP, Stop.NOT_DOWNHILL, Stop.ROUNDING, Stop.NON_FINITE)


def group_keys(blueprint: Blueprint) -> dict[str, Any]:
    """Keys that each group has from the start, because schedulers or savers look for them then."""
    if blueprint.host is None:
        return {}
    keys = {} if blueprint.host.lr is None else {_PEAK: 0.0, LR_FACTOR: 1.0}
    is_other_method = keys or any(label(node) == LABEL for _, node in walk(blueprint.chain))
    if is_other_method and not {"betas", "momentum"} & taken_words(blueprint.chain):
        keys["momentum"] = 0.0  # OneCycleLR and CyclicLR insist on one to cycle.
    return keys


def needs_attention(blueprint: Blueprint) -> bool:
    """Whether `follow_level` or `further_iterations` has anything to do."""
    return blueprint.host is not None and blueprint.host.lr is not None


def follow_level(groups: Sequence[dict[str, Any]], blueprint: Blueprint) -> None:
    """Before a step, gives the groups the factor that brings their peak to the preset's `lr`.

    The peak is the `max_lr` of `OneCycleLR`. Otherwise it is the highest rate so far, or the
    `lr` that a warm-up is heading for: the app's, unless the rates so far fit the preset's better.
    """
    if blueprint.host is None or blueprint.host.lr is None or not blueprint.lr:
        return
    ours, theirs = blueprint.lr, blueprint.host.lr
    of_rules = [rule.words.get("lr") for rule in blueprint.groups]
    announced = max(float(group.get("max_lr", 0)) for group in groups)
    for group in groups:
        group[_PEAK] = max(group.get(_PEAK, 0.0), float(group["lr"]))
    tops = [max(float(group.get("initial_lr", 0)), group[_PEAK]) for group in groups]
    top = max((each for each in tops if each not in (ours, *of_rules)), default=0.0)
    least = theirs if top > ours else min(theirs, ours)
    if top and ours not in tops and all("initial_lr" in group for group in groups):
        least = top  # A scheduler starts from other rates than the app's `lr`, as CyclicLR does.
    for group, own in zip(groups, tops, strict=True):
        if own in of_rules and not announced:  # The config's `groups` gave it, for the preset.
            peak = ours
        elif blueprint.host.warm_up:
            peak = announced or (ours if own == ours else max(least, top))
        else:
            peak = max(each[_PEAK] for each in groups) or ours
        group[LR_FACTOR] = ours / peak


def further_iterations(blueprint: Blueprint, stops: Mapping[str, tuple[str, str]]) -> Iterator[int]:
    """Counts the iterations after the first that one `step` of torch's LBFGS would take.

    `stops` is read anew each time, to end them once the search gets nowhere.
    """
    for count in range(1, blueprint.host.iterations if blueprint.host else 1):
        if any(reason in _NO_PROGRESS for reason, _ in stops.values()):
            return
        yield count
