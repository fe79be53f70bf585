"""GaLore: any chain, run in a low-rank subspace of each matrix."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Projection,
    ProjectionState,
    SearchRange,
    Slot,
    Trait,
    linalg,
    number,
    register,
)
from optzero.nodes.preconditioners.refresh import FAILURES, adopt, is_due


@register
class GaLore(Projection):
    """GaLore: runs any chain in a low-rank subspace of each matrix, so its state is small.

    It runs `modules` on `U Qᵀ`, where the rows of `Q` are leading right singular vectors of `U`.
    Zhao et al., 2024. `U` is the update as a matrix, its first axis by all the others. A wide one
    is projected from the left instead, and a vector is passed on whole. The chain keeps its state
    when the subspace changes. The paper's factor `α` is a `StepSize` after this node. As in the
    authors' package, the subspace is renewed at steps 1, `1 + update_freq`, and so on;
    pytorch_optimizer renews it a step earlier. Unlike either, an update of lower rank than `rank`
    gives no arbitrary further directions: those come from the updates that follow.

    - Zhao et al., 2024: <https://arxiv.org/abs/2403.03507>
    """

    rank: Annotated[int, SearchRange(4, 512, log=True)] = Field(
        128, ge=1, description="Size of the subspace, at most that of the shorter side."
    )
    update_freq: Annotated[int, SearchRange(10, 1000, log=True)] = Field(
        200, ge=1, description="Steps from one choice of the subspace to the next."
    )
    joint = False
    traits = Trait.MATRICES
    example = {"lr": 0.01, "chain": [{"GaLore": {"modules": ["Adam"], "rank": 2}}]}

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        if not _is_matrix(shape):
            return {}
        short = min(linalg.matrix_shape(shape))
        basis = Slot(1.0, (min(self.rank, short), short), diagonal=True)
        return {"basis": basis, "overdue": number(False), **FAILURES}

    def shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        if not _is_matrix(shapes[0]):
            return shapes
        rows, columns = linalg.matrix_shape(shapes[0])
        rank = min(self.rank, rows, columns)
        return [(rank, columns) if _is_wide(shapes[0]) else (rows, rank)]

    def observe(self, tensors: list[Tensor], state: ProjectionState) -> None:
        (update,) = tensors
        if not _is_matrix(update.shape):
            return
        due = is_due(state.step, self.update_freq)
        if not (due or state.overdue):
            return
        if not update.any():  # Zero has no subspace, so ask again at the next step.
            state.overdue = True
            return
        matrix, wide = update.flatten(1), _is_wide(update.shape)
        if due or state.basis.any(1).all():
            found = linalg.leading_subspace(matrix[None], len(state.basis), wide)
        else:
            found = _completed(state.basis, matrix.T if wide else matrix)[None]
        adopt(self, state, [state.basis[None]], [found])
        state.overdue = not state.basis.any(1).all()

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        if not _is_matrix(state.shapes[0]):
            return tensors
        matrix = tensors[0].flatten(1)
        return [state.basis @ matrix if _is_wide(state.shapes[0]) else matrix @ state.basis.T]

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        (small,), (shape,) = tensors, state.shapes
        if not _is_matrix(shape):
            return tensors
        return [(state.basis.T @ small if _is_wide(shape) else small @ state.basis).view(shape)]


def _completed(basis: Tensor, matrix: Tensor) -> Tensor:
    """The basis, with its rows of zeros filled from what it misses of the matrix's rows."""
    missed = matrix
    for _ in range(2):  # Once leaves rounding errors along the basis.
        missed = missed - missed @ basis.T @ basis
    floor = float(matrix.norm()) * torch.finfo(matrix.dtype).eps ** 0.5
    if missed.norm() <= floor:
        return basis
    known = basis[basis.any(1)]
    return torch.cat(
        [known, linalg.leading_subspace(missed[None], len(basis) - len(known), False, floor)[0]]
    )


def _is_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and 0 not in shape


def _is_wide(shape: tuple[int, ...]) -> bool:
    rows, columns = linalg.matrix_shape(shape)
    return rows < columns
