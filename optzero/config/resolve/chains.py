"""Turns the entries of a chain into nodes, each with its label and its final fields."""

from dataclasses import dataclass, replace
from typing import Any

from optzero.config import limits
from optzero.config.document import Findings, Given, dotted
from optzero.config.plain import plain, set_fields
from optzero.config.resolve.labels import Entry, canonical, fields_in
from optzero.config.resolve.precedence import construct, strongest
from optzero.core.errors import ConfigError, shown, suggest
from optzero.core.node import (
    Chain,
    Child,
    Node,
    Role,
    Trait,
    child_fields,
    label,
    labelled,
    word_fields,
)
from optzero.core.registry import registry


@dataclass(frozen=True)
class _Scope:
    """Where in the tree an entry stands."""

    labels: tuple[str, ...] = ()  # Those whose entries under `nodes` are being expanded.
    depth: int = 0
    in_solver: bool = False


class ChainBuilder:
    """Builds the nodes of a config, and reports what is wrong with them to `findings`.

    `table` is the config's `nodes`, and `words` its `weight_decay`, `betas`, `eps` and `momentum`.
    Afterwards `used` has the labels that occurred, and `lr_values` the rates given to `LR` nodes.
    """

    def __init__(
        self, table: dict[str, Entry], words: dict[str, Given], findings: Findings
    ) -> None:
        self._table, self._words, self._findings = table, words, findings
        self._places: dict[int, tuple[Node, Given]] = {}  # Holding the node keeps its id its own.
        self._types: dict[str, type[Node]] = {}
        self._count = 0
        self.used: set[str] = set()
        self.lr_values: list[Given] = []

    def place(self, node: Node) -> Given:
        """The entry from which a node was built."""
        return self._places[id(node)][1]

    def chain(self, given: Given, scope: _Scope = _Scope()) -> Chain:
        """The nodes of one entry or a list of them, less those that are off or invalid."""
        if scope.depth > limits.CHAIN_DEPTH:
            message = f"chains are nested more than {limits.CHAIN_DEPTH} deep, which is the limit."
            raise ConfigError([given.fault(message)])
        entries = given.elements() if isinstance(given.value, list | tuple) else [given]
        nodes = (self._entry(entry, scope) for entry in entries if entry.value is not None)
        return tuple(node for node in nodes if node is not None)

    def check_unused(self, name: str) -> None:
        """Validates an entry of `nodes` on its own. What it says of `lr` does not count."""
        count = len(self.lr_values)
        self._entry(self._table[name].place.holding(name), _Scope())
        del self.lr_values[count:]

    def _entry(self, given: Given, scope: _Scope) -> Node | None:
        self._count += 1
        if self._count > limits.NODES:
            message = f"the config has more than {limits.NODES:,} nodes, which is the limit."
            raise ConfigError([given.fault(message)])
        value = given.value
        if isinstance(value, Node):
            return self._node(label(value), type(value), given, _object_fields(given), scope)
        if isinstance(value, str):
            return self._named(value, given, given.holding(None), scope)
        if isinstance(value, dict) and len(value) == 1 and not {"type", "_target_"} & set(value):
            [(name, body)] = given.items()
            return self._named(
                name, given, replace(body, removal=f"{dotted(body.path)}=null"), scope
            )
        self._findings.refuse(given, _not_an_entry(value))
        return None

    def _named(self, name: str, given: Given, body: Given, scope: _Scope) -> Node | None:
        name = canonical(name)
        entry = self._table.get(name)
        self.used.add(name)
        node = entry.node if entry else registry.get(name)
        if entry and (entry.off or entry.broken):
            return None
        if node is not None:
            return self._node(name, node, given, fields_in(node, body, self._findings), scope)
        if entry:
            hint = suggest(name, registry) or " If it is a label, give it a `type`."
        elif "," in name:
            hint = f" A list needs brackets: [{name}]."
        else:
            hint = suggest(name, [*registry, *self._table]) or (
                " `optzero nodes` lists them. One of your own must be registered first: import "
                "its module, or list it as an entry point."
            )
        place = entry.place if entry else given
        self._findings.refuse(place, f"there is no node called {shown(name)}.{hint}")
        return None

    def _node(
        self, name: str, node: type[Node], given: Given, inline: dict[str, Given], scope: _Scope
    ) -> Node | None:
        entry = self._table.get(name)
        self.used.add(name)
        if entry and (entry.off or entry.broken):
            return None
        if name in scope.labels:
            cycle = " > ".join((*scope.labels[scope.labels.index(name) :], name))
            self._findings.refuse(given, f"{name} contains itself ({cycle}). Use another label.")
            return None
        if self._types.setdefault(name, (entry and entry.node) or node) is not node:
            self._findings.refuse(given, f"two different types of node go by the name {name}.")
            return None
        candidates = self._candidates(name, node, inline, scope)
        for field, marker in child_fields(node).items():
            default = node.model_fields[field].get_default(call_default_factory=True)
            if (
                field not in candidates
                and isinstance(default, str | list | tuple | Node)
                and default
            ):
                # So that `nodes` reaches into a default chain as into one that is written out.
                weakest = replace(given, value=plain(default), path=(*given.path, field), rank=-1)
                candidates[field] = [replace(weakest, value=self._child(weakest, marker, scope))]
        if Trait.HOLDS_LR in node.traits:
            self._hoist_lr(candidates.pop("lr", []), scope)
        built = construct(node, candidates, entry.place if entry else given, self._findings)
        if built is not None:
            built = built if name == node.__name__ else labelled(built, name)
            self._places[id(built)] = built, given
        return built

    def _candidates(
        self, name: str, node: type[Node], inline: dict[str, Given], scope: _Scope
    ) -> dict[str, list[Given]]:
        """Each field's highest-ranking values, among those from the top level (`betas` and the
        like), from `nodes` and inline. Child chains in them are built."""
        candidates: dict[str, list[Given]] = {}
        for word, given in () if scope.in_solver else self._words.items():
            for field, value in word_fields(node, word, given.value).items():
                candidates.setdefault(field, []).append(given.holding(value))
        for body in self._table[name].bodies if name in self._table else ():
            for field, given in fields_in(node, body, self._findings).items():
                candidates.setdefault(field, []).append(given)
        for field, given in inline.items():
            candidates.setdefault(field, []).append(given)

        def expanded(field: str, given: Given) -> Given:
            if field not in child_fields(node):
                return given
            labels = scope.labels if given is inline.get(field) else (*scope.labels, name)
            inside = replace(scope, labels=labels)
            return given.holding(self._child(given, child_fields(node)[field], inside))

        return {
            field: [expanded(field, given) for given in strongest(rivals)]
            for field, rivals in candidates.items()
        }

    def _child(self, given: Given, marker: Child, scope: _Scope) -> Any:
        """Builds the chains in a child field. Any other value is left for the node to refuse."""
        scope = _Scope(scope.labels, scope.depth + 1, scope.in_solver or marker.role is Role.SOLVER)

        def one(item: Given) -> Any:
            number = _number(item.value) if marker.numbers else None
            return self.chain(item, scope) if number is None else number

        if not marker.many:
            return one(given)
        if not isinstance(given.value, list | tuple):
            return [one(given)] if marker.numbers and given.value is not None else given.value
        return [None if item.value is None else one(item) for item in given.elements()]

    def _hoist_lr(self, candidates: list[Given], scope: _Scope) -> None:
        for given in candidates:
            if given.value is not None and scope.in_solver:
                self._findings.refuse(given, "a solver never sees lr. Use StepSize here.")
            elif given.value is not None:
                self.lr_values.append(given)


def _object_fields(given: Given) -> dict[str, Given]:
    """The fields set on a node object. They count as inline, but no override can remove them."""
    return {
        name: replace(given, value=value, path=(*given.path, name), removal=None)
        for name, value in set_fields(given.value).items()
    }


def _number(value: object) -> float | None:
    """An operand as a number, if it is one. Text counts, since PyYAML reads 1e-3 as text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return None if str(value)[:1].isalpha() and isinstance(value, str) else float(value)
    except (ValueError, OverflowError):
        return None


def _not_an_entry(value: object) -> str:
    if isinstance(value, dict) and "_target_" in value:
        return "only Hydra instantiates a _target_. Write the node's name, or {Name: {...}}."
    if isinstance(value, dict) and "type" in value:
        return f"`type` belongs under `nodes`. In a chain, write {{{value['type']}: {{...}}}}."
    if isinstance(value, dict) and value:
        return (
            f"an entry names one node, but this has the keys {', '.join(value)}. Indent a node's "
            "settings under its name, and write several nodes as a list."
        )
    if isinstance(value, type) and issubclass(value, Node):
        return f"expected a node, not its class. Write {value.__name__}()."
    if isinstance(value, list | tuple):
        return "expected a node, not a list inside a chain. Remove one pair of brackets."
    if isinstance(value, bool):
        return f"expected a node, not the boolean {value}. To switch a node off, write null."
    return f"expected a node's name, a label or {{Name: settings}}, not {shown(value)}."
