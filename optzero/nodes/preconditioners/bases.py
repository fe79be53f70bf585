"""The row and column statistics of matrices, and their eigenbases: what SOAP and its kin share.

Every tensor here is a stack of matrices. A node that sees one matrix has a stack of one.
"""

from collections.abc import Callable, Sequence

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import Count, Node, Slot, State, full, identity, linalg
from optzero.nodes.preconditioners.refresh import FAILURES, adopt, is_due, succeeded

Sides = dict[int, Tensor]
"""A stack for each side of the matrix that has one: 0 for the rows, 1 for the columns."""


class KeepsBases(Node):
    """The fields and slots of a node that keeps a statistic and its eigenbasis for each side."""

    precond_freq: Count = Field(10, description="Steps from one refresh of the bases to the next.")
    max_dim: int = Field(10000, ge=1, description="A longer side is not rotated.")
    one_sided: bool = Field(
        False, description="Whether to rotate the shorter side alone, which costs far less."
    )
    precondition_1d: bool = Field(False, description="Whether vectors are rotated too.")

    def _basis_slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for side in self._rotated_sides(shape):
            size = linalg.matrix_shape(shape)[side]
            slots |= {f"statistic{side}": full(0.0, (size, size)), f"basis{side}": identity(size)}
            slots |= FAILURES
        return slots

    def _rotated_sides(self, shape: tuple[int, ...]) -> list[int]:
        sizes = linalg.matrix_shape(shape)
        if len(shape) < 2 and not self.precondition_1d:
            return []
        found = [side for side, size in enumerate(sizes) if 2 <= size <= self.max_dim]
        # Of equal sides the columns are kept: a layer's inputs are the more correlated.
        return [int(sizes[1] <= sizes[0])] if self.one_sided and len(found) == 2 else found

    def _accumulate(self, matrices: Tensor, keep: float, state: State) -> None:
        """Shampoo's statistics: the moving averages of `U Uᵀ` and `Uᵀ U`."""
        for side, statistic in sides("statistic", state).items():
            linalg.add_gram_(statistic, linalg.unfolded(matrices, side), keep, 1 - keep)

    def _refresh(
        self,
        state: State,
        rotated: Sequence[Tensor] = (),
        reordered: Sequence[Tensor] = (),
        mixed: Sequence[Tensor] = (),
    ) -> None:
        """Renews the bases if that is due, and carries stacks that are kept in them over.

        A `rotated` stack stays the same matrix outside the basis. The entries of a `reordered` one
        follow their basis vectors. Those of a `mixed` one become averages of the old entries,
        weighted by the squared cosines between the old vectors and the new.
        """
        if not is_due(state.step, self.precond_freq) or not (bases := sides("basis", state)):
            return
        statistics = sides("statistic", state)
        share: Callable[..., Tensor] = getattr(state, "share", lambda call, stack: call(stack))
        if state.step == 1:
            found = [share(linalg.eigenbasis, statistic) for statistic in statistics.values()]
            adopt(self, state, list(bases.values()), found)
            return
        orders, found = {}, []
        for side, basis in bases.items():
            power, orders[side] = linalg.power_step(statistics[side], basis)
            found.append(share(linalg.orthonormalized, power))
        good = succeeded(self, state, found)
        outside = [out_of(bases, stack) for stack in rotated]
        for (side, basis), new in zip(bases.items(), found, strict=True):
            if mixed:
                weights = new.where(good, basis).mT.bmm(basis).square_()
                for stack in _along(side, mixed):
                    stack.copy_(linalg.multiplied(stack, weights, side))
            torch.where(good, new, basis, out=basis)
            unchanged = torch.arange(basis.shape[1], device=basis.device)
            order = orders[side].where(good[:, 0], unchanged).unsqueeze(2 - side)
            for stack in _along(side, reordered):
                stack.copy_(stack.gather(1 + side, order.expand_as(stack)))
        for stack, matrices in zip(rotated, outside, strict=True):
            stack.copy_(into(bases, matrices))


def sides(name: str, state: State) -> Sides:
    """The slots `statistic` or `basis`, for each side that is rotated."""
    return {
        side: stacked(getattr(state, f"{name}{side}"))
        for side in (0, 1)
        if f"{name}{side}" in state
    }


def stacked(slot: Tensor) -> Tensor:
    """A slot that holds a matrix, or a stack of them, as a stack."""
    return slot if slot.ndim == 3 else slot[None]


def rms(stack: Tensor) -> Tensor:
    """The root mean square of each tensor in a stack, shaped to broadcast over the stack."""
    norms = torch.linalg.vector_norm(stack.reshape(len(stack), -1), dim=1)
    return norms.div_(stack[0].numel() ** 0.5).view(-1, *[1] * (stack.ndim - 1))


def into(bases: Sides, matrices: Tensor) -> Tensor:
    """Rotates matrices into the eigenbasis: `Q_Lᵀ U Q_R`."""
    return out_of({side: basis.mT for side, basis in bases.items()}, matrices)


def out_of(bases: Sides, matrices: Tensor) -> Tensor:
    """Rotates matrices back out of the eigenbasis: `Q_L U Q_Rᵀ`."""
    for side, basis in bases.items():
        matrices = linalg.multiplied(matrices, basis, side)
    return matrices


def _along(side: int, stacks: Sequence[Tensor]) -> list[Tensor]:
    """Those of the stacks that vary along a side, and so must follow its basis."""
    return [stack for stack in stacks if stack.shape[1 + side] > 1]
