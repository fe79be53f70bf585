"""Works out what an optimizer becomes when it loads a checkpoint, without changing it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from optzero.checkpoint.from_torch import TorchChain
from optzero.checkpoint.handover import Handover
from optzero.checkpoint.header import Groups, Header, Progress, header, read, refusal
from optzero.checkpoint.identities import overruling, regrouped, saved_identities, treatment
from optzero.checkpoint.matching import (
    as_passed,
    check_groups,
    check_order,
    check_params,
    match,
    moved_header,
    moved_keys,
    path_of,
    tree_difference,
)
from optzero.checkpoint.migrations import counted_steps
from optzero.checkpoint.settings import (
    config_to_continue,
    differences,
    replacing,
    restored_group,
    saved_config,
    under_scheduler,
    with_our_length,
    without_lr_like,
)
from optzero.checkpoint.target import Target
from optzero.config.plain import plain
from optzero.config.resolve.resolver import Resolved
from optzero.core.node import Trait, any_has, walk
from optzero.engine.autocast import outside_autograd
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.state.rounding import LOW_PRECISION
from optzero.model.groups import KEY, divided
from optzero.model.roles import Infos
from optzero.model.torch_keys import route


@dataclass(frozen=True)
class Loaded:
    """What an optimizer becomes by a load. `live` has the parameters with state."""

    resolved: Resolved
    groups: list[dict[str, Any]]
    infos: Infos
    engine: Engine
    live: list[Tensor]
    progress: Progress
    warnings: list[str]


def load(target: Target, state_dict: Mapping[str, Any], settings: bool) -> Loaded:
    """Fits a state dict of optzero or of `torch.optim` to an optimizer, or raises ValueError.

    With `settings` the checkpoint's hyperparameters hold, and without them the optimizer's.
    """
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        raise refusal("it lacks `state` or `param_groups`. Pass what state_dict() returned.")
    if state_dict["param_groups"] and KEY not in state_dict["param_groups"][0]:
        resolved, warnings = without_lr_like(target.resolved)
        loaded = _load_torchs(replace(target, resolved=resolved), state_dict, settings)
    else:
        ours = header(target, Progress())
        theirs = with_our_length(read(state_dict, ours), target.resolved.blueprint)
        resolved, warnings = config_to_continue(theirs, ours, target.resolved, settings)
        loaded = _load_ours(replace(target, resolved=resolved), theirs, state_dict, settings)
    return replace(loaded, warnings=warnings + loaded.warnings)


def _load_ours(target: Target, theirs: Header, state_dict: Any, settings: bool) -> Loaded:
    """Tries each set of identities that the parameters may have had. Raises the first refusal."""
    likeliest, *others = saved_identities(theirs, target)
    try:
        return _load_as(likeliest, target, theirs, state_dict, settings)
    except ValueError:
        for infos in others:
            with suppress(ValueError):
                return _load_as(infos, target, theirs, state_dict, settings)
        raise


def copied(value: Any) -> Any:
    """An entry of the state, in memory of its own."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _load_as(
    identities: Infos, target: Target, theirs: Header, state_dict: Any, settings: bool
) -> Loaded:
    """Loads a checkpoint of optzero, taking each tensor to have had these roles and layouts."""
    saved, resolved, own = state_dict["param_groups"], target.resolved, target.infos
    grouped = "groups" in (theirs["config"] or ["groups"])
    groups, warnings = _groups_as_saved(identities, target, theirs, saved, grouped, settings)
    params = _in_saved_order(theirs, saved, groups, target, settings)
    ours = header(target, Progress(), params)
    check_params(theirs, ours)

    paths, other_tree = match(theirs, ours, not settings), tree_difference(theirs, ours)
    moved = moved_header(theirs, ours, paths) if other_tree else theirs
    changed = differences(moved, ours, saved, groups)
    if settings:
        if changed:
            resolved = saved_config(moved, resolved)
            warnings.append(replacing(changed))
        chain = resolved.blueprint.chain if other_tree else None
        groups = [restored_group(old, new, chain) for old, new in zip(saved, groups, strict=True)]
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
    groups, remarks = under_scheduler(groups, saved, sources, resolved.blueprint, settings)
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
        theirs["steps"],
        total,
    )
    return Loaded(resolved, groups, infos, engine, list(notes), progress, warnings)


def _groups_as_saved(
    identities: Infos, target: Target, theirs: Header, saved: Groups, grouped: bool, settings: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    """Our groups; or the saved ones, where the same config would now divide the model otherwise."""
    blueprint, groups, own = target.resolved.blueprint, target.groups, target.infos
    if (
        grouped
        and target.passed.infos.keys() == own.keys()
        and regrouped(blueprint, own, identities)
    ):
        groups = [part for g in target.passed.groups for part in divided(g, identities, blueprint)]
    config, ours = theirs["config"] or {}, plain(target.resolved.keywords)
    same = all(config.get(key) == ours.get(key) for key in ("groups", "layer_decay"))
    if not (settings and blueprint.layer_decay and same):
        return groups, []
    # The header has no depths, but it has each parameter's place among those that were passed.
    found = iter(as_passed(theirs, target.passed, own) or ())
    members = [list(islice(found, len(group["params"]))) for group in saved]
    then = {param: index for index, params in enumerate(members) for param in params}
    now = {param: index for index, group in enumerate(groups) for param in group["params"]}
    if not (moved := [own[param] for param in then if then[param] != now[param]]):
        return groups, []
    names = {
        param: name
        for group in groups
        for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    made = []
    for old, params in zip(saved, members, strict=True):
        named = {"param_names": [*map(names.get, params)]} if names else {}
        made.append(restored_group(old, {"params": params, **named}, None))
    return made, [overruling(moved)]


def _in_saved_order(
    theirs: Header, saved: Groups, groups: Groups, target: Target, settings: bool
) -> list[Tensor]:
    """Our parameter for each saved one. Without `settings`, it may now be in another group."""
    infos = target.infos
    if not settings and (found := as_passed(theirs, target.passed, infos)):
        shapes = [list(infos[param].tensor.shape) for param in found]
        if shapes == [note["shape"] for note in theirs["params"]]:
            return found
    check_groups(saved, groups)
    return [param for group in groups for param in group["params"]]


def _load_torchs(target: Target, state_dict: Mapping[str, Any], settings: bool) -> Loaded:
    """Loads a checkpoint of `torch.optim`, and gives its buffers to the nodes that equal it."""
    resolved, groups, infos = target.resolved, target.groups, target.infos
    saved, blueprint = state_dict["param_groups"], resolved.blueprint
    origin, chain = TorchChain.of(state_dict), blueprint.chain
    sources = _torchs_groups(saved, target)
    names = [name for group in saved for name in group.get("param_names", ())]
    own_names = [target.passed.infos.get(t, infos[t]).names[:1] or (None,) for t in sources]
    check_order(names, [name for (name,) in own_names])
    warnings, live = [], dict.fromkeys(target.live)
    if settings:
        for paths in {route(chain, infos[param]) for param in live}:
            origin.check_equals([node for path, node in walk(chain) if path in paths])
        made = [
            origin.group(sources[own["params"][0]][0], own, blueprint)
            if own["params"]
            else (own, [])
            for own in groups
        ]
        groups = [group for group, _ in made]
        if changed := list(dict.fromkeys(change for _, changes in made for change in changes)):
            warnings.append(replacing(changed))
        if origin.decay_is_unsure:
            warnings.append(
                "The checkpoint does not say whether it is of Adam or of AdamW, as none did before "
                "torch 2.7. Weight decay goes on in the way of this chain."
            )
    of_params = {param: group for param, (group, _) in sources.items()}
    groups, remarks = under_scheduler(groups, saved, of_params, blueprint, settings)
    taking = {path for path, node in walk(chain) if origin.takes(node)}
    treated = partial(treatment, blueprint, paths=taking, grouped=False)
    flat = {t: replace(info, stacked=False, transposed=False) for t, info in infos.items()}
    overruled = {t: flat[t] for t in infos if treated(flat[t]) != treated(infos[t])}
    warnings += remarks + [overruling([infos[t] for t in overruled])] * bool(overruled)
    handover, infos = Handover(has_counts=False), infos | overruled
    with outside_autograd():
        for param, (group, key) in sources.items():
            if entries := state_dict["state"].get(key):
                live[param] = None
                handover.offer(param, origin.name, origin.entries(entries, group, chain))
        engine = target.bind(resolved.blueprint, groups, infos, handover.state, live, None)
    unused = live.keys() - handover.offered  # torch makes state at a parameter's first gradient.
    warnings += handover.settle(engine, True, unused, set())
    if handover.lost_all:
        kinds = " or ".join(origin.kinds)
        raise refusal(f"it is of torch's {origin.name}, and no parameter here meets {kinds}.")
    progress = Progress(True, counted_steps(state_dict), target.supplied_total)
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
