"""The processes that take each step together, and the values on which they must agree."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from optzero.core.errors import warn
from optzero.core.space import Tensors


class Peers(NamedTuple):
    """What is known of the other ranks. By default there are none."""

    groups: Sequence[Any] = ()
    """A process group for each axis of the grid of ranks."""
    device: torch.device | str = "cpu"
    """Where collectives run."""
    unwrapped: frozenset[int] = frozenset()
    """The indices of the parameters whose gradients no wrapper averages."""
    doubt: str = ""
    """Why the ranks could not be told, with the remedy."""


class Ranks:
    """Collectives over the peers, which `find` is asked for only when they are first needed.

    So a chain that needs no agreement makes no collective, and steps as freely as torch's own
    optimizers. Work is shared out only if it `divides`, since that needs equal inputs everywhere.
    """

    def __init__(self, find: Callable[[], Peers] = Peers, divides: bool = False) -> None:
        self._find = find
        self.divides = divides
        self.next_rank = 0
        """The rank to which `divide` gives the next piece of work, so that all get some."""

    @cached_property
    def _peers(self) -> Peers:
        return self._find()

    @cached_property
    def _place(self) -> tuple[int, int]:
        rank, size = 0, 1
        for group in self._peers.groups:
            rank, size = rank * group.size() + group.rank(), size * group.size()
        return rank, size

    @property
    def size(self) -> int:
        return self._place[1]

    @property
    def alone(self) -> bool:
        """Whether it is certain that no other rank takes part."""
        return self.size == 1 and not self._peers.doubt

    def sum_(self, tensor: Tensor) -> Tensor:
        """The sum of a vote or a flag, in place. If the peers are in doubt, this rank's own."""
        if self._peers.doubt:
            warn(f"Each rank decides for itself. {self._peers.doubt}")
        if self.size == 1:
            return tensor
        total = tensor.to(self._peers.device).contiguous()
        for group in self._peers.groups:
            dist.all_reduce(total, group=group)
        return tensor.copy_(total)

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean of a tensor over the ranks. Autograd can differentiate it repeatedly."""
        if self._peers.doubt:
            raise RuntimeError(f"All ranks must agree on the loss. {self._peers.doubt}")
        if self.size == 1:
            return tensor
        mean: Tensor = _Mean.apply(tensor, self)  # type: ignore[no-untyped-call]
        return mean

    def averaged(self, grads: Tensors) -> Tensors:
        """The gradients of a backward pass, with those averaged that no wrapper has."""
        if not (self.divides and self._peers.unwrapped):
            return grads
        return [
            self.mean(grad) if grad is not None and index in self._peers.unwrapped else grad
            for index, grad in enumerate(grads)
        ]

    def divide(self, function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
        """`function(*stacks)`, of which each rank computes some entries of the first axis.

        The result must have the first stack's shape and dtype.
        """
        if not self.divides or self.size == 1:
            return function(*stacks)
        mine = slice((self._place[0] - self.next_rank) % self.size, None, self.size)
        self.next_rank += len(stacks[0])
        result = torch.zeros_like(stacks[0], memory_format=torch.contiguous_format)
        if len(result[mine]):
            result[mine] = function(*(stack[mine].contiguous() for stack in stacks))
        return self.sum_(result)


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.sum_(tensor.clone(memory_format=torch.contiguous_format)) / ranks.size

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.mean(grad), None
