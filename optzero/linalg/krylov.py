"""Iterative solvers for symmetric systems. They hold a few vectors, and never the matrix."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
Reason = Literal["converged", "max_iterations", "negative_curvature", "boundary", "breakdown"]


class Solution(NamedTuple):
    """The last finite iterate, and why the solver stopped there."""

    x: Tensor
    reason: Reason


def length(vector: Tensor) -> float:
    """The Euclidean norm, also where the squares would overflow or underflow."""
    largest = float(vector.abs().max()) if vector.numel() else 0.0
    return largest * float((vector / largest).norm()) if 0 < largest < math.inf else largest


def conjugate_gradients(
    product: Operator,
    target: Tensor,
    tol: float,
    maxiter: int,
    truncate: bool = True,
    radius: float | None = None,
    precondition: Operator | None = None,
) -> Solution:
    """Solves `A x = target` to a relative residual of `tol` (Hestenes and Stiefel, 1952).

    With `truncate` it stops at a direction whose curvature is not positive. With `radius` it
    follows such a direction, or one that leaves the ball, to the boundary (Steihaug, 1983).
    """
    x, scale = torch.zeros_like(target), length(target)
    if scale == 0:
        return Solution(x, "converged")
    tol = max(tol, torch.finfo(target.dtype).eps)
    residual = target / scale
    direction = precondition(residual) if precondition else residual
    rho = float(residual @ direction)
    for _ in range(maxiter):
        image = product(direction)
        bend = float(direction @ image)
        if not math.isfinite(bend) or rho == 0:
            return Solution(x, "breakdown")
        if bend == 0 or (bend < 0 and truncate):
            x = x if radius is None else to_boundary(x, direction, radius)
            return Solution(x, "negative_curvature")
        alpha = rho / bend
        ahead = x + direction * (alpha * scale)
        if radius is not None and not length(ahead) < radius:
            return Solution(to_boundary(x, direction, radius), "boundary")
        if not ahead.isfinite().all():
            return Solution(x, "breakdown")
        x, residual = ahead, residual - image * alpha
        if residual.norm() <= tol:
            return Solution(x, "converged")
        steepest = precondition(residual) if precondition else residual
        before, rho = rho, float(residual @ steepest)
        direction = steepest + direction * (rho / before)
    return Solution(x, "max_iterations")


def minres(
    product: Operator, target: Tensor, tol: float, maxiter: int, truncate: bool = True
) -> Solution:
    """Minimises `‖A x - target‖` over the Krylov space (Paige and Saunders, 1975).

    With `truncate` it stops once that space holds curvature that is not positive (Liu and
    Roosta, 2022), so that `x` has a positive product with `target`.
    """
    x, scale = torch.zeros_like(target), length(target)
    if scale == 0:
        return Solution(x, "converged")
    eps = torch.finfo(target.dtype).eps
    basis, last_basis, direction, last_direction = target / scale, x, x, x
    cosine, sine, residual = -1.0, 0.0, 1.0
    beta = delta = epsilon = size = 0.0
    for _ in range(maxiter):
        image = product(basis)
        alpha = float(basis @ image)
        image = image - basis * alpha - last_basis * beta
        beta = length(image)
        if not math.isfinite(beta):
            return Solution(x, "breakdown")
        # The last rotation, applied to the new column of Lanczos's tridiagonal matrix.
        above, diagonal = cosine * delta + sine * alpha, sine * delta - cosine * alpha
        if truncate and cosine * diagonal >= 0:
            return Solution(x, "negative_curvature")
        size, pivot = max(size, abs(alpha), beta), math.hypot(diagonal, beta)
        if pivot <= 10 * eps * size:
            return Solution(x, "breakdown")
        turned = (basis - direction * above - last_direction * epsilon) / pivot
        direction, last_direction = turned, direction
        epsilon, delta = sine * beta, -cosine * beta
        cosine, sine = diagonal / pivot, beta / pivot
        x = x + direction * (cosine * residual * scale)
        residual *= sine
        if residual <= max(tol, eps):
            return Solution(x, "converged")
        basis, last_basis = image / beta, basis
    return Solution(x, "max_iterations")


def to_boundary(start: Tensor, direction: Tensor, radius: float) -> Tensor:
    """Where the ray from `start`, inside the ball, leaves it."""
    inside, unit = start / radius, direction / length(direction)
    along, room = float(inside @ unit), max(1 - float(inside @ inside), 0.0)
    return start + unit * (radius * (math.sqrt(along * along + room) - along))
