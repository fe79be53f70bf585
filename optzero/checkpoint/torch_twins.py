"""For each optimizer of `torch.optim`: the nodes that equal it, and its names for their parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """One node. `slots` has torch's key for each slot, and `fields` reads each from a group."""

    type: str
    slots: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str | Callable[[Group], Any]] = field(default_factory=dict)


def _item(key: str, index: int) -> Callable[[Group], Any]:
    return lambda group: group[key][index]


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq", "step": "step"}
_VELOCITY = {"velocity": "momentum_buffer", "age": "step", "step": "step"}

NESTEROV = Part("NAG", {"velocity": "momentum_buffer"})
_ORTHOGONALIZE = Part(
    "Orthogonalize",
    {},
    {"steps": "ns_steps", "scale": lambda g: g["adjust_lr_fn"] or "original"},
)
_ADAFACTOR = Part(
    "Adafactor",
    {"rows": "row_var", "columns": "col_var", "mean_square": "variance", "step": "step"},
    {
        "eps1": _item("eps", 0),
        "eps2": _item("eps", 1),
        "factored": lambda _: "last_axes",
        **_same("beta2_decay", "d"),
    },
)
_RPROP = Part(
    "Rprop",
    {"sign": "prev", "size": "step_size"},
    {
        "nminus": _item("etas", 0),
        "nplus": _item("etas", 1),
        "lb": _item("step_sizes", 0),
        "ub": _item("step_sizes", 1),
        "alpha": "lr",
        "backtrack": lambda _: False,
    },
)
_NADAM = Part("NAdam", _MOMENTS | _same("mu_product"), _same("momentum_decay"))
_ADAGRAD = Part(
    "Adagrad", {"total": "sum", "step": "step"}, _same("lr_decay", "initial_accumulator_value")
)
_ADADELTA = Part(
    "Adadelta", {"mean_square": "square_avg", "result_square": "acc_delta"}, _same("rho")
)
_RMSPROP = Part(
    "RMSprop",
    {"mean_square": "square_avg", "mean": "grad_avg"},
    {"beta": "alpha", "centered": "centered"},
)

TWINS: Sequence[tuple[str, str, Sequence[Part]]] = (
    ("Muon", "ns_steps", [NESTEROV, _ORTHOGONALIZE]),
    ("Adafactor", "beta2_decay", [_ADAFACTOR]),
    ("Rprop", "etas", [_RPROP]),
    ("NAdam", "momentum_decay", [_NADAM]),
    ("Adagrad", "lr_decay", [_ADAGRAD]),
    ("Adadelta", "rho", [_ADADELTA]),
    ("RMSprop", "centered", [_RMSPROP, Part("HeavyBall", _VELOCITY)]),
    ("SGD", "dampening", [Part("HeavyBall", _VELOCITY, _same("dampening"))]),
    ("Adam", "amsgrad", [Part("Adam", _MOMENTS | {"peak": "max_exp_avg_sq"}, _same("amsgrad"))]),
    ("RAdam", "decoupled_weight_decay", [Part("RAdam", _MOMENTS)]),
    (
        "Adamax",
        "betas",
        [Part("Adamax", {"mean": "exp_avg", "largest": "exp_inf", "step": "step"})],
    ),
)
"""Name, a key of its groups, and nodes. A checkpoint is of the first whose key it has."""
