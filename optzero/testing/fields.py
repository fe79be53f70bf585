"""Checks that each of a node's fields does something, and refuses what it cannot take."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.kinds import Dense, Pointwise
from optzero.core.node import Node, child_fields, map_nodes, replaced, walk
from optzero.core.selector import Selector
from optzero.core.state import State
from optzero.core.validation import annotations
from optzero.optimizer.modular import Spec
from optzero.testing.problem import Run, require, same


class _Bend(Pointwise):
    """Changes an update's direction, so that no normalisation can undo it."""

    def apply(self, update: Tensor, state: State) -> Tensor:
        return update * (1 + 0.5 * (7 * update).sin())


def _subject(spec: Spec, kind: type[Node]) -> tuple[str, Node]:
    """The first node of this kind in the example, with its path."""
    found = [(path, node) for path, node in walk(spec._blueprint.chain) if type(node) is kind]
    require(found, f"{kind.__name__} is not in its own example")
    return found[0]


def _with(spec: Spec, kind: type[Node], fields: dict[str, Any]) -> Spec:
    """The example, with other fields in its first node of this kind."""
    path, blueprint = _subject(spec, kind)[0], spec._blueprint
    chain = map_nodes(blueprint.chain, lambda at, n: replaced(n, **fields) if at == path else n)
    return Spec(chain=list(chain), lr=fields.get("lr", blueprint.lr))


def _alternatives(node: Node, name: str) -> Iterator[Any]:
    """Other values to try for a field. The node may refuse some."""
    value, marker = getattr(node, name), child_fields(type(node)).get(name)
    allowed = list(annotations(type(node).model_fields[name]))
    if marker:
        first = value[0] if marker.many else value
        changes = (
            [first + 1] if isinstance(first, float) else [(_Bend(), *first), (*first, _Bend())]
        )
        yield from ((changed, *value[1:]) if marker.many else changed for changed in changes)
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, Selector):
        yield from ({"min_ndim": 3}, {"max_ndim": 1})
    elif isinstance(value, tuple):
        yield from ((value[0] + 1, *value[1:]), value[::-1]) if value else ()
    else:
        yield from (item for item in allowed if isinstance(item, str) and item != value)
        if isinstance(value, int | float):
            yield from (value + 1, value // 2) if isinstance(value, int) else (value / 2,)
        numbers = (0.5, 1, 2, 3, 0.05, 1e-3, 0.95, 100, 0, True)
        yield from (other for other in (*numbers, None, torch.tanh, "sin") if other != value)


def every_field_matters(spec: Spec, kind: type[Node]) -> None:
    """Some other value of each field changes the result.

    A field that seems idle is tried again with tiny and huge gradients, and with others changed.
    """
    node = _subject(spec, kind)[1]
    names = [name for name in kind.model_fields if name not in Dense.model_fields]

    def valid(context: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
        for value in _alternatives(node, name):
            try:
                replaced(node, **context, **{name: value})
            except ConfigError:
                continue
            yield context | {name: value}

    def result(fields: dict[str, Any], scale: float, steps: int) -> Tensor | None:
        try:
            run = Run.of(_with(spec, kind, fields), scale=scale).advance(steps)
            trained = run.point
            run.optimizer.eval()  # A field may shape only the weights for evaluation.
            return torch.cat([trained, run.point])
        except (ValueError, RuntimeError, ArithmeticError):
            return None

    @cache
    def plain(scale: float, steps: int) -> Tensor | None:
        return result({}, scale, steps)

    def matters(name: str, context: dict[str, Any], scale: float = 0.3, steps: int = 5) -> bool:
        before = result(context, scale, steps) if context else plain(scale, steps)
        others = (result(fields, scale, steps) for fields in valid(context, name))
        return before is not None and any(o is not None and not same(o, before) for o in others)

    def contexts(name: str) -> Iterator[dict[str, Any]]:
        for other in sorted(set(names) - {name}, key=lambda n: isinstance(getattr(node, n), float)):
            yield from list(valid({}, other))[:3]

    idle = [
        name
        for name in names
        if name not in kind.exempt
        and not matters(name, {})
        and not any(matters(name, {}, scale, 12) for scale in (0.3, 1e-5, 30))
        and not any(matters(name, context) for context in contexts(name))
    ]
    require(not idle, f"no other value of {', '.join(idle)} changes the result")


def ranges_hold(spec: Spec, kind: type[Node]) -> None:
    """Each field has a description, and refuses NaN, booleans and values out of its range."""
    node = _subject(spec, kind)[1]
    for name, field in kind.model_fields.items():
        require(field.description, f"{name} has no description")
        outside: list[Any] = [object()]
        if isinstance(getattr(node, name), float):
            outside += [math.nan, True]
            is_decay = re.fullmatch(r"(\w+_)?beta\d*", name) or name in kind.words.get("betas", ())
            outside += [-0.5, 1.5] if is_decay else [-1.0] * (name in kind.words.values())
        for item in field.metadata:
            outside += [getattr(item, side) for side in ("gt", "lt") if hasattr(item, side)]
            outside += [item.ge - 1] if hasattr(item, "ge") else []
            outside += [item.le + 1] if hasattr(item, "le") else []
        for value in outside:
            try:
                replaced(node, **{name: value})
            except ConfigError:
                continue
            require(False, f"{name} takes {value!r}. Give it a range, as the type `Beta` has")


def size_is_limited(spec: Spec, kind: type[Node]) -> None:
    """A `Dense` node refuses a problem over its `max_entries`, and names its alternative."""
    if issubclass(kind, Dense):
        try:
            Run.of(_with(spec, kind, {"max_entries": 4})).advance(1)
        except ConfigError as error:
            require(kind.alternative in str(error), "the refusal names no alternative")
        else:
            require(False, "a matrix over max_entries was formed")
