"""Nodes that take the direction of one tensor and the size of another."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from optzero.authoring import (
    Beta,
    Chain,
    Container,
    Distribution,
    Floor,
    Inner,
    NonNegative,
    Operand,
    PerTensor,
    PerTensorState,
    Pointwise,
    PointwiseState,
    Positive,
    SearchRange,
    Slot,
    Solver,
    Trait,
    label,
    register,
    scalar,
    walk,
)
from optzero.nodes.norms.measuring import ByNorm

_MOST = 3  # With `like`: how many times as large as the reference's a step may be.


class _Graft(ByNorm):
    eps: Floor = Field(1e-6, description="Floor on the norm that is divided by.")

    def floored(self, norm: Tensor) -> Tensor:
        return norm.abs().clamp(min=self.eps).copysign(norm)  # A sum may be negative.

    def resized(self, tensor: Tensor, norm: Tensor, target: Tensor | float) -> Tensor:
        return self.scaled(tensor, target / self.floored(norm))


@register
class Graft(_Graft):
    """`direction * ‖magnitude‖ / ‖direction‖`, tensor by tensor (Agarwal et al., 2020).

    With `like` in place of `magnitude`, that chain runs only on a fixed sample of each tensor's
    entries, at almost no cost. Both norms are then taken there and smoothed over steps, so the
    direction keeps its own changes of size. The top-level key `lr_like` makes such a node.

    - Agarwal et al., 2020: <https://arxiv.org/abs/2002.11803>
    """

    direction: Inner = Field((), description="The chain whose output is rescaled. Empty, `u`.")
    magnitude: Operand = Field(
        (), description="The chain whose norm it takes, or that norm as a number. Empty, `u`."
    )
    like: Solver = Field(
        (), description="In place of `magnitude`: a pointwise chain, with settings of its own."
    )
    sample: Annotated[int, SearchRange(256, 4096, log=True)] = Field(
        1024, ge=1, description="With `like`: how many entries of each tensor it runs on."
    )
    smoothing: Beta = Field(0.9, description="With `like`: decay of the averages of both norms.")
    tensorwise: bool = Field(True, description="Whether each tensor has a norm of its own.")
    eps: Floor = Field(1e-12, description="Floor on the direction's norm.")
    example = {"lr": 0.01, "chain": [{"Graft": {"direction": "Identity", "magnitude": "Adam"}}]}

    exempt = dict.fromkeys(("like", "sample", "smoothing"), "The example has a `magnitude`.")

    @field_validator("magnitude")
    @classmethod
    def _check_norm(cls, magnitude: Chain | float) -> Chain | float:
        if isinstance(magnitude, float) and magnitude < 0:
            raise ValueError(f"a number here is a norm, so it cannot be {magnitude:g}. Use Negate.")
        return magnitude

    @field_validator("like")
    @classmethod
    def _check_pointwise(cls, like: Chain) -> Chain:
        for _, node in walk(like):
            kind = node.runs_as() if isinstance(node, Pointwise) else type(node)
            needs_more = any(map(node.has, (Trait.USES_LR, Trait.LOSS, Trait.CLIPS)))
            if needs_more or not issubclass(kind, Pointwise | Container):
                raise ValueError(
                    f"{label(node).rpartition('.')[2]} cannot run on a sample of entries. Name a "
                    "pointwise optimizer whose steps are in proportion to lr, such as adamw or sgd."
                )
        return like

    @model_validator(mode="after")
    def _check_one_size(self) -> "Graft":
        by_tensor = self.tensorwise and self.per != "row" and self.ord in (2, "rms")
        if self.like and (self.magnitude != () or not by_tensor):
            raise ValueError(
                "`like` matches the 2-norm of each tensor, so leave out magnitude, ord, per and "
                "tensorwise."
            )
        return self

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {"factor": scalar(1.0).reported} if self.like else {}

    def factors(self, norms: Tensor, sizes: Tensor, true: Tensor | None) -> Tensor:
        """With `like`: each tensor's factor, which the engine puts in the slot before `apply`.

        `norms` has a row for each tensor: the norms of the direction and of `like` on its sample.
        `sizes` has their averages, which are updated here. A tensor in whose sample nothing has
        moved yet, as in a table with rare rows, takes the ratio of all the others.

        A direction that is not pointwise can spike, as SOAP's does in a new basis. It comes with
        `true`, the norms that a fair sample would have, by which its steps are bounded.
        """
        if true is not None:
            most = _MOST * norms[:, 1].maximum(sizes[:, 1])
            most = torch.where(most != 0, most, most.max())
            # Counted in full, a spike would keep the steps short for a long time.
            counted = norms[:, 0].fmin(_MOST * most * sizes[:, 0] / sizes[:, 1])
            norms = torch.stack([counted, norms[:, 1]], 1)
        moving = (norms != 0).all(1, keepdim=True)
        sizes.lerp_(torch.where(moving, norms, sizes), 1 - self.smoothing)
        own, target = torch.where(sizes != 0, sizes, sizes.sum(0)).unbind(1)
        factors = torch.where(own != 0, target / own, 1)
        return factors if true is None else torch.where(most != 0, factors.fmin(most / true), 1)

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        if self.like:
            return state.direction * state.factor
        direction, magnitude = state.direction, state.magnitude
        if isinstance(magnitude, Tensor):
            norm, magnitude = self.norms(state, direction, magnitude)
        else:
            [norm] = self.norms(state, direction)
        return self.resized(direction, norm, magnitude)


@register
class GraftToGrad(_Graft):
    """`u * ‖g‖ / ‖u‖`: the update at the gradient's norm."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Adam", "GraftToGrad"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return self.resized(update, *self.norms(state, update, state.grad))


@register
class GraftGradToUpdate(_Graft):
    """`g * ‖u‖ / ‖g‖`: the gradient at the update's norm."""

    example = {"lr": 0.01, "chain": ["Adam", "GraftGradToUpdate"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return self.resized(state.grad, *self.norms(state, state.grad, update))


@register
class GraftToParams(_Graft):
    """`u * ‖p‖ / ‖u‖`: the update at the parameters' norm."""

    eps: Floor = Field(1e-4, description="Floor on both norms, so that zero weights can move.")
    traits = Trait.IGNORES_SCALE

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        norm, target = self.norms(state, update, state.param)
        return self.resized(update, norm, self.floored(target))


@register
class Relative(Pointwise):
    """`u * max(abs(p), min_value)`: a step in proportion to each weight."""

    min_value: NonNegative = Field(1e-4, description="Floor on `abs(p)`, so that zeros can move.")
    shorthand = "min_value"

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        size: Tensor = state.param.abs().clamp(min=self.min_value)
        return update * size


@register
class GradSign(Pointwise):
    """`copysign(u, g)`: the update with the gradient's signs."""

    example = {"lr": 0.01, "chain": ["Adam", "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.copysign(update, state.grad)


@register
class UpdateSign(Pointwise):
    """`copysign(g, u)`: the gradient with the update's signs."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Adam", "UpdateSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.copysign(state.grad, update)


@register
class NoiseSign(PerTensor):
    """`copysign(z, u)`: noise with the update's signs."""

    distribution: Distribution = Field(
        "normal", description="What each tensor's `z` is drawn from."
    )
    variance: Positive | None = Field(
        None, description="Variance of each entry of `z`. Null leaves the distribution's own."
    )
    shorthand = "distribution"
    traits = Trait.RANDOM | Trait.IGNORES_SCALE

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        noise = state.sample(self.distribution, update)
        if self.variance is not None:
            precision = {"uniform": 3, "sphere": update.numel()}.get(self.distribution, 1)
            noise *= (self.variance * precision) ** 0.5
        return noise.copysign_(update)
