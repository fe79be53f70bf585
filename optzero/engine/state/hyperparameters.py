"""Reads `param_groups` at every step, and gives each node the settings of its group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optzero.core.accumulation import calls_per_update
from optzero.core.errors import ConfigError, Fault
from optzero.core.kinds import Pointwise
from optzero.core.node import (
    WORDS,
    Chain,
    Node,
    label,
    nodes_taking,
    replaced,
    walk,
    word_fields,
    word_value,
)
from optzero.core.schedule import (
    Curve,
    Schedules,
    check_field,
    check_rate,
    check_values,
    curves_of,
    scheduled_fields,
)

Overrides = Mapping[str, Mapping[str, Any]]
"""A group's own settings: by label, then by field."""

LR_FACTOR = "lr_factor"
"""A group's key that multiplies its `lr`. Unlike a scale, it may change at any step."""

FLAGS = ("maximize", "capturable", "differentiable")
_READ = (*WORDS, *FLAGS, "max_momentum")


@dataclass(frozen=True, eq=False)
class Site:
    """A node and its path in the chain, such as `1.inner.0`. A solver sees no `lr` and no words."""

    node: Node
    path: str
    in_solver: bool = False

    def key(self, slot: str) -> str:
        return f"{self.path}.{type(self.node).__name__}.{slot}"


@dataclass(frozen=True)
class GroupSettings:
    """What a parameter group has besides the keys that torch's schedulers know."""

    overrides: Overrides
    schedules: Schedules
    lr_scale: float
    configured_lr: float
    """The rate before the host's scheduler, to which a schedule's `start` and `end` refer."""


def taken_words(chain: Chain) -> set[str]:
    """Those of `weight_decay`, `betas`, `eps` and `momentum` (the words) that some node takes."""
    return {word for _, node in walk(chain, solvers=False) for word in node.words}


def agreed_words(chain: Chain) -> dict[str, Any]:
    """The value of each word on which all the nodes that take it agree."""
    values = {w: {word_value(node, w) for node in nodes_taking(chain, w)} for w in WORDS}
    return {word: found.pop() for word, found in values.items() if len(found) == 1}


def refuse_flags(group: Mapping[str, Any]) -> None:
    for flag in filter(group.get, FLAGS):
        message = "optzero does not read this option of torch's. Say it with nodes instead."
        raise ConfigError([Fault(("param_groups", flag), message)])


def in_group(node: Node, words: Mapping[str, Any], overrides: Overrides) -> Node:
    """The node with a group's words applied, and then the group's settings for its label."""
    fields: dict[str, Any] = {}
    for word in node.words:
        if words.get(word) is not None:
            fields |= word_fields(node, word, words[word])
    fields |= overrides.get(label(node), {})
    changed = {name: value for name, value in fields.items() if value != getattr(node, name, ...)}
    return replaced(node, **changed) if changed else node


class Hyperparameters:
    """The learning rate and the nodes' fields for each group, as of the last `seek` and `read`.

    `version` changes whenever a field does, so that stages know when to ask again. A new `lr`
    leaves it.
    """

    def __init__(self, chain: Chain, groups: Sequence[GroupSettings], total: int | None) -> None:
        self.version = 0
        self.coming_step = 1
        self.reshaped = False  # Whether a word has given a node other slots, as `momentum` can.
        self.rates: list[float] = []
        """Each group's `lr`, with its scale and its schedule."""
        self.paused: set[int] = set()
        """The groups at `lr` 0 that share a node with moving ones, and so must sit a step out."""
        self.adjusts = any(own.lr_scale != 1 or own.schedules for own in groups)
        """Whether any group has a scale or a schedule."""
        curves = [curve for own in groups for curve in own.schedules.values() if curve]
        self.lacks_total = total is None and any(curve.needs_total for curve in curves)
        self._groups, self._total, self._calls = groups, total, calls_per_update(chain)
        self._takes_decay = "weight_decay" in taken_words(chain)
        self._factors = [own.lr_scale for own in groups]
        self._words: list[list[Any]] = []  # For each group, in the order of `_READ`.
        self._nodes: dict[tuple[Site, tuple[int, ...]], Node] = {}
        self._sharing_lr: set[tuple[Site, tuple[int, ...]]] = set()
        self._step: int | None = None  # None while binding: state is made for configured values.
        self._moves_fields = any(key != "lr" for own in groups for key in own.schedules)
        self._curves: dict[tuple[Site, tuple[int, ...]], dict[str, Curve]] = {}
        self._scheduled: dict[tuple[Site, tuple[int, ...]], Node] = {}

    def seek(self, step: int) -> None:
        """Moves the schedules to a step, counted from 1. The next `read` has the new rates."""
        self.coming_step = step
        step = -(-step // self._calls)  # Schedules count updates, not accumulating calls.
        if not self.adjusts or step == self._step or self.lacks_total:
            return
        for index, own in enumerate(self._groups):
            if curve := own.schedules.get("lr"):
                lr = own.configured_lr or 1.0
                self._factors[index] = own.lr_scale * curve.at(step, lr, self._total) / lr
        self._step, self._scheduled = step, {}
        self.version += self._moves_fields

    def has_run_out(self) -> bool:
        """Whether every group's schedule of `lr` is over, and has ended at zero."""
        if any(self._factors):
            return False
        curves = [curve for own in self._groups if (curve := own.schedules.get("lr"))]
        ends = [curve.turns(self._total)[-1] + (curve.decay is None) for curve in curves]
        return bool(ends) and (self._step or 0) >= max(ends)

    def check_schedules(self) -> None:
        """Raises ConfigError if a schedule would ever give a group's node what it cannot take."""
        if self.lacks_total:
            return
        try:
            for own in self._groups:
                if curve := own.schedules.get("lr"):
                    check_rate(curve, own.configured_lr, self._total)
            for (site, groups), node in self._nodes.items() if self._moves_fields else ():
                curves = self._curves_of(site, groups)
                for field in curves:
                    check_field(node, field)
                check_values(node, site.node, curves, self._total)
        except ValueError as error:
            raise ConfigError([Fault(("schedules",), str(error))]) from None

    def values(self, group: int) -> dict[str, Any]:
        """A group's rate, its words, and each float field of its nodes as `Label.field`."""
        sites = [(site, groups) for site, groups in self._nodes if group in groups]
        nodes = [self.node(site, groups) for site, groups in sites if not site.in_solver]
        found = {"lr": self.rates[group]}
        for word in WORDS:
            agreed = {word_value(node, word) for node in nodes if word in node.words}
            found |= {word: agreed.pop()} if len(agreed) == 1 else {}
        for node in (self.node(site, groups) for site, groups in sites):
            floats = {name: value for name, value in vars(node).items() if type(value) is float}
            found |= {f"{label(node)}.{name}": value for name, value in floats.items()}
        return found

    def read(self, param_groups: Sequence[Mapping[str, Any]]) -> None:
        """Takes in `param_groups`. If they are invalid, raises before anything has moved."""
        rates, words = [], []
        for index, group in enumerate(param_groups):
            rates.append(_lr_of(group, index) * self._factors[index] * group.get(LR_FACTOR, 1.0))
            words.append([*map(group.get, _READ)])
        self.rates = rates
        if self._sharing_lr:
            moving = [groups for site, groups in self._sharing_lr if self.lr(site, groups)]
            self.paused = {group for groups in moving for group in groups if not self.rates[group]}
        if words == self._words:
            return  # As nearly always, and found without converting anything.
        words = [[_plain(group.get(word)) for word in _READ] for group in param_groups]
        if words != self._words:
            for group in param_groups:
                refuse_flags(group)
            decay = WORDS.index("weight_decay")
            if not self._takes_decay and any(own[decay] for own in words):
                raise ConfigError(
                    "A parameter group has a weight_decay, but no node of the chain takes one. "
                    "Add WeightDecay to the chain."
                )
            nodes = {key: self._resolve(*key, words) for key in self._nodes}
            self.reshaped |= any(map(_differ_in_slots, nodes.values(), self._nodes.values()))
            self._nodes, self._words, self._scheduled = nodes, words, {}
            self.version += 1

    def node(self, site: Site, groups: tuple[int, ...]) -> Node:
        """The node with the settings of these groups, which must agree if there are several."""
        found = self._nodes.get((site, groups))
        if found is None:
            found = self._nodes[site, groups] = self._resolve(site, groups, self._words)
        if not self._moves_fields or self._step is None:
            return found
        if not (curves := self._curves_of(site, groups)):
            return found
        if (site, groups) not in self._scheduled:
            values = scheduled_fields(found, site.node, curves, self._step, self._total)
            self._scheduled[site, groups] = found.model_copy(update=values)
        return self._scheduled[site, groups]

    def _curves_of(self, site: Site, groups: tuple[int, ...]) -> dict[str, Curve]:
        if (site, groups) not in self._curves:
            first, *others = (
                curves_of(site.node, self._groups[group].schedules, site.in_solver)
                for group in groups
            )
            if any(other != first for other in others):
                raise _disagreement(site, "schedules")
            self._curves[site, groups] = first
        return self._curves[site, groups]

    def lr(self, site: Site, groups: tuple[int, ...]) -> float:
        """The learning rate of these groups. Of several, all that are not 0 must agree."""
        if site.in_solver:
            return 1.0
        if len(groups) > 1:
            self._sharing_lr.add((site, groups))
            rates = {self.rates[group] for group in groups} - {0}
            if len(rates) > 1:
                raise _disagreement(site, "lr")
            return max(rates, default=0.0)
        return self.rates[groups[0]]

    def _resolve(self, site: Site, groups: tuple[int, ...], words: list[list[Any]]) -> Node:
        nodes = []
        for group in groups:
            try:
                own = dict(zip(_READ, words[group], strict=True))
                if site.in_solver:
                    own = _cycled(site.node, own) if ".like." in site.path else {}
                nodes.append(in_group(site.node, own, self._groups[group].overrides))
            except ConfigError as error:
                place = ("param_groups", group, label(site.node))
                faults = [Fault((*place, *fault.path), fault.message) for fault in error.faults]
                raise ConfigError(faults) from None
        for other in nodes[1:]:
            for name, value in vars(other).items():
                if value != getattr(nodes[0], name):
                    raise _disagreement(site, name)
        return nodes[0]


def _cycled(node: Node, group: Mapping[str, Any]) -> dict[str, Any]:
    """The momentum that `OneCycleLR` or `CyclicLR` would give a node of a `Graft`'s reference.

    It has a say in how far the reference steps: under SGD, by a factor of ten or more.
    """
    momentum = group["betas"][0] if group["betas"] else group["momentum"]
    if group["max_momentum"] is None:
        return {}
    if "betas" in node.words:
        return {"betas": (momentum, *word_value(node, "betas")[1:])}
    return {"momentum": momentum}


def _differ_in_slots(node: Node, other: Node) -> bool:
    return isinstance(node, Pointwise) and node.declare(()).keys() != other.declare(()).keys()


def _disagreement(site: Site, name: str) -> ConfigError:
    return ConfigError(
        f"{label(site.node)} sees its parameters as one vector, but their groups differ in "
        f"{name}. Give the groups one value, or route them apart with Split: its `match` must "
        f"select what the group does, and each branch needs its own {label(site.node)}."
    )


def _plain(value: Any) -> Any:
    """Hosts write tensors, NumPy scalars and lists of their own kinds."""
    if value is None or type(value) is float:
        return value
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(_plain, value))
    return value if isinstance(value, bool | str) else float(value)


def _lr_of(group: Mapping[str, Any], index: int) -> float:
    try:
        lr = float(group["lr"])
    except (KeyError, TypeError, ValueError):
        lr = math.nan
    # Some schedules end a rounding error below zero.
    if not -1e-12 <= lr < math.inf:
        message = f"expected a finite number that is not negative, not {group.get('lr')!r}."
        raise ConfigError([Fault(("param_groups", index, "lr"), message)])
    return lr
