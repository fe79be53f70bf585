"""Measures how near a run is to a minimum, and decides whether it has converged or stalled."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optzero.core.constraints import top_search
from optzero.core.errors import ConfigError
from optzero.core.kinds import Reshaping
from optzero.core.node import Trait, any_has, label, walk, word_value
from optzero.core.objective import Objective
from optzero.core.state import WholeVectorState
from optzero.core.stops import Stop
from optzero.engine.closure.objective import ClosureObjective
from optzero.engine.constraints.orthant import Orthant
from optzero.engine.constraints.region import Region
from optzero.engine.engine import Engine
from optzero.engine.stages.whole_vector import ReshapingStage
from optzero.linalg.krylov import length
from optzero.minimization.result import Reason

GTOL = 1e-8
"""The default bound on the gradient, for a problem whose numbers are not tiny."""

PATIENCE = 10
"""After this many searches in a row that lower neither loss nor gradient, a run has stalled."""

DEAD_ENDS = (Stop.ROUNDING, Stop.STATIONARY)
"""The stops after which a search would do no better with more trials."""


class Reading:
    """The loss, the parameters and the gradient at one point, kept for the tolerances."""

    def __init__(self, engine: Engine, objective: Objective, penalties: list[Reshaping]) -> None:
        assert isinstance(objective, ClosureObjective)
        self.loss, self.point, self.space = objective.value, objective.point, objective.space
        if not any(objective.active):
            raise RuntimeError(
                "The closure's loss does not depend on any of `params`. Pass the very tensors "
                "that it uses, each with requires_grad=True."
            )
        self.params = [param.clone() for param in objective.params]
        self.is_residual = objective.is_residual
        # Under DDP no rank has all the residuals.
        self.is_fit = self.is_residual and engine.runtime.replicas.size == 1
        self.objective: Objective = objective  # With the penalties. It holds until the next step.
        for penalty in penalties:
            self.objective = penalty.apply(self.objective, WholeVectorState({}))
        self.value, l1 = self.objective.value, engine.region.l1
        self.value += 0.0 if l1 is None else float(l1 @ self.point.abs())
        self.gradient, self.gradient_norm, self.finite = None, None, math.isfinite(self.value)
        if not any_has(engine.chain, Trait.ESTIMATES, solvers=False):
            self.gradient = self.objective.gradient
            self._projected = _projected(self.objective, engine.region)
            self.gradient_norm = _largest(self._projected)
            self.finite &= math.isfinite(self.gradient_norm + _largest(self.gradient))
        self.steepness = math.inf if self.gradient_norm is None else self.gradient_norm

    def has_squares(self) -> bool:
        """Whether the loss is a sum of squares with its penalties too, and has a gradient."""
        try:
            return self.is_fit and self.gradient_norm is not None and bool(self.objective.residual)
        except RuntimeError:
            return False

    @cached_property
    def in_residual_units(self) -> tuple[float, float, float]:
        """The part of the residuals that one variable could remove, `‖r‖`, and their terms' size.

        The first is the largest `abs(Jⱼᵀr) / ‖Jⱼ‖`. The columns' norms are needed only roughly, so
        they come from a few products with fixed noise. Ask before the parameters move on.
        """
        residual = self.objective.residual
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.randn(4, len(residual.values), generator=generator, device="cpu")
        pulled = [residual.trace.pull(residual.attached, row.to(residual.values)) for row in noise]
        columns = torch.stack(pulled).abs().mean(0)
        removable = (self._projected / (2 * columns)).where(columns != 0, 0)
        return _largest(removable), length(residual.values), length(columns * self.point)


def _projected(objective: Objective, region: Region) -> Tensor:
    """The gradient, less what the constraints and penalties cancel of it."""
    if region.is_separable:
        whole = objective if region.l1 is None else Orthant.at(objective, region.l1)
        return whole.projected_gradient
    # The step is short beside the point, so that it cannot cross to the far side of a sphere.
    point, gradient = objective.point, objective.gradient
    rate = (_largest(point) or 1) / (_largest(gradient) or 1) / max(10, len(point) ** 0.5)
    return (point - objective.proximal(point - rate * gradient, rate)) / rate


class Convergence:
    """Decides after each step whether a tolerance is met, or the run has stalled."""

    def __init__(
        self, gtol: float | None, ftol: float, xtol: float, start: Reading, engine: Engine
    ) -> None:
        self._gradient, self._stall = _GradientTest(gtol, start, engine), _Stall(start)
        self._ftol, self._xtol = ftol, xtol

    def is_flat(self, here: Reading) -> bool:
        return self._gradient.met(here)

    def verdict(self, before: Reading, here: Reading, stops: list[str]) -> Reason | None:
        """Why the run should end after the step from `before`, whose searches gave `stops`."""
        if self.is_flat(here):
            return "gtol"
        # A step that was rejected says nothing about convergence.
        if (self._ftol or self._xtol) and (step := (here.point - before.point).abs()).any():
            if abs(here.value - before.value) < self._ftol * abs(before.value):
                return "ftol"
            if self._xtol and (step < self._xtol * (self._xtol + here.point.abs())).all():
                return "xtol"
        if self._stall.reached(before, here, stops):
            return "gtol" if self._gradient.met_at_stall(here) else "stalled"
        return None

    def resume(self, here: Reading) -> Reason | None:
        """Forgets a stall whose cause has been removed, and tests the gradient again."""
        self._stall = _Stall(here)
        return "gtol" if self.is_flat(here) else None


class _GradientTest:
    """Tests `gtol`, which is absolute if the user gave it. The default allows for units too.

    A fit must then have residuals that no variable can shorten by a noticeable share (Moré, 1978).
    A search on any other loss goes on if that loss and its gradient were tiny from the start.
    """

    def __init__(self, gtol: float | None, start: Reading, engine: Engine) -> None:
        self._gtol = self._tighter = GTOL if gtol is None else gtol
        self._for_fit = gtol is None and start.has_squares()
        self._first_length = math.sqrt(abs(start.value))
        self._eps = torch.finfo(start.point.dtype).eps
        # Only Gauss-Newton takes an exact fit to the last digit in a step or two more.
        self._floor = (
            4 * self._eps if any_has(engine.chain, Trait.RESIDUALS) else max(4 * self._eps, 1e-9)
        )
        size = max(abs(start.value), start.steepness)
        if gtol is None and not self._for_fit and size < 1e-3 and top_search(engine.chain):
            self._tighter = GTOL * size

    def met(self, here: Reading) -> bool:
        if not (self._for_fit and here.steepness <= self._gtol):
            return here.steepness <= self._tighter
        removable, size, terms = here.in_residual_units
        return removable <= 1e-7 * size + self._floor * (terms + self._first_length)

    def met_at_stall(self, here: Reading) -> bool:
        """Whether a run that gets no further is at a minimum, as far as rounding can show one."""
        if not self._for_fit:
            return here.steepness <= self._gtol
        removable, size, terms = here.in_residual_units
        rounding = 30 * self._eps * (size + terms)
        return removable**2 <= rounding * (size + rounding) or self.met(here)


class _Stall:
    """Notices that searches or solvers, which report their stops, no longer get anywhere."""

    def __init__(self, start: Reading) -> None:
        self._lowest, self._flattest = start.value, start.steepness
        self._idle = self._dead_ends = 0

    def reached(self, before: Reading, here: Reading, stops: list[str]) -> bool:
        eps, size = torch.finfo(here.point.dtype).eps, abs(here.value)
        if (
            here.value < self._lowest - 10 * eps * size
            or abs(here.value - before.value) > eps**0.75 * size
            or here.steepness < self._flattest
        ):
            self._lowest, self._flattest = min(self._lowest, here.value), here.steepness
            self._idle = 0
        elif stops:
            self._idle += 1
        gave_up = any(reason in DEAD_ENDS for reason in stops)
        stuck = gave_up and torch.equal(here.point, before.point)
        self._dead_ends = self._dead_ends + 1 if stuck else 0
        # After one dead end a model of the curvature restarts, which may open a way.
        return self._dead_ends >= 2 or self._idle >= PATIENCE


def penalties_of(engine: Engine) -> list[Reshaping]:
    """The chain's penalties, such as L2Penalty. They move the minimum that the run looks for."""
    found = []
    for path, written in walk(engine.chain, solvers=False):
        stage = engine.stages.get(path)
        if not (isinstance(stage, ReshapingStage) and written.has(Trait.DECAYS)):
            continue
        node: Any = engine.runtime.hyperparameters.node(stage.site, stage.vector.groups)
        if "." not in path:
            found.append(node)
        elif "weight_decay" not in node.words or word_value(node, "weight_decay"):
            raise ConfigError(
                f"{label(node)} is inside another node, so minimize cannot tell which function "
                "its tolerances should test. Move it to the start of the whole chain."
            )
    return found


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max()) if vector.numel() else 0.0
