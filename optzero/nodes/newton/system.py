"""What the nodes that solve Newton's equations share."""

from pydantic import Field
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.core.kinds import UsesHessian, WholeVector
from optzero.core.node import Inner
from optzero.core.slots import number
from optzero.core.state import State


class NewtonSystem(UsesHessian, WholeVector):
    """Solves `H x = u`, and counts its products with `H` in the slot `hessian_products`."""

    inner: Inner = Field((), description="Turns the update into the right-hand side.")
    slots = {"hessian_products": number(0)}

    def solve(self, hessian: Curvature, target: Tensor, state: State) -> Tensor:
        """The solution for a right-hand side that is finite and not zero."""
        raise NotImplementedError

    def apply(self, update: Tensor, state: State) -> Tensor:
        target = state.inner
        if not target.isfinite().all():
            state.report("non_finite")
            return target.new_zeros(target.shape)
        if not target.any():
            state.report("converged")
            return target.clone()
        hessian = self.hessian(state.objective)
        solution = self.solve(hessian, target, state)
        state.hessian_products += hessian.products
        return solution
