"""Decides which settings hold after a load: the checkpoint's, or the optimizer's own."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor

from optzero.checkpoint.header import UNNAMED, Groups, Header
from optzero.checkpoint.matching import tree_difference
from optzero.config.document import Document
from optzero.config.plain import plain
from optzero.config.resolve.lr_like import LABEL
from optzero.config.resolve.resolver import Resolved, resolve
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.node import (
    WORDS,
    Chain,
    Node,
    child_fields,
    label,
    labelled,
    map_nodes,
    walk,
)
from optzero.engine.state.hyperparameters import taken_words
from optzero.model.groups import KEY, note_of

_NO_LR_LIKE = (
    "The checkpoint was made without `lr_like`, so the run goes on without it, with steps as large "
    "as before. To have it, load the weights alone."
)


def without_lr_like(ours: Resolved) -> tuple[Resolved, list[str]]:
    """Our config for a run that began without `lr_like`, and the warning if that changes it."""
    if ours.keywords.get("lr_like") is None:
        return ours, []
    return _changed(ours, lr_like=None, host=None), [_NO_LR_LIKE]


def config_to_continue(
    theirs: Header, own: Header, ours: Resolved, settings: bool
) -> tuple[Resolved, list[str]]:
    """The config whose chain takes over the saved state, and any warning about that.

    It is ours, as long as the nodes are the user's choice. `lr_like` and the drop-in rewrite a
    chain, and a run that began without that goes on as it began. `own` is the header of `ours`.
    """
    config = theirs["config"]
    if all(node["label"] != LABEL for node in theirs["chain"]):
        resolved, warnings = without_lr_like(ours)
        if settings and config and ours.blueprint.host and not config.get("host"):
            resolved, difference = saved_config(theirs, ours), tree_difference(theirs, own)
            warnings = warnings or ([replacing([difference])] if difference else [])
        return resolved, warnings
    if settings and config and config.get("lr_like") != plain(ours.keywords.get("lr_like")):
        like, was = config.get("lr_like"), ours.keywords.get("lr_like")
        with suppress(ConfigError):  # Our chain may be one that has no rate.
            return _changed(ours, lr_like=like), [replacing([f"lr_like is {like}, not {was}"])]
    return ours, []


def with_our_length(theirs: Header, blueprint: Blueprint) -> Header:
    """The saved header with the `total_steps` of our config, so that a run can be made longer.

    Under `auto` the saved length stands in, until the host supplies one.
    """
    ours, saved = blueprint.total_steps, theirs["options"]["total_steps"]
    if ours is None:
        return theirs
    known = theirs["supplied_total"] or (saved if isinstance(saved, int) else None)
    return theirs | {
        "options": theirs["options"] | {"total_steps": ours},
        "config": theirs["config"] and theirs["config"] | {"total_steps": ours},
        "supplied_total": known if ours == "auto" else None,
    }


def _changed(ours: Resolved, **keys: Any) -> Resolved:
    return replace(resolve(Document(ours.keywords | keys)), written=ours.written)


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any], *groups: Groups) -> list[str]:
    """Describes each configured setting that differs. A scheduler's edits are no difference."""

    def settings(head: Mapping[str, Any], own_groups: Groups) -> dict[str, Any]:
        found = dict(head["options"])
        for node in head["chain"]:
            own = {"label": node["label"], **node["fields"]}
            found |= {f"{node['path']}.{node['type']}.{k}": v for k, v in own.items()}
        for index, note in enumerate(map(note_of, own_groups)):
            own = {**note.get("given", {}), "nodes": note.get("nodes", {})}
            own |= {"lr_scale": note.get("lr_scale", 1.0), "schedules": note.get("schedules", {})}
            found |= {f"param_groups.{index}.{k}": v for k, v in own.items()}
        return found

    old, new = settings(theirs, groups[0]), settings(ours, groups[1])
    return [f"{k} is {v}, not {new.get(k)}" for k, v in old.items() if v != new.get(k)]


def saved_config(theirs: Mapping[str, Any], ours: Resolved) -> Resolved:
    """The checkpoint's config, with our `compile`, `on_load` and `monitor`.

    What no file can name stays too, and a node that has no entry in `theirs` keeps its own fields.
    """
    entries = {node["path"]: node for node in theirs["chain"]}

    def restored(path: str, node: Node) -> Node:
        if path not in entries:
            return node
        saved = entries[path]["fields"]
        fields = {k: getattr(node, k) if v == UNNAMED else v for k, v in saved.items()}
        for name, marker in child_fields(type(node)).items():
            own = getattr(node, name)
            if marker.many:
                numbers = dict(enumerate(saved.get(name, ())))
                fields[name] = [_operand(each, numbers.get(i)) for i, each in enumerate(own)]
            else:
                fields[name] = _operand(own, saved.get(name))
        return labelled(type(node)(**fields), entries[path]["label"])

    config = theirs["config"] or {
        **theirs["options"],
        "chain": list(map_nodes(ours.blueprint.chain, restored)),
        "groups": plain(ours.keywords.get("groups", [])),
    }
    here = {name: ours.keywords.get(name) for name in ("on_load", "monitor")}
    here["compile"] = ours.blueprint.compile
    return replace(resolve(Document(config | here)), written=ours.written)


def _operand(own: Chain | float, saved: float | None) -> Chain | float:
    """The saved number of an operand, unless there is none or we have nodes in its place."""
    return own if saved is None or (isinstance(own, tuple) and own) else saved


def under_scheduler(
    groups: list[dict[str, Any]],
    saved: Groups,
    sources: Mapping[Tensor, Mapping[str, Any]],
    blueprint: Blueprint,
    settings: bool,
) -> tuple[list[dict[str, Any]], list[str]]:
    """The groups, ready for a host that will next restore its scheduler, and warnings about that.

    A scheduler's state has its base rates and its count, but not the `lr` that it had reached.
    """
    if not all("initial_lr" in group for group in (*groups, *saved)):
        return groups, []
    remarks = []
    if len(groups) != len(saved):
        remarks.append(
            f"The checkpoint has {len(saved)} parameter groups, and `groups` or `layer_decay` make "
            f"{len(groups)} here. The saved state of the host's scheduler has a rate for each old "
            "one, so restoring it may fail. Leave those keys out, or load the weights alone."
        )
    if settings or blueprint.on_load != "config":
        return groups, remarks
    made = []
    for own in groups:
        old = sources[own["params"][0]] if own["params"] else own
        then, now = float(old["initial_lr"]), float(own["initial_lr"])
        made.append(own | {"lr": now * float(old["lr"]) / then} if then else own)
        if then != now and "max_lr" not in old:
            remarks.append(
                f"The host's scheduler was saved with the base rate {then:g}. Most, such as "
                f"LambdaLR and the Trainer's, go on from that, and not from lr {now:g}. To change "
                "the rate, leave lr as it was and set lr_scale."
            )
    return made, list(dict.fromkeys(remarks))


def restored_group(
    saved: Mapping[str, Any], own: Mapping[str, Any], chain: Chain | None
) -> dict[str, Any]:
    """Our group with the saved one's settings. If the `chain` differs, those that it can take."""
    note = {name: value for name, value in note_of(saved).items() if name != "checkpoint"}
    group = {name: deepcopy(value) for name, value in saved.items() if name != "params"}
    kept = {name: own[name] for name in ("params", "param_names") if name in own}
    if chain is not None:
        labels, idle = {label(node) for _, node in walk(chain)}, set(WORDS) - taken_words(chain)
        kept |= {word: own[word] for word in WORDS if word in own}
        group = {name: value for name, value in group.items() if name not in idle}
        note["given"] = {k: v for k, v in note.get("given", {}).items() if k not in idle}
        by_label = note_of(own).get("nodes", {}) | note.get("nodes", {})
        note["nodes"] = {name: fields for name, fields in by_label.items() if name in labels}
    return {**kept, **group, KEY: json.dumps(note)}


def replacing(changed: Sequence[str]) -> str:
    """The warning that the checkpoint's settings hold, for a list of `differences`."""
    return (
        f"The checkpoint's settings replace this optimizer's: {'; '.join(changed)}. To take its "
        "buffers alone, set `on_load: config`, or load with settings=False."
    )
