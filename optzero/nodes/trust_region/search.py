"""What all trust regions share: trying a step, judging it, and adapting the radius."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Bounds,
    Count,
    Curvature,
    Objective,
    Positive,
    Search,
    SearchRange,
    Stop,
    Trait,
    WholeVectorState,
    linalg,
    number,
)

Subproblem = Callable[[float], tuple[Tensor, float, float]]
"""From a radius to a step, the decrease that the model predicts, and the step's length."""

FIRST_RADIUS = "The first radius, which `lr` multiplies. Null: `max(‖p‖, 1)`."


class TrustRegion(Search):
    """The base of trust regions: tries steps, and adapts the radius to how well they did.

    Nocedal and Wright, 2006, algorithm 4.1, repeated within one step until a trial is accepted. The
    slot `trusted` holds the radius for the next step, before `lr` multiplies it.
    """

    radius: Positive | None = Field(1.0, description=FIRST_RADIUS)
    max_radius: Positive | None = Field(None, description="The largest radius. Null: no limit.")
    eta: Annotated[float, SearchRange(1e-4, 0.2, log=True)] = Field(
        1e-4, ge=0, lt=1, description="The share of the predicted decrease that a step must reach."
    )
    shrink: Annotated[float, SearchRange(0.1, 0.7)] = Field(
        0.5,
        gt=0,
        lt=1,
        description="Factor on the radius below 1/4 of the predicted decrease. It is squared "
        "after the first trial of a step.",
    )
    grow: Annotated[float, SearchRange(1.5, 4)] = Field(
        2.0, ge=1, description="Factor on the radius above 3/4 of the predicted decrease."
    )
    max_evals: Count = Field(30, description="Most trial points in one step.")
    shorthand = "radius"
    honours = "separable"
    traits = Search.traits | Trait.USES_CURVATURE
    slots = {"trusted": number(0.0), "hessian_products": number(0)}

    def subproblem(
        self, curvature: Curvature, gradient: Tensor, state: WholeVectorState
    ) -> Subproblem | None:
        """The minimisation of the model within a radius. None if the curvature is not finite."""
        raise NotImplementedError

    def measure(self, vector: Tensor, state: WholeVectorState) -> float:
        """The norm in which the radius is meant."""
        return linalg.length(vector)

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        curvature = state.curvature
        if not (math.isfinite(state.objective.value) and update.isfinite().all()):
            step, reason = None, Stop.NON_FINITE
        elif state.lr == 0:
            step, reason = None, Stop.NO_STEP
        else:
            before = curvature.products
            if (bounds := state.objective.bounds) is None:
                solve = self.subproblem(curvature, update, state) or steepest(update)
            else:
                solve = self._within(bounds, update, state)
            step, reason = self._search(solve, state)
            state.hessian_products += curvature.products - before
        state.report(reason)
        return torch.zeros_like(update) if step is None else step

    def _within(self, bounds: Bounds, gradient: Tensor, state: WholeVectorState) -> Subproblem:
        """The subproblem under bounds: the node's own, for one set of free variables at a time."""
        curvature, start = state.curvature, bounds.free(gradient)
        slope = gradient.where(start, 0)
        first = self.subproblem(curvature.on_face(start), slope, state)

        def solve(radius: float) -> tuple[Tensor, float, float]:
            if first is None:
                step = bounds.clamp(steepest(slope)(radius)[0])
                return step, float(step @ gradient), linalg.length(step)
            plain = first(radius)

            def on_face(free: Tensor, step: Tensor) -> Tensor:
                held = step.where(~free, 0)
                if torch.equal(free, start) and not held.any():
                    return plain[0]
                used = self.measure(held, state) / radius
                if used >= 1 or not free.any():
                    return step
                rest = (gradient - curvature @ held).where(free, 0)
                face = self.subproblem(curvature.on_face(free, held), rest, state)
                return face(radius * math.sqrt(1 - used**2))[0] if face else step

            step = bounds.best_step(curvature, gradient, on_face)
            if torch.equal(step, plain[0]):
                return plain
            return step, predicted_decrease(curvature, gradient, step), self.measure(step, state)

        return solve

    def _search(self, solve: Subproblem, state: WholeVectorState) -> tuple[Tensor | None, Stop]:
        here = state.objective
        eps = max(torch.finfo(tensor.dtype).eps for tensor in (here.loss, here.gradient))
        noise = 10 * eps * abs(here.value)
        limit = (self.max_radius or math.inf) * state.lr
        radius = state.trusted or self.radius or max(self.measure(here.point, state), 1.0)
        radius = min(radius * state.lr, limit)
        step, predicted, size = solve(radius)

        # A radius too small for the loss to show a difference could never earn its growth.
        while radius < limit and 0 < predicted <= max(noise, _resolution(here, eps)):
            wider = solve(min(10 * radius, limit))
            if not wider[1] > 2 * predicted:
                break
            radius, (step, predicted, size) = min(10 * radius, limit), wider

        for attempt in range(self.max_evals):
            if attempt:
                step, predicted, size = solve(radius)
            if predicted <= 0 or torch.equal(here.point - step, here.point):
                return None, Stop.ROUNDING if here.projected_gradient.any() else Stop.STATIONARY
            ratio = -math.inf
            if math.isfinite(predicted) and step.isfinite().all():
                trial = here.moved(step)
                if predicted <= noise:
                    improved = _improves(trial, here, noise)
                    return (step, Stop.ACCEPTED) if improved else (None, Stop.ROUNDING)
                if math.isfinite(trial.value):
                    ratio = (here.value - trial.value) / predicted
            accepted = ratio > self.eta and bool(trial.gradient.isfinite().all())
            if not accepted or ratio < 0.25:
                radius = self.shrink ** (2 if attempt else 1) * (
                    size if 0 < size < radius else radius
                )
            elif ratio > 0.75:
                radius = max(radius, min(self.grow * size, limit))
            state.trusted = radius / state.lr
            if accepted:
                return step, Stop.ACCEPTED
            if radius == 0:
                return None, Stop.ROUNDING
        return None, Stop.MAX_EVALS


def steepest(gradient: Tensor) -> Subproblem:
    """The subproblem of a model with no curvature."""
    slope = linalg.length(gradient)
    unit = gradient / (slope or 1)
    return lambda radius: (unit * radius, slope * radius, radius)


def predicted_decrease(curvature: Curvature, gradient: Tensor, step: Tensor) -> float:
    return float(step.cpu().double() @ (gradient - curvature @ step / 2).cpu().double())


def _resolution(here: Objective, eps: float) -> float:
    """How much the loss changes when the parameters are rounded."""
    return eps * float(here.projected_gradient.abs() @ here.point.abs())


def _improves(trial: Objective, here: Objective, noise: float) -> bool:
    """Judges a step whose effect on the loss is lost in rounding: the gradient must shrink."""
    level = math.isfinite(trial.value) and trial.value <= here.value + noise
    before = linalg.length(here.projected_gradient)
    return level and linalg.length(trial.projected_gradient) < 0.9 * before
