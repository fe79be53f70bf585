"""Newton's equations, solved by another chain."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Curvature,
    NonNegative,
    SearchRange,
    Solver,
    Stop,
    WholeVectorState,
    register,
    zeros,
)
from optzero.nodes.newton.system import NewtonSystem


@register
class NewtonSolver(NewtonSystem):
    """Newton's method, with its equations solved by another chain.

    It solves `(H + reg*I) x = u` by running the chain `solver` on `mean(((H + reg*I) x - u)²)`. A
    value costs one product with `H`, and a gradient one more. The solver sees `u` divided by its
    largest entry, so that it treats small gradients like large ones. The result is the best point
    that it found. For such inexact steps see Dembo, Eisenstat and Steihaug, 1982.

    - Dembo, Eisenstat and Steihaug, 1982: <https://doi.org/10.1137/0719025>
    """

    solver: Solver = Field(
        ("LBFGS", "StrongWolfe"),  # type: ignore[arg-type]  # Validation looks the names up.
        description="The chain that minimises the residual.",
    )
    maxiter: Count | None = Field(
        None, description="Most steps of the solver. Null: the number of variables."
    )
    maxiter1: Count | None = Field(None, description="Takes the place of maxiter at step 1.")
    tol: Annotated[float, Field(ge=0, lt=1), SearchRange(1e-8, 0.1, log=True)] | None = Field(
        1e-3, description="Stops when the mean squared residual is this share of its first value."
    )
    reg: NonNegative = Field(0.0, description="Added to the Hessian's diagonal.")
    warm_start: bool = Field(
        True, description="Starts from the last solution, where that is better than zero."
    )
    reset_solver: bool = Field(False, description="Clears the solver's state at every step.")
    shorthand = "solver"
    slots = {**NewtonSystem.slots, "solution": zeros}
    example = {"lr": 1.0, "chain": [{"NewtonSolver": {"maxiter": 3}}, "StrongWolfe"]}

    def solve(self, hessian: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        scale = target.abs().max()
        target = target / scale

        def shifted(x: Tensor) -> Tensor:
            return (hessian @ x).add(x, alpha=self.reg)

        def misfit(x: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
            residual = shifted(x) - target if x.any() else -target
            return residual.square().mean(), lambda: shifted(residual) * (2 / len(x))

        if self.reset_solver:
            state.solver.reset()
        iterates = state.solver.descend(misfit, state.solution / scale)
        best = first = next(iterates)
        if not first.value <= float(target.square().mean()):
            iterates = state.solver.descend(misfit, torch.zeros_like(target))
            best = first = next(iterates)

        limit = (state.step == 1 and self.maxiter1) or self.maxiter or len(target)
        reason = Stop.MAX_ITERATIONS
        for _ in range(limit):
            current = next(iterates)
            if not math.isfinite(current.value):
                state.solver.reset()
                reason = Stop.NON_FINITE
                break
            best = current if current.value < best.value else best
            if best.value <= (self.tol or 0) * first.value:
                reason = Stop.CONVERGED
                break
        state.report(reason)
        solution = best.point * scale
        if self.warm_start:
            state.solution = solution
        return solution
