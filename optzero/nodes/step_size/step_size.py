"""The learning rate, and factors on it."""

from typing import Annotated, Literal

from pydantic import Field, model_validator
from torch import Tensor

from optzero.authoring import (
    NonNegative,
    Pointwise,
    PointwiseState,
    SearchRange,
    Share,
    Trait,
    curve,
    register,
)


@register
class LR(Pointwise):
    """Multiplies by the group's `lr`. A route that applies `lr` nowhere else ends with this."""

    lr: float | None = Field(
        default=None, ge=0, description="Another way to write the top-level `lr`."
    )
    shorthand = "lr"
    traits = Trait.USES_LR | Trait.HOLDS_LR

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update * state.lr


class _Factor(Pointwise):
    """Multiplies by a number that follows from the parameter's count of steps."""

    traits = Trait.SCALES

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"factor": self._factor(state.step)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update * state.factor


@register
class StepSize(Pointwise):
    """Multiplies by a constant, besides `lr`: a factor for one branch or operand."""

    step_size: NonNegative = Field(description="The factor.")
    shorthand = "step_size"
    traits = Trait.SCALES
    example = {"lr": 0.01, "chain": ["Adam", {"StepSize": 0.5}]}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        return update * self.step_size


@register
class Warmup(_Factor):
    """Multiplies by `min(1, t / steps)`. Put it after `WeightDecay` to warm the decay up too."""

    steps: Annotated[int, SearchRange(10, 1000, log=True)] = Field(
        ge=1, description="The first step that is taken in full."
    )
    shorthand = "steps"
    example = {"lr": 0.01, "chain": ["Adam", {"Warmup": 5}]}

    def _factor(self, step: int) -> float:
        return curve(step, warmup=self.steps)


@register
class Schedule(_Factor):
    """Multiplies by a factor that rises as in `Warmup`, then falls from 1 to `final`.

    `cosine` (Loshchilov and Hutter, 2017) and `linear` fall from the end of the warmup. `wsd`
    (warmup-stable-decay: Hu et al., 2024) holds, then falls linearly. As under torch's schedulers,
    the fall is complete after `total_steps` steps, and every later step gets `final`.

    - Loshchilov and Hutter, 2017: <https://arxiv.org/abs/1608.03983>
    - Hu et al., 2024: <https://arxiv.org/abs/2404.06395>
    """

    total_steps: int = Field(ge=1, description="Length of the run, with the warmup.")
    kind: Literal["cosine", "linear", "wsd"] = Field("cosine", description="Shape of the fall.")
    warmup_steps: Annotated[int, SearchRange(0, 1000)] = Field(
        0, ge=0, description="Steps over which the factor rises."
    )
    decay_share: Annotated[float | None, SearchRange(0.05, 0.5)] = Field(
        None,
        gt=0,
        le=1,
        description="For `wsd`: the share of the steps after the warmup that fall. Null is 0.2.",
    )
    final: Share = Field(0, description="The factor at the end.")
    shorthand = "total_steps"
    example = {"lr": 0.01, "chain": ["Adam", {"Schedule": {"total_steps": 100, "warmup_steps": 2}}]}

    @model_validator(mode="after")
    def _check_phases(self) -> "Schedule":
        if self.warmup_steps >= self.total_steps:
            raise ValueError(
                f"warmup_steps ({self.warmup_steps}) leaves none of total_steps "
                f"({self.total_steps}) for the fall. Lower the one or raise the other."
            )
        if self.decay_share is not None and self.kind != "wsd":
            raise ValueError(
                f"decay_share does nothing to a {self.kind} schedule. "
                "Set kind: wsd, or decay_share: null."
            )
        return self

    def _factor(self, step: int) -> float:
        falling = (self.decay_share or 0.2) if self.kind == "wsd" else 1
        return curve(
            step,
            warmup=self.warmup_steps,
            decay="cosine" if self.kind == "cosine" else "linear",
            hold_until=self.total_steps - falling * (self.total_steps - self.warmup_steps),
            total=self.total_steps,
            end=self.final,
        )
