"""The entries of `groups`, and what a group may change."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from optzero.config.document import Document, Findings, Given
from optzero.config.plain import plain
from optzero.config.resolve.labels import fields_in, labelled_bodies
from optzero.config.resolve.options import GroupOptions, Words, read_values
from optzero.config.resolve.precedence import validated
from optzero.config.resolve.schedules import Total, check_schedules, read_schedules
from optzero.config.resolve.words import check_taken
from optzero.core.blueprint import GroupRule
from optzero.core.errors import ConfigError, shown, suggest
from optzero.core.kinds import (
    Container,
    Pointwise,
    Projection,
    sees_all_parameters,
    shares_a_slot,
)
from optzero.core.node import (
    Chain,
    Node,
    Role,
    Trait,
    child_fields,
    children,
    label,
    nodes_taking,
    replaced,
    walk,
    word_fields,
)
from optzero.core.registry import registry
from optzero.core.selector import as_match

_KEYS = ("match", *GroupOptions.model_fields, "nodes", "schedules")
_SHAPES = ((), (7,), (6, 5), (4, 3, 3, 3), (768, 3072))


class GroupReader:
    """Reads and checks `groups`. Without a chain, as after a fault in it, only their own keys."""

    def __init__(
        self,
        chain: Chain | None,
        lr: float,
        labels: Collection[str],
        rank: float,
        findings: Findings,
        schedules: dict[str, Given],
        total: Total,
    ) -> None:
        self._chain, self._lr, self._labels = chain, lr, labels
        self._rank, self._findings = rank, findings
        self._schedules, self._total = schedules, total

    def read(self, groups: Given | None) -> tuple[GroupRule, ...]:
        if groups is None or groups.value is None:
            return ()
        if not isinstance(groups.value, list):
            self._findings.refuse(groups, f"expected a list of groups, not {shown(groups.value)}.")
            return ()
        rules = (self._rule(group) for group in groups.elements() if group.value is not None)
        return tuple(rule for rule in rules if rule is not None)

    def _rule(self, group: Given) -> GroupRule | None:
        if not isinstance(group.value, dict):
            expected = "expected a group such as {match: {max_ndim: 1}, weight_decay: 0}"
            self._findings.refuse(group, f"{expected}, not {shown(group.value)}.")
            return None
        keys = dict(group.items())
        for name in keys.keys() - _KEYS:
            hint = suggest(name, _KEYS) or f" Its keys: {', '.join(_KEYS)}."
            self._findings.refuse(keys[name], f"a group has no such key.{hint}")
        if "match" not in keys:
            self._findings.refuse(group, "a group needs `match`, such as `match: {max_ndim: 1}`.")
        match = self._findings.attempt(keys["match"], as_match) if "match" in keys else None
        words = read_values(GroupOptions, keys, self._findings)
        extras = {key: words.pop(key) for key in ("lr_scale", "fallthrough") if key in words}
        if self._chain is None or match is None:
            return None
        fields = _node_fields(
            keys.get("nodes"), self._chain, self._findings, self._labels, self._rank
        )
        self._hoist_lr(fields, words)
        check_taken(words, self._chain, self._rank, self._findings)
        nodes, settled = self._apply(self._chain, group, words, fields)
        own = read_schedules(keys.get("schedules"), self._chain, self._findings)
        lr = words["lr"].value if "lr" in words else self._lr
        schedules = self._schedules | own
        check_schedules(schedules, self._chain, lr, self._total, self._findings, settled)
        taken = {w: words[w].value for w in words if w == "lr" or nodes_taking(self._chain, w)}
        curves = {key: given.value for key, given in own.items()}
        return GroupRule(match, taken, nodes, curves, **{k: v.value for k, v in extras.items()})

    def _hoist_lr(self, fields: dict[str, dict[str, Given]], words: dict[str, Given]) -> None:
        """Moves an LR node's `lr` from `fields` to `words`, since it spells the group's `lr`."""
        for _, node in walk(self._chain or ()):
            if node.has(Trait.HOLDS_LR) and "lr" in fields.get(label(node), {}):
                words |= read_values(Words, {"lr": fields[label(node)].pop("lr")}, self._findings)

    def _apply(
        self,
        chain: Chain,
        group: Given,
        words: dict[str, Given],
        fields: dict[str, dict[str, Given]],
    ) -> tuple[dict[str, dict[str, Any]], dict[int, Node]]:
        """Validates each node with the group's settings. Returns those by label, and the nodes."""
        settled: dict[int, Node] = {}
        values: dict[str, dict[str, Any]] = {}
        for node, lock, in_solver in _locks(chain):
            own = fields.get(label(node), {})
            changes = {
                field: given.holding(value)
                for word, given in ({} if in_solver else words).items()
                for field, value in word_fields(node, word, given.value).items()
            } | own
            sees_lr = node.has(Trait.USES_LR) and not in_solver
            if lock and sees_lr and "lr" in words and words["lr"].value not in (0, self._lr):
                self._refuse(words["lr"], node, "lr", lock)
            changed = changes and validated(
                type(node), partial(replaced, node), changes, group, self._findings
            )
            if not isinstance(changed, Node):
                continue
            settled[id(node)] = changed
            different = [name for name in changes if getattr(changed, name) != getattr(node, name)]
            for name in different:
                if reason := lock or _shapes_state(node, changed, name):
                    self._refuse(changes[name], node, name, reason)
            if own:
                values[label(node)] = {name: getattr(changed, name) for name in own}
        return values, settled

    def _refuse(self, given: Given, node: Node, field: str, reason: str) -> None:
        self._findings.refuse(
            given,
            f"a group cannot change {field} for {label(node)}, {reason}. "
            f"Use Split with this group's `match`, and give each branch its own {label(node)}.",
        )


def host_group_nodes(table: object, chain: Chain) -> dict[str, dict[str, Any]]:
    """The `nodes` of one of `param_groups`, by label and field, read as those of a config's group.

    Raises ConfigError for a node that the chain lacks, or for a change to the chain itself.
    """
    findings, document = Findings(), Document(plain(table))
    given = Given(document.data, ("param_groups", "nodes"), document)
    fields = _node_fields(given, chain, findings)
    if faults := findings.faults + findings.warnings:
        raise ConfigError(faults)
    return {name: {field: own[field].value for field in own} for name, own in fields.items()}


def _node_fields(
    table: Given | None,
    chain: Chain,
    findings: Findings,
    labels: Collection[str] = (),
    rank: float = 0,
) -> dict[str, dict[str, Given]]:
    """A group's `nodes`. Unused `labels` and types draw a warning, unless written below `rank`."""
    if table is None or table.value is None:
        return {}
    nodes = {label(node): node for _, node in walk(chain)}
    fields = {}
    for name, body in labelled_bodies(table, findings).items():
        if name not in nodes and name not in labels and name not in registry:
            hint = suggest(name, nodes) or f" Its labels: {', '.join(nodes)}."
            findings.refuse(body, f"the chain has no such node.{hint}")
        elif name not in nodes:
            if body.rank >= rank:
                findings.warn(body, f"the chain does not use {name}.")
        elif body.value is None:
            findings.refuse(body, "a group cannot switch a node off. Use Split.")
        else:
            fields[name] = fields_in(type(nodes[name]), body, findings)
            for field in fields[name].keys() & {"type", *child_fields(type(nodes[name]))}:
                if not _restates(nodes[name], field, (given := fields[name].pop(field)).value):
                    message = "a group cannot change which nodes run, or an operand. Use Split."
                    findings.refuse(given, message)
    return fields


def _restates(node: Node, field: str, value: Any) -> bool:
    """Whether a node has this value already, as when a host copies `nodes` into each group."""
    try:
        return bool(getattr(replaced(node, **{field: value}), field) == getattr(node, field))
    except ConfigError:
        return False


def _locks(
    chain: Chain, in_solver: bool = False, lock: str | None = None, routed: bool = False
) -> Iterator[tuple[Node, str | None, bool]]:
    """Each node, the reason why a group cannot change it (or None), and whether it is in a solver.

    A node that is `routed` sees only some parameters, which may all be of one group. Whether they
    are is checked when the optimizer is built.
    """
    for node in chain:
        joint = isinstance(node, Projection) and node.joint
        whole = sees_all_parameters(node) or shares_a_slot(node) or isinstance(node, Container)
        own = "which acts on all parameters at once" if whole and not routed else None
        yield node, lock or own, in_solver
        routes = isinstance(node, Container) and node.divides_parameters()
        for _, marker, child in children(node):
            solver = marker.role is Role.SOLVER
            inside = f"which sees all parameters as one inside {label(node)}"
            below = lock or (inside if (joint or solver) and not routed else None)
            yield from _locks(child, in_solver or solver, below, routed or routes)


def _shapes_state(node: Node, changed: Node, field: str) -> str | None:
    """Why a group cannot give a field its value in `changed`, if that alters slots or traits."""
    # Putting one field back shows what that field alone does.
    without = changed.model_copy(update={field: getattr(node, field)})
    sizes = [getattr(each, field) for each in (node, changed)]
    near = [(n + step, 2) for n in sizes if isinstance(n, int) and 0 < n < 2**31 for step in (0, 1)]
    # Slots that come and go with a word, as with `momentum`, are followed group by group.
    followed = isinstance(node, Pointwise) and field in node.words.values()
    shapes = () if followed else (*_SHAPES, *near)
    if any(_layout(without, shape) != _layout(changed, shape) for shape in shapes):
        return "since it shapes the state"
    if any(without.has(trait) != changed.has(trait) for trait in Trait.__members__.values()):
        return "since it changes what the node needs"
    return None


def _layout(node: Node, shape: tuple[int, ...]) -> object:
    try:
        slots = {name: (s.shape, s.length, s.dtype) for name, s in node.declare(shape).items()}
        if not isinstance(node, Projection):
            return slots
        flags = node.project_update, node.project_params, node.project_grad
        return slots, flags, node.shapes([shape])
    except (ValueError, LookupError, AssertionError):  # The node does not take this shape at all.
        return None
