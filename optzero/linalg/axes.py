"""Stacks of tensors, seen as matrices. The first axis of a stack counts its tensors."""

import math

from torch import Tensor


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The first axis by all the others. A vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def as_matrices(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), *matrix_shape(stack.shape[1:]))


def unfolded(stack: Tensor, axis: int) -> Tensor:
    """Each tensor as a matrix with one row for each index along its `axis`."""
    return stack.movedim(axis + 1, 1).reshape(len(stack), stack.shape[axis + 1], -1)


def multiplied(stack: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Each tensor with its matrix applied to all of its fibres along `axis`."""
    if axis == stack.ndim - 2:
        return stack.reshape(len(stack), -1, stack.shape[-1]).bmm(matrices.mT).view(stack.shape)
    moved = stack.movedim(axis + 1, 1).shape
    return matrices.bmm(unfolded(stack, axis)).view(moved).movedim(1, axis + 1)
