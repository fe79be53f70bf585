"""An objective seen through a linear map: a projection's, or the choice of some parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optzero.core.bounds import Bounds
from optzero.core.errors import ConfigError
from optzero.core.objective import DerivedObjective, Objective
from optzero.core.space import Space, Tensors
from optzero.core.trace import Residual, Traced


@dataclass(frozen=True)
class Map:
    """A linear map `down` into `space`, its adjoint `up`, and what a chain there may read."""

    space: Space
    active: Sequence[bool]
    down: Callable[[Tensors], Tensors]
    up: Callable[[Tensors], Tensors]
    projection: str = ""
    shows_params: bool = True
    shows_grads: bool = True


def hidden(projection: str, what: str, flag: str) -> ConfigError:
    """The error for a chain that reads something which its projection does not map."""
    return ConfigError(
        f"A node inside {projection} needs the {what}, which {projection} does not project. "
        f"Set its {flag} to true."
    )


class Subspace(DerivedObjective):
    """The parent objective as a function of the variables in a map's space."""

    def __init__(self, parent: Objective, view: Map) -> None:
        super().__init__(parent)
        self.space = view.space
        self._view = view

    @property
    def active(self) -> Sequence[bool]:
        return self._view.active

    @cached_property
    def params(self) -> Sequence[Tensor]:
        self._need_params()
        params: Any = self._view.down(self.parent.params)
        # A choice of parameters stays in their own dtype, which saves a copy of 16-bit weights.
        chosen = not self._view.projection and all(own is not None for own in params)
        return list(params) if chosen else self.space.filled(params)

    @cached_property
    def grads(self) -> Tensors:
        if not self._view.shows_grads:
            raise hidden(self._view.projection, "gradient", "project_grad")
        return self._view.down(self.parent.grads)

    @cached_property
    def bounds(self) -> Bounds | None:
        """A choice of parameters has their bounds. A projection has none of its own."""
        outer = None if self._view.projection else self.parent.bounds
        if outer is None:
            return None
        slope = None if outer.l1_slope is None else self._down(outer.l1_slope)
        return Bounds(self._down(outer.least), self._down(outer.most), slope)

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        self._need_params()
        lifted = self.parent.space.flatten(self._view.up(self.space.unflatten(step)))
        return Subspace(self.parent.moved(lifted, gradient), self._view)

    @cached_property
    def traced(self) -> Traced:
        self._need_params()
        outer = self.parent.traced
        with torch.enable_grad():
            return Traced(outer.loss, self._down(outer.gradient), outer.trace.mapped(self._down))

    @cached_property
    def residual(self) -> Residual:
        self._need_params()
        outer = self.parent.residual
        return Residual(outer.attached, outer.trace.mapped(self._down))

    def _down(self, vector: Tensor) -> Tensor:
        return self.space.flatten(self._view.down(self.parent.space.unflatten(vector)))

    def _need_params(self) -> None:
        if not self._view.shows_params:
            raise hidden(self._view.projection, "parameters", "project_params")
