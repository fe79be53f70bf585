"""Methods that work in the eigenbasis of Shampoo's two statistics: SOAP and KL-Shampoo."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Beta,
    Epsilon,
    PerTensor,
    PerTensorState,
    Positive,
    Slot,
    Trait,
    linalg,
    register,
    zeros,
)
from optzero.nodes.preconditioners.bases import KeepsBases, into, out_of, sides
from optzero.nodes.preconditioners.kl_factors import Damping, KLFactors, eigenvalue_slots


class _InEigenbasis(KeepsBases, PerTensor):
    """Keeps a statistic and its eigenbasis for each side, and a momentum in that basis."""

    beta1: Beta = Field(0.95, description="Decay of the momentum.")
    beta2: Beta = Field(0.95, description="Decay of the mean squares in the eigenbasis.")
    shampoo_beta: Beta | None = Field(None, description="Decay of the statistics, if not `beta2`.")
    eps: Epsilon = Field(1e-8, description="Added to the root.")
    words = {"betas": ("beta1", "beta2"), "eps": "eps"}
    stacks = True
    traits = Trait.IGNORES_SCALE | Trait.MATRICES

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {"mean": zeros, **self._basis_slots(shape)}

    def _statistics_beta(self) -> float:
        return self.beta2 if self.shampoo_beta is None else self.shampoo_beta


@register
class SOAP(_InEigenbasis):
    """SOAP: Adam in the eigenbasis of Shampoo's statistics.

    It runs Adam on `Q_Lᵀ U Q_R`, the `Q` being eigenbases of the averages of `U Uᵀ` and `Uᵀ U`.
    Vyas et al., 2024. `U` is the update as a matrix: its first axis by all the others. The bases
    are refreshed by one step of orthogonal iteration. As in the authors' code, the first step only
    finds the bases and gives zero, and `eps` is added before the bias correction.

    - Vyas et al., 2024: <https://arxiv.org/abs/2409.11321>
    """

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {**super().declare(shape), "mean_square": zeros}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        matrices, mean, square = map(linalg.as_matrices, (update, state.mean, state.mean_square))
        bases, count = sides("basis", state), state.step - 1
        if count:
            rotated = into(bases, matrices)
            mean.lerp_(rotated, 1 - self.beta1)
            square.mul_(self.beta2).addcmul_(rotated, rotated, value=1 - self.beta2)
            correction = (1 - self.beta2**count) ** 0.5 / (1 - self.beta1**count)
            result = out_of(bases, _ratio(mean, square.sqrt(), self.eps).mul_(correction))
        else:
            result = torch.zeros_like(matrices)
        self._accumulate(matrices, self._statistics_beta(), state)
        self._refresh(state, rotated=[mean], reordered=[square])
        return result.reshape(update.shape)


@register
class KLShampoo(_InEigenbasis):
    """KL-Shampoo: Shampoo whose two factors are fitted to each other.

    It gives `L^(-1/2) M R^(-1/2)`, `M` the momentum, `L` the average of `U R⁻¹ Uᵀ / columns`, `R`
    alike. Lin et al., 2025: the Kronecker product nearest to the second moment in KL divergence, so
    it needs no grafting. Each factor is an eigenbasis, refreshed as in SOAP, and eigenvalues, which
    are averaged at every step. A side that is not rotated has a diagonal factor. The first step
    only finds the bases, and gives zero. An input of zeros leaves the eigenvalues as they are.

    - Lin et al., 2025: <https://arxiv.org/abs/2509.03378>
    """

    beta1: Beta = Field(0.9, description="Decay of the momentum.")
    eps: Epsilon = Field(1e-12, description="Floor on the eigenvalues.")
    damping: Damping = Field(
        1e-4, ge=0, le=1, description="Floor on a factor's eigenvalues, as a share of their mean."
    )
    init_factor: Positive | None = Field(
        0.1, description="Where the eigenvalues start. If null, at the first input's scale."
    )

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        return {**super().declare(shape), **eigenvalue_slots(shape, self.init_factor or 1.0)}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        matrices, mean = linalg.as_matrices(update), linalg.as_matrices(state.mean)
        factors = KLFactors(state, self.beta2, self.damping, self.eps)
        rotated = factors.learn(matrices, self._statistics_beta(), self.init_factor is None)
        if rotated is None:
            result = torch.zeros_like(matrices)
        else:
            mean.lerp_(rotated, 1 - self.beta1)
            left, right = factors.inverse_roots()
            result = out_of(sides("basis", state), (mean * left).mul_(right))
        self._refresh(state, rotated=[mean], reordered=factors.values)
        return result.reshape(update.shape)


def _ratio(mean: Tensor, root: Tensor, eps: float) -> Tensor:
    """`mean / (root + eps)`, written over `root`."""
    return torch.div(mean, root.add_(max(eps, torch.finfo(root.dtype).tiny)), out=root)
