"""A block of those rows of a table that a sparse gradient has."""

from dataclasses import replace

import torch
from torch import Tensor

from optzero.core.space import Tensors
from optzero.engine.fused.blocks import Block, Kept
from optzero.engine.fused.buckets import Scratch
from optzero.engine.stages.stage import each_operand
from optzero.engine.state.params import Param


class Rows(Block):
    """Works on copies of the rows' weights and state, and writes them back. Results are sparse."""

    def __init__(self, table: Block, update: Tensor) -> None:
        self._table, self._indices = table, update.indices()[0]
        (param,), kept = table.params, table.kept
        own = Kept(
            [{name: each_operand(s, self._take) for name, s in own.items()} for own in kept.slots],
            {},
            {},
            None if kept.rounding is None else self._take(kept.rounding),
            kept.starts,
        )
        rows = replace(param, shape=tuple(update.values().shape))
        super().__init__(table.members, [rows], own, Scratch(0))
        self.copied = True

    def gather(self, name: str, tensors: Tensors) -> Tensor:
        whole = self._pick(tensors)
        rows: Tensor = whole.values() if whole.is_sparse else whole.index_select(0, self._indices)
        return rows.reshape(-1)

    def scatter(self, flat: Tensor, params: Tensors) -> None:
        self._put(self._pick(params), flat)

    def shaped(self, flat: Tensor) -> list[Tensor]:
        return [_sparse(self._indices, flat.view(self.params[0].shape), self._table.params[0])]

    def keep(self, _: object) -> None:
        for whole, rows in zip(self._table.state, self.state, strict=True):
            self._put(whole.view(self._table.params[0].shape), rows)

    def _take(self, flat: Tensor) -> Tensor:
        return flat.view(self._table.params[0].shape).index_select(0, self._indices).view(-1)

    def _put(self, whole: Tensor, flat: Tensor) -> None:
        whole.index_copy_(0, self._indices, flat.view(self.params[0].shape))


def _sparse(indices: Tensor, rows: Tensor, table: Param) -> Tensor:
    return torch.sparse_coo_tensor(
        indices[None], rows, table.shape, is_coalesced=True, check_invariants=False
    )
