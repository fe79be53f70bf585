"""A config with nothing left to look up: what the config layer hands to the optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from pydantic import Field

from optzero.core.node import Chain
from optzero.core.schedule import Schedules
from optzero.core.selector import Names, Selector
from optzero.core.validation import Settings


@dataclass(frozen=True)
class GroupRule:
    """One entry of `groups`."""

    match: Selector | Callable[[torch.Tensor], bool]
    words: Mapping[str, Any] = field(default_factory=dict)  # `lr` and torch's words, where set
    nodes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by `label(node)`
    schedules: Schedules = field(default_factory=dict)
    lr_scale: float = 1.0
    fallthrough: bool = False  # Whether later rules apply to its parameters too.


class LayerDecay(Settings):
    factor: float = Field(gt=0, le=1, description="Each block's rate over that of the next.")
    blocks: Names | None = Field(
        None, description="Globs that the blocks' names match. By default they are found."
    )


class Host(Settings):
    """What `optzero/keep` records of the optimizer that a preset has replaced."""

    note: str = Field(description="For the log: what it was, and what lr means now.")
    lr: float | None = Field(
        None, gt=0, description="Its rate, if lr is another. A scheduler then gives only the shape."
    )
    warm_up: bool = Field(
        True,
        description="Whether that shape may rise. If not, its peak is the highest rate so far.",
    )
    iterations: int = Field(1, ge=1, description="Most iterations in one step, as its max_iter.")


@dataclass(frozen=True)
class Blueprint:
    """A resolved config. Every node has its label and final fields, and every route its LR."""

    chain: Chain
    lr: float = 1.0
    groups: tuple[GroupRule, ...] = ()
    seed: int = 0
    compile: bool | Literal["auto"] = "auto"
    state_dtype: torch.dtype | None = None
    rounding: Literal["compensated", "stochastic"] = "compensated"
    lr_scale: float = 1.0
    layer_decay: LayerDecay | None = None
    schedules: Schedules = field(default_factory=dict)
    total_steps: int | Literal["auto"] | None = None
    on_load: Literal["checkpoint", "config"] = "checkpoint"
    monitor: int | None = field(default=None, compare=False)
    host: Host | None = field(default=None, compare=False)

    def scheduled(self) -> list[str]:
        """All that has a schedule, at the top level or in some group."""
        tables = (self.schedules, *(rule.schedules for rule in self.groups))
        return list(dict.fromkeys(key for own in tables for key in own if own[key]))
