"""Nodes that run a chain on another arrangement of the tensors."""

import math
from typing import Annotated

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import pad

from optzero.authoring import Projection, ProjectionState, SearchRange, Trait, label, register, walk

Shape = tuple[int, ...]


def _size(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


def _poured(tensors: list[Tensor], shapes: list[Shape]) -> list[Tensor]:
    """The same entries in order, in other shapes: padded with zeros, or cut short, to fit."""
    if [tensor.shape for tensor in tensors] == shapes:
        return tensors
    flat = torch.cat([x.reshape(-1) for x in tensors]) if tensors[1:] else tensors[0].reshape(-1)
    if missing := _size(shapes) - len(flat):
        flat = pad(flat, (0, missing))
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


class _Rearrangement(Projection):
    """A projection that keeps the entries and their order. A subclass defines only `shapes`."""

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        return _poured(tensors, self.shapes(state.shapes))

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        return _poured(tensors, state.shapes)


@register
class VectorProjection(_Rearrangement):
    """Runs a chain on all parameters as one flat vector."""

    example = {"lr": 0.01, "chain": [{"VectorProjection": "Adam"}]}

    def shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [(_size(shapes),)]


@register
class TensorizeProjection(_Rearrangement):
    """Runs a chain on all parameters as one cube, padded with zeros.

    It is the smallest cube of fewest axes whose side is at most `max_side`. The chain sees the
    padding, which therefore counts in its means.
    """

    max_side: Annotated[int, SearchRange(2, 1000, log=True)] = Field(
        ge=2, description="Longest side of the cube."
    )
    shorthand = None
    example = {
        "lr": 0.01,
        "chain": [{"TensorizeProjection": {"modules": "Shampoo", "max_side": 4}}],
        "nodes": {"Shampoo": {"update_freq": 1}},
    }

    def shapes(self, shapes: list[Shape]) -> list[Shape]:
        size, axes = _size(shapes), 1
        while self.max_side**axes < size:
            axes += 1
        side = int(size ** (1 / axes))  # The root may round either way.
        return [(side + (side**axes < size),) * axes]


@register
class BlockPartition(_Rearrangement):
    """Runs a chain with each tensor of `n > max_size` entries cut into `ceil(n/max_size)` chunks.

    The chunks are flat, and equal but for a shorter last one. Other tensors keep their shapes.
    """

    max_size: Annotated[int, SearchRange(16, 4096, log=True)] = Field(
        ge=1, description="Most entries in a chunk."
    )
    batched: bool = Field(
        False, description="Whether a tensor's chunks are padded with zeros and stacked as rows."
    )
    shorthand = None
    joint = False
    example = {
        "lr": 0.01,
        "chain": [{"BlockPartition": {"modules": "FullMatrixAdagrad", "max_size": 4}}],
    }

    def shapes(self, shapes: list[Shape]) -> list[Shape]:
        size = _size(shapes)
        if size <= self.max_size:
            return shapes
        count = math.ceil(size / self.max_size)
        length = math.ceil(size / count)
        if self.batched:
            return [(count, length)]
        return [(min(length, size - start),) for start in range(0, size, length)]


@register
class TensorNormsProjection(Projection):
    """Runs a chain on the vector of the tensors' norms, and rescales each to its new norm.

    A zero tensor stays zero. A chain that tries other points (a search, a Newton method) needs
    true derivatives, so it sees each tensor's component along the update. For the update itself,
    that is its norm.
    """

    example = {"lr": 0.01, "chain": [{"TensorNormsProjection": "Adam"}]}

    @model_validator(mode="after")
    def _check_modes(self) -> "TensorNormsProjection":
        for _, node in walk(self.modules, solvers=False):
            if node.has(Trait.MODES):
                raise ValueError(
                    f"{label(node)} averages points, but a norm has a new direction at each step. "
                    f"Put the projection inside {label(node)}."
                )
        return self

    def shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [(len(shapes),)]

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        if any(node.has(Trait.PROBES) for _, node in walk(self.modules, solvers=False)):
            pairs = zip(tensors, state.updates, strict=True)
            return [torch.stack([(tensor * _unit(update)).sum() for tensor, update in pairs])]
        return [torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors])]

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        # The chain may well make a NaN of a zero norm.
        pairs = zip(state.updates, tensors[0], strict=True)
        return [torch.where(update == 0, 0, _unit(update) * norm) for update, norm in pairs]


def _unit(tensor: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor)
    return tensor / norm.where(norm != 0, 1)
