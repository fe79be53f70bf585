"""Functions of the update alone."""

from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor

from optzero.authoring import (
    ELEMENTWISE,
    Epsilon,
    Floor,
    Function,
    PerTensor,
    PerTensorState,
    Pointwise,
    PointwiseState,
    Real,
    Static,
    Trait,
    WholeVector,
    WholeVectorState,
    label,
    linalg,
    register,
    suggest,
)
from optzero.nodes.arithmetic.ranges import not_below


@register
class Abs(Pointwise):
    """The absolute value of each entry of the update."""

    example = {"lr": 0.01, "chain": ["Adam", "Abs", "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update.abs()


@register
class Sign(Pointwise):
    """The sign of each entry of the update, 0 at 0. Alone, it is signSGD (Bernstein et al., 2018).

    - Bernstein et al., 2018: <https://arxiv.org/abs/1802.04434>
    """

    traits = Trait.IGNORES_SCALE

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return linalg.sign(update)


@register
class Exp(Pointwise):
    """The exponential of each entry of the update."""

    example = {"lr": 0.01, "chain": ["Adam", "Exp", {"Sub": 1}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update.exp()


@register
class Sqrt(Pointwise):
    """The square root of each entry of the update, which is NaN for a negative one."""

    example = {"lr": 0.01, "chain": ["Abs", "Sqrt", "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update.sqrt()


@register
class Negate(Pointwise):
    """Negates the update. Alone, it maximises the loss."""

    example = {"lr": 0.01, "chain": [{"Sum": [{"Mul": 2}, ["Previous", "Negate"]]}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return -update


@register
class Reciprocal(Pointwise):
    """The reciprocal of each entry of the update: `1 / (u + eps)`."""

    eps: Epsilon = Field(0.0, description="Added to the update.")
    shorthand = "eps"
    example = {"lr": 0.01, "chain": [{"Mul": [["Abs", {"Reciprocal": 0.1}]]}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return (update + self.eps).reciprocal()


@register
class NanToNum(Pointwise):
    """Replaces NaN and the infinities, as `torch.nan_to_num` does."""

    nan: Annotated[Real | None, Static()] = Field(None, description="For NaN. Null is 0.")
    posinf: Annotated[Real | None, Static()] = Field(
        None, description="For infinity. Null is the largest finite number."
    )
    neginf: Annotated[Real | None, Static()] = Field(
        None, description="For minus infinity. Null is the lowest finite number."
    )
    exempt = dict.fromkeys(
        ("nan", "posinf", "neginf"), "It acts only on entries that are not finite."
    )

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update.nan_to_num(self.nan, self.posinf, self.neginf)


@register
class Rescale(Pointwise):
    """Maps the range of `u` linearly onto `[min, max]`. Equal entries all become `min`."""

    min: Real = Field(description="What the lowest entry becomes.")
    max: Annotated[Real, not_below("min")] = Field(description="What the highest entry becomes.")
    tensorwise: bool = Field(False, description="Whether each tensor has a range of its own.")
    eps: Floor = Field(
        1e-8, description="Floor on the range's width, as a share of the largest magnitude."
    )
    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Rescale": {"min": -1, "max": 1}}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        highest, minus_lowest = state.max(update, -update, tensorwise=self.tensorwise)
        floor = (highest.maximum(minus_lowest) * self.eps).clamp(min=torch.finfo(update.dtype).tiny)
        share: Tensor = (update + minus_lowest) / (highest + minus_lowest).maximum(floor)
        return share * (self.max - self.min) + self.min


@register
class CustomUnaryOperation(Pointwise):
    """One of torch's elementwise functions of `u`, by its name."""

    name: str = Field(description=f"One of {', '.join(ELEMENTWISE)}.")
    shorthand = "name"
    example = {"lr": 0.01, "chain": [{"CustomUnaryOperation": "tanh"}]}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = name.removeprefix("torch.")
        if name not in ELEMENTWISE:
            raise ValueError(
                f"{name!r} is not one of the pure elementwise functions."
                f"{suggest(name, ELEMENTWISE)} For another, use UnaryParameterwiseLambda."
            )
        return name

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return getattr(torch, self.name)(update)


@register
class UnaryParameterwiseLambda(PerTensor):
    """Applies `fn` to each tensor of the update, in its own shape. `fn` gets a copy to change."""

    fn: Function = Field(description="A function from a tensor to one of the same shape.")
    shorthand = "fn"
    example = {"lr": 0.01, "chain": [{"UnaryParameterwiseLambda": "tanh"}]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        return self.fn(update.clone(memory_format=torch.contiguous_format))


@register
class UnaryLambda(WholeVector):
    """Applies `fn` to the list of all the update's tensors. They are copies, which it may change.

    One of torch's elementwise functions, such as `tanh`, is applied to each.
    """

    fn: Function = Field(description="A function from a list of tensors to one of the same shapes.")
    shorthand = "fn"
    example = {"lr": 0.01, "chain": [{"UnaryLambda": "tanh"}]}

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        space = state.objective.space
        tensors = space.unflatten(update.clone())
        expected = _shapes(tensors)
        elementwise = any(self.fn is getattr(torch, name) for name in ELEMENTWISE)
        results = [*map(self.fn, tensors)] if elementwise else self.fn(tensors)
        if _shapes(results) != expected:
            raise TypeError(
                f"The fn of {label(self)} must return a list of tensors of its inputs' shapes, "
                f"{expected}, not {_shapes(results)}."
            )
        return space.flatten(results)


def _shapes(result: object) -> object:
    if isinstance(result, list | tuple):
        return [_shapes(item) for item in result]
    return tuple(result.shape) if isinstance(result, Tensor) else result
