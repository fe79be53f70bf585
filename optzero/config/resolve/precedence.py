"""Decides between the values of a field that is set in several places.

A value of higher rank wins, as a user's does over a preset's. Values of equal rank must agree, so
that no setting is silently ignored.
"""

from collections.abc import Callable, Mapping, Sequence

from optzero.config.document import Findings, Given, overrides_removing
from optzero.core.errors import ConfigError, shown
from optzero.core.node import Node, child_fields
from optzero.core.registry import registry


def strongest(candidates: Sequence[Given]) -> list[Given]:
    """Those of a field's values that have the highest rank."""
    top = max(given.rank for given in candidates)
    return [given for given in candidates if given.rank == top]


def conflict(what: str, first: Given, second: Given, findings: Findings, note: str = "") -> None:
    """Reports two values of equal rank that differ, with the overrides that remove either."""
    remedy = f"Remove one{overrides_removing(first, second)}."
    values = f"{shown(second.value)} here and {shown(first.value)} at {first}"
    findings.refuse(second, f"{what} is {values}. {remedy}{note}")


def construct(
    node: type[Node], candidates: Mapping[str, Sequence[Given]], place: Given, findings: Findings
) -> Node | None:
    """Builds a node from the highest-ranking values of each field. None if one is invalid."""
    chosen = {name: rivals[0] for name, rivals in candidates.items()}
    built = validated(node, node, chosen, place, findings)
    for name, (first, *others) in candidates.items():
        for other in others:
            if other.value == first.value and type(other.value) is type(first.value):
                continue
            # "1e-3" and 0.001 agree, which shows only once both are validated.
            rival = validated(node, node, chosen | {name: other}, place, findings)
            if built and rival and getattr(built, name) != getattr(rival, name):
                conflict(f"{node.__name__}'s {name}", first, other, findings)
    return built


def validated(
    node: type[Node],
    make: Callable[..., Node],
    fields: Mapping[str, Given],
    place: Given,
    findings: Findings,
) -> Node | None:
    """`make(**fields)`, or None, with each fault put where the field at fault was written."""
    try:
        return make(**{name: given.value for name, given in fields.items()})
    except ConfigError as error:
        for fault in error.faults:
            name = str(fault.path[0]) if fault.path else ""
            if name in fields:
                message = fault.message + _note(node, name, fields[name])
                findings.refuse(fields[name], message, fault.path[1:])
            else:
                findings.refuse(place, fault.message, fault.path)
    return None


def _note(node: type[Node], name: str, given: Given) -> str:
    """A hint to add to the error of a field, from where and how its value was written."""
    if name == "_target_":
        return " Only Hydra instantiates a _target_. Name the node with `type`."
    if name in node.model_fields:
        renamed = given.path[-1] != name and name not in child_fields(node)
        return f" It sets {node.__name__}'s {name}." if renamed else ""
    if name == "lr":
        return " Write lr at the top level."
    retyped = given.path[-3:-2] == ("nodes",) and str(given.path[-2]) not in registry
    if retyped and any(name in other.model_fields for other in registry.values()):
        return f" If an earlier type left it behind, remove it{overrides_removing(given)}."
    return ""
