"""The values that schedules take over a whole run, for drawing them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optzero.core.node import Chain, label, walk
from optzero.core.schedule import Curve, curves_of
from optzero.engine.state.hyperparameters import GroupSettings, in_group


class Trajectory(NamedTuple):
    """What one schedule gives `lr`, or the field `name`, at some steps of the run."""

    name: str
    schedule: Curve
    steps: list[int]  # Empty if it needs the length of the run, and that is not known.
    values: list[float]


def trajectories(
    settings: GroupSettings, group: Mapping[str, Any], chain: Chain, total: int | None, count: int
) -> Iterator[Trajectory]:
    """Each schedule of a group, at `count` evenly spaced steps."""
    moved = [("lr", settings.configured_lr, settings.schedules.get("lr"))]
    for _, written in walk(chain):
        node = in_group(written, group, settings.overrides)
        for field, curve in curves_of(node, settings.schedules).items():
            if getattr(node, field) or not getattr(written, field):
                moved.append((f"{label(node)}.{field}", getattr(node, field), curve))
    for name, value, schedule in dict.fromkeys(moved):
        if schedule is None:
            continue
        steps = []
        if total is not None or not schedule.needs_total:
            last = total or schedule.turns(None)[-1] * (10 if schedule.decay else 2)
            steps = [1 + round((last - 1) * index / (count - 1)) for index in range(count)]
        scale = settings.lr_scale if name == "lr" else 1.0
        yield Trajectory(
            name, schedule, steps, [scale * schedule.at(s, value, total) for s in steps]
        )
