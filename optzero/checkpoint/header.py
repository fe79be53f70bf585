"""The checkpoint format: a header, in JSON, that says what optimizer the state belongs to."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optzero.checkpoint.migrations import UPGRADES
from optzero.checkpoint.target import Target
from optzero.config.plain import plain
from optzero.config.resolve.export import as_data, written_layer_decay
from optzero.config.resolve.schedules import as_table
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.functions import function_name
from optzero.core.node import (
    Node,
    label,
    map_children,
    walk,
)
from optzero.engine.torch_compat import is_flattened_by_fsdp
from optzero.model.groups import KEY, note_of

FORMAT = 2
_OPTIONS = ("lr", "seed", "state_dtype", "rounding", "lr_scale", "total_steps")
UNNAMED = "<unregistered function>"
IDENTITY = ("role", "names", "modules", "stacked", "transposed", "no_decay")
"""What the header keeps of a `ParamInfo`: all that routes and layouts can depend on."""

Groups = Sequence[Mapping[str, Any]]
Header = dict[str, Any]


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
    """The error for a checkpoint that does not fit."""
    return ValueError(f"The checkpoint was not loaded, and the optimizer is unchanged: {reason}")


def header(target: Target, progress: Progress, params: Sequence[Tensor] | None = None) -> Header:
    """The header for an optimizer. `params` may give another order than that of its groups."""
    resolved, passed, infos, live = target.resolved, target.passed, target.infos, target.live
    params = target.params if params is None else params
    as_passed = [tensor for group in passed.groups for tensor in group["params"]]
    known = set(as_passed) == set(params)
    positions = {tensor: position for position, tensor in enumerate(as_passed if known else ())}
    blueprint, config = resolved.blueprint, None
    with suppress(ConfigError):
        config = {k: v for k, v in as_data(resolved.keywords).items() if k != "monitor"}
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
    """A node's fields as plain data. Child chains have entries of their own, and are null here."""
    fields = plain(vars(node) | map_children(node, lambda *_: None))
    named = {k: function_name(v) or UNNAMED for k, v in fields.items() if callable(v)}
    return {"fields": json.loads(json.dumps(fields | named, default=repr))}


def read(state_dict: Mapping[str, Any], ours: Header) -> Header:
    """The saved header in the present format. It must have every key that `ours` has."""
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
            theirs = UPGRADES[step](theirs, state_dict)
    except KeyError as error:
        raise refusal(f"its header lacks {error.args[0]}.") from None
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
