"""Notices, at every step, whether the host has changed anything that the engine was built on."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optzero.engine.engine import Engine
from optzero.model.groups import KEY
from optzero.model.torch_keys import TORCH_KEYS


class Guard:
    """A record of an optimizer's groups, state and parameters, taken when an engine is built.

    `live` has the parameters that the engine updates. The others are frozen or lazy, and the guard
    fails when one of them starts to take part.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, engine: Engine, live: Container[Tensor]
    ) -> None:
        groups = optimizer.param_groups
        self.engine = engine
        # Usually there are none. A key that comes later changes the group's length.
        self._keys = [key for key in ("nodes", *TORCH_KEYS) if any(key in own for own in groups)]
        self._groups = _fingerprint(groups, self._keys)
        self._dormant = [p for group in groups for p in group["params"] if p not in live]

    def holds(self, optimizer: torch.optim.Optimizer) -> bool:
        """False if the host has moved, reshaped, replaced, thawed or added anything."""
        return (
            self._groups == _fingerprint(optimizer.param_groups, self._keys)
            and self.engine.store.state is optimizer.state
            and not self.engine.stale()
            and not (self._dormant and any(map(takes_part, self._dormant)))
        )


def takes_part(param: Tensor) -> bool:
    """Whether a parameter has a shape, and has or can get a gradient."""
    return (param.requires_grad or param.grad is not None) and not is_lazy(param)


def _fingerprint(groups: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[Any]:
    return [
        (
            list(map(id, group["params"])),
            len(group),
            group.get(KEY),
            keys and str([*map(group.get, keys)]),
        )
        for group in groups
    ]
