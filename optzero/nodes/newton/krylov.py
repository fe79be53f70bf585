"""Newton's method with no matrix: memory grows with the variables, not with their square."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Curvature,
    NonNegative,
    SearchRange,
    Trait,
    WholeVectorState,
    linalg,
    register,
)
from optzero.nodes.newton.system import NewtonSystem


class TruncatedNewton(NewtonSystem):
    """An iterative solve that falls back on its right-hand side if it can take no step."""

    tol: Annotated[float, SearchRange(1e-8, 0.5, log=True)] = Field(
        1e-6, ge=0, lt=1, description="Stops when the residual is this share of `‖u‖`."
    )
    maxiter: Count = Field(500, description="Most iterations, each with one product.")
    reg: NonNegative = Field(0.0, description="Added to the Hessian's diagonal.")

    def iterate(
        self, hessian: Curvature, target: Tensor, state: WholeVectorState
    ) -> linalg.Solution:
        raise NotImplementedError

    def shifted(self, hessian: Curvature) -> linalg.Operator:
        return lambda vector: (hessian @ vector).add(vector, alpha=self.reg)

    def solve(self, hessian: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        solution, reason = self.iterate(hessian, target, state)
        state.report(reason)
        return solution if solution.any() else target.clone()


@register
class NewtonCG(TruncatedNewton):
    """Truncated Newton: Newton's method from Hessian-vector products, with no matrix.

    It solves `(H + reg*I) x = u` by conjugate gradients or MINRES (Dembo and Steihaug, 1983). At
    negative curvature it gives its last iterate, or `u` if there is none. Ahead of a trust region
    it only offers the products, and that node solves and counts them.

    - Dembo and Steihaug, 1983: <https://doi.org/10.1007/BF02592055>
    """

    solver: Literal["cg", "minres"] = Field("cg", description="The iterative method.")
    truncate: bool = Field(
        True, description="Stops at negative curvature, so that the result leads downhill."
    )
    shorthand = "solver"
    traits = Trait.HESSIAN | Trait.OFFERS_CURVATURE
    solving_fields = ("tol", "maxiter", "solver", "truncate")
    example = {"lr": 1.0, "chain": [{"NewtonCG": {"tol": 0.1}}, "StrongWolfe"]}

    def curvature(self, state: WholeVectorState) -> Curvature:
        self.warn_unused(state)
        return Curvature(self.shifted(self.hessian(state.objective)), state.grad)

    def iterate(
        self, hessian: Curvature, target: Tensor, state: WholeVectorState
    ) -> linalg.Solution:
        method = linalg.conjugate_gradients if self.solver == "cg" else linalg.minres
        return method(self.shifted(hessian), target, self.tol, self.maxiter, self.truncate)


@register
class NystromPCG(TruncatedNewton):
    """Truncated Newton with a Nyström preconditioner.

    It solves `(H + reg*I) x = u` by conjugate gradients, preconditioned by a random sketch of `H`.
    The sketch removes the largest eigenvalues, which saves products where the spectrum falls
    quickly (Frangella, Tropp and Udell, 2023). Negative curvature ends the solve, as in NewtonCG.

    - Frangella, Tropp and Udell, 2023: <https://arxiv.org/abs/2110.02820>
    """

    rank: Count = Field(20, description="Products in the sketch, and vectors held.")
    shorthand = "rank"
    traits = Trait.HESSIAN | Trait.RANDOM
    example = {"lr": 1.0, "chain": [{"NystromPCG": {"rank": 4, "tol": 0.1}}, "StrongWolfe"]}

    def iterate(
        self, hessian: Curvature, target: Tensor, state: WholeVectorState
    ) -> linalg.Solution:
        probes = state.sample("normal", target[:, None].expand(-1, min(self.rank, len(target))))
        values, vectors = linalg.nystrom(hessian.__matmul__, probes)
        return linalg.conjugate_gradients(
            self.shifted(hessian),
            target,
            self.tol,
            self.maxiter,
            precondition=linalg.deflation(values + self.reg, vectors),
        )
