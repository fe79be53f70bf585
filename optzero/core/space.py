"""A list of tensors seen as one vector."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Protocol

import torch
from torch import Tensor

from optzero.linalg.memory import empty

Tensors = Sequence[Tensor | None]
"""One entry per parameter. None marks a parameter that takes no part in this step."""


class Member(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...


class Space:
    """Joins tensors into one vector, of their widest dtype and on the first one's device."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(member.shape) for member in self.members]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, (member.dtype for member in self.members))

    @property
    def device(self) -> torch.device:
        return self.members[0].device

    def filled(self, tensors: Tensors) -> list[Tensor]:
        """The tensors in their members' dtypes, with zeros for the missing ones."""
        return [
            torch.zeros(member.shape, dtype=member.dtype, device=member.device)
            if tensor is None
            else tensor.to(member.dtype)
            for tensor, member in zip(tensors, self.members, strict=True)
        ]

    def flatten(self, tensors: Tensors, rows: int | None = None) -> Tensor:
        """A new vector; or a matrix, if each tensor has a further axis of `rows` in front."""
        front = () if rows is None else (rows,)
        device, dtype = self.device, self.dtype
        pieces = [
            torch.zeros(*front, size, dtype=dtype, device=device)
            if tensor is None
            else tensor.reshape(*front, size).to(device)
            for tensor, size in zip(tensors, self.sizes, strict=True)
        ]
        if torch.is_grad_enabled():  # Autograd cannot follow `out`.
            return torch.cat([piece.to(dtype) for piece in pieces], dim=-1)
        return torch.cat(pieces, dim=-1, out=empty((*front, self.size), dtype, device))

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split_with_sizes(self.sizes)
        return [
            piece.view(member.shape).to(member.device, member.dtype)
            for piece, member in zip(pieces, self.members, strict=True)
        ]


def masked(tensors: Tensors, active: Sequence[bool]) -> list[Tensor | None]:
    """Leaves out the parameters that take no part in a step.

    Args:
        tensors: One for each parameter.
        active: Whether each takes part.

    Returns:
        The tensors, with None in place of those that do not.

    Examples:
        >>> masked([torch.ones(1), torch.ones(2)], [True, False])
        [tensor([1.]), None]
    """
    return [tensor if keep else None for tensor, keep in zip(tensors, active, strict=True)]
