"""A config with nothing left to look up: what the config layer hands to the factory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from optzero.core.node import Chain
from optzero.core.selector import Selector


@dataclass(frozen=True)
class GroupRule:
    """One entry of `groups`."""

    match: Selector | Callable[[torch.Tensor], bool]
    words: Mapping[str, Any] = field(default_factory=dict)  # `lr` and torch's words, where set
    nodes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by `label(node)`


@dataclass(frozen=True)
class Blueprint:
    """In `chain` every node has its label and its final fields, and every route has its LR."""

    chain: Chain
    lr: float = 1.0
    groups: tuple[GroupRule, ...] = ()
    seed: int = 0
    compile: bool | Literal["auto"] = "auto"
    state_dtype: torch.dtype | None = None
