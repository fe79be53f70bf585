"""Estimates of what the Hessian does, for use as operands."""

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Distribution,
    Pointwise,
    PointwiseState,
    Trait,
    UsesHessian,
    WholeVector,
    WholeVectorState,
    number,
    register,
    zeros,
)


@register
class RandomHvp(UsesHessian, WholeVector):
    """Averages products of the Hessian `H` with random vectors.

    It gives the mean of `H z` over random `z`, or of `z * H z`, held between refreshes. With
    entries of variance 1 the latter estimates the Hessian's diagonal (Hutchinson, 1989; Bekas,
    Kokiopoulou and Saad, 2007).

    - Hutchinson, 1989: <https://doi.org/10.1080/03610918908812806>
    - Bekas, Kokiopoulou and Saad, 2007: <https://doi.org/10.1016/j.apnum.2007.01.003>
    """

    n_samples: Count = Field(1, description="Products in each estimate.")
    distribution: Distribution = Field("normal", description="What `z` is drawn from.")
    update_freq: Count = Field(1, description="Steps from one estimate to the next.")
    zHz: bool = Field(False, description="Multiplies each product by its `z`.")
    traits = Trait.HESSIAN | Trait.RANDOM
    slots = {"estimate": zeros, "hessian_products": number(0)}
    example = {
        "lr": 0.01,
        "chain": [{"Graft": {"direction": "Identity", "magnitude": "RandomHvp"}}],
    }

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        if (state.step - 1) % self.update_freq == 0:
            hessian, total = self.hessian(state.objective), torch.zeros_like(update)
            for _ in range(self.n_samples):
                probe = state.sample(self.distribution, update)
                total += probe * (hessian @ probe) if self.zHz else hessian @ probe
            state.estimate = total / self.n_samples
            state.hessian_products += self.n_samples
        return state.estimate.clone()


@register
class HpuEstimate(Pointwise):
    """Estimates a Hessian-vector product from the last two steps.

    It gives `y / max(‖s‖, 1e-8)`, with `y` the change in `u` and `s` that in `p`; 0 at first. By
    the secant equation this is the Hessian's product with the direction of the last step.
    """

    slots = {"last_update": zeros, "last_param": zeros.positional}
    example = {
        "lr": 0.01,
        "chain": [{"WeightedSum": {"inputs": ["Identity", "HpuEstimate"], "weights": [1, 0.01]}}],
    }

    def coefficients(self, state: PointwiseState) -> dict[str, float]:
        return {"started": float(state.step > 1)}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        length = state.norm((state.param - state.last_param) * state.started)
        estimate = (update - state.last_update) * state.started / length.clamp(min=1e-8)
        state.last_update, state.last_param = update, state.param
        return estimate
