"""All that knows what earlier releases wrote: old checkpoint formats, and old paths in pickles."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from optzero import nodes
from optzero.model.params import Passed
from optzero.model.roles import Infos, guess_roles

_MOVED_MODULES = {
    "optzero.factory.spec": "optzero.optimizer.constructors",
    "optzero.factory.modular": "optzero.optimizer.constructors",
    "optzero.factory.params": "optzero.model.params",
    "optzero.factory.wrappers": "optzero.hosts.wrappers",
}
_NODE_MODULES = """adam adam_successors adam_variants averaging cautious clipping combining
diagonal_hessian elementwise gates grafting history homotopies iterate_averaging loss
matrix_momentum momentum penalty prodigy projections routing second_moments sharpness sign sources
step_size weight_decay zeroth_order"""
"""The modules under `optzero.nodes` that held nodes before each family had a folder."""


def alias_old_modules() -> None:
    """Lets `pickle` and `torch.load` find classes under the paths that old files give for them."""
    sys.modules["optzero.factory"] = ModuleType("optzero.factory")
    for old, new in _MOVED_MODULES.items():
        module = sys.modules[old] = import_module(new)
        if spec := getattr(module, "Spec", None):
            torch.serialization.add_safe_globals([(spec, f"{old}.Spec")])
    for name in (f"optzero.nodes.{former}" for former in _NODE_MODULES.split()):
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = nodes.__getattr__


def upgraded_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a pickled optimizer's state, with the keys that `Modular.__getstate__` now has."""
    if "roster" in state:
        return dict(state)
    return {key: state[key] for key in ("defaults", "state", "param_groups", "spec")} | {
        "roster": {
            "passed": state.get("_passed") or Passed(),
            "infos": state["_infos"],
            "norms": list(state["_norms"]),
        },
        "live": state["_live"],
        "progress": {
            "training": state["_training"],
            "steps": state.get("_steps", 0),
            "supplied_total": state.get("_total_steps"),
        },
        "partition": state.get("_partition"),
        "process_group": state.get("process_group"),
    }


def counted_steps(state_dict: Mapping[str, Any]) -> int:
    """The largest count of steps in the state, for a checkpoint that has no count of its own."""
    states = [entries for entries in state_dict["state"].values() if entries]
    counts = [v for own in states for key, v in own.items() if key.rpartition(".")[2] == "step"]
    return max(map(int, counts), default=0)


def _from_format_1(header: dict[str, Any], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no schedules, no count of steps, and no record of each parameter's role."""
    in_order = header["config"] is not None and "groups" not in header["config"]
    params = [
        param | {"position": index if in_order else None, "identity": None}
        for index, param in enumerate(header["params"])
    ]
    options = {"lr_scale": 1.0, "layer_decay": None, "total_steps": None, "rounding": "compensated"}
    sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    return header | {
        "params": params,
        "options": header["options"] | options | {"schedules": {}},
        "steps": counted_steps(state_dict),
        "supplied_total": None,
        "host_groups": sizes if in_order else None,
    }


UPGRADES: Mapping[int, Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]]] = {
    1: _from_format_1
}
"""For each earlier format, the function from its header and state dict to the next one's header."""


def format_1_identities(
    notes: Sequence[Mapping[str, Any]], ours: Infos, passed: Infos
) -> Iterator[Infos]:
    """What the release of format 1 may have taken each tensor to be, the likeliest first.

    It did not search for the model, and knew only what it was passed: bare tensors, named ones, or
    modules. `notes` are the header's entries for the parameters.
    """
    plain = {t: replace(info, stacked=False, transposed=False) for t, info in ours.items()}
    named = any(note.get("name") for note in notes)
    if named == any(info.names for info in passed.values()):
        yield {
            t: replace(passed.get(t, info), tensor=info.tensor, depth=info.depth)
            for t, info in plain.items()
        }
    if named:
        yield guess_roles(plain)
    unknown: dict[str, Any] = {"modules": ()} | ({} if named else {"names": ()})
    yield guess_roles({t: replace(info, **unknown) for t, info in plain.items()})
