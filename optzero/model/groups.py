"""Makes `param_groups` from the host's groups and the config's."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from torch import Tensor

from optzero.config.plain import plain
from optzero.config.resolve.export import as_data
from optzero.config.resolve.groups import host_group_nodes
from optzero.config.resolve.lint import doubled_momentum
from optzero.core.blueprint import Blueprint, GroupRule
from optzero.core.errors import LintWarning, warn
from optzero.core.functions import function_name
from optzero.core.node import WORDS, Chain, label, walk, word_fields, word_value
from optzero.core.schedule import Curve
from optzero.core.selector import ParamInfo, matches
from optzero.engine.state.hyperparameters import (
    FLAGS,
    GroupSettings,
    Hyperparameters,
    Overrides,
    agreed_words,
    in_group,
    refuse_flags,
    taken_words,
)

KEY = "optzero"
"""Under this key each group carries one JSON string, the only form that every saver keeps."""

SCHEDULED_LR = "scheduled_lr"
"""Under this key a group shows loggers its rate, if that is not its `lr`. It is never read."""


def note_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(group.get(KEY, "{}")))


def overrides_of(group: Mapping[str, Any], chain: Chain) -> Overrides:
    """The group's settings by label: from when it was made, and then from its key `nodes`."""
    overrides = dict(note_of(group).get("nodes", {}))
    written = host_group_nodes(group["nodes"], chain) if group.get("nodes") else {}
    return overrides | {name: overrides.get(name, {}) | own for name, own in written.items()}


def doubts(groups: Iterable[Mapping[str, Any]], blueprint: Blueprint) -> Iterator[str]:
    """What the host has written into groups that does nothing, or probably not what it meant."""
    chain, curve = blueprint.chain, blueprint.schedules.get("lr")
    taken = taken_words(chain)
    fields = {field: label(node) for _, node in walk(chain) for field in type(node).model_fields}
    for group in groups:
        for word in ("betas", "eps", "momentum"):
            if word not in taken and group.get(word) and "max_momentum" not in group:
                yield f"A parameter group sets {word}, but no node of the chain takes it."
        for key in sorted(group.keys() & fields.keys() - {"lr", *WORDS, *FLAGS}):
            setting = {fields[key]: {key: group[key]}}
            yield (
                f"A parameter group has the key {key}, which optzero does not read. To set that "
                f"field of {fields[key]}, give the group `'nodes': {setting}`."
            )
        for key in sorted(group.keys() & {"schedules", "layer_decay"}):
            yield f"A parameter group has the key {key}, which optzero reads in the config alone."
        own = settings_of(group, blueprint)
        inherits = curve is not None and own.schedules["lr"] is curve
        if curve and inherits and 0 < own.configured_lr < (curve.end or 0) <= blueprint.lr:
            yield (
                f"A group's lr is {own.configured_lr:g}, so it would rise to the schedule's end of "
                f"{curve.end:g}. Give `end_factor` in place of `end`."
            )
        if not any(doubled_momentum(chain)):  # Else the config has had this warning.
            settle = partial(in_group, words=group, overrides=overrides_of(group, chain))
            yield from (message for _, message in doubled_momentum(chain, settle))


def rules_of(blueprint: Blueprint, info: ParamInfo) -> tuple[int, ...]:
    """Which of the config's groups apply to a parameter: up to the first without `fallthrough`."""
    found = []
    for index, rule in enumerate(blueprint.groups):
        if matches(rule.match, info):
            found.append(index)
            if not rule.fallthrough:
                break
    return tuple(found)


def settings_of(group: Mapping[str, Any], blueprint: Blueprint) -> GroupSettings:
    note, overrides = note_of(group), overrides_of(group, blueprint.chain)
    own = {key: fields and Curve(**fields) for key, fields in note.get("schedules", {}).items()}
    scale = blueprint.lr_scale * note.get("lr_scale", 1.0)
    configured_lr = note.get("given", {}).get("lr", blueprint.lr)
    inherited = dict(blueprint.schedules)
    for _, node in walk(blueprint.chain, solvers=False) if own else ():
        for word in own.keys() & node.words.keys():  # As for values, the group's word beats all.
            inherited.pop(f"{label(node)}.{node.words[word]}", None)
    return GroupSettings(overrides, inherited | own, scale, configured_lr)


def defaults_of(blueprint: Blueprint) -> dict[str, Any]:
    words = agreed_words(blueprint.chain)
    if blueprint.host and not {"betas", "momentum"} & taken_words(blueprint.chain):
        words["momentum"] = 0.0  # The replaced optimizer's OneCycleLR insists on one to cycle.
    return {"lr": blueprint.lr, **words}


def divided(
    group: Mapping[str, Any], infos: Mapping[Tensor, ParamInfo], blueprint: Blueprint
) -> list[dict[str, Any]]:
    """One host group as `param_groups`: what no rule matches first, then a group for each rule."""
    refuse_flags(group)
    names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
    parts: dict[tuple[tuple[int, ...], int], list[Tensor]] = (
        {} if group["params"] else {((), 0): []}
    )
    for tensor in group["params"]:
        info = infos[tensor]
        parts.setdefault((rules_of(blueprint, info), -info.depth), []).append(tensor)
    made = []
    for (indices, height), tensors in sorted(parts.items(), key=itemgetter(0)):
        rules = [blueprint.groups[i] for i in reversed(indices)]  # So that the first one stands.
        words = {word: value for rule in rules for word, value in rule.words.items()}
        own = {key: value for key, value in group.items() if value is not None or key not in WORDS}
        own = {**defaults_of(blueprint), **own, **words, "params": tensors}
        own |= {"param_names": [names[tensor] for tensor in tensors]} if names else {}
        own.pop("nodes", None)
        overrides = {name: dict(own) for name, own in overrides_of(group, blueprint.chain).items()}
        for name, fields in _node_settings(rules, blueprint.chain).items():
            overrides[name] = overrides.get(name, {}) | fields
        if isinstance(own.get("betas"), list):
            own["betas"] = tuple(own["betas"])
        rates = _rates(rules, -height, _zeros({**group, **words}, overrides, blueprint), blueprint)
        _fold(own, overrides, blueprint)
        given = {word: own[word] for word in ("lr", *WORDS) if word in own}
        note = {"given": given, "nodes": overrides, **rates}
        own[KEY] = json.dumps(as_data(plain(note)))
        made.append(own)
    return made


def _node_settings(rules: Sequence[GroupRule], chain: Chain) -> dict[str, dict[str, Any]]:
    """The `nodes` of several rules. Each beats those before it here, also by one of its words."""
    settings: dict[str, dict[str, Any]] = {}
    for rule in rules:
        for _, node in walk(chain, solvers=False) if settings else ():
            for word, value in rule.words.items():
                for field in word_fields(node, word, value):
                    settings.get(label(node), {}).pop(field, None)
        for name, fields in rule.nodes.items():
            settings[name] = settings.get(name, {}) | dict(fields)
    return settings


def _zeros(words: Mapping[str, Any], overrides: Overrides, blueprint: Blueprint) -> list[str]:
    """What a group itself sets to 0, as the decay of biases. No schedule above it moves that."""
    if blueprint.schedules.keys() <= {"lr"}:
        return []
    fields = {f"{name}.{k}": v for name, own in overrides.items() for k, v in own.items()}
    fields |= {word: words[word] for word in WORDS if word in words}
    return [key for key, value in fields.items() if isinstance(value, int | float) and not value]


def _rates(
    rules: Sequence[GroupRule], depth: int, zeros: list[str], blueprint: Blueprint
) -> dict[str, Any]:
    """A group's scale and schedules. They stay out of its keys, which hosts overwrite or read."""
    decay = blueprint.layer_decay.factor**depth if blueprint.layer_decay else 1.0
    scale = math.prod(rule.lr_scale for rule in rules) * decay
    schedules = dict.fromkeys(zeros) | {k: c for rule in rules for k, c in rule.schedules.items()}
    found: dict[str, Any] = {"lr_scale": scale} if scale != 1 else {}
    return found | ({"schedules": schedules} if schedules else {})


def _fold(
    group: dict[str, Any], overrides: dict[str, dict[str, Any]], blueprint: Blueprint
) -> None:
    """Moves a group's node settings into torch's words where it can, for schedulers to find."""
    for fields in overrides.values():
        fields.update({k: function_name(v) or v for k, v in fields.items() if callable(v)})
    if not overrides:
        return
    nodes = [in_group(node, group, overrides) for _, node in walk(blueprint.chain, solvers=False)]
    for word in WORDS:
        takers = [node for node in nodes if word in node.words]
        values = {word_value(node, word) for node in takers}
        if word in group and len(values) == 1:
            group[word] = values.pop()
            for node in takers:
                for field in word_fields(node, word, group[word]):
                    overrides.get(label(node), {}).pop(field, None)


def warn_of_idle_rules(blueprint: Blueprint, infos: Iterable[ParamInfo]) -> None:
    used = {index for info in infos for index in rules_of(blueprint, info)}
    for index in sorted(set(range(len(blueprint.groups))) - used):
        message = f"groups.{index} matches no parameter that an earlier group has not taken."
        warn(message, LintWarning)


def show_rates(hyperparameters: Hyperparameters, groups: Sequence[dict[str, Any]]) -> None:
    if hyperparameters.adjusts:
        for group, rate in zip(groups, hyperparameters.rates, strict=True):
            group[SCHEDULED_LR] = rate
