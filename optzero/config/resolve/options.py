"""The top-level keys of a config that hold plain values."""

from dataclasses import replace
from difflib import SequenceMatcher
from inspect import signature
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator

from optzero.config.document import Findings, Given, dotted, overrides_removing
from optzero.core.blueprint import Host
from optzero.core.errors import ConfigError, shown, suggest
from optzero.core.registry import registry
from optzero.core.validation import Settings

STRUCTURE = (
    "preset",
    "chain",
    "prepend",
    "append",
    "nodes",
    "groups",
    "schedules",
    "layer_decay",
    "lr_like",
)
IGNORED = ("_target_", "_partial_", "_recursive_", "_convert_", "fused", "foreach")
IGNORED_IF_FALSE = {
    "amsgrad": "Set it on a node that has the field, under `nodes`.",
    "maximize": "Negate the loss instead.",
    "capturable": "A step cannot be captured in a CUDA graph.",
    "differentiable": "A step cannot be differentiated.",
}
FROM_THE_HOST = (
    "Give the run's length as total_steps, or write `total_steps: auto`, which Lightning and the "
    "Trainer of transformers supply."
)
_OTHER_NAMES = {"learning_rate": "lr", "wd": "weight_decay"}

DType = Annotated[
    Literal["float16", "bfloat16", "float32", "float64", "int8"],
    BeforeValidator(lambda name: name.removeprefix("torch.") if isinstance(name, str) else name),
]


class Words(Settings):
    """What a group can set as well as the top level. Null means unset."""

    lr: float | None = Field(None, ge=0, description="Learning rate, applied once on each route.")
    weight_decay: float | None = Field(None, ge=0, description="For the nodes that decay weights.")
    betas: tuple[Annotated[float, Field(ge=0)], ...] | None = Field(
        None, description="For the nodes that take torch's betas."
    )
    eps: float | None = Field(None, ge=0, description="For the nodes that take torch's eps.")
    momentum: float | None = Field(None, ge=0, description="For the nodes that take a momentum.")

    @field_validator("betas", mode="before")
    @classmethod
    def _check_length(cls, betas: Any) -> Any:
        if betas is not None and (not isinstance(betas, list | tuple) or len(betas) not in (2, 3)):
            raise ValueError(f"expected a list such as [0.9, 0.999], not {shown(betas)}.")
        return betas


class Scaled(Words):
    lr_scale: float | None = Field(None, ge=0, description="Multiplies lr, inside the optimizer.")


class GroupOptions(Scaled):
    fallthrough: bool | None = Field(
        None, description="Whether later groups apply to this one's parameters too."
    )


class Options(Scaled):
    """The top-level keys that hold one value, and not a part of the chain or a table."""

    seed: int | None = Field(None, ge=0, lt=2**63, description="For random nodes. By default 0.")
    compile: bool | Literal["auto"] | None = Field(
        None, description="Whether to compile the pointwise passes. By default, by model size."
    )
    state_dtype: DType | None = Field(
        None,
        description="Type of the state. By default the parameter's, but at least float32. Shorter "
        "types are rounded stochastically, and float16 is stored as bfloat16.",
    )
    rounding: Literal["compensated", "stochastic"] | None = Field(
        None,
        description="How 16-bit weights keep small steps. By default compensated, unless int8.",
    )
    buckets: bool | None = Field(
        None, description="Ignored. Configs of earlier releases may have it."
    )
    unknown_keys: Literal["error", "warn"] | None = Field(
        None, description="Whether keys left by another optimizer are an error, or are dropped."
    )
    total_steps: Annotated[int, Field(ge=1)] | Literal["auto"] | None = Field(
        None, description="Length of the run, for schedules. With auto, the host supplies it."
    )
    on_load: Literal["checkpoint", "config"] | None = Field(
        None, description="Whose settings hold after a load. By default the checkpoint's."
    )
    monitor: int | None = Field(
        None, ge=1, description="Measures gradients and updates at every so many steps."
    )
    host: Host | None = Field(None, description="Written by optzero/keep: what it has replaced.")

    @field_validator("total_steps", mode="before")
    @classmethod
    def _check_known(cls, steps: Any) -> Any:
        if steps == -1:
            raise ValueError(f"-1 is a trainer's word for no limit. {FROM_THE_HOST}")
        return steps


def read_values(model: type[Words], keys: dict[str, Given], findings: Findings) -> dict[str, Given]:
    """Those of the model's keys that are set and valid, each holding its validated value."""
    values = {}
    for name in model.model_fields:
        if name in keys and keys[name].path in keys[name].document.blanks:
            message = f"nothing follows, which leaves {name} unset. Write a value, or null."
            findings.warn(keys[name], message)
        if name in keys and keys[name].value is not None:
            given = keys[name]
            try:
                value = getattr(model(**{name: given.value}), name)
            except ConfigError as error:
                findings.refuse(given, error.faults[0].message)
            else:
                values[name] = replace(given, value=value, removal=f"{dotted(given.path)}=null")
    return values


def check_keys(keys: dict[str, Given], lenient: bool, findings: Findings) -> None:
    """If `lenient`, keys that another optimizer has left are dropped with one warning."""
    known = (*Options.model_fields, *STRUCTURE)
    dropped = []
    for name, given in keys.items():
        if name in known or name in IGNORED:
            continue
        if name in IGNORED_IF_FALSE and given.value in (False, None):
            continue
        if lenient and name != "maximize" and not _is_slip(name, given, known):
            dropped.append(given)
        elif name in IGNORED_IF_FALSE:
            findings.refuse(given, f"only false is accepted. {IGNORED_IF_FALSE[name]}")
        else:
            findings.refuse(given, f"a config has no such key.{_hint(name, known)}{_stale(given)}")
    if dropped:
        listed = ", ".join(f"{given.path[-1]}={shown(given.value)}" for given in dropped)
        findings.warn(
            replace(dropped[0], path=dropped[0].path[:-1]),
            f"optzero drops these keys, which another optimizer's config has left: {listed}. "
            "A node's own settings go under `nodes`.",
        )


def _is_slip(name: str, given: Given, known: tuple[str, ...]) -> bool:
    """Whether an unknown key was probably meant for optzero, so that dropping it would do harm."""
    if name in _OTHER_NAMES or (name in registry and isinstance(given.value, dict)):
        return True
    if name[-1:].isdigit() or _torch_takes(name):  # As `beta3` and `etas`.
        return False
    typed = name.lower()
    return any(
        sorted(typed) == sorted(key)
        or (abs(len(typed) - len(key)) <= 2 and SequenceMatcher(None, typed, key).ratio() >= 0.8)
        for key in known
    )


def _torch_takes(name: object) -> bool:
    peers = [peer for peer in vars(torch.optim).values() if isinstance(peer, type)]
    return any(name in signature(peer).parameters for peer in peers)


def _stale(given: Given) -> str:
    """The remedy for a key that Hydra has kept from the host's optimizer. Otherwise empty."""
    name, document = given.path[-1], given.document
    if name == "params" or document.file:
        return ""
    if not (_torch_takes(name) or document.key_unknown or document.root):
        return ""
    return f" If another optimizer's config left it behind, remove it{overrides_removing(given)}."


def _hint(name: str, known: tuple[str, ...]) -> str:
    if name == "defaults":
        return " Only Hydra composes a defaults list. To start from a shipped config, use `preset`."
    if name == "params":
        return " A Spec is already a factory: set `_partial_` to false, and call it with params."
    if name in registry:
        return f" A node's settings go under nodes.{name}."
    if any(name in node.model_fields for node in registry.values()):
        return f" A node's field goes under nodes.<label>.{name}."
    if name in _OTHER_NAMES:
        return f" Did you mean {_OTHER_NAMES[name]}?"
    return suggest(name, known) or f" Its keys: {', '.join(known)}."
