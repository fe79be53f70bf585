"""Step counts and `number` slots, mirrored in Python so that a step reads no tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optzero.engine.state import floats
from optzero.engine.state.params import Param
from optzero.engine.state.store import Store
from optzero.engine.torch_compat import write_count

Number = bool | int | float


class Numbers:
    """One node's host numbers, for some parameters.

    Usually they all have the same `values`, which `next` and `commit` advance. If they do not,
    `rows` has each one's, and `commit_rows` saves them.
    """

    def __init__(self, store: Store, params: Sequence[Param], keys: Mapping[str, str]) -> None:
        self._count = len(params)
        self._tensors = {name: store.pack(params, key) for name, key in keys.items()}
        self._bits = {
            name: store.pack(params, key + floats.BITS).view(-1, 2)
            for name, key in keys.items()
            if self._tensors[name].dtype is torch.float32
        }
        self._watched = [*self._tensors.values(), *self._bits.values()]
        self._read()

    def _read(self) -> None:
        columns = {name: tensor.tolist() for name, tensor in self._tensors.items()}
        for name, bits in self._bits.items():
            columns[name] = list(map(floats.decode, columns[name], bits.tolist()))
        self._hold(list(zip(*columns.values(), strict=True)))

    def _hold(self, rows: Sequence[tuple[Number, ...]]) -> None:
        self.values: dict[str, Number] = (
            dict(zip(self._tensors, *rows[:1], strict=False)) if rows else {}
        )
        self._rows = rows if len(set(rows)) > 1 else None
        self._writes = list(map(write_count, self._watched))

    def stale(self) -> bool:
        """Whether somebody else has written to them."""
        return self._writes != list(map(write_count, self._watched))

    def agree(self) -> bool:
        """Whether all the parameters have the same numbers."""
        if self.stale():
            self._read()
        return self._rows is None

    def rows(self) -> Sequence[tuple[Number, ...]]:
        """Each parameter's numbers, in the order of `values`."""
        return [tuple(self.values.values())] * self._count if self.agree() else self._rows or ()

    def next(self) -> dict[str, Any]:
        """The numbers for the coming step, with its count. Nothing is saved until `commit`."""
        if self._tensors and self.stale():
            self._read()
        return advanced(self.values.copy())

    def commit(self, values: Mapping[str, Any]) -> None:
        for name, tensor in self._tensors.items():
            if values[name] != self.values[name]:
                self.values[name] = values[name]
                if name in self._bits:
                    floats.write(tensor, self._bits[name], values[name])
                else:
                    tensor.fill_(values[name])
        self._writes = list(map(write_count, self._watched))

    def commit_rows(self, rows: Sequence[tuple[Number, ...]]) -> None:
        columns = zip(*rows, strict=True)
        for (name, tensor), column in zip(self._tensors.items(), columns, strict=True):
            if name in self._bits:
                encoded = {value: floats.encode(value) for value in set(column)}
                column, bits = zip(*map(encoded.__getitem__, column), strict=True)
                self._bits[name].copy_(self._bits[name].new_tensor(bits))
            tensor.copy_(tensor.new_tensor(column))
        self._hold(rows)


def advanced(values: dict[str, Any]) -> dict[str, Any]:
    """The numbers, with their count of steps raised if they have one."""
    if "step" in values:
        values["step"] += 1
    return values
