"""Arithmetic on the outputs of several chains, each of which is given the same update."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor

from optzero.authoring import Chain, Operands, Pointwise, PointwiseState, Real, register

Inputs = tuple[Chain | float, ...]


def _example(name: str, settings: Any) -> dict[str, Any]:
    return {"lr": 0.01, "chain": [{name: settings}]}


class _Combination(Pointwise):
    inputs: Operands = Field(
        description="Chains or numbers. `[A, B]` is two chains, `[[A, B]]` is one, `[]` is `u`."
    )
    shorthand: ClassVar[str | None] = "inputs"
    operation: ClassVar[Callable[[Tensor, Tensor], Tensor]] = torch.add
    binary: ClassVar[bool] = False
    """Whether it takes two operands, the first of which is `u` if only one is given."""

    @field_validator("inputs")
    @classmethod
    def _check_operands(cls, inputs: Inputs) -> Inputs:
        if cls.binary and len(inputs) > 2:
            raise ValueError(
                f"expected one or two operands, not {len(inputs)}. Nodes that make up one operand "
                "go in brackets of their own, as in [[A, B], C]."
            )
        if all(isinstance(one, float) for one in inputs) and not (cls.binary and len(inputs) == 1):
            raise ValueError(
                "at least one operand must be a chain. Identity stands for the update, and Fill "
                "gives a constant."
            )
        return inputs

    def combine(self, operands: Sequence[Tensor]) -> Tensor:
        return reduce(type(self).operation, operands)

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        operands = [x if isinstance(x, Tensor) else update.new_full((), x) for x in state.inputs]
        return self.combine([update, *operands] if self.binary and len(operands) == 1 else operands)


@register
class Sum(_Combination):
    """The sum of the operands."""

    example = _example("Sum", ["Adam", "Sign"])


@register
class Mean(_Combination):
    """The mean of the operands."""

    example = _example("Mean", ["Adam", "Sign"])

    def combine(self, operands: Sequence[Tensor]) -> Tensor:
        return super().combine(operands) / len(operands)


@register
class Prod(_Combination):
    """The elementwise product of the operands."""

    operation = torch.mul
    example = _example("Prod", ["Sign", ["Adam", "Abs"]])


@register
class MaximumModules(_Combination):
    """The elementwise maximum of the operands."""

    operation = torch.maximum
    example = _example("MaximumModules", ["Adam", -0.5])


@register
class MinimumModules(_Combination):
    """The elementwise minimum of the operands."""

    operation = torch.minimum
    example = _example("MinimumModules", ["Adam", 0.5])


@register
class Median(_Combination):
    """The elementwise median of the operands. An even count takes the midpoint."""

    example = _example("Median", ["Adam", "Sign", "Identity"])

    def combine(self, operands: Sequence[Tensor]) -> Tensor:
        # Exchanges fuse with their neighbours and pass a NaN on. A sort would do neither.
        ranked = list(operands)
        for end in range(len(ranked) - 1, 0, -1):
            for i in range(end):
                left, right = ranked[i], ranked[i + 1]
                ranked[i], ranked[i + 1] = left.minimum(right), left.maximum(right)
        middle = len(ranked) // 2
        return ranked[middle] if len(ranked) % 2 else (ranked[middle - 1] + ranked[middle]) / 2


@register
class WeightedSum(_Combination):
    """The sum of each operand times its weight."""

    weights: tuple[Real, ...] = Field(description="One for each operand, in the same order.")
    shorthand = None
    example = _example("WeightedSum", {"inputs": ["Adam", "Sign"], "weights": [0.9, 0.1]})

    @field_validator("weights")
    @classmethod
    def _one_each(cls, weights: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
        count = len(info.data.get("inputs", weights))
        if len(weights) != count:
            raise ValueError(f"expected one weight for each of {count} inputs, not {len(weights)}.")
        return weights

    def coefficients(self, state: PointwiseState) -> dict[str, tuple[float, ...]]:
        return {"shares": self.weights}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        terms = [x * share for x, share in zip(state.inputs, state.shares, strict=True)]
        return sum(terms[1:], terms[0])


@register
class WeightedMean(WeightedSum):
    """The sum of each operand times its weight, over the sum of the weights."""

    example = _example("WeightedMean", {"inputs": ["Adam", "Sign"], "weights": [9, 1]})

    @field_validator("weights")
    @classmethod
    def _check_total(cls, weights: tuple[float, ...]) -> tuple[float, ...]:
        if abs(math.fsum(weights)) <= 1e-15 * math.fsum(map(abs, weights)):
            raise ValueError("these sum to 0, and the mean divides by their sum. Use WeightedSum.")
        return weights

    def coefficients(self, state: PointwiseState) -> dict[str, tuple[float, ...]]:
        total = math.fsum(self.weights)
        return {"shares": tuple(weight / total for weight in self.weights)}


@register
class Add(_Combination):
    """Adds: `a + b` for the operands `[a, b]`, or the update plus `b` for `b` alone."""

    binary = True
    example = _example("Add", "Adam")


@register
class Sub(_Combination):
    """Subtracts: `a - b` for the operands `[a, b]`, or the update minus `b` for `b` alone."""

    operation = torch.sub
    binary = True
    example = _example("Sub", [{"Mul": 2}, "Previous"])


@register
class Mul(_Combination):
    """Multiplies: `a * b` for the operands `[a, b]`, or the update times `b` for `b` alone."""

    operation = torch.mul
    binary = True
    example = _example("Mul", 0.5)


@register
class Div(_Combination):
    """Divides: `a / b` for the operands `[a, b]`, or the update over `b` for `b` alone.

    Nothing guards a zero in `b`: end its chain with `{Add: 1e-8}`.
    """

    operation = torch.div
    binary = True
    example = _example("Div", ["EMA", ["SqrtEMASquared", {"Add": 1e-8}]])

    @field_validator("inputs")
    @classmethod
    def _check_divisor(cls, inputs: Inputs) -> Inputs:
        if inputs[-1] == 0:
            raise ValueError("the last operand is the divisor, so it cannot be 0.")
        return inputs


@register
class Pow(_Combination):
    """Raises to a power: `a ^ b` for the operands `[a, b]`, or the update to the `b` for `b` alone.

    As in torch, a negative `a` to a fractional power is NaN.
    """

    operation = torch.pow
    binary = True
    example = _example("Pow", 3)


@register
class Dot(_Combination):
    """The inner product `a·b` for the operands `[a, b]`, or `u·b` for `b` alone, in every entry.

    `{Dot: Identity}` is the squared norm of `u`.
    """

    tensorwise: bool = Field(False, description="Whether each tensor has a product of its own.")
    operation = torch.mul
    binary = True
    example = _example("Div", [[{"Dot": "Identity"}, "Sqrt", {"Add": 1e-3}]])

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        total = state.sum(super().apply(update, state), tensorwise=self.tensorwise)
        return torch.zeros_like(update).add_(total)
