"""Makes `param_groups` from the host's groups and the config's."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from optzero.config.export import as_data
from optzero.config.plain import plain
from optzero.core.blueprint import Blueprint
from optzero.core.engine.groups import Overrides, agreed_words, in_group, taken_words
from optzero.core.errors import ConfigError, Fault, suggest, warn
from optzero.core.functions import function_name
from optzero.core.node import WORDS, label, walk, word_fields, word_value
from optzero.core.selector import ParamInfo, Selector, matches

KEY = "optzero"
"""Under this key each group carries one JSON string, the only form that every saver keeps."""


def note_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(group.get(KEY, "{}")))


def overrides_of(group: Mapping[str, Any]) -> Overrides:
    return dict(note_of(group).get("nodes", {}))


def defaults_of(blueprint: Blueprint) -> dict[str, Any]:
    return {"lr": blueprint.lr, **agreed_words(blueprint.chain)}


def divided(
    group: Mapping[str, Any], infos: Mapping[Tensor, ParamInfo], blueprint: Blueprint
) -> list[dict[str, Any]]:
    """One host group as `param_groups`: what no rule matches first, then a group for each rule."""
    for flag in ("amsgrad", "maximize", "capturable", "differentiable"):
        if group.get(flag):
            message = "optzero does not read this option of torch's. Say it with nodes instead."
            raise ConfigError([Fault(("param_groups", flag), message)])
    taken = taken_words(blueprint.chain)
    for word in ("betas", "eps", "momentum"):
        if group.get(word) and word not in taken:
            warn(f"A parameter group sets {word}, but no node of the chain takes it.")
    rules = blueprint.groups
    parts: dict[int, list[Tensor]] = {} if group["params"] else {-1: []}
    for tensor in group["params"]:
        found = (i for i, rule in enumerate(rules) if matches(rule.match, infos[tensor]))
        parts.setdefault(next(found, -1), []).append(tensor)
    made = []
    for index in sorted(parts):
        words, nodes = ({}, {}) if index < 0 else (rules[index].words, rules[index].nodes)
        own = {key: value for key, value in group.items() if value is not None or key not in WORDS}
        own = {**defaults_of(blueprint), **own, **words, "params": parts[index]}
        inherited = overrides_of(group) | plain(own.pop("nodes", None) or {})
        overrides = {name: dict(fields) for name, fields in inherited.items()}
        for name, fields in nodes.items():
            overrides[name] = overrides.get(name, {}) | dict(fields)
        if isinstance(own.get("betas"), list):
            own["betas"] = tuple(own["betas"])
        _fold(own, overrides, blueprint)
        given = {word: own[word] for word in ("lr", *WORDS) if word in own}
        own[KEY] = json.dumps(as_data(plain({"given": given, "nodes": overrides})))
        made.append(own)
    return made


def _fold(
    group: dict[str, Any], overrides: dict[str, dict[str, Any]], blueprint: Blueprint
) -> None:
    """Moves a group's node settings into torch's words where it can, for schedulers to find."""
    labels = {label(node) for _, node in walk(blueprint.chain)}
    for name, fields in overrides.items():
        if name not in labels:
            message = f"the chain has no node with this label.{suggest(name, labels)}"
            raise ConfigError([Fault(("param_groups", "nodes", name), message)])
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


def announce(blueprint: Blueprint, infos: Iterable[ParamInfo]) -> None:
    """Warns of rules that match nothing, and of roles that had to be guessed."""
    infos, rules = list(infos), blueprint.groups
    firsts = {next((i for i, r in enumerate(rules) if matches(r.match, p)), None) for p in infos}
    for index in sorted(set(range(len(rules))) - firsts):
        warn(f"groups.{index} matches no parameter that an earlier group has not taken.")
    fields = [value for _, node in walk(blueprint.chain) for value in vars(node).values()]
    selectors = [s for s in [*fields, *(r.match for r in rules)] if isinstance(s, Selector)]
    if any(selector.role for selector in selectors) and any(info.guessed for info in infos):
        guesses = [
            f"{info.names[0] if info.names else f'parameter {index}'} "
            f"{tuple(info.tensor.shape)} is {info.role}"
            for index, info in enumerate(infos)
            if info.role in ("embedding", "head")
        ]
        warn(
            "Roles are guessed, since the model itself was not passed: "
            f"{'; '.join([*guesses, 'other matrices are hidden'])}. Pass the model to be sure."
        )
