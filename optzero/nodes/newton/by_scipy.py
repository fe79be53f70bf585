"""Newton's equations, solved by SciPy."""

from collections.abc import Callable
from typing import Any, Literal

import numpy
import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor

from optzero.authoring import (
    Curvature,
    Stop,
    WholeVectorState,
    label,
    register,
    warn,
    zeros,
)
from optzero.nodes.newton.system import NewtonSystem

Method = Literal[
    "bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr", "tfqmr"
]


@register
class ScipyNewtonCG(NewtonSystem):
    """Newton's method, with its equations solved by SciPy.

    It solves `H x = u` by a solver of `scipy.sparse.linalg` (Virtanen et al., 2020). SciPy works in
    float64 on the host, and the products stay on the parameters' device. After a breakdown the
    result is zero, with a warning. Needs the `lab` extra.

    - Virtanen et al., 2020: <https://arxiv.org/abs/1907.10121>
    """

    solver: Method = Field("gcrotmk", description="The name of SciPy's function.")
    warm_start: bool = Field(False, description="Starts from the last solution.")
    kwargs: dict[str, Any] = Field({}, description="Its keywords, such as rtol and maxiter.")
    shorthand = "solver"
    slots = {**NewtonSystem.slots, "solution": zeros}
    example = {"lr": 0.5, "chain": [{"ScipyNewtonCG": {"kwargs": {"rtol": 0.1}}}]}
    exempt = {"kwargs": "The suite cannot invent keywords that SciPy would take."}

    @field_validator("kwargs")
    @classmethod
    def _tried(cls, kwargs: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Validates the options for SciPy's solver by solving one small equation with them."""
        if not kwargs or "solver" not in info.data:
            return kwargs
        kwargs = {name: _number(value) for name, value in kwargs.items()}
        solver, one = info.data["solver"], torch.ones(1, dtype=torch.float64)
        plain = {name: value for name, value in kwargs.items() if name not in _SIZED}
        try:
            _solved(solver, torch.clone, one, 0 * one, plain)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"SciPy refuses these: {error}. See scipy.sparse.linalg.{solver} for its keywords."
            ) from None
        return kwargs

    def solve(self, hessian: Curvature, target: Tensor, state: WholeVectorState) -> Tensor:
        scale = float(target.abs().max())  # SciPy's tests for a breakdown are absolute.
        kwargs = self.kwargs | {k: v / scale for k, v in self.kwargs.items() if k == "atol"}
        start = state.solution / scale
        solution, code = _solved(self.solver, hessian.__matmul__, target / scale, start, kwargs)
        solution *= scale
        if code < 0 or not solution.isfinite().all() or not solution.any():
            warn(
                f"{label(self)}: SciPy's {self.solver} broke down, so no step is taken. The "
                "Hessian may be singular or not finite. Try solver: minres, or NewtonCG."
            )
            state.report(Stop.BREAKDOWN)
            solution = torch.zeros_like(target)
        else:
            state.report(Stop.MAX_ITERATIONS if code else Stop.CONVERGED)
        if self.warm_start:
            state.solution = solution
        return solution


_SIZED = ("M", "M1", "M2", "callback")
"""Keywords that belong to the real system, and cannot be tried on another."""


def _number(value: Any) -> Any:
    """An option as a number, if it spells one. PyYAML reads 1e-8 as text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _solved(
    solver: str,
    product: Callable[[Tensor], Tensor],
    target: Tensor,
    start: Tensor,
    kwargs: dict[str, Any],
) -> tuple[Tensor, int]:
    """SciPy's solution and its code: 0 for success, negative for a breakdown."""
    try:
        from scipy.sparse import linalg
    except ModuleNotFoundError as error:
        extra = 'It comes with optzero\'s `lab` extra: run `pip install ".[lab]"` in a clone.'
        raise ModuleNotFoundError(f"SciPy is not installed. {extra}", name=error.name) from error

    def on_host(vector: Tensor) -> Any:
        return vector.to("cpu", torch.float64, copy=True).numpy()

    def matvec(vector: Any) -> Any:
        result = torch.tensor(vector).reshape(-1).to(target)
        result = product(result) if result.any() else result
        if not result.isfinite().all():
            raise FloatingPointError  # Some solvers would go on to their last iteration.
        return on_host(result)

    operator = linalg.LinearOperator((len(target),) * 2, matvec, matvec, dtype=numpy.float64)
    try:
        with numpy.errstate(all="ignore"):
            x, code = getattr(linalg, solver)(operator, on_host(target), on_host(start), **kwargs)
    except FloatingPointError:
        return torch.zeros_like(target), -1
    return torch.tensor(x).to(target), code
