"""The top-level keys of a config that hold plain values."""

from dataclasses import replace
from inspect import signature
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, field_validator

from optzero.config.document import Findings, Given, dotted, overrides_removing
from optzero.core.errors import ConfigError, shown, suggest
from optzero.core.registry import registry
from optzero.core.validation import Settings

STRUCTURE = ("preset", "chain", "nodes", "groups")
IGNORED = ("_target_", "_partial_", "_recursive_", "_convert_", "fused", "foreach")
IGNORED_IF_FALSE = {
    "amsgrad": "Set it on a node that has the field, under `nodes`.",
    "maximize": "Negate the loss instead.",
    "capturable": "A step cannot be captured in a CUDA graph.",
    "differentiable": "A step cannot be differentiated.",
}

DType = Annotated[
    Literal["float16", "bfloat16", "float32", "float64"],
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


class Options(Words):
    seed: int | None = Field(None, ge=0, lt=2**63, description="For random nodes. By default 0.")
    compile: bool | Literal["auto"] | None = Field(
        None, description="Whether to compile the pointwise passes. By default, by model size."
    )
    state_dtype: DType | None = Field(
        None, description="Type of the state. By default the parameter's, but at least float32."
    )


def read_values(model: type[Words], keys: dict[str, Given], findings: Findings) -> dict[str, Given]:
    """Those of the model's keys that are set and valid, each holding its validated value."""
    values = {}
    for name in model.model_fields:
        if name in keys and keys[name].value is not None:
            given = keys[name]
            try:
                value = getattr(model(**{name: given.value}), name)
            except ConfigError as error:
                findings.refuse(given, error.faults[0].message)
            else:
                values[name] = replace(given, value=value, removal=f"{dotted(given.path)}=null")
    return values


def check_keys(keys: dict[str, Given], findings: Findings) -> None:
    known = (*Options.model_fields, *STRUCTURE)
    for name, given in keys.items():
        if name in IGNORED_IF_FALSE:
            if given.value not in (False, None):
                findings.refuse(given, f"only false is accepted. {IGNORED_IF_FALSE[name]}")
        elif name not in known and name not in IGNORED:
            findings.refuse(given, f"a config has no such key.{_hint(name, known)}{_stale(given)}")


def _stale(given: Given) -> str:
    """Hydra merges a preset over the host's optimizer, whose own keys stay behind."""
    name = given.path[-1]
    peers = [peer for peer in vars(torch.optim).values() if isinstance(peer, type)]
    torch_takes_it = any(name in signature(peer).parameters for peer in peers)
    if name == "params" or given.document.file or not (torch_takes_it or given.document.adrift):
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
    if name == "learning_rate":
        return " Did you mean lr?"
    return suggest(name, known) or f" Its keys: {', '.join(known)}."
