"""What a chain's constraints and penalties amount to, for searches and for `minimize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optzero.core.constraints import acts
from optzero.core.flow import Flow
from optzero.core.kinds import Container
from optzero.core.node import Chain, walk
from optzero.core.objective import Objective
from optzero.core.space import Space, masked
from optzero.engine.stages.container import ContainerStage
from optzero.engine.stages.per_tensor import is_pure
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.stages.subsets import Subset
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param

Interval = tuple[Tensor, Tensor]
"""A lower and an upper bound in a parameter's dtype, each of a shape that broadcasts to its own."""


@dataclass(frozen=True, eq=False)
class _Rule:
    """A constraint or a penalty, with the indices of its parameters."""

    site: Site
    members: list[int]
    containers: list[ContainerStage]


class _AtRate:
    """Hyperparameters whose `lr` is a search's step size."""

    def __init__(self, hyperparameters: Any) -> None:
        self._hyperparameters, self.rate = hyperparameters, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hyperparameters, name)

    def lr(self, site: Site, groups: tuple[int, ...]) -> float:
        return self.rate


class Region:
    """The `Proximal` nodes of the coming step, and the bounds that `minimize` was `given`.

    `bind` makes the stage that runs such a node on some parameters.
    """

    def __init__(
        self,
        runtime: Runtime,
        chain: Chain,
        params: Sequence[Param],
        stages: Mapping[str, Stage],
        bind: Any,
        given: Mapping[Tensor, Interval],
    ) -> None:
        self.given = given
        self._runtime, self._params, self._bind = runtime, params, bind
        self._space = Space(params)
        self._rules = []
        for path, node in walk(chain, solvers=False):
            if acts(node) and path in stages:
                owners = {param.owner for param in stages[path].params}
                members = [i for i, param in enumerate(params) if param.owner in owners]
                above = [stage for at, stage in stages.items() if path.startswith(f"{at}.")]
                containers = [stage for stage in above if isinstance(stage, ContainerStage)]
                self._rules.append(_Rule(Site(node, path), members, containers))
        self._rate: Any = _AtRate(runtime.hyperparameters)
        self._stages: dict[_Rule, Stage] = {}
        self._running: list[_Rule] = []
        self._version = -1

    def __bool__(self) -> bool:
        return bool(self._rules or self.given)

    def refresh(self) -> None:
        """Takes in the groups' present settings, and whose turn it is."""
        running = [rule for rule in self._rules if self._has_turn(rule)]
        version = self._runtime.hyperparameters.version
        if (running, version) != (self._running, self._version):
            self._running, self._version = running, version
            for name in ("_parts", "intervals", "box", "l1"):
                vars(self).pop(name, None)

    @property
    def is_separable(self) -> bool:
        """Whether `box` and `l1` say all that there is."""
        return all(part is not None for _, part in self._parts)

    @cached_property
    def intervals(self) -> dict[int, Interval]:
        """The bounds of each parameter that has any, by its index."""
        found = {
            i: self.given[p.owner] for i, p in enumerate(self._params) if p.owner in self.given
        }
        for index, part in self._parts:
            if part is not None and (part.lower > -math.inf or part.upper < math.inf):
                param = self._params[index]
                ends = part.rounded(param.owner.dtype)[:2]
                low, high = torch.tensor(ends, dtype=param.owner.dtype, device=param.device)
                lower, upper = found.get(index, (low, high))
                found[index] = lower, upper = lower.maximum(low), upper.minimum(high)
                if (lower > upper).any():
                    raise ValueError(f"The bounds of {param.name} leave it no value. Widen one.")
        return found

    @cached_property
    def box(self) -> Interval | None:
        """The bounds of all parameters as two vectors. None if there are none."""
        if not self.intervals:
            return None
        ends = [self.intervals.get(i, (-math.inf, math.inf)) for i in range(len(self._params))]
        return self._vector([low for low, _ in ends]), self._vector([high for _, high in ends])

    @cached_property
    def l1(self) -> Tensor | None:
        """The weight of each variable's absolute value. None if all are 0."""
        weights = [0.0] * len(self._params)
        for index, part in self._parts:
            weights[index] += part.l1 if part else 0.0
        return self._vector(weights) if any(weights) else None

    def clamp_(self, tensors: Sequence[Tensor], active: Sequence[bool]) -> None:
        for index, interval in self.intervals.items():
            if active[index]:
                tensors[index].clamp_(*interval)

    def proximal(self, objective: Objective, point: Tensor, rate: float) -> Tensor:
        """What the nodes that keep no state would make of a point, at this `lr`."""
        self._rate.rate = rate
        values = self._space.unflatten(point)
        for rule in self._running:
            node: Any = rule.site.node
            if is_pure(node, self._params[rule.members[0]]):
                flow = Flow(objective, masked(values, objective.active))
                results = self._stage(rule)(flow).updates
                values = [b if a is None else a for a, b in zip(results, values, strict=True)]
        point = self._space.flatten(values)
        return point.clamp(*self.box) if self.given and self.box else point

    @cached_property
    def _parts(self) -> list[tuple[int, Any]]:
        """For each node and each of its parameters: that one's index, and `node.separable()`."""
        settings: Any = self._runtime.hyperparameters
        return [
            (index, settings.node(rule.site, self._params[index].groups).separable())
            for rule in self._running
            for index in rule.members
        ]

    def _vector(self, values: Sequence[Tensor | float]) -> Tensor:
        pairs = zip(values, self._params, strict=True)
        parts = [
            torch.as_tensor(v, dtype=p.dtype, device=p.device).expand(p.shape) for v, p in pairs
        ]
        return self._space.flatten(parts)

    def _stage(self, rule: _Rule) -> Stage:
        if rule not in self._stages:
            runtime = replace(self._runtime, hyperparameters=self._rate, compiled=False)
            stage = self._bind(runtime, [self._params[i] for i in rule.members], rule.site)
            self._stages[rule] = Subset(self._params, stage, rule.members)
        return self._stages[rule]

    def _has_turn(self, rule: _Rule) -> bool:
        store = self._runtime.store
        for stage in rule.containers:
            site = stage.site
            assert isinstance(site.node, Container)
            taken = store.number(store.joined(stage.params), site.key("step"))
            turn = site.node.current(taken + 1)
            place = "" if turn is None else f"{list(stage.branches)[turn]}."
            if not rule.site.path.startswith(f"{site.path}.{place}"):
                return False
        return True
