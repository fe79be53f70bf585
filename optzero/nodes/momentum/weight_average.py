"""An average of the weights, for evaluation."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from optzero.authoring import Proximal, ProximalState, SearchRange, Share, Trait, register, zeros


@register
class WeightEMA(Proximal):
    """Keeps a moving average of the weights, and leaves training as it is.

    `opt.eval()` puts `blend * average + (1 - blend) * p` in the model, and `opt.train()` undoes
    that. The average is that of `torch.optim.swa_utils`, updated after each step: it starts as a
    copy of the weights. It costs two buffers. After another node that `opt.eval()` acts on, it
    averages the weights of training, and the two nodes' shifts add up.
    """

    beta: Annotated[float, SearchRange(0.9, 0.9999)] = Field(
        0.999, ge=0, lt=1, description="Decay of the average."
    )
    start_step: Annotated[int, SearchRange(0, 10_000)] = Field(
        0, ge=0, description="How many steps pass before the average begins."
    )
    blend: Share = Field(1, description="Share of the average in the weights that are evaluated.")
    shorthand = "beta"
    elementwise = True
    traits = Trait.MODES | Trait.OBSERVES
    # `lead` is the weights less the average. Kept alone, it would add up 16-bit rounding errors.
    slots = {"mean": zeros.positional, "lead": zeros.positional}
    example = {"lr": 0.01, "chain": ["Adam", {"WeightEMA": 0.9}]}
    exempt = dict.fromkeys(("beta", "start_step", "blend"), "It shows only in `opt.eval()`.")

    def coefficients(self, state: ProximalState) -> dict[str, float]:
        return {"rate": 1.0 if state.step <= self.start_step + 1 else 1 - self.beta}

    def apply(self, param: Tensor, state: ProximalState) -> Tensor:
        state.lead = param - state.mean.lerp_(param, state.rate)
        return param

    def to_evaluation(self, state: ProximalState) -> Tensor:
        return state.lead * self.blend
