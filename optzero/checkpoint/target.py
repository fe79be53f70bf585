"""What loading needs to know of the optimizer into which a checkpoint is loaded."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optzero.config.resolve.resolver import Resolved
from optzero.core.blueprint import Blueprint
from optzero.engine.engine import Engine
from optzero.engine.state.store import Saved
from optzero.model.params import Passed
from optzero.model.roles import Infos

Bind = Callable[
    [Blueprint, list[dict[str, Any]], Infos, Saved, Collection[Tensor], int | None], Engine
]
"""Builds an engine from a config, groups, parameters, state, those with state, and total_steps."""


@dataclass(frozen=True)
class Target:
    """An optimizer as it is before a load. Loading reads this, and changes none of it."""

    resolved: Resolved
    groups: list[dict[str, Any]]
    passed: Passed
    """The host's own groups, before the config divided them."""
    infos: Infos
    live: Collection[Tensor]
    """The parameters that have state."""
    supplied_total: int | None
    bind: Bind

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]
