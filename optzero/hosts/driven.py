"""What the adapters of all hosts ask of an optimizer, and do to it."""

from typing import Any, NamedTuple, Protocol

from optzero.core.node import walk
from optzero.model.groups import settings_of
from optzero.nodes.step_size.step_size import Schedule, Warmup


class Driven(Protocol):
    """The part of `Modular` that hosts use. They cannot import it, since it imports them."""

    param_groups: list[dict[str, Any]]
    defaults: dict[str, Any]
    total_steps: int | None
    training: bool
    calls_per_update: int
    _binding: Any

    def train(self, mode: bool = True) -> None: ...
    def hyperparameters(self) -> list[dict[str, Any]]: ...
    def _rebuild(self, groups: list[dict[str, Any]], **overrides: Any) -> None: ...


def unwrapped(optimizer: Any) -> Driven | None:
    """The optzero optimizer inside the wrappers of Lightning, Accelerate or DeepSpeed, if any."""
    while optimizer is not None and not hasattr(optimizer, "_binding"):
        inner = getattr(optimizer, "optimizer", None)
        optimizer = None if inner is optimizer else inner
    return None if optimizer is None else optimizer._binding.optimizer


def steps_taken(optimizer: Driven) -> int:
    """How many updates the optimizer has made: the count that drives its schedules."""
    return int(optimizer._binding.progress.steps) // optimizer.calls_per_update


class RateShape(NamedTuple):
    """What a config does to a group's learning rate over the run."""

    rises: bool
    falls: bool


def rate_shapes(optimizer: Driven) -> list[RateShape]:
    """For each group, what `schedules.lr` and the nodes `Warmup` and `Schedule` do together."""
    blueprint = optimizer._binding.blueprint
    nodes = [node for _, node in walk(blueprint.chain, solvers=False)]
    rises = any(isinstance(node, Warmup) for node in nodes)
    rises |= any(isinstance(node, Schedule) and node.warmup_steps > 0 for node in nodes)
    falls = any(isinstance(node, Schedule) for node in nodes)
    shapes = []
    for group in optimizer.param_groups:
        curve = settings_of(group, blueprint).schedules.get("lr")
        factors = [factor for _, factor in curve.points] if curve and curve.points else [1.0]
        own_rise = bool(curve and curve.warmup) or factors[0] < max(factors)
        own_fall = bool(curve and curve.decay) or min(factors[1:], default=1.0) < max(factors)
        shapes.append(RateShape(rises or own_rise, falls or own_fall))
    return shapes


def values_to_log(optimizer: Driven, prefix: str = "optzero") -> dict[str, float]:
    """The last step's rate and scheduled values, as `optzero/lr` or `optzero/group1/NAG.momentum`.

    These go to a host's logger as often as its own values do.
    """
    keys = ["lr", *optimizer._binding.blueprint.scheduled()]
    groups = optimizer.param_groups
    logged: dict[str, float] = {}
    for number, values in enumerate(optimizer.hyperparameters()):
        # The host's scheduler has already set the next step's `lr`.
        values["lr"] = groups[number].get("scheduled_lr", values["lr"])
        place = f"{prefix}/group{number}" if len(groups) > 1 else prefix
        logged |= {f"{place}/{key}": values[key] for key in keys if key in values}
    return logged


def health_to_log(optimizer: Driven, prefix: str = "optzero") -> dict[str, float]:
    """A monitor's figures, as `optzero/grad_norm`, once after each step that it has measured."""
    return {f"{prefix}/{key}": own for key, own in optimizer._binding.monitor.take("host").items()}
