"""Step counts and `number` slots, which stay on the CPU so that a step waits for no device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optzero.core.kinds import Proximal
from optzero.core.node import Node
from optzero.core.state import PointwiseState, ProximalState, State
from optzero.engine.state import floats
from optzero.engine.state.params import Param
from optzero.engine.state.store import Store

ALL = slice(None)


class Numbers:
    """One node's step counts and `number` slots, for some parameters.

    It reads and writes the tensors of the state through NumPy, in a tenth of torch's time.
    """

    def __init__(self, store: Store, params: Sequence[Param], keys: Mapping[str, str]) -> None:
        packed = {name: store.pack(params, key) for name, key in keys.items()}
        self.names = list(keys)
        self._arrays = {name: tensor.numpy() for name, tensor in packed.items()}
        self._bits = {
            name: store.pack(params, key + floats.BITS).numpy().reshape(-1, 2)
            for name, key in keys.items()
            if packed[name].dtype is torch.float32
        }
        self._watched: list[Any] = [*self._arrays.values(), *self._bits.values()]
        self._seen = self._look()

    def rows(self) -> list[tuple[Any, ...]]:
        """Each parameter's numbers, in the order of `names`."""
        columns = {name: array.tolist() for name, array in self._arrays.items()}
        for name, bits in self._bits.items():
            columns[name] = list(map(floats.decode, columns[name], bits.tolist()))
        self._seen = self._look()
        return list(zip(*columns.values(), strict=True))

    def read(self) -> dict[str, Any]:
        """The numbers by name, if all the parameters have the same."""
        values = {name: array.item(0) for name, array in self._arrays.items()}
        for name, bits in self._bits.items():
            values[name] = floats.decode(values[name], bits[0].tolist())
        return values

    def next(self) -> dict[str, Any]:
        """What `read` gives, with the step count raised. Nothing is saved until `commit`."""
        values = self.read()
        if "step" in values:
            values["step"] += 1
        return values

    def commit(self, values: Mapping[str, Any], where: Any = ALL) -> None:
        """Saves these values for all the parameters, or for those at the indices `where`."""
        for name, array in self._arrays.items():
            if name in self._bits:
                array[where], self._bits[name][where] = floats.encode(values[name])
            else:
                array[where] = values[name]
        self._seen = self._look()

    def changed(self) -> bool:
        """Whether somebody else has written to them since `rows` or `commit`."""
        return self._seen != self._look()

    def _look(self) -> bytes:
        return b"".join(self._watched)


def coefficient_state(node: Node, numbers: dict[str, Any], param: Param) -> State:
    """What a node's `coefficients` is given. If it assigns to a slot, `numbers` changes."""
    slots = numbers.keys() - {"step"}
    if isinstance(node, Proximal):
        return ProximalState(numbers, slots, {"dtype": param.owner.dtype.to_real})
    return PointwiseState(numbers, slots)


def coefficients_of(node: Any, state: State, lr: float | None) -> Mapping[str, Any]:
    """The numbers that a node's `apply` finds in its state: its coefficients, and any `lr`."""
    if lr is None:
        coefficients: Mapping[str, Any] = node.coefficients(state)
        return coefficients
    vars(state)["lr"] = lr
    return {"lr": lr, **node.coefficients(state)}
