"""Keeps a resumed run on its groups, routes and layouts, should optzero now choose others.

Those follow from a parameter's identity: its role, names, modules and layout, as saved.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optzero.checkpoint.header import Header
from optzero.checkpoint.matching import as_passed
from optzero.checkpoint.migrations import format_1_identities
from optzero.checkpoint.target import Target
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.kinds import Container
from optzero.core.node import Trait, children, walk
from optzero.core.selector import ParamInfo
from optzero.model.groups import rules_of
from optzero.model.roles import Infos


def saved_identities(theirs: Header, target: Target) -> Iterator[Infos]:
    """What the saving optimizer may have taken each of our tensors to be, the likeliest first."""
    ours, notes = target.infos, theirs["params"]
    params = target.params
    if len(notes) == len(params) == len(ours) and all(note["identity"] for note in notes):
        if tensors := as_passed(theirs, target.passed, ours):
            pairs = zip(tensors, notes, strict=True)
            yield ours | {t: _with_identity(ours[t], note["identity"]) for t, note in pairs}
        # The host may now pass the same groups as it then had the config make, or the reverse.
        pairs = zip(params, notes, strict=True)
        in_place = ours | {t: _with_identity(ours[t], note["identity"]) for t, note in pairs}
        if not tensors or not regrouped(target.resolved.blueprint, ours, in_place):
            yield in_place
    else:
        yield from format_1_identities(notes, ours, target.passed.infos)


def _with_identity(info: ParamInfo, identity: Mapping[str, Any]) -> ParamInfo:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in identity.items()
    }
    return replace(info, **fields)


def treatment(blueprint: Blueprint, info: ParamInfo, paths: set[str], grouped: bool) -> object:
    """What a parameter's identity decides: its routes and layout at some nodes, and its group."""
    nodes = [node for path, node in walk(blueprint.chain) if path in paths]
    containers = [node for node in nodes if isinstance(node, Container)]
    layout = any(node.has(Trait.MATRICES) for node in nodes) and (info.stacked, info.transposed)
    try:
        routes = [node.routes(place, info) for node in containers for place, _, _ in children(node)]
        return grouped and rules_of(blueprint, info), routes, layout
    except ConfigError:  # A selector needs names, and it has none.
        return None


def regrouped(blueprint: Blueprint, ours: Infos, theirs: Infos) -> bool:
    """Whether the config's `groups` divide the parameters otherwise under two identities."""
    try:
        return any(rules_of(blueprint, ours[t]) != rules_of(blueprint, theirs[t]) for t in ours)
    except ConfigError:  # A selector needs names, so these groups are not the saved ones.
        return False


def overruling(infos: Sequence[ParamInfo]) -> str:
    """The warning that these parameters keep the group, route or layout of the checkpoint."""
    names = [info.names[0] if info.names else str(tuple(info.tensor.shape)) for info in infos]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return (
        f"The checkpoint has another group, route or layout for {listed} than optzero would now "
        "choose. The checkpoint's hold, so that the run continues as it began. For the new ones, "
        "load the weights alone."
    )
