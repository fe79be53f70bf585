"""Nodes that replace the loss `f` by a function of it, for all the nodes after them."""

from collections.abc import Callable

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Function,
    Objective,
    Positive,
    Reshaping,
    Trait,
    WholeVectorState,
    label,
    register,
)

_SHIFT = 1e-12  # So that a loss of exactly 0 is in the domain.


class _Homotopy(Reshaping):
    traits = Trait.LOSS | Trait.SUMS

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        """The new loss. `start` is the old one where the step began."""
        raise NotImplementedError

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        start = objective.loss

        def function(loss: Tensor) -> Tensor:
            # Outside the domain it is NaN, which searches reject. They would accept -inf.
            value = self.transform(loss, start)
            return value * torch.ones_like(value).where(value.isfinite(), torch.nan)

        self._check(lambda loss: self.transform(loss, start), start)
        return objective.mapped(function)

    def _check(self, function: Callable[[Tensor], Tensor], start: Tensor) -> None:
        with torch.enable_grad():
            loss = start.detach().clone().requires_grad_()
            value = function(loss)
            if not (isinstance(value, Tensor) and value.ndim == 0 and value.requires_grad):
                raise TypeError(
                    f"{label(self)} needs a function that maps the loss to a tensor with no axes, "
                    f"by torch operations that autograd can follow. It gave {value!r}."
                )
            [slope] = torch.autograd.grad(value, loss)
        if not (value.isfinite() & slope.isfinite()):
            raise ValueError(
                f"{label(self)} is not defined at a loss of {float(start):g}: its value there is "
                f"{value.item():g} and its slope {float(slope):g}. Shift or scale the loss into "
                "its domain, or use another homotopy."
            )


@register
class SquareHomotopy(_Homotopy):
    """Has later nodes minimise the signed square of the loss, `f * abs(f)`."""

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return loss * loss.abs()


@register
class SqrtHomotopy(_Homotopy):
    """Has later nodes minimise the loss's root, `sqrt(f + 1e-12)`. A negative loss is an error."""

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return (loss + _SHIFT).sqrt()


@register
class ExpHomotopy(_Homotopy):
    """Has later nodes minimise the exponential of the loss. An overflow is an error."""

    example = {"lr": 0.01, "chain": ["ExpHomotopy", "Adam"]}

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return loss.exp()


@register
class LogHomotopy(_Homotopy):
    """Has later nodes minimise the loss's log, `log(f + 1e-12)`. A negative loss is an error."""

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return (loss + _SHIFT).log()


@register
class LambdaHomotopy(_Homotopy):
    """Has later nodes minimise `fn(loss)`. A value or slope that is not finite is an error."""

    fn: Function = Field(description="A differentiable function of the loss, such as `log1p`.")
    shorthand = "fn"
    example = {"lr": 0.01, "chain": [{"LambdaHomotopy": "log1p"}]}

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return self.fn(loss.clone())  # It may work in place.


@register
class FixedLossHomotopy(_Homotopy):
    """Rescales the loss `f` so that it has the magnitude `value` where each step begins.

    Later nodes minimise `value * f / max(abs(f0), 1e-12)`, `f0` being where the step began.
    """

    value: Positive = Field(1.0, description="The size of the new loss where each step begins.")
    shorthand = "value"

    def transform(self, loss: Tensor, start: Tensor) -> Tensor:
        return loss * (self.value / start.abs().clamp(min=_SHIFT))
