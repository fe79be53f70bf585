"""How a node declares its state. The engine allocates it, saves it and hands it back."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """One buffer of fixed shape. Build it with the functions below."""

    fill: float = 0.0
    shape: tuple[int, ...] | None = None  # None: that of the update
    dtype: torch.dtype | None = None  # None: the engine's choice of float
    diagonal: bool = False
    length: int = 0  # of a ring
    host: bool = False
    exact: bool = False  # Whether it keeps its precision under a narrower `state_dtype`.
    holds_position: bool = False
    shared: bool = False
    is_reported: bool = False
    on_turn: Literal["rotate", "reorder"] | None = None
    """What becomes of it when the basis of an `Eigenbasis` around its node turns."""

    @property
    def rotated(self) -> "Slot":
        """This slot, declared to be linear in past updates, as a momentum is."""
        return replace(self, on_turn="rotate")

    @property
    def reordered(self) -> "Slot":
        """This slot, declared to hold something of each coordinate's own, as a mean square does."""
        return replace(self, on_turn="reorder")

    @property
    def positional(self) -> "Slot":
        """This slot, declared to hold weights or a way from them, for which 8 bits are too few."""
        return replace(self, holds_position=True)

    @property
    def reported(self) -> "Slot":
        """This `scalar` or `number`, declared to be of interest to a monitor."""
        return replace(self, is_reported=True)

    def start(self, buffer: Tensor) -> None:
        """Writes the initial value."""
        if self.diagonal:
            buffer.zero_().diagonal(dim1=-2, dim2=-1).fill_(self.fill)
        else:
            buffer.fill_(self.fill)


def full(
    value: float, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
) -> Slot:
    """A tensor that starts at `value`. In a pointwise node it has the update's shape."""
    return Slot(value, shape, dtype)


def identity(size: int, scale: float = 1.0) -> Slot:
    """A matrix that starts as `scale` times the identity."""
    return Slot(scale, (size, size), diagonal=True)


def ring(length: int) -> Slot:
    """For pointwise nodes: a list of `length` buffers, oldest first, which start at zero.

    Overwrite the first with what is to be kept: at the next step it is the last.
    """
    return Slot(length=length)


def scalar(value: float = 0.0, shared: bool = False) -> Slot:
    """One number for each tensor, kept on its device. A pointwise node's may be `shared` by all.

    A pointwise node may compute its new value only from measures, fields and coefficients, since
    it sees the tensor piece by piece; that of a `shared` one, only from measures and fields.
    """
    return Slot(value, (), shared=shared)


def number(value: bool | int | float) -> Slot:
    """A Python number of the same type as `value`, kept on the host. Assign to change it."""
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)]
    return Slot(value, (), dtype, host=True)


zeros = full(0.0)
ones = full(1.0)
