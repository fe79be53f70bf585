"""Nodes that average the points that a chain visits.

Each keeps its second point as an offset from the parameters. So it never reads them, and works
inside a projection.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Branch,
    Container,
    ContainerState,
    Flow,
    Inner,
    Node,
    Pointwise,
    PointwiseState,
    SearchRange,
    Trait,
    number,
    register,
    zeros,
)


@register
class ScheduleFree(Pointwise):
    """Replaces momentum and a decaying `lr` by an average of the points that `inner` visits.

    `z` moves by `lr` times the output of `inner`, and `x` is the average of `z` with weights
    `t^r * (largest lr so far)^weight_lr_power`. The parameters are `(1 - momentum) z + momentum x`
    in training. Call `opt.eval()` to make them `x`, for evaluating or saving the model, and
    `opt.train()` to go on. Defazio et al., 2024. Equal to the `schedulefree` package.

    - Defazio et al., 2024: <https://arxiv.org/abs/2405.15682>
    """

    inner: Inner = Field((), description="The chain that gives the direction, weight decay too.")
    momentum: Annotated[float, SearchRange(0.8, 0.99)] = Field(
        0.9, gt=0, le=1, description="Share of the average in the point where gradients are taken."
    )
    warmup_steps: Annotated[int, SearchRange(0, 1000)] = Field(
        0, ge=0, description="Steps over which `lr` rises linearly."
    )
    r: Annotated[float, SearchRange(0, 2)] = Field(
        0.0, ge=0, description="Power of the step count in a point's weight."
    )
    weight_lr_power: Annotated[float, SearchRange(0, 2)] = Field(
        2.0, ge=0, description="Power of `lr` in a point's weight, which discounts the warmup."
    )
    shorthand = "inner"
    words = {"momentum": "momentum"}
    traits = Trait.USES_LR | Trait.MODES
    slots = {
        "z_offset": zeros.rotated.positional,
        "largest_lr": number(0.0),
        "total_weight": number(0.0),
    }
    example = {
        "lr": 0.01,
        "chain": ["ScheduleFree"],
        "nodes": {"ScheduleFree": {"inner": [{"Adam": {"beta1": 0.0}}], "warmup_steps": 3}},
    }

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        lr = state.lr * min(1, state.step / max(1, self.warmup_steps))
        state.largest_lr = max(state.largest_lr, lr)
        weight = state.step**self.r * state.largest_lr**self.weight_lr_power
        state.total_weight += weight
        share = weight / state.total_weight if state.total_weight else 0.0
        lag = self.momentum * (1 - share)  # The part of z's step that the parameters do not take.
        return {"share": share, "taken": lr * (1 - lag), "left": lr * lag}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        step = (state.inner * state.taken).sub_(state.z_offset, alpha=state.share)
        state.z_offset.mul_(1 - state.share).sub_(state.inner, alpha=state.left)
        return step

    def to_evaluation(self, state: PointwiseState) -> Tensor:
        return state.z_offset * (1 / self.momentum - 1)


@register
class Lookahead(Pointwise):
    """Takes `k` steps of the chain `modules`, then keeps only `alpha` of the way that they went.

    Zhang et al., 2019. With `outer`, that way is first the input of another chain, which runs once
    a round: Nesterov's momentum there is DiLoCo on one worker (Douillard et al., 2023).

    - Zhang et al., 2019: <https://arxiv.org/abs/1907.08610>
    """

    modules: Branch = Field((), description="The chain that takes the fast steps.")
    k: Annotated[int, SearchRange(2, 20)] = Field(5, ge=1, description="Steps in each round.")
    alpha: Annotated[float, SearchRange(0.2, 0.9)] = Field(
        0.5, gt=0, le=1, description="Share of a round's progress that is kept."
    )
    outer: Inner = Field((), description="The chain that turns a round's progress into its step.")
    shorthand = "modules"
    traits = Trait.ENCLOSES_LR
    slots = {"travelled": zeros.rotated.positional}
    example = {"lr": 0.01, "chain": ["Lookahead"], "nodes": {"Lookahead": {"modules": ["Adam"]}}}

    def runs_as(self) -> type[Node]:
        """A fused chain advances at every step, and `outer` must not."""
        return Container if self.outer else Pointwise

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        """The step when there is an `outer`."""
        fast: Flow = state.modules(flow)
        pairs = list(zip(fast.updates, state.travelled, strict=True))
        for step, travelled in pairs:
            if step is not None:
                travelled.add_(step)
        if state.step % self.k:
            return fast
        ways = [None if step is None else travelled.clone() for step, travelled in pairs]
        steps = []
        for (step, travelled), slow in zip(
            pairs, state.outer(flow.with_updates(ways)).updates, strict=True
        ):
            if step is not None:
                step = step - travelled + (0 if slow is None else self.alpha * slow)
                travelled.zero_()
            steps.append(step)
        return fast.with_updates(steps)

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        if self.outer:
            raise ValueError("Lookahead's `outer` runs once a round, so it cannot be fused.")
        ends = state.step % self.k == 0
        return {"retreat": (1 - self.alpha) * ends, "continues": float(not ends)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        step = state.modules.sub(state.travelled.add_(state.modules), alpha=state.retreat)
        state.travelled.mul_(state.continues)
        return step


@register
class EMANesterov(Pointwise):
    """Runs `modules` from a point ahead of the iterate: `x' = A(x + lookahead * m)`.

    `A` is one step of the chain, and `m` the moving average of the displacements `x' - x`. In
    training the parameters are the point ahead, so gradients are taken there. `opt.eval()` makes
    them `x`. A schedule of `lookahead` sets, at each step, the lead of the next.

    - EMA-Nesterov, 2026: <https://arxiv.org/abs/2605.25395>
    """

    modules: Branch = Field((), description="The chain that takes the steps.")
    beta: Annotated[float, SearchRange(0.9, 0.999)] = Field(
        0.99, ge=0, lt=1, description="Decay of the average displacement."
    )
    lookahead: Annotated[float, SearchRange(0, 1)] = Field(
        0.3, ge=0, description="How many average displacements ahead the gradient is taken."
    )
    shorthand = "modules"
    traits = Trait.ENCLOSES_LR | Trait.MODES
    slots = {"displacement": zeros.rotated, "lead": number(0.0)}
    example = {"lr": 0.01, "chain": [{"EMANesterov": ["Adam"]}]}

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        last_lead, state.lead = state.lead, self.lookahead
        return {"last_lead": last_lead}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        moved = (state.displacement * state.last_lead).sub_(state.modules)
        state.displacement.lerp_(moved, 1 - self.beta)
        return state.modules.sub(state.displacement, alpha=self.lookahead)

    def to_evaluation(self, state: PointwiseState) -> Tensor:
        return state.displacement * state.lead
