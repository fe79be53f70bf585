"""Works out what an optimizer becomes when it loads a checkpoint, without changing it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.checkpoint import header as checkpoint
from optzero.checkpoint.from_torch import Twin
from optzero.checkpoint.handover import Handover
from optzero.checkpoint.header import Groups, Header, Progress, refusal
from optzero.checkpoint.identities import overruling, regrouped, saved_identities, treatment
from optzero.checkpoint.matching import match, moved_header, moved_keys, path_of
from optzero.checkpoint.target import Target
from optzero.config.resolve.resolver import Resolved
from optzero.core.blueprint import Blueprint
from optzero.core.kinds import Container
from optzero.core.node import WORDS, Chain, Trait, any_has, children, label, walk
from optzero.core.selector import ParamInfo
from optzero.engine.autocast import outside_autograd
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.state.hyperparameters import taken_words
from optzero.engine.state.rounding import LOW_PRECISION
from optzero.model.groups import KEY, divided, note_of
from optzero.model.roles import Infos


@dataclass(frozen=True)
class Loaded:
    resolved: Resolved
    groups: list[dict[str, Any]]
    infos: Infos
    engine: Engine
    live: list[Tensor]
    progress: Progress
    warnings: list[str]


def load(target: Target, state_dict: Mapping[str, Any], settings: bool) -> Loaded:
    """Raises ValueError if the checkpoint does not fit."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        raise refusal("it lacks `state` or `param_groups`. Pass what state_dict() returned.")
    if state_dict["param_groups"] and KEY not in state_dict["param_groups"][0]:
        return _load_torchs(target, state_dict, settings)
    resolved, params = target.resolved, target.params
    ours = checkpoint.header(resolved, params, target.infos, target.passed, (), Progress())
    theirs = checkpoint.read(state_dict, ours)
    refusals = []
    for infos in saved_identities(theirs, target):
        try:
            return _load_as(infos, target, theirs, state_dict, settings)
        except ValueError as error:
            refusals.append(error)
    raise refusals[0]


def copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _load_as(
    identities: Infos, target: Target, theirs: Header, state_dict: Any, settings: bool
) -> Loaded:
    saved, resolved, own = state_dict["param_groups"], target.resolved, target.infos
    groups, grouped = target.groups, "groups" in (theirs["config"] or ["groups"])
    same_hosts = target.passed.infos.keys() == own.keys()
    if grouped and same_hosts and regrouped(resolved.blueprint, own, identities):
        hosts = target.passed.groups
        groups = [
            part for group in hosts for part in divided(group, identities, resolved.blueprint)
        ]
    params = _in_saved_order(theirs, saved, groups, target, settings)
    ours = checkpoint.header(resolved, params, own, target.passed, (), Progress())
    checkpoint.check_params(theirs, ours)

    paths, other_tree = match(theirs, ours, not settings), checkpoint.tree_difference(theirs, ours)
    moved = moved_header(theirs, ours, paths) if other_tree else theirs
    changed = checkpoint.differences(moved, ours, saved, groups)
    warnings = []
    if settings:
        if changed:
            resolved = checkpoint.saved_config(moved, resolved)
            warnings.append(_replaced(changed))
        chain = resolved.blueprint.chain if other_tree else None
        groups = [_restored(old, new, chain) for old, new in zip(saved, groups, strict=True)]
    matched = {path for found in paths.values() for path in found}
    treated = partial(treatment, resolved.blueprint, paths=matched, grouped=grouped)
    overruled = {
        t: identities[t] for t in params if treated(identities[t]) not in (None, treated(own[t]))
    }
    if overruled:
        warnings.append(overruling([own[tensor] for tensor in overruled]))

    notes = {p: note for p, note in zip(params, theirs["params"], strict=True) if note["live"]}
    keys = [key for group in saved for key in group["params"]]
    sources = dict(zip(params, (g for g in saved for _ in g["params"]), strict=True))
    groups, remarks = _under_scheduler(groups, saved, sources, resolved.blueprint, settings)
    warnings += remarks
    labels = {node["path"]: node["label"] for node in theirs["chain"]}
    handover, infos = Handover(), own | overruled
    total = target.supplied_total or (theirs["supplied_total"] if settings else None)
    with outside_autograd():
        for param, key in zip(params, keys, strict=True):
            for name, value in (state_dict["state"].get(key) or {}).items():
                targets = {new: copied(value) for new in moved_keys(name, paths)}
                handover.offer(param, labels.get(path_of(name, labels)), targets)
        engine = target.bind(resolved.blueprint, groups, infos, handover.state, notes, total)
    # torch.distributed.checkpoint drops the state of frozen parameters.
    dropped = {p for p in notes if not p.requires_grad and p not in handover.offered}
    rounded = {p for p, note in notes.items() if getattr(torch, note["dtype"]) in LOW_PRECISION}
    rounded = set() if theirs["options"].get("rounding") == "stochastic" else rounded
    dropped = set() if dropped == set(notes) else dropped
    dropped |= {p for p in notes if not local(p).numel()}  # And FSDP1 that of empty shards.
    rebuilt = bool(other_tree or (changed and not settings))
    warnings += handover.settle(engine, rebuilt, dropped, rounded)
    if other_tree and handover.lost_all:
        raise refusal(f"{other_tree}, and no node here has the label and type of its buffers.")
    progress = Progress(
        theirs["training"] or not any_has(resolved.blueprint.chain, Trait.MODES),
        theirs["steps"] if theirs["steps"] is not None else _steps_in(state_dict),
        total,
    )
    return Loaded(resolved, groups, infos, engine, list(notes), progress, warnings)


def _in_saved_order(
    theirs: Header, saved: Groups, groups: Groups, target: Target, settings: bool
) -> list[Tensor]:
    """Our parameter for each saved one. Only buffers can move to other groups, not settings."""
    infos = target.infos
    if not settings and (found := checkpoint.as_passed(theirs, target.passed, infos)):
        shapes = [list(infos[param].tensor.shape) for param in found]
        if shapes == [note["shape"] for note in theirs["params"]]:
            return found
    checkpoint.check_groups(saved, groups)
    return [param for group in groups for param in group["params"]]


def _under_scheduler(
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


def _restored(
    saved: Mapping[str, Any], own: Mapping[str, Any], chain: Chain | None
) -> dict[str, Any]:
    """Our group with the saved one's settings. If the `chain` differs, those that it can take."""
    note = {name: value for name, value in note_of(saved).items() if name != "checkpoint"}
    group = {name: copied(value) for name, value in saved.items() if name != "params"}
    kept = {name: own[name] for name in ("params", "param_names") if name in own}
    if chain is not None:
        labels, idle = {label(node) for _, node in walk(chain)}, set(WORDS) - taken_words(chain)
        kept |= {word: own[word] for word in WORDS if word in own}
        group = {name: value for name, value in group.items() if name not in idle}
        note["given"] = {k: v for k, v in note.get("given", {}).items() if k not in idle}
        by_label = note_of(own).get("nodes", {}) | note.get("nodes", {})
        note["nodes"] = {name: fields for name, fields in by_label.items() if name in labels}
    return {**kept, **group, KEY: json.dumps(note)}


def _load_torchs(target: Target, state_dict: Mapping[str, Any], settings: bool) -> Loaded:
    resolved, groups, infos = target.resolved, target.groups, target.infos
    saved, blueprint = state_dict["param_groups"], resolved.blueprint
    twin, chain = Twin.of(state_dict), blueprint.chain
    sources = _torchs_groups(saved, target)
    names = [name for group in saved for name in group.get("param_names", ())]
    own_names = [target.passed.infos.get(t, infos[t]).names[:1] or (None,) for t in sources]
    checkpoint.check_order(names, [name for (name,) in own_names])
    warnings, live = [], dict.fromkeys(target.live)
    if settings:
        for route in {_route(chain, infos[param]) for param in live}:
            twin.check_equals([node for path, node in walk(chain) if path in route])
        made = [
            twin.group(sources[own["params"][0]][0], own, blueprint) if own["params"] else (own, [])
            for own in groups
        ]
        groups = [group for group, _ in made]
        if changed := list(dict.fromkeys(change for _, changes in made for change in changes)):
            warnings.append(_replaced(changed))
        if twin.decay_is_unsure:
            warnings.append(
                "The checkpoint does not say whether it is of Adam or of AdamW, as none did before "
                "torch 2.7. Weight decay goes on in the way of this chain."
            )
    of_params = {param: group for param, (group, _) in sources.items()}
    groups, remarks = _under_scheduler(groups, saved, of_params, blueprint, settings)
    paths = {path for path, node in walk(chain) if twin.takes(node)}
    treated = partial(treatment, blueprint, paths=paths, grouped=False)
    flat = {t: replace(info, stacked=False, transposed=False) for t, info in infos.items()}
    overruled = {t: flat[t] for t in infos if treated(flat[t]) != treated(infos[t])}
    warnings += remarks + [overruling([infos[t] for t in overruled])] * bool(overruled)
    handover, infos = Handover(has_counts=False), infos | overruled
    with outside_autograd():
        for param, (group, key) in sources.items():
            if entries := state_dict["state"].get(key):
                live[param] = None
                handover.offer(param, twin.name, twin.entries(entries, group, chain))
        engine = target.bind(resolved.blueprint, groups, infos, handover.state, live, None)
    unused = live.keys() - handover.offered  # torch makes state at a parameter's first gradient.
    warnings += handover.settle(engine, True, unused, set())
    if handover.lost_all:
        kinds = " or ".join(twin.kinds)
        raise refusal(f"it is of torch's {twin.name}, and no parameter here meets {kinds}.")
    progress = Progress(True, _steps_in(state_dict), target.supplied_total)
    return Loaded(resolved, groups, infos, engine, list(live), progress, warnings)


def _torchs_groups(saved: Groups, target: Target) -> dict[Tensor, tuple[Any, Any]]:
    """Each parameter's group and key in a checkpoint of the host's own groups, or else of ours."""
    sizes = [len(group["params"]) for group in saved]
    for groups in (target.passed.groups, target.groups):
        params = [param for group in groups for param in group["params"]]
        if sizes == [len(g["params"]) for g in groups] and set(params) == set(target.params):
            pairs = ((group, key) for group in saved for key in group["params"])
            return dict(zip(params, pairs, strict=True))
    here = [len(group["params"]) for group in target.groups]
    raise refusal(f"its groups hold {sizes} parameters, and this optimizer's {here}.")


def _route(chain: Chain, info: ParamInfo, at: str = "") -> tuple[str, ...]:
    """The paths of the nodes that a parameter meets."""
    paths: list[str] = []
    for index, node in enumerate(chain):
        paths.append(f"{at}{index}")
        for place, _, child in children(node):
            if not isinstance(node, Container) or node.routes(place, info):
                paths += _route(child, info, f"{at}{index}.{place}.")
    return tuple(paths)


def _steps_in(state_dict: Mapping[str, Any]) -> int:
    """The largest count of steps in the state, for a checkpoint that keeps none of its own."""
    states = [entries for entries in state_dict["state"].values() if entries]
    counts = [v for own in states for key, v in own.items() if key.rpartition(".")[2] == "step"]
    return max(map(int, counts), default=0)


def _replaced(changed: Sequence[str]) -> str:
    return (
        f"The checkpoint's settings replace this optimizer's: {'; '.join(changed)}. To take its "
        "buffers alone, set `on_load: config`, or load with settings=False."
    )
