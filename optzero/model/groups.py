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
from optzero.config.resolve.lint import doubled_momentum, inner_momenta
from optzero.config.resolve.lr_like import LABEL
from optzero.core.blueprint import Blueprint, GroupRule
from optzero.core.errors import ConfigError, Fault, LintWarning, warn
from optzero.core.node import WORDS, Chain, Trait, label, walk, word_fields, word_value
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
from optzero.model.roles import Infos
from optzero.model.torch_keys import (
    TORCH_KEYS,
    check_switches,
    fields_by_label,
    idle_keys,
    overruled_keys,
)

KEY = "optzero"
"""Under this key each group carries one JSON string, the only form that every saver keeps."""

SCHEDULED_LR = "scheduled_lr"
"""Under this key a group shows loggers its rate, if that is not its `lr`. It is never read."""


def note_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """What a group holds under `KEY`: its configured values, `nodes`, scale and schedules."""
    return dict(json.loads(group.get(KEY, "{}")))


def overrides_of(group: Mapping[str, Any], chain: Chain) -> dict[str, dict[str, Any]]:
    """A group's settings by label and field.

    They are those that it was made with, then its keys of torch's such as `alpha`, then its key
    `nodes`. The later beat the earlier.
    """
    written = host_group_nodes(group["nodes"], chain) if group.get("nodes") else {}
    overrides: dict[str, dict[str, Any]] = {}
    for table in (note_of(group).get("nodes", {}), fields_by_label(group, chain), written):
        for name, fields in table.items():
            overrides.setdefault(name, {}).update(fields)
    return overrides


def check_edits(groups: Iterable[Mapping[str, Any]], infos: Infos, chain: Chain) -> None:
    """Refuses keys of `param_groups` that ask for other steps than the chain can take."""
    for index, group in enumerate(groups):
        check_switches(group, index, infos, chain)
        written = host_group_nodes(group["nodes"], chain) if group.get("nodes") else {}
        lr = _taken_lr(written, chain)
        if lr not in (None, group.get("lr"), note_of(group).get("given", {}).get("lr")):
            message = f"a group's rate is its key `lr`. Set param_groups[{index}]['lr'] = {lr}."
            raise ConfigError([Fault(("param_groups", index, "nodes"), message)])


def _taken_lr(overrides: dict[str, dict[str, Any]], chain: Chain) -> Any:
    """Removes and returns the field `lr` of the node LR, which is another way to write `lr`."""
    holders = [label(node) for _, node in walk(chain) if node.has(Trait.HOLDS_LR)]
    found = [overrides[name].pop("lr") for name in holders if "lr" in overrides.get(name, ())]
    return found[0] if found else None


def doubts(groups: Iterable[Mapping[str, Any]], blueprint: Blueprint) -> Iterator[str]:
    """Warnings about keys of groups that do nothing, or probably not what the host meant."""
    chain, curve = blueprint.chain, blueprint.schedules.get("lr")
    taken = taken_words(chain)
    fields = {field: label(node) for _, node in walk(chain) for field in type(node).model_fields}
    for group in groups:
        for word in ("betas", "eps", "momentum"):
            if word not in taken and group.get(word) and "max_momentum" not in group:
                yield f"A parameter group sets {word}, but no node of the chain takes it."
        idle = idle_keys(group, chain)
        for key in sorted(idle - fields.keys()):
            yield f"A parameter group sets {key}, but no node of the chain takes it."
        unread = group.keys() - {"lr", *WORDS, *FLAGS} - (TORCH_KEYS - idle)
        for key in sorted(unread & fields.keys()):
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
            settle = partial(in_group, words=group, overrides=own.overrides)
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
    """What the engine needs of a group, besides the keys that it reads at every step."""
    note, overrides = note_of(group), overrides_of(group, blueprint.chain)
    if blueprint.host or "max_momentum" in group:
        # OneCycleLR, or a loop written for another optimizer, must not add a second momentum.
        for _, node, field in inner_momenta(blueprint.chain):
            as_built = getattr(in_group(node, note.get("given", {}), overrides), field)
            overrides.setdefault(label(node), {})[field] = as_built
    own = {key: fields and Curve(**fields) for key, fields in note.get("schedules", {}).items()}
    scale = blueprint.lr_scale * note.get("lr_scale", 1.0)
    configured_lr = note.get("given", {}).get("lr", blueprint.lr)
    inherited = dict(blueprint.schedules)
    for _, node in walk(blueprint.chain, solvers=False) if own else ():
        for word in own.keys() & node.words.keys():  # As for values, the group's word beats all.
            inherited.pop(f"{label(node)}.{node.words[word]}", None)
    return GroupSettings(overrides, inherited | own, scale, configured_lr)


def defaults_of(blueprint: Blueprint) -> dict[str, Any]:
    """Torch's `defaults`: `lr`, and those of `betas` and the like on which all nodes agree."""
    return {"lr": blueprint.lr, **agreed_words(blueprint.chain)}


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
        overrides = overrides_of(group, blueprint.chain)
        if blueprint.host and KEY not in group:
            _give_to_reference(own, overrides, blueprint.chain)
        if (lr := _taken_lr(overrides, blueprint.chain)) is not None:
            own["lr"] = lr
        own = {**defaults_of(blueprint), **own, **words, "params": tensors}
        own |= {"param_names": [names[tensor] for tensor in tensors]} if names else {}
        own.pop("nodes", None)
        for name, fields in _node_settings(rules, blueprint.chain).items():
            overrides[name] = overrides.get(name, {}) | fields
        for key in overruled_keys(own, overrides, blueprint.chain):
            del own[key]
        if isinstance(own.get("betas"), list):
            own["betas"] = tuple(own["betas"])
        rates = _rates(rules, -height, _zeros({**group, **words}, overrides, blueprint), blueprint)
        _fold(own, overrides, blueprint)
        given = {word: own[word] for word in ("lr", *WORDS) if word in own}
        note = {"given": given, "nodes": overrides, **rates}
        own[KEY] = json.dumps(as_data(plain(note, named=True)))
        made.append(own)
    return made


def _give_to_reference(
    group: dict[str, Any], overrides: dict[str, dict[str, Any]], chain: Chain
) -> None:
    """Under the drop-in, a group's `betas`, `eps` and `momentum` describe the app's optimizer."""
    if reference := [node for _, node in walk(chain) if label(node).startswith(f"{LABEL}.")]:
        words = {word: group.pop(word) for word in ("betas", "eps", "momentum") if word in group}
        for node in reference:
            for word in words.keys() & node.words.keys():
                overrides.setdefault(label(node), {}).update(word_fields(node, word, words[word]))


def _node_settings(rules: Sequence[GroupRule], chain: Chain) -> dict[str, dict[str, Any]]:
    """Merges the `nodes` of rules. A later rule wins, also where it sets a field by `betas`."""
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
    """The settings that a group sets to 0, such as the decay of biases. Schedules leave those."""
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
    """Warns of each entry of the config's `groups` that gets no parameter."""
    used = {index for info in infos for index in rules_of(blueprint, info)}
    for index in sorted(set(range(len(blueprint.groups))) - used):
        message = f"groups.{index} matches no parameter that an earlier group has not taken."
        warn(message, LintWarning)


def show_rates(hyperparameters: Hyperparameters, groups: Sequence[dict[str, Any]]) -> None:
    """Writes each group's rate, with its scale and schedule, where loggers can read it."""
    if hyperparameters.adjusts:
        for group, rate in zip(groups, hyperparameters.rates, strict=True):
            group[SCHEDULED_LR] = rate
