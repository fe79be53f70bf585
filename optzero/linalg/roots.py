"""Factorisations of stacks of matrices. None raises: a matrix that fails gives NaNs.

Of a symmetric matrix only the lower triangle is read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from optzero.linalg.factors import eigh, qr, svd
from optzero.linalg.symmetric import mirror_, symmetric_product

_NOISE = 8  # Computed eigenvalues are off by up to about this many roundings of the largest.
_SHIFT = 1e-7  # Far above the rounding of float64, and no more than that of float32.


def guarded(
    function: Callable[[Tensor], Tensor], stack: Tensor, shape: tuple[int, ...] = ()
) -> Tensor:
    """`function(stack)`, with failures retried one by one in float64.

    `shape` is that of one matrix of the result, if it differs from the input's.
    """

    def attempt(matrices: Tensor) -> Tensor:
        try:
            if finite(matrices).all():
                return function(matrices)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            pass
        return matrices.new_full((len(matrices), *(shape or matrices.shape[1:])), torch.nan)

    result = attempt(stack)
    for index in (~finite(result)).nonzero().flatten().tolist():
        # On the host, since some devices have no float64.
        result[index] = attempt(stack[index, None].cpu().double())[0].to(result)
    return result


def finite(stack: Tensor) -> Tensor:
    """Looks for infinities and NaNs.

    Args:
        stack: Matrices, along a first axis.

    Returns:
        For each, whether all of its entries are finite.

    Examples:
        >>> linalg.finite(torch.tensor([[[1.0]], [[torch.inf]]]))
        tensor([ True, False])
    """
    # Several times faster than `isfinite` and `all`, and without their temporary.
    return stack.amax((1, 2)).isfinite() & stack.amin((1, 2)).isfinite()


def peak_scaled(stack: Tensor) -> Tensor:
    """Scales matrices so that sums of their squares stay in range.

    Args:
        stack: Matrices, along a first axis.

    Returns:
        Each over its largest magnitude.

    Examples:
        >>> linalg.peak_scaled(torch.tensor([[[1.0, -4]]])).tolist()
        [[[0.25, -1.0]]]
    """
    peak = stack.amax((1, 2), keepdim=True).maximum(stack.amin((1, 2), keepdim=True).neg_())
    return stack / peak.clamp_(min=torch.finfo(stack.dtype).tiny)


def inverse_root(stack: Tensor, root: float, pseudo: bool = False) -> Tensor:
    """Raises positive semi-definite matrices to the power `-1/root`.

    Args:
        stack: Matrices, along a first axis.
        root: 2 for the inverse square root.
        pseudo: Whether to leave out eigenvalues that are lost in the rounding of the largest.
            Otherwise they are raised to that level.

    Returns:
        The powers. A zero matrix, which says nothing of any direction, gives the identity.

    Examples:
        >>> linalg.inverse_root(torch.tensor([[[16.0]]]), root=4)
        tensor([[[0.5000]]])
    """

    def power(matrices: Tensor) -> Tensor:
        values, vectors = _eigh(matrices)
        largest, limits = values[:, -1:], torch.finfo(stack.dtype)
        noise = largest * limits.eps
        scales = values.maximum(noise).pow(-0.5 / root)
        if pseudo:
            scales = scales.where(values > noise * max(values.shape[1], _NOISE), 0)
        half = vectors.mul_(scales.where(noise > limits.tiny, 1)[:, None])
        return symmetric_product(half, half.mT)

    return guarded(power, stack)


def eigenbasis(stack: Tensor) -> Tensor:
    """The eigenvectors of positive semi-definite matrices.

    Any basis of a null space would do, and rounding would pick one. So that nearly equal matrices
    get nearly equal bases, it is the one in which a fixed matrix is diagonal there.

    Args:
        stack: Matrices, along a first axis.

    Returns:
        The eigenvectors of each as columns, the largest first.

    Examples:
        >>> linalg.eigenbasis(torch.tensor([[[1.0, 0], [0, 5]]])).abs().tolist()
        [[[0.0, 1.0], [1.0, 0.0]]]
    """

    def vectors(matrices: Tensor) -> Tensor:
        values, basis = _eigh(matrices)
        size = values.shape[1]
        nullities = (values <= values[:, -1:] * torch.finfo(stack.dtype).eps * _NOISE).sum(1)
        ramp = torch.arange(size, dtype=basis.dtype, device=basis.device)
        for own, nullity in zip(basis, nullities.tolist(), strict=True):
            if nullity > 1:
                null = own[:, :nullity]
                null.copy_(null @ eigh((null.T * ramp) @ null)[1])
        result: Tensor = basis.flip(2)
        return result

    return guarded(vectors, stack)


def power_step(stack: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """One step of power iteration, to be followed by `orthonormalized`.

    A slight shift of the spectrum keeps rounding from choosing what becomes of a null space.

    Args:
        stack: Positive semi-definite matrices, along a first axis.
        basis: Estimates of their eigenvectors, as columns.

    Returns:
        `stack @ basis`, with the columns sorted by their estimated eigenvalues; and that order.

    Examples:
        >>> linalg.power_step(torch.tensor([[[1.0, 0], [0, 5]]]), torch.eye(2)[None])[1]
        tensor([[1, 0]])
    """
    power = mirror_(stack).bmm(basis)
    spare = basis * power
    estimates = spare.sum(1, keepdim=True)
    shift = (estimates.amax(2, keepdim=True) * _SHIFT).clamp_(min=torch.finfo(stack.dtype).tiny)
    order = estimates.maximum(shift).argsort(dim=2, descending=True, stable=True)
    power.addcmul_(basis, shift)
    return torch.gather(power, 2, order.expand_as(power), out=spare), order[:, 0]


def orthonormalized(stack: Tensor) -> Tensor:
    """Makes the columns of matrices orthonormal.

    Args:
        stack: Square or tall matrices, along a first axis.

    Returns:
        The Q of the thin QR decomposition of each.

    Examples:
        >>> linalg.orthonormalized(torch.tensor([[[3.0], [4]]])).abs().flatten()
        tensor([0.6000, 0.8000])
    """

    def factor(matrices: Tensor) -> Tensor:
        if not matrices.is_cpu:
            return qr(matrices)[0]
        reflectors, scales = torch.geqrf(matrices)  # `qr` spends a tenth of its time copying R.
        return torch.orgqr(reflectors, scales, out=reflectors)

    return guarded(factor, stack)


def leading_subspace(stack: Tensor, rank: int, left: bool, floor: float = 0.0) -> Tensor:
    """The first singular vectors of matrices.

    Args:
        stack: Matrices, along a first axis.
        rank: How many vectors of each.
        left: Whether the left ones, or else the right.
        floor: The singular value that a vector's must be above.

    Returns:
        The vectors, as rows. A row is zero if its singular value is not above `floor`, or is lost
        in the rounding of the largest: rounding would choose that direction.

    Examples:
        >>> linalg.leading_subspace(torch.tensor([[[3.0, 4]]]), rank=1, left=False).abs()
        tensor([[[0.6000, 0.8000]]])
    """
    noise = torch.finfo(stack.dtype).eps * max(_NOISE, max(stack.shape[1:]) ** 0.5)

    def vectors(matrices: Tensor) -> Tensor:
        of_left, values, of_right = svd(matrices)
        real = (values > values[:, :1] * noise) & (values > floor)
        found: Tensor = (of_left.mT if left else of_right) * real[:, :, None]
        return found[:, :rank]

    return guarded(vectors, stack, (rank, stack.shape[1 if left else 2]))


def _eigh(stack: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = eigh(stack.mT, "U")  # LAPACK's layout: no transposing copy.
    return values, vectors
