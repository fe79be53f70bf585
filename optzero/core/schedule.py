"""A schedule: how a float field, or `lr`, changes with the count of steps."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, model_validator

from optzero.core.curve import Decay, curve
from optzero.core.errors import ConfigError, shown
from optzero.core.fields import Static
from optzero.core.node import Node, Trait, child_fields, label, replaced
from optzero.core.validation import Settings, annotations

Length = Annotated[float, Field(ge=0)]

_DEPENDENT_KEYS = {
    "warmup": {"start", "start_factor"},
    "decay": {"end", "end_factor", "decay_steps"},
}


class Curve(Settings):
    """One entry of `schedules`: a warm-up to the configured value, and a decay from it."""

    warmup: Length | None = Field(None, description="Steps of the rise; below 1, a share of all.")
    start: float | None = Field(None, description="The value from which it rises. By default 0.")
    start_factor: float | None = Field(None, description="`start`, as a share of the value.")
    decay: Decay | None = Field(None, description="The shape of the fall. By default none.")
    power: float | None = Field(None, gt=0, description="For `decay: power`: of what is left.")
    decay_steps: float | None = Field(
        None, gt=0, description="Steps of the fall, the last of the run; below 1, a share of all."
    )
    end: float | None = Field(None, description="The value to which it falls. By default 0.")
    end_factor: float | None = Field(None, description="`end`, as a share of the value.")
    points: tuple[tuple[Length, float], ...] | None = Field(
        None, min_length=1, description="In place of all the above: [step, factor] pairs."
    )

    @model_validator(mode="after")
    def _check_keys(self) -> "Curve":
        given = {name for name, value in self if value is not None}
        if "points" in given and (others := sorted(given - {"points"})):
            raise ValueError(f"`points` is the whole schedule. Remove {', '.join(others)}.")
        if not given & {"warmup", "decay", "points"}:
            raise ValueError("a schedule needs `warmup`, `decay` or `points`.")
        for pair in ({"start", "start_factor"}, {"end", "end_factor"}):
            if pair <= given:
                raise ValueError(f"{' and '.join(sorted(pair))} say the same thing. Keep one.")
        for needed, keys in _DEPENDENT_KEYS.items():
            if needed not in given and (idle := sorted(given & keys)):
                raise ValueError(f"{idle[0]} does nothing without `{needed}`.")
        if self.decay == "power" and self.power is None:
            raise ValueError("`decay: power` needs `power`, such as 2.")
        if self.power is not None and self.decay != "power":
            raise ValueError("power does nothing without `decay: power`.")
        if self.decay == "exponential" and not (self.end or self.end_factor or 0) > 0:
            raise ValueError("an exponential never reaches 0. Give `end` or `end_factor` above it.")
        if self.decay_steps == 1:
            raise ValueError("a fall of 1 step is none. For the whole run, leave decay_steps out.")
        for length in (self.warmup, self.decay_steps, *(step for step, _ in self.points or ())):
            if length and length > 1 and length % 1:
                raise ValueError(f"{length:g} is neither a whole number of steps nor below 1.")
        return self

    @property
    def needs_total(self) -> bool:
        lengths = (self.warmup or 0, *(step for step, _ in self.points or ()))
        endless = self.decay == "inverse_sqrt" and self.decay_steps is None
        return any(0 < length < 1 for length in lengths) or bool(self.decay and not endless)

    def at(self, step: int, value: float, total: int | None) -> float:
        """What a step, counted from 1, gets in place of the configured `value`."""
        if self.points:
            return value * _between([(_steps(s, total), f) for s, f in self.points], step)
        warmup, held = self._phases(total)
        return curve(
            step,
            warmup=warmup,
            decay=self.decay,
            hold_until=held,
            total=total,
            start=self.start if self.start is not None else value * (self.start_factor or 0),
            peak=value,
            end=self.end if self.end is not None else value * (self.end_factor or 0),
            power=self.power or 1,
        )

    def turns(self, total: int | None) -> list[int]:
        """The steps at which the schedule turns, and so takes its extreme values.

        After the last of them it is constant, unless its decay is `inverse_sqrt`.
        Raises ValueError if its phases do not fit into `total`.
        """
        if self.points:
            steps = [_steps(step, total) for step, _ in self.points]
            if steps != sorted(set(steps)):
                raise ValueError(f"the steps of `points` must rise, and they are {shown(steps)}.")
            return sorted({1, *(max(1, step) for step in steps)})
        warmup, held = self._phases(total)
        if self.decay and total is not None and not warmup <= held < total:
            fall = f" and the fall {total - held}" if self.decay_steps else ", leaving no fall"
            raise ValueError(
                f"the warm-up takes {warmup} steps{fall}, and total_steps is {total}. Shorten it, "
                "or give lengths as shares, such as 0.05."
            )
        return sorted({1, max(1, warmup), *([held + 1, (total or held) + 1] if self.decay else [])})

    def _phases(self, total: int | None) -> tuple[int, int]:
        """The last step of the rise, and the last before the fall."""
        warmup = _steps(self.warmup or 0, total)
        if self.decay_steps is None or total is None:
            return warmup, warmup
        return warmup, total - _steps(self.decay_steps, total)


Schedules = Mapping[str, Curve | None]
"""Schedules by their target: `lr`, `weight_decay` and the like, or `Label.field`. None is off."""


def _steps(length: float, total: int | None) -> int:
    """A length in steps. A share is rounded up, as in transformers, but 0.07 of 100 is still 7."""
    return math.ceil(round(length * (total or 0), 6)) if 0 < length < 1 else int(length)


def _between(points: list[tuple[int, float]], step: int) -> float:
    index = bisect_left([at for at, _ in points], step)
    if index in (0, len(points)):
        return points[min(index, len(points) - 1)][1]
    (before, low), (after, high) = points[index - 1 : index + 1]
    return low + (high - low) * (step - before) / (after - before)


def curves_of(node: Node, schedules: Schedules, in_solver: bool = False) -> dict[str, Curve]:
    """The schedule of each of a node's fields that has one.

    A schedule given for the node's label overrides one given for `momentum`, say.
    """
    found: dict[str, Curve | None] = {
        field: schedules[word]
        for word, field in ({} if in_solver else node.words).items()
        if isinstance(field, str) and word in schedules
    }
    for field in type(node).model_fields:
        if (key := f"{label(node)}.{field}") in schedules:
            found[field] = schedules[key]
    return {field: each for field, each in found.items() if each is not None}


def scheduled_fields(
    node: Node, written: Node, curves: Mapping[str, Curve], step: int, total: int | None
) -> dict[str, float]:
    """The scheduled fields at a step. `node` has a group's settings, and `written` the chain's.

    A field that only the group has set to 0 stays there, as the weight decay of biases must.
    """
    values = {field: getattr(node, field) for field in curves}
    return {
        field: curves[field].at(step, value, total) if value or not getattr(written, field) else 0.0
        for field, value in values.items()
    }


def check_field(node: Node, field: str) -> None:
    """Raises ValueError unless the field is one that a schedule can move."""
    info, name = type(node).model_fields[field], f"{label(node)}'s {field}"
    if field in child_fields(type(node)):
        raise ValueError(f"{name} holds a chain. For a factor that changes, schedule a StepSize.")
    if getattr(node, field) is None:
        raise ValueError(f"{name} is null. Give it the value that the schedule is to hold.")
    if type(getattr(node, field)) is not float:
        raise ValueError(f"{name} is not a float, so it cannot be scheduled.")
    if any(isinstance(item, Static) for item in annotations(info)):
        raise ValueError(f"{name} is compiled into kernels, so it cannot be scheduled.")


def check_values(node: Node, written: Node, curves: Mapping[str, Curve], total: int | None) -> None:
    """Raises ValueError if the schedules ever give the node values that it cannot take."""
    for step in sorted({step for each in curves.values() for step in each.turns(total)}):
        values = scheduled_fields(node, written, curves, step, total)
        try:
            changed = replaced(node, **values)
        except ConfigError as error:
            raise ValueError(
                f"at step {step}, {label(node)} would refuse {error} "
                "Change the schedule's start or end."
            ) from None
        if _needs_other_state(node, changed):
            raise ValueError(
                f"at step {step}, {values} would give {label(node)} other state than it starts "
                "with. Such a field cannot be scheduled."
            )


def check_rate(schedule: Curve, lr: float, total: int | None) -> None:
    """Raises ValueError if the schedule ever makes `lr` negative."""
    for step in schedule.turns(total):
        if (rate := schedule.at(step, lr, total)) < 0:
            raise ValueError(f"at step {step}, lr would be {rate:g}. It cannot be negative.")


def _needs_other_state(node: Node, changed: Node) -> bool:
    def slots(of: Node) -> set[Any]:
        try:
            return set(of.declare((3, 2)).items())
        except (ValueError, LookupError):  # It does not take this shape.
            return set()

    traits = [trait for trait in Trait.__members__.values() if trait is not Trait.IGNORES_SCALE]
    return any(node.has(t) != changed.has(t) for t in traits) or not slots(changed) <= slots(node)
