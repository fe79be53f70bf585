"""How each optimizer of `torch.optim`, with all its settings, is written as a chain.

The drop-in, torch's checkpoints and group dicts all read this one table. `lr`, `weight_decay`,
`betas`, `eps` and `momentum` keep their names. `nesterov`, `maximize` and
`decoupled_weight_decay` choose nodes and their order. Every other setting is a field of a node.
"""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import torch

from optzero.core.node import WORDS

NODES = {
    "Adadelta": ("Adadelta",),
    "Adafactor": ("Adafactor",),
    "Adagrad": ("Adagrad",),
    "Adam": ("Adam",),
    "AdamW": ("Adam",),
    "Adamax": ("Adamax",),
    "Muon": ("HeavyBall", "Orthogonalize"),
    "NAdam": ("NAdam",),
    "RAdam": ("RAdam",),
    "RMSprop": ("RMSprop", "HeavyBall"),
    "Rprop": ("Rprop",),
    "SGD": ("HeavyBall",),
    "SparseAdam": ("Adam",),
}
"""The types of node that give each optimizer its direction, with `nesterov` off."""

FIELDS: Mapping[str, Mapping[str, str | tuple[str, ...]]] = {
    "Adadelta": {"rho": "rho"},
    "Adafactor": {"beta2_decay": "beta2_decay", "d": "d", "eps": ("eps1", "eps2")},
    "Adagrad": {"lr_decay": "lr_decay", "initial_accumulator_value": "initial_accumulator_value"},
    "Adam": {"amsgrad": "amsgrad"},
    "HeavyBall": {"dampening": "dampening"},
    "NAdam": {"momentum_decay": "momentum_decay"},
    "Orthogonalize": {"ns_steps": "steps", "ns_coefficients": "quintic", "adjust_lr_fn": "scale"},
    "RMSprop": {"alpha": "beta", "centered": "centered"},
    "Rprop": {"etas": ("nminus", "nplus"), "step_sizes": ("lb", "ub")},
}
"""For each type of node, the field that each of torch's settings sets. A pair sets two."""

SWITCHES = ("nesterov", "maximize", "decoupled_weight_decay")
"""The settings that choose nodes or their order, so that all groups of a chain share them."""


def defaults(name: str) -> dict[str, Any]:
    """The settings of `torch.optim.<name>` where none is given."""
    arguments = signature(getattr(torch.optim, name)).parameters
    return {key: argument.default for key, argument in arguments.items() if key != "params"}


def node_fields(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that torch's `settings`, or the keys of a group dict, set in a type of node.

    >>> node_fields("RMSprop", {"alpha": 0.9, "lr": 0.1})
    {'beta': 0.9}
    """
    fields: dict[str, Any] = {}
    for key, field in FIELDS.get(kind, {}).items():
        if key not in settings:
            continue
        value = settings[key]
        if isinstance(field, str):
            fields[field] = "original" if key == "adjust_lr_fn" and value is None else value
        elif isinstance(value, Sequence) and len(value) == len(field):
            fields |= dict(zip(field, value, strict=True))
        else:
            raise ValueError(f"{key} must be a pair of numbers, not {value!r}.")
    return fields


def switches(route: Sequence[str]) -> dict[str, bool]:
    """Torch's `SWITCHES` as they stand for a parameter that meets these types of node in order."""
    first = next((kind for kind in route if kind != "Negate"), None)
    return {
        "nesterov": "NAG" in route,
        "maximize": "Negate" in route,
        "decoupled_weight_decay": first != "WeightDecay",
    }


def route(name: str, settings: Mapping[str, Any]) -> list[str]:
    """The types of node that a parameter meets, in order, under this optimizer."""
    ahead = settings.get("nesterov")
    own = ["NAG" if ahead and kind == "HeavyBall" else kind for kind in NODES[name]]
    if settings.get("decoupled_weight_decay", name in ("AdamW", "Muon", "SparseAdam")):
        own.append("WeightDecay")
    elif name != "Adafactor":  # Its node decays the weights itself.
        own.insert(0, "WeightDecay")
    return ["Negate"] * bool(settings.get("maximize")) + own


def words(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `weight_decay`, `betas`, `eps` and `momentum` that mean here what they do there."""
    found = {word: settings[word] for word in WORDS if word in settings}
    if name in ("Adafactor", "Muon"):
        found.pop("eps", None)
    return found


def fields(name: str, settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The fields with which each type of node takes this optimizer's steps."""
    found = {kind: node_fields(kind, settings) for kind in route(name, settings)}
    if name == "Adafactor":
        found[name]["factored"] = "last_axes"
    elif name == "Rprop":  # Its `lr` is only its first step size.
        found[name] |= {"alpha": settings["lr"], "backtrack": False}
    elif name == "SparseAdam":
        found["Adam"]["debias_eps"] = True
    return {kind: own for kind, own in found.items() if own}


def config(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config that takes the steps of `torch.optim.<name>(params, **given)`.

    >>> config("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True})
    {'lr': 0.1, 'weight_decay': 0, 'momentum': 0.9, 'chain': ['WeightDecay', 'NAG'], 'nodes': {}}
    """
    settings = defaults(name) | dict(given)
    chain: list[Any] = route(name, settings)
    if name == "SparseAdam":
        chain = [{"LazyRows": {"modules": chain}}]
    nodes = fields(name, settings)
    if name == "Muon":  # Its momentum is an average, and ours a sum.
        nodes["Orthogonalize"]["eps"] = settings["eps"] / (1 - settings["momentum"])
    lr = 1.0 if name == "Rprop" else settings["lr"]
    return {"lr": lr, **words(name, settings), "chain": chain, "nodes": nodes}
