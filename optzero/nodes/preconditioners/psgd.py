"""PSGD with a Kronecker-factored preconditioner."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Epsilon,
    Inner,
    PerTensor,
    PerTensorState,
    SearchRange,
    Slot,
    Trait,
    full,
    identity,
    linalg,
    register,
)
from optzero.nodes.preconditioners.bases import rms
from optzero.nodes.preconditioners.refresh import FAILURES, adopt, is_due
from optzero.nodes.preconditioners.whitening import fitted, multiplied, sandwiched, solved, squared


@register
class PSGDKron(PerTensor):
    """PSGD with a Kronecker-factored whitening preconditioner.

    It gives `P_L U P_R`, with each `P = Qᵀ Q` fitted so that the result's entries are white. Li,
    2018; Pooladzandi and Li, 2024. With random `V`, `A = Q_L U Q_Rᵀ` and `B = Q_L⁻ᵀ V Q_R⁻¹`, a fit
    takes `precond_lr * triu(A Aᵀ - B Bᵀ) Q_L / ‖A Aᵀ + B Bᵀ‖` from `Q_L`, and the like from `Q_R`.
    `U` is the update as a matrix: its first axis by all the others. The factors start as the
    multiple of the identity that gives the first input a mean square of 1. Vectors, and sides over
    `max_dim`, have diagonal factors.

    - Li, 2018: <https://arxiv.org/abs/1512.04202>
    - Pooladzandi and Li, 2024: <https://arxiv.org/abs/2402.04553>
    """

    precond_lr: Annotated[float, SearchRange(0.01, 0.5, log=True)] = Field(
        0.1, gt=0, lt=1, description="Size of a fit's step."
    )
    update_freq: Count = Field(10, description="Steps from one fit to the next, after the warm-up.")
    warmup_steps: Annotated[int, SearchRange(0, 500)] = Field(
        100, ge=0, description="The factors are fitted at each of this many first steps."
    )
    max_dim: int = Field(8192, ge=1, description="A longer side has a diagonal factor.")
    max_rms: Annotated[float, Field(gt=0), SearchRange(0.5, 4, log=True)] | None = Field(
        1.1, description="Bound on the root mean square of each tensor's result."
    )
    damping: Epsilon = Field(
        1e-9, gt=0, description="This times `V` is added to `U` in a fit, which bounds the factors."
    )
    inner: Inner = Field((), description="Its output is preconditioned, in place of the input.")
    stacks = True
    traits = Trait.RANDOM | Trait.IGNORES_SCALE | Trait.MATRICES

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        slots = dict(FAILURES)
        for side, size in enumerate(linalg.matrix_shape(shape)):
            start = (
                identity(size) if len(shape) > 1 and size <= self.max_dim else full(1, (size, 1))
            )
            slots |= {f"factor{side}": start, f"preconditioner{side}": start}
        return slots

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        if state.step <= self.warmup_steps or is_due(state.step, self.update_freq):
            self._fit(linalg.as_matrices(update), state)
        result = sandwiched(
            state.preconditioner0, linalg.as_matrices(state.inner), state.preconditioner1
        )
        if self.max_rms is not None:
            result.div_((rms(result) / self.max_rms).clamp_(min=1))
        return result.reshape(update.shape)

    def _fit(self, matrices: Tensor, state: PerTensorState) -> None:
        left, right, size = state.factor0, state.factor1, rms(matrices)
        if state.step == 1:
            scale = size.where(size > self.damping, 1).pow_(-0.25)
            left, right = left * scale, right * scale
        noise = state.sample("normal", matrices)
        # Directions that rounding cannot tell from zero must not be amplified without bound.
        damping = size * torch.finfo(size.dtype).eps ** 0.5 + self.damping
        signal = multiplied(matrices.addcmul(noise, damping), left, right)
        probe = state.share(solved, noise, left, right)
        fit = partial(fitted, rate=self.precond_lr)
        left = state.share(fit, left, signal, probe)
        right = state.share(fit, right, signal.mT, probe.mT)
        # Only the product is determined, so keep the two from drifting apart in size.
        peaks = [factor.abs().amax((1, 2), keepdim=True) for factor in (left, right)]
        balance = (peaks[1] / peaks[0]).sqrt_()
        adopt(self, state, [state.factor0, state.factor1], [left * balance, right / balance])
        state.preconditioner0, state.preconditioner1 = (
            squared(state.factor0),
            squared(state.factor1),
        )
