"""Iterative solvers for symmetric systems. They hold a few vectors, and never the matrix."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]
Reason = Literal["converged", "max_iterations", "negative_curvature", "boundary", "breakdown"]


class Solution(NamedTuple):
    """What an iterative solver returns.

    Attributes:
        x: The last finite iterate.
        reason: Why the solver stopped there.

    Examples:
        >>> linalg.conjugate_gradients(torch.neg, torch.ones(2), tol=1e-6, maxiter=5)
        Solution(x=tensor([0., 0.]), reason='negative_curvature')
    """

    x: Tensor
    reason: Reason


def length(vector: Tensor) -> float:
    """The Euclidean norm, also where the squares would overflow or underflow.

    Args:
        vector: Any tensor.

    Returns:
        Its norm, as a Python number.

    Examples:
        >>> f"{linalg.length(torch.tensor([3e30, 4e30])):.0e}"
        '5e+30'
    """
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
    """Solves `A x = target` for a symmetric `A` (Hestenes and Stiefel, 1952).

    Args:
        product: Multiplies by `A`.
        target: The right-hand side.
        tol: The relative residual at which to stop.
        maxiter: The most products.
        truncate: Whether to stop at a direction whose curvature is not positive.
        radius: Follows such a direction, or one that leaves this ball, to the boundary
            (Steihaug, 1983).
        precondition: Multiplies by an approximate inverse of `A`.

    Returns:
        The last iterate, and why it is the last.

    Examples:
        >>> a = torch.tensor([[2.0, 1], [1, 2]])
        >>> linalg.conjugate_gradients(a.mv, torch.tensor([4.0, 5]), tol=1e-5, maxiter=5).x
        tensor([1.0000, 2.0000])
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

    Args:
        product: Multiplies by the symmetric `A`.
        target: The right-hand side.
        tol: The relative residual at which to stop.
        maxiter: The most products.
        truncate: Whether to stop once that space holds curvature that is not positive (Liu and
            Roosta, 2022), so that `x` has a positive product with `target`.

    Returns:
        The last iterate, and why it is the last.

    Examples:
        >>> a = torch.tensor([[2.0, 0], [0, -4]])
        >>> linalg.minres(a.mv, torch.ones(2), tol=1e-5, maxiter=5, truncate=False).x
        tensor([ 0.5000, -0.2500])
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
    """Follows a ray to the edge of a ball around zero.

    Args:
        start: A point inside the ball.
        direction: That of the ray.
        radius: That of the ball.

    Returns:
        The point at which the ray leaves it.

    Examples:
        >>> linalg.to_boundary(torch.tensor([3.0, 0]), torch.tensor([0.0, 1]), radius=5)
        tensor([3., 4.])
    """
    inside, unit = start / radius, direction / length(direction)
    along, room = float(inside @ unit), max(1 - float(inside @ inside), 0.0)
    return start + unit * (radius * (math.sqrt(along * along + room) - along))
