"""Keeps a slot in one byte an entry, in blocks that each have a scale (Dettmers et al., 2022).

A code is a float with three bits after its point, counted in such steps from its block's scale,
which puts the largest entry at the top. A block with negative entries spans a factor of 2^16. One
without uses the sign's bit too, and spans 2^32, as the squares of such entries do. The values
that codes can have do not move with the scale, so a new scale adds no error.

- Dettmers et al., 2022: <https://arxiv.org/abs/2110.02861>
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from optzero.core.slots import Slot
from optzero.engine.distributed import is_sharded
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import NAN_BITS

BLOCK = 64
SCALE = ".scale"
"""Ends the key of a slot's scales. One that is negative marks a block without signs."""

_DROPPED = 20  # Of the 23 bits after a float32's point.
_SIGN = -(2**31)
_WORTH_A_CALL = 4096


def encoded(values: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and the scales of flat values, which fill whole blocks or a part of one."""
    blocks = values.float().view(-1, _width(values))
    carry = (2**15 if noise is None else noise.view(blocks.shape)) * 2 ** (_DROPPED - 16)
    levels = (blocks.abs().view(torch.int32).clamp(max=NAN_BITS) + carry) >> _DROPPED
    negative = blocks < 0
    unsigned = 1 - negative.int().amax(1, keepdim=True)
    base = (levels.amax(1, keepdim=True) - 127 - 128 * unsigned).clamp_(min=0)
    # Below the range, a momentum becomes zero. A mean square must not, since it divides.
    steps = (levels - base).maximum(levels.minimum(unsigned))
    codes = ((-steps).where(negative, steps) - 128 * unsigned).to(torch.int8)
    return codes.view(-1), base.where(unsigned == 0, ~base).to(torch.int16).view(-1)


def decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 values of what `encoded` gave."""
    scale = scales.int()[:, None]
    steps = codes.view(-1, _width(codes)).int() + 128 * (scale < 0).int()
    levels = steps.abs() + scale.maximum(~scale) * steps.abs().clamp(max=1)
    return ((levels << _DROPPED) | (steps & _SIGN)).view(torch.float32).view(-1)


def _width(flat: Tensor) -> int:
    return flat.shape[0] if 0 < flat.shape[0] < BLOCK else BLOCK


def pieces(size: int) -> list[slice]:
    """The whole blocks of this many entries, and the rest."""
    whole = size - size % BLOCK
    return [piece for piece in (slice(0, whole), slice(whole, size)) if piece.start < piece.stop]


def scales_for(entries: slice) -> slice:
    return slice(entries.start // BLOCK, math.ceil(entries.stop / BLOCK))


def read(codes: Tensor, scales: Tensor) -> Tensor:
    """The values of a slot of any shape."""
    values = torch.empty_like(codes, dtype=torch.float32, memory_format=torch.contiguous_format)
    for piece in pieces(codes.numel()):
        part = decoded(codes.reshape(-1)[piece], scales.reshape(-1)[scales_for(piece)])
        values.view(-1)[piece] = part
    return values


def write(codes: Tensor, scales: Tensor, values: Tensor, noise: Tensor | None) -> None:
    """Stores values in a slot of any shape."""
    for piece in pieces(codes.numel()):
        own = None if noise is None else noise.view(-1)[piece]
        found = encoded(values.reshape(-1)[piece], own)
        codes.view(-1)[piece], scales.view(-1)[scales_for(piece)] = found


def takes(param: Param, slot: Slot) -> bool:
    """Whether a pointwise node's slot is kept in codes. Otherwise it has 16 bits or more."""
    plain = slot.shape is None and slot.dtype is None and not (slot.exact or slot.holds_position)
    if not (param.eight_bit and plain and math.isfinite(slot.fill)):
        return False
    if param.sharding:  # A block must not span two ranks, however many there are.
        return param.holds_whole_rows and _rows_fill_blocks(param.whole_shape)
    # A part of a block cannot go into a bucket.
    return param.size >= _WORTH_A_CALL or param.size % BLOCK == 0


def scale_record(param: Param) -> Param:
    """The record of a parameter's scales, which are divided among ranks as its rows are."""

    def shape(of: tuple[int, ...]) -> tuple[int, ...]:
        if _rows_fill_blocks(param.whole_shape):
            return of[0], math.prod(of[1:]) // BLOCK
        return (math.ceil(math.prod(of) / BLOCK),)

    return replace(param.derived(shape(param.whole_shape), ""), shape=shape(param.shape))


def as_slots(param: Param, slot: Slot) -> tuple[Slot, Slot]:
    """The slots of the codes and of the scales that start as `slot` does."""
    code, scale = encoded(torch.full((1,), slot.fill, device="cpu"), None)
    # Checkpointers gather sharded state, and no backend's collectives take 16-bit integers.
    scale_dtype = torch.int32 if is_sharded(param.owner) else torch.int16
    return (
        replace(slot, fill=code.tolist()[0], dtype=torch.int8),
        Slot(scale.tolist()[0], dtype=scale_dtype),
    )


def _rows_fill_blocks(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK == 0
