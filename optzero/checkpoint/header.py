"""The checkpoint's header: what is written beside the state, and what a load checks in it."""

import json
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from optzero.config.document import Document
from optzero.config.plain import plain
from optzero.config.resolve.export import as_data, written_layer_decay
from optzero.config.resolve.resolver import Resolved, resolve
from optzero.config.resolve.schedules import as_table
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.functions import function_name
from optzero.core.node import (
    Chain,
    Node,
    child_fields,
    label,
    labelled,
    map_children,
    replaced,
    walk,
)
from optzero.engine.torch_compat import is_flattened_by_fsdp
from optzero.model.groups import KEY, note_of
from optzero.model.params import Passed
from optzero.model.roles import Infos

FORMAT = 2
_OPTIONS = ("lr", "seed", "state_dtype", "rounding", "lr_scale", "total_steps")
_UNNAMED = "<unregistered function>"
_REGROUP = (
    " To regroup them, set `on_load: config`, pass the groups that you passed then, and divide "
    "them with the config's `groups`."
)

IDENTITY = ("role", "names", "modules", "stacked", "transposed")
"""What the header keeps of a `ParamInfo`: all that routes and layouts can depend on."""

Groups = Sequence[Mapping[str, Any]]
Header = dict[str, Any]


def _from_format_1(header: Header) -> Header:
    """It has no identities and no count of steps. Null tells the loader to work them out."""
    in_order = header["config"] is not None and "groups" not in header["config"]
    params = [
        param | {"position": index if in_order else None, "identity": None}
        for index, param in enumerate(header["params"])
    ]
    options: Header = {"lr_scale": 1.0, "layer_decay": None, "schedules": {}, "total_steps": None}
    return header | {
        "params": params,
        "options": header["options"] | options | {"rounding": "compensated"},
        "steps": None,
        "supplied_total": None,
        "host_groups": None,
    }


UPGRADES: Mapping[int, Callable[[Header], Header]] = {1: _from_format_1}
"""For each earlier format, the step from its header to that of the next."""


@dataclass
class Progress:
    """Where a run stands, apart from its buffers."""

    training: bool = True
    steps: int = 0
    """How often `step` has been called. This drives all schedules."""
    supplied_total: int | None = None
    """The length of the run, if the host has supplied it."""

    def total_steps(self, blueprint: Blueprint) -> int | None:
        """The length of the run: the host's, or else the config's."""
        configured = blueprint.total_steps
        return self.supplied_total or (configured if isinstance(configured, int) else None)


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint was not loaded, and the optimizer is unchanged: {reason}")


def header(
    resolved: Resolved,
    params: Sequence[Tensor],
    infos: Infos,
    passed: Passed,
    live: Container[Tensor],
    progress: Progress,
) -> Header:
    """`params` is in the order of `param_groups`."""
    as_passed = [tensor for group in passed.groups for tensor in group["params"]]
    known = set(as_passed) == set(params)
    positions = {tensor: position for position, tensor in enumerate(as_passed if known else ())}
    blueprint, config = resolved.blueprint, None
    with suppress(ConfigError):
        config = as_data(resolved.keywords)
    return {
        "format": FORMAT,
        "config": config,
        "chain": [
            {"path": path, "type": type(node).__name__, "label": label(node), **_settings(node)}
            for path, node in walk(blueprint.chain)
        ],
        "options": plain(
            {name: getattr(blueprint, name) for name in _OPTIONS}
            | {"layer_decay": written_layer_decay(blueprint)}
            | {"schedules": as_table(blueprint.schedules)}
        ),
        "params": [
            {
                "name": min(info.names, key=len, default=None),  # Without wrappers' prefixes.
                # That of a flat shard differs from rank to rank.
                "shape": None if is_flattened_by_fsdp(tensor) else list(info.tensor.shape),
                "dtype": plain(info.tensor.dtype),
                "live": tensor in live,
                "position": positions.get(tensor),
                "identity": {name: getattr(info, name) for name in IDENTITY},
            }
            for tensor in params
            for info in [infos[tensor]]
        ],
        "host_groups": [len(group["params"]) for group in passed.groups] if known else None,
        **vars(progress),
    }


def _settings(node: Node) -> dict[str, Any]:
    """Its fields as plain data. Child chains have entries of their own, and are null here."""
    fields = plain(vars(node) | map_children(node, lambda *_: None))
    named = {k: function_name(v) or _UNNAMED for k, v in fields.items() if callable(v)}
    return {"fields": json.loads(json.dumps(fields | named, default=repr))}


def read(state_dict: Mapping[str, Any], ours: Header) -> Header:
    """The saved header, in the present format."""
    saved = state_dict["param_groups"]
    try:
        theirs: Header = note_of(saved[0])["checkpoint"]
        version = theirs["format"]
    except (LookupError, TypeError, ValueError):
        raise refusal(
            f"its first group has no readable `{KEY}` entry, so optzero did not write it."
        ) from None
    if type(version) is not int or version < min(UPGRADES):
        raise refusal(f"its format is {version!r}, which no release of optzero has written.")
    if version > FORMAT:
        newest = f"this optzero reads up to {FORMAT}"
        raise refusal(f"it has format {version}, and {newest}. Upgrade optzero.")
    try:
        for step in range(version, FORMAT):
            theirs = UPGRADES[step](theirs)
    except KeyError as error:
        raise refusal(f"its header lacks {error.args[0]}.") from None
    if version == 1 and all(note["position"] is not None for note in theirs["params"]):
        theirs["host_groups"] = [len(group["params"]) for group in saved]
    if missing := set(ours) - set(theirs):
        raise refusal(f"its header lacks {', '.join(sorted(missing))}.")
    found = coded(state_dict) if theirs.get("coded") else {}
    if misread := [index for index in theirs.get("coded", ()) if not found.get(index, True)]:
        raise refusal(
            f"the state of parameter {min(misread)} was saved in 8 bits, and has been read as "
            "floats, as torch.distributed.checkpoint does if the optimizer keeps floats there. "
            "Convert the checkpoint with dcp_to_torch_save, and pass that to load_state_dict."
        )
    return theirs


def coded(state_dict: Mapping[str, Any]) -> dict[int, bool]:
    """Whether a parameter's state has 8-bit codes, by the place of each that has state."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    states = [state_dict["state"].get(key) or {} for key in keys]
    dtypes = [[getattr(value, "dtype", None) for value in own.values()] for own in states]
    return {index: torch.int8 in own for index, own in enumerate(dtypes) if own}


def tree_difference(theirs: Header, ours: Header) -> str | None:
    """Words for the first place at which two chains have nodes of different types."""
    trees = [[f"{n['type']} at {n['path']}" for n in h["chain"]] for h in (theirs, ours)]
    for there, here in zip_longest(*trees, fillvalue="no further node"):
        if there != here:
            return f"it has {there} where this chain has {here}"
    return None


def as_passed(theirs: Header, passed: Passed, infos: Infos) -> list[Tensor] | None:
    """Our tensor for each saved one, if the host's groups or the names show that it is the same."""
    notes, own = theirs["params"], [t for group in passed.groups for t in group["params"]]
    if theirs["host_groups"] is None or len(own) != len(notes) or set(own) != infos.keys():
        return None
    found = [own[note["position"]] for note in notes]
    same_groups = theirs["host_groups"] == [len(group["params"]) for group in passed.groups]
    named = all(note.get("name") in infos[t].names for t, note in zip(found, notes, strict=True))
    return found if same_groups or named else None


def check_groups(saved: Groups, groups: Groups) -> None:
    sizes = [[len(group["params"]) for group in each] for each in (saved, groups)]
    if sizes[0] != sizes[1]:
        regroups = _REGROUP * (sum(sizes[0]) == sum(sizes[1]))
        raise refusal(
            f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}.{regroups}"
        )
    for index, group in enumerate(saved):
        if missing := {KEY, *note_of(group).get("given", ())} - set(group):
            raise refusal(f"its group {index} lacks {', '.join(sorted(missing))}.")


def check_params(theirs: Header, ours: Header) -> None:
    """Refuses a checkpoint of other shapes, or of the same ones in another order."""
    for index, (old, new) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
        if old["shape"] != new["shape"] and None not in (old["shape"], new["shape"]):
            shapes = f"{tuple(old['shape'])} there and {tuple(new['shape'])} here"
            raise refusal(f"parameter {index} has shape {shapes}.")
    check_order(*([param.get("name") for param in h["params"]] for h in (theirs, ours)))


def check_order(theirs: list[str | None], ours: list[str | None]) -> None:
    """State goes by position, so the same names in another order would trade their state."""
    if None not in ours and set(theirs) == set(ours):
        for index, (there, here) in enumerate(zip(theirs, ours, strict=True)):
            if there != here:
                raise refusal(
                    f"parameter {index} is {there} there and {here} here. Pass the parameters "
                    "in the same order, and divide them into the same groups."
                )


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any], *groups: Groups) -> list[str]:
    """Of settings as they were configured. What a scheduler has done since is no difference."""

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
    """The checkpoint's config. `compile`, `buckets`, `on_load` and what no file can name stay.

    A node that has no entry in `theirs` keeps its own fields.
    """
    entries = {node["path"]: node for node in theirs["chain"]}

    def rebuilt(chain: Chain, at: str) -> Chain:
        return tuple(one(node, f"{at}{index}") for index, node in enumerate(chain))

    def one(node: Node, path: str) -> Node:
        chains = map_children(node, lambda place, _, chain: rebuilt(chain, f"{path}.{place}."))
        if path not in entries:
            return replaced(node, **chains)
        saved = entries[path]["fields"]
        fields = {k: getattr(node, k) if v == _UNNAMED else v for k, v in saved.items()}
        for name, marker in child_fields(type(node)).items():
            if marker.many:
                numbers = dict(enumerate(saved.get(name, ())))
                fields[name] = [_operand(own, numbers.get(i)) for i, own in enumerate(chains[name])]
            else:
                fields[name] = _operand(chains[name], saved.get(name))
        return labelled(type(node)(**fields), entries[path]["label"])

    config = theirs["config"] or {
        **theirs["options"],
        "chain": list(rebuilt(ours.blueprint.chain, "")),
        "groups": plain(ours.keywords.get("groups", [])),
    }
    here = {name: ours.keywords.get(name) for name in ("buckets", "on_load")}
    here["compile"] = ours.blueprint.compile
    return resolve(Document(config | here))


def _operand(own: Chain | float, saved: float | None) -> Chain | float:
    """A saved number replaces our number, or our empty chain. Our nodes always stay."""
    return own if saved is None or (isinstance(own, tuple) and own) else saved
