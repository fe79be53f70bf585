"""Reads the settings of torch's optimizers, such as `alpha` or `nesterov`, in a parameter group."""

from collections.abc import Mapping
from typing import Any

from optzero.config import torch_optim
from optzero.config.plain import plain
from optzero.core.errors import ConfigError, Fault
from optzero.core.kinds import Container
from optzero.core.node import WORDS, Chain, Node, Trait, children, label, walk
from optzero.core.selector import ParamInfo
from optzero.model.roles import Infos

Group = Mapping[str, Any]

_FIELD_KEYS = {key for own in torch_optim.FIELDS.values() for key in own} - set(WORDS)
TORCH_KEYS = frozenset({*_FIELD_KEYS, *torch_optim.SWITCHES})
"""The keys that are read here. A new value for one calls for a new engine."""

_REMEDIES = {
    "nesterov": "NAG is momentum with it, and HeavyBall without",
    "maximize": "Negate, first in the chain, maximizes",
    "decoupled_weight_decay": "WeightDecay is decoupled if it ends the chain",
}


def fields_by_label(group: Group, chain: Chain) -> dict[str, dict[str, Any]]:
    """The fields that a group's keys set, as `alpha` sets the `beta` of RMSprop."""
    settings = plain({key: group[key] for key in _FIELD_KEYS & group.keys()})
    nodes = [node for _, node in walk(chain, solvers=False)] if settings else []
    return {label(node): own for node in nodes if (own := _fields(node, settings))}


def overruled_keys(group: Group, overrides: Mapping[str, Group], chain: Chain) -> set[str]:
    """Those of a group's keys for whose fields `overrides` has other values."""
    return {
        key
        for key in _FIELD_KEYS & group.keys()
        for name, fields in fields_by_label({key: group[key]}, chain).items()
        if not fields.items() <= overrides.get(name, {}).items()
    }


def idle_keys(group: Group, chain: Chain) -> set[str]:
    """The settings that a group switches on, and that no node of the chain has."""
    idle = {
        key for key in _FIELD_KEYS & group.keys() if not fields_by_label({key: group[key]}, chain)
    }
    if not any(map(_is_momentum, (node for _, node in walk(chain)))):
        idle.add("nesterov")
    return set(filter(group.get, idle))


def check_switches(group: Group, index: int, infos: Infos, chain: Chain) -> None:
    """Refuses a group whose `nesterov`, or the like, is not what its parameters' nodes do."""
    wanted = {key: bool(group[key]) for key in torch_optim.SWITCHES if group.get(key) is not None}
    for paths in {route(chain, infos[param]) for param in group["params"]} if wanted else ():
        met = [node for path, node in walk(chain, solvers=False) if path in paths]
        kinds = [type(node).__name__ for node in met if not _only_prepares(node)]
        matters = {
            "nesterov": any(map(_is_momentum, met)) and group.get("momentum") != 0,
            "maximize": True,
            "decoupled_weight_decay": "WeightDecay" in kinds and group.get("weight_decay") != 0,
        }
        for key, actual in torch_optim.switches(kinds).items():
            if matters[key] and wanted.get(key, actual) != actual:
                message = (
                    f"the chain has {key}={actual}, and a group cannot change which nodes run. "
                    f"{_REMEDIES[key]}. For only some parameters, use Split."
                )
                raise ConfigError([Fault(("param_groups", index, key), message)])


def route(chain: Chain, info: ParamInfo, at: str = "") -> tuple[str, ...]:
    """The paths of the nodes that a parameter meets, in order."""
    paths: list[str] = []
    for index, node in enumerate(chain):
        paths.append(f"{at}{index}")
        for place, _, child in children(node):
            if not isinstance(node, Container) or node.routes(place, info):
                paths += route(child, info, f"{at}{index}.{place}.")
    return tuple(paths)


def _fields(node: Node, settings: Group) -> dict[str, Any]:
    try:
        return torch_optim.node_fields(type(node).__name__, settings)
    except ValueError as error:
        raise ConfigError([Fault(("param_groups",), str(error))]) from None


def _is_momentum(node: Node) -> bool:
    return type(node).__name__ in ("HeavyBall", "NAG")


def _only_prepares(node: Node) -> bool:
    """Whether weight decay after this node is still added to the gradient."""
    return isinstance(node, Container) or node.has(Trait.CLIPS) or any(children(node))
