"""Tells which optimizer of `torch.optim` wrote a checkpoint, and torch's names for its buffers."""

from collections.abc import Mapping
from typing import Any

from optzero.config import torch_optim

_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq", "step": "step"}

SLOTS: Mapping[str, Mapping[str, str]] = {
    "Adadelta": {"mean_square": "square_avg", "result_square": "acc_delta"},
    "Adafactor": {
        "rows": "row_var",
        "columns": "col_var",
        "mean_square": "variance",
        "step": "step",
    },
    "Adagrad": {"total": "sum", "step": "step"},
    "Adam": _MOMENTS | {"peak": "max_exp_avg_sq"},
    "Adamax": {"mean": "exp_avg", "largest": "exp_inf", "step": "step"},
    "HeavyBall": {"velocity": "momentum_buffer", "age": "step", "step": "step"},
    "NAG": {"velocity": "momentum_buffer"},
    "NAdam": _MOMENTS | {"mu_product": "mu_product"},
    "Orthogonalize": {},
    "RAdam": _MOMENTS,
    "RMSprop": {"mean_square": "square_avg", "mean": "grad_avg"},
    "Rprop": {"sign": "prev", "size": "step_size"},
}
"""For each type of node, the key in torch's state that holds each of its slots."""

_MARKS = {
    "Muon": {"ns_steps", "adjust_lr_fn"},
    "Adafactor": {"beta2_decay", "d"},
    "Rprop": {"etas"},
    "NAdam": {"momentum_decay"},
    "Adagrad": {"lr_decay"},
    "Adadelta": {"rho", "eps"},
    "RMSprop": {"centered"},
    "SGD": {"dampening"},
    "Adam": {"amsgrad"},
    "RAdam": {"betas", "eps", "weight_decay"},
    "Adamax": {"betas", "eps", "weight_decay"},
}
"""Keys that each optimizer's groups have had in every release of torch. The first to fit wins."""

NAMES = ("AdamW", *_MARKS)


def writer(state_dict: Mapping[str, Any]) -> str | None:
    """The optimizer's name in `torch.optim`, or None if it is of another package.

    AdamW counts as Adam: only the key `decoupled_weight_decay`, if it is there, tells them apart.
    """
    group = state_dict["param_groups"][0]
    states = [set(entries) - {"step"} for entries in state_dict["state"].values() if entries]
    for name, marks in _MARKS.items():
        known = {key for kind in torch_optim.NODES[name] for key in SLOTS[kind].values()}
        if not marks <= group.keys() or not all(keys <= known for keys in states):
            continue
        if name in ("RAdam", "Adamax") and not _is_plain(name, group, states):
            continue
        return name
    return None


def _is_plain(name: str, group: Mapping[str, Any], states: list[set[str]]) -> bool:
    """RAdam and Adamax have no setting of their own, so Lion or LAMB would have their marks."""
    if not all(len(keys) == 2 for keys in states):
        return False
    if "foreach" in group and "maximize" in group:
        return bool(states) or ("decoupled_weight_decay" in group) == (name == "RAdam")
    settings = {key for key in group if not key.endswith(("_lr", "_momentum"))}
    return settings <= {"params", "name", *torch_optim.defaults(name)}
