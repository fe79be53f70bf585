"""Keeps Python floats in `optimizer.state` exactly, with no float64 tensor.

Hosts move every tensor of the state to the parameters' device, and Apple's MPS has no float64. So
a float is a float32 tensor that users can read and write, and beside it, under `<key>.bits`, two
integers: the bits of the exact value, and those of the float32 as it was last written. If the
float32 is no longer that, somebody has edited it, and the edit counts.
"""

import ctypes
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

BITS = ".bits"


def encode(value: float) -> tuple[float, list[int]]:
    """The value rounded to float32, and the two integers."""
    rounded = ctypes.c_float(value).value
    return rounded, list(struct.unpack("2q", struct.pack("2d", value, rounded)))


def decode(rounded: float, bits: list[int]) -> float:
    exact: float = struct.unpack("d", struct.pack("q", bits[0]))[0]
    return exact if encode(rounded)[1][0] == bits[1] else rounded


def read(entries: Mapping[str, Any], key: str) -> Any:
    """The number under a key, of whichever type."""
    value, bits = entries[key].tolist(), entries.get(key + BITS)
    return value if bits is None else decode(value, bits.tolist())


def write(rounded: Tensor, bits: Tensor, value: float) -> None:
    """Gives one value to the tensors of any number of parameters."""
    low, both = encode(value)
    rounded.fill_(low)
    bits.view(-1, 2).copy_(bits.new_tensor(both))


def as_saved(entries: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's state as checkpoints have it: each float as one float64 tensor."""
    saved = {key: value for key, value in entries.items() if not key.endswith(BITS)}
    for key in saved:
        if key + BITS in entries:
            # A view, so that a checkpointer that loads in place reaches the optimizer.
            exact: Tensor = entries[key + BITS].view(torch.float64)[0]
            value = read(entries, key)
            saved[key] = exact if exact.tolist() == value else exact.new_tensor(value)
    return saved


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
