"""Bounds on a step, and the best step of a quadratic model within them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.linalg.krylov import length

FaceSolver = Callable[[Tensor, Tensor], Tensor]
"""From a mask of free variables and a step, to a better step that differs only in those."""

_ROUNDS = 12
"""The most active sets that one step tries. The next step goes on from where it ended."""


def _solved(curvature: Curvature, gradient: Tensor) -> Tensor:
    """`B⁻¹ g`, by the model's own inverse or else by its eigenvalues."""
    if curvature.solve:
        return curvature.solve(gradient)
    model = curvature.quadratic(gradient)
    return model.newton() if model else gradient


@dataclass(frozen=True)
class Bounds:
    """The steps that keep `point - step` within the constraints: `least <= step <= most`.

    An L1 penalty is linear until a variable changes sign. So it appears as bounds at zero, and as
    the term `l1_slope` of the gradient, which has no part in the curvature.

    Examples:
        >>> bounds = Bounds.around(torch.tensor([0.0, 0.5]), torch.zeros(2), torch.ones(2))
        >>> down = torch.ones(2)  # Steps are subtracted.
        >>> bounds.clamp(down), bounds.projected(down), bounds.free(down)
        (tensor([0.0000, 0.5000]), tensor([0., 1.]), tensor([False,  True]))
        >>> round(bounds.reach(-down), 3)
        0.5
        >>> curvature = Curvature.of(4 * torch.eye(2))
        >>> bounds.newton_step(curvature, down)
        tensor([0.0000, 0.2500])
        >>> bounds.best_step(curvature, down, lambda free, step: down / 4)
        tensor([0.0000, 0.2500])
    """

    least: Tensor
    most: Tensor
    l1_slope: Tensor | None = None

    @classmethod
    def around(cls, point: Tensor, lower: Tensor, upper: Tensor) -> "Bounds":
        """The steps that keep `point` within `lower` and `upper`, rounded outwards."""
        outwards = 1 + torch.finfo(point.dtype).eps
        least, most = (point - upper).clamp_(max=0), (point - lower).clamp_(min=0)
        return cls(least.mul_(outwards), most.mul_(outwards))

    @cached_property
    def inside(self) -> Tensor:
        """A mask of the variables that are on neither bound."""
        return self.least.bool() & self.most.bool()

    @cached_property
    def _cone(self) -> list[Tensor]:
        """The bounds on a direction: zero on a side where there is no room, and else none."""
        sides = self.least, self.most
        return [(side * math.inf).nan_to_num_(0, math.inf, -math.inf) for side in sides]

    def clamp(self, step: Tensor) -> Tensor:
        """The step within the bounds that is nearest to `step`."""
        return step.clamp(self.least, self.most)

    def free(self, direction: Tensor, step: Tensor | float = 0.0) -> Tensor:
        """A mask of the variables that, after `step`, can still move along `direction`."""
        low, high = self.least >= step, self.most <= step
        return ~((high & (direction > 0)) | (low & (direction < 0)) | (low & high))

    def projected(self, direction: Tensor) -> Tensor:
        """`direction`, such as a gradient, with zeros where it pushes against a bound."""
        return direction.clamp(*self._cone)

    def reach(self, direction: Tensor, step: Tensor | float = 0.0) -> float:
        """The multiple of `direction` that, after `step`, is sure to meet the first bound."""
        room = ((self.most - step) / direction).maximum((self.least - step) / direction)
        nearest = float(room.nan_to_num_(math.inf, math.inf).amin())  # NaN is from `0 / 0`.
        return nearest * (1 + 4 * torch.finfo(direction.dtype).eps)

    def newton_step(
        self,
        curvature: Curvature,
        gradient: Tensor,
        solve: Callable[[Curvature, Tensor], Tensor] = _solved,
    ) -> Tensor:
        """Newton's step within the bounds. `solve` gives `B⁻¹ g` of `curvature` and `gradient`."""

        def on_face(free: Tensor, step: Tensor) -> Tensor:
            slope = (gradient - curvature @ step if step.any() else gradient).where(free, 0)
            return step + solve(curvature.on_face(free), slope) if slope.any() else step

        return self.best_step(curvature, gradient, on_face)

    def best_step(self, curvature: Curvature, gradient: Tensor, solve: FaceSolver) -> Tensor:
        """A step within the bounds with about the greatest decrease `gᵀs - sᵀBs / 2`.

        `B` is `curvature` and `g` is `gradient`. It calls `solve` for the free variables, searches
        the projection of the way there, and holds those that meet a bound. At the best point of a
        face it frees those that the model pulls back inside. It is an active-set method after Moré
        and Toraldo, 1991.
        """

        def decrease(step: Tensor) -> float:
            return float(step @ (gradient - curvature @ step / 2))

        free, step = self.free(gradient), torch.zeros_like(gradient)
        gain, gain_at_release, longest = 0.0, -math.inf, 0.0
        for attempt in range(_ROUNDS):
            target = solve(free, step).where(free, step)
            if not target.isfinite().all():
                return step if attempt else target
            longest = max(longest, length(target))
            if not torch.equal(self.clamp(target), target):
                step, gain = self._towards(target, step, gain, decrease)
                free = free & self.free(target - step, step)
                continue
            if free.all() and not attempt:
                return target
            slope = gradient - curvature @ target
            found = float(target @ (gradient + slope)) / 2
            if attempt and not found >= gain:
                break
            step, gain = target, found
            released = self.free(slope, step) & (slope != 0) & ~free
            if not (released.any() and gain > gain_at_release):
                return step
            free, gain_at_release = free | released, gain
        # The faces are not settled. Convergence needs at least the gain of the projected gradient.
        steepest = self.projected(gradient)
        steepest = steepest * (longest / (length(steepest) or 1))
        for power in range(20):
            cauchy = self.clamp(steepest / 4**power)
            if float(cauchy @ gradient) <= gain:
                break
            if decrease(cauchy) > gain:
                return cauchy
        return step

    def _towards(
        self, target: Tensor, step: Tensor, gain: float, decrease: Callable[[Tensor], float]
    ) -> tuple[Tensor, float]:
        """A point on the projected way from `step` to `target`, at or past the first bound."""
        way = target - step
        first = self.reach(way, step)
        best = self.clamp(step + way * first)
        gain = decrease(best) if first else gain
        for share in (4.0**-power for power in range(6)):
            if share <= first:
                break
            further = self.clamp(target if share == 1 else step + way * share)
            if (found := decrease(further)) > gain:
                return further, found
        return best, gain
