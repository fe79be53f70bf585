"""What the nodes that solve Newton's equations share."""

from functools import partial
from typing import ClassVar

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Bounds,
    Curvature,
    Inner,
    Stop,
    UsesHessian,
    WholeVector,
    WholeVectorState,
    label,
    number,
    warn,
)


class SolvesOrOffers(WholeVector):
    """A node whose own solve is skipped when a trust region takes its curvature."""

    solving_fields: ClassVar[tuple[str, ...]] = ()

    def warn_unused(self, state: WholeVectorState) -> None:
        fields = type(self).model_fields
        for name in self.solving_fields if state.step == 1 else ():
            if getattr(self, name) != fields[name].default:
                warn(
                    f"nodes.{label(self)}.{name} has no effect: the trust region after it takes "
                    "the curvature and solves by itself. Set that node's fields instead, or use "
                    "a line search."
                )


class NewtonSystem(UsesHessian, SolvesOrOffers):
    """The base of nodes that solve Newton's equations by products with the Hessian `H`.

    It solves `H x = u`, and counts its products with `H` in the slot `hessian_products`.
    """

    inner: Inner = Field((), description="Turns the update into the right-hand side.")
    honours = "separable"
    slots = {"hessian_products": number(0)}

    def solve(self, hessian: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        """The solution for a right-hand side that is finite and not zero."""
        raise NotImplementedError

    def solve_within(
        self, bounds: Bounds, hessian: Curvature, target: Tensor, state: WholeVectorState
    ) -> Tensor:
        """The solution within bounds, by a solve for each set of free variables that is tried."""
        return bounds.newton_step(hessian, target, partial(self.solve, state=state))

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        target = state.inner
        if not target.isfinite().all():
            state.report(Stop.NON_FINITE)
            return target.new_zeros(target.shape)
        if not target.any():
            state.report(Stop.CONVERGED)
            return target.clone()
        hessian = self.hessian(state.objective)
        if (bounds := state.objective.bounds) is None:
            solution = self.solve(hessian, target, state)
        else:
            solution = self.solve_within(bounds, hessian, target, state)
        state.hessian_products += hessian.products
        return solution
