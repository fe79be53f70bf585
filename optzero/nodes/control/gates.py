"""Nodes that decide whether the rest of the chain runs at this step."""

import math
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
    number,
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


@register
class SkipSpikes(SkipNonFinite):
    """Refuses a step whose input's norm is far above those of the last steps, or is not finite.

    It keeps a moving mean and variance of the norm's logarithm, and skips a step that is more than
    `sigmas` deviations and `min_ratio` times above that mean, much as OLMo-core's `SkipStepAdamW`
    does. No parameter moves and no later node advances. The first `window / 2` steps all pass.

    A skipped step counts in both averages as if it were two thirds of the way to the limit. So one
    spike does not hide the next, and a level that lasts is accepted after some ten steps. As with
    `SkipNonFinite`, skips are announced, and the host waits for an accelerator once a step.

    - OLMo-core: <https://github.com/allenai/OLMo-core>
    """

    sigmas: Annotated[float, SearchRange(3, 10)] = Field(
        6, gt=0, description="How many standard deviations above the mean a spike is."
    )
    min_ratio: Annotated[float, SearchRange(1.5, 10, log=True)] = Field(
        2, gt=1, description="No norm is a spike unless it is this many times the usual one."
    )
    window: Annotated[int, SearchRange(16, 256, log=True)] = Field(
        32, ge=2, description="About how many steps the averages span."
    )
    shorthand = "sigmas"
    slots = {"mean": number(0.0), "variance": number(0.0), "seen": number(0)}
    exempt = {
        **SkipNonFinite.exempt,
        **dict.fromkeys(("sigmas", "min_ratio", "window"), "It acts only on spikes."),
    }
    example = {"lr": 0.01, "chain": ["SkipSpikes", "Adam"]}

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        norm = state.total_norm(flow.updates)
        if not math.isfinite(norm):
            state.report(Stop.NON_FINITE_GRADIENT)
            return flow.stopped()
        if norm == 0:  # It has no logarithm, and says nothing of the usual size.
            return flow
        excess = math.log(norm) - state.mean
        limit = max(self.sigmas * math.sqrt(state.variance), math.log(self.min_ratio))
        if state.seen < self.window / 2 or excess <= limit:
            self._observe(excess, state)
            return flow
        state.report(
            Stop.SPIKE, f"its norm was {norm:.3g}, and {math.exp(state.mean):.3g} is usual"
        )
        self._observe(limit * 2 / 3, state)
        return flow.stopped()

    def _observe(self, excess: float, state: ContainerState) -> None:
        state.seen += 1
        weight = 1 / min(state.seen, self.window)
        state.mean += weight * excess
        state.variance = (1 - weight) * (state.variance + weight * excess**2)
