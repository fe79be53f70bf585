"""Stacks of tensors, seen as matrices. The first axis of a stack counts its tensors."""

import math

from torch import Tensor


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The matrix as which a tensor is seen.

    Args:
        shape: The tensor's.

    Returns:
        The first axis by all the others. A vector is one row.

    Examples:
        >>> linalg.matrix_shape((8, 3, 5))
        (8, 15)
    """
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def as_matrices(stack: Tensor) -> Tensor:
    """Reshapes each tensor to its `matrix_shape`.

    Args:
        stack: Tensors of one shape, along a first axis.

    Returns:
        A stack of matrices.

    Examples:
        >>> linalg.as_matrices(torch.zeros(2, 8, 3, 5)).shape
        torch.Size([2, 8, 15])
    """
    return stack.reshape(len(stack), *matrix_shape(stack.shape[1:]))


def unfolded(stack: Tensor, axis: int) -> Tensor:
    """Unfolds each tensor along one axis.

    Args:
        stack: Tensors of one shape, along a first axis.
        axis: An axis of one tensor.

    Returns:
        A stack of matrices, with one row for each index along that axis.

    Examples:
        >>> linalg.unfolded(torch.zeros(2, 8, 3, 5), axis=1).shape
        torch.Size([2, 3, 40])
    """
    return stack.movedim(axis + 1, 1).reshape(len(stack), stack.shape[axis + 1], -1)


def multiplied(stack: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Applies a matrix to all the fibres of a tensor along one axis.

    Args:
        stack: Tensors of one shape, along a first axis.
        matrices: A square one for each.
        axis: An axis of one tensor.

    Returns:
        The products, shaped like `stack`.

    Examples:
        >>> linalg.multiplied(torch.ones(1, 2, 1), torch.tensor([[[1.0, 2], [0, 1]]]), 0).tolist()
        [[[3.0], [1.0]]]
    """
    if axis == stack.ndim - 2:
        return stack.reshape(len(stack), -1, stack.shape[-1]).bmm(matrices.mT).view(stack.shape)
    moved = stack.movedim(axis + 1, 1).shape
    return matrices.bmm(unfolded(stack, axis)).view(moved).movedim(1, axis + 1)
