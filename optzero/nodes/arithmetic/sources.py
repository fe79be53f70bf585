"""Nodes that give a tensor to start from: the update, the gradient, a constant, noise."""

from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Container,
    ContainerState,
    DerivedObjective,
    Distribution,
    Flow,
    Objective,
    PerTensor,
    PerTensorState,
    Pointwise,
    PointwiseState,
    Positive,
    Real,
    Residual,
    Tensors,
    Traced,
    Trait,
    register,
)
from optzero.nodes.arithmetic.ranges import not_below


@register
class Identity(Pointwise):
    """Passes the update on unchanged."""

    aliases = ("NoOp",)

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update


@register
class Update(Identity):
    """The update itself: Identity, under a name that reads well beside Grad and Params."""


@register
class Clone(Identity):
    """Passes the update on unchanged. No node writes to its input, so no copy is needed."""


@register
class Grad(Pointwise):
    """The gradient, whatever earlier nodes have made of the update."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Adam", {"Add": "Grad"}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return state.grad


@register
class Params(Pointwise):
    """The parameters, in place of the update."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Add": [["Params", {"Mul": 0.1}]]}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return state.param.clone()  # The step writes to the parameters while it reads the update.


@register
class Zeros(Pointwise):
    """A tensor of zeros, in place of the update."""

    example = {"lr": 0.01, "chain": [{"Split": {"match": {"max_ndim": 1}, "then": "Zeros"}}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.zeros_like(update)


@register
class Ones(Pointwise):
    """A tensor of ones, in place of the update."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Ones", "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.ones_like(update)


@register
class Fill(Pointwise):
    """A tensor filled with `value`, in place of the update."""

    value: Real = Field(description="The constant.")
    shorthand = "value"
    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Fill": 0.5}, "GradSign"]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return torch.zeros_like(update).add_(self.value)


@register
class Randn(PerTensor):
    """Standard normal noise."""

    traits = Trait.RANDOM | Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Add": [["Randn", {"Mul": 0.01}]]}]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        return state.sample("normal", update)


@register
class Uniform(PerTensor):
    """Noise that is uniform between `low` and `high`."""

    low: Real = Field(description="The lower end.")
    high: Annotated[Real, not_below("low")] = Field(description="The upper end.")
    traits = Trait.RANDOM | Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Mul": [{"Uniform": {"low": 0.5, "high": 1.5}}]}]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        noise = update.new_empty(update.shape)
        return noise.uniform_(self.low, self.high, generator=state.generator)


@register
class RandomSample(PerTensor):
    """`eps` times noise: standard normal, uniform on [-1, 1], of norm 1 in each tensor, or ±1."""

    eps: Positive = Field(1.0, description="The scale.")
    distribution: Distribution = Field("normal", description="What the noise is drawn from.")
    shorthand = "eps"
    traits = Trait.RANDOM | Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": [{"Add": [{"RandomSample": 0.01}]}]}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        return state.sample(self.distribution, update).mul_(self.eps)


@register
class UpdateToNone(Container):
    """Drops the update, so that later nodes start from the gradient again."""

    traits = Trait.IGNORES_SCALE
    example = {"lr": 0.01, "chain": ["Sign", "UpdateToNone", "Adam"]}

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        return flow.with_updates(None)


@register
class GradToNone(Container):
    """Drops the gradient. If a later node asks for it, the closure is called again."""

    traits = Trait.PROBES
    example = {"lr": 0.01, "chain": ["Adam", "GradToNone", "GradSign"]}

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        return flow._replace(objective=_Reevaluated(flow.objective))


class _Reevaluated(DerivedObjective):
    @cached_property
    def grads(self) -> Tensors:
        return self.parent.moved(torch.zeros_like(self.parent.point)).grads

    def moved(self, step: Tensor, gradient: bool = True) -> Objective:
        return self.parent.moved(step, gradient)

    @property
    def traced(self) -> Traced:
        return self.parent.traced

    @property
    def residual(self) -> Residual:
        return self.parent.residual
