"""How a node declares its state. The engine allocates it, saves it and hands it back."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """One buffer of a node's state. Make it with `full`, `identity`, `ring`, `scalar` or `number`.

    `zeros` and `ones` are `full(0.0)` and `full(1.0)`.

    Examples:
        >>> slots = {"mean": zeros.rotated, "variance": zeros.reordered}
        >>> ones.start(buffer := torch.empty(2))
        >>> buffer
        tensor([1., 1.])
    """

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
        """Writes the initial value into `buffer`."""
        if self.diagonal:
            buffer.zero_().diagonal(dim1=-2, dim2=-1).fill_(self.fill)
        else:
            buffer.fill_(self.fill)


def full(
    value: float, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None
) -> Slot:
    """Declares a tensor.

    Args:
        value: What each entry starts as.
        shape: By default the update's, which is the only one for a pointwise node.
        dtype: By default the engine's choice of float.

    Returns:
        An entry for a node's `slots`.

    Examples:
        >>> slots = {"total": full(1e-12), "row_sums": full(0.0, (8, 1))}
    """
    return Slot(value, shape, dtype)


def identity(size: int, scale: float = 1.0) -> Slot:
    """Declares a square matrix that starts as a multiple of the identity.

    Args:
        size: Its side.
        scale: What its diagonal starts as.

    Returns:
        An entry for a node's `slots`.

    Examples:
        >>> slots = {"covariance": identity(8, scale=1e-6)}
    """
    return Slot(scale, (size, size), diagonal=True)


def ring(length: int) -> Slot:
    """Declares, for a pointwise node, a list of buffers, oldest first, which start at zero.

    Overwrite the first with what is to be kept: at the next step it is the last.

    Args:
        length: How many buffers.

    Returns:
        An entry for a node's `slots`.

    Examples:
        >>> slots = {"last_updates": ring(3)}
    """
    return Slot(length=length)


def scalar(value: float = 0.0, shared: bool = False) -> Slot:
    """Declares one number for each tensor, kept on its device.

    A pointwise node sees a tensor piece by piece, so it may compute the new value only from
    reductions such as `state.sum`, fields and coefficients.

    Args:
        value: What it starts as.
        shared: For a pointwise node: one number for all tensors, computed without coefficients.

    Returns:
        An entry for a node's `slots`.

    Examples:
        >>> slots = {"largest_norm": scalar(0.0).reported}
    """
    return Slot(value, (), shared=shared)


def number(value: bool | int | float) -> Slot:
    """Declares a Python number, kept on the host. Assign to change it.

    Args:
        value: What it starts as. It keeps this type.

    Returns:
        An entry for a node's `slots`.

    Examples:
        >>> slots = {"restarts": number(0), "radius": number(1.0)}
    """
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)]
    return Slot(value, (), dtype, host=True)


zeros = full(0.0)
ones = full(1.0)
