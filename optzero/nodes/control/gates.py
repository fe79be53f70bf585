"""Nodes that decide whether the rest of the chain runs at this step."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Container,
    ContainerState,
    Count,
    Flow,
    SearchRange,
    Stop,
    Trait,
    full,
    register,
    zeros,
)


@register
class GradientAccumulation(Container):
    """Holds its inputs back, and every `steps` steps passes on their mean as the gradient.

    In between, no later node advances and no parameter moves. Zero the gradients before each
    backward pass, as usual. As in torch, a parameter takes part if it had a gradient in any of
    those steps. Schedules and `total_steps` count updates, not calls of `step`. Later nodes that
    call the closure see only the last batch.
    """

    steps: Count = Field(description="How many inputs make one step.")
    mean: bool = Field(True, description="Whether to pass on their mean, or their sum.")
    shorthand = "steps"
    slots = {"total": zeros.rotated, "seen": full(False, (), torch.bool)}
    example = {"lr": 0.01, "chain": [{"GradientAccumulation": 2}, "Adam"]}

    @property
    def calls_per_update(self) -> int:
        return self.steps

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        for update, total, seen in zip(flow.updates, state.total, state.seen, strict=True):
            if update is not None:
                total.add_(update)
                seen.fill_(True)
        if state.step % self.steps:
            state.report(Stop.ACCUMULATING)
            return flow.stopped()
        grads: list[Tensor | None] = []
        for active, total, seen in zip(flow.active, state.total, state.seen, strict=True):
            # `seen` is read last, since that stalls an accelerator.
            grads.append(total / (self.steps if self.mean else 1) if active or seen else None)
            total.zero_()
            seen.zero_()
        return Flow(flow.objective.with_grads(grads), curvature=flow.curvature)


@register
class SkipNonFinite(Container):
    """Refuses a step whose input has a NaN or an infinity, on any rank.

    No parameter moves and no later node advances. `opt.stops` says so, as does a warning at the
    first such step, the tenth, the hundredth and on. The test makes the host wait for an
    accelerator once a step.
    """

    patience: Annotated[int | None, SearchRange(3, 100, log=True)] = Field(
        10, ge=1, description="After so many skips in a row, `step` raises. Null never does."
    )
    exempt = {"patience": "It acts only on gradients that are not finite."}
    traits = Trait.GUARDS
    example = {"lr": 0.01, "chain": ["SkipNonFinite", "Adam"]}

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        if state.finite(flow.updates):
            return flow
        state.report(Stop.NON_FINITE_GRADIENT)
        return flow.stopped()
