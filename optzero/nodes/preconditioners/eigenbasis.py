"""Eigenbasis: any chain, run where SOAP runs Adam."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field
from torch import Tensor

from optzero.authoring import Beta, Projection, ProjectionState, Slot, Trait, linalg, register
from optzero.nodes.preconditioners.bases import KeepsBases, into, out_of, sides
from optzero.nodes.preconditioners.kl_factors import Damping, KLFactors, eigenvalue_slots
from optzero.nodes.preconditioners.refresh import is_due


@register
class Eigenbasis(KeepsBases, Projection):
    """Runs any chain in the eigenbasis of Shampoo's statistics, as SOAP runs Adam.

    It runs `modules` on `Q_Lᵀ U Q_R`, the `Q` being eigenbases of the row and column statistics.
    Around Adam it is SOAP (Vyas et al., 2024), and with `statistics: kl` KL-SOAP (Lin et al.,
    2025). `U` is the update as a matrix: its first axis by all the others. The first step only
    finds the bases: the chain rests, and the result is zero. When the bases turn, the chain's
    momenta are rotated and its mean squares reordered. A node whose state is neither is refused.

    - Vyas et al., 2024: <https://arxiv.org/abs/2409.11321>
    - Lin et al., 2025: <https://arxiv.org/abs/2509.03378>
    """

    statistics: Literal["shampoo", "kl"] = Field(
        "shampoo", description="Averages of `U Uᵀ` and `Uᵀ U`, or the factors of `KLShampoo`."
    )
    source: Literal["update", "grad"] = Field(
        "update", description="Whether the statistics are of the update, or of the gradient."
    )
    shampoo_beta: Beta = Field(0.95, description="Decay of the statistics.")
    damping: Damping = Field(
        1e-4, ge=0, le=1, description="For `kl`: floor on eigenvalues, as a share of their mean."
    )
    squares: Literal["reorder", "mix"] = Field(
        "reorder",
        description="When the bases turn, a mean square follows its basis vectors, or becomes the "
        "average of the old ones, weighted by the squared cosines between old and new vectors.",
    )
    joint = False
    traits = Trait.MATRICES
    example = {
        "lr": 0.01,
        "chain": ["EMA", {"Eigenbasis": {"modules": ["Adam"], "precond_freq": 2}}],
    }

    def has(self, trait: Trait) -> bool:
        return self.source == "grad" if trait is Trait.READS_GRADIENT else super().has(trait)

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        slots = {} if 0 in shape else self._basis_slots(shape)
        return slots | eigenvalue_slots(shape, 1.0) if slots and self.statistics == "kl" else slots

    def shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return shapes if len(shapes[0]) < 2 else [linalg.matrix_shape(shapes[0])]

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        rotated = into(sides("basis", state), _as_stack(tensors[0]))
        return [rotated.reshape(self.shapes(state.shapes)[0])]

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        return [out_of(sides("basis", state), _as_stack(tensors[0])).reshape(state.shapes[0])]

    def has_basis(self, state: ProjectionState) -> bool:
        """Whether there are bases for the chain to run in."""
        return state.step > 1

    def turn_basis(self, state: ProjectionState) -> None:
        """Adds this step to the statistics, and renews the bases if that is due."""
        if not sides("basis", state):
            return
        matrices = _as_stack((state.grads if self.source == "grad" else state.updates)[0])
        eigenvalues: tuple[Tensor, ...] = ()
        if self.statistics == "kl":
            factors = KLFactors(state, self.shampoo_beta, self.damping, eps=0)
            factors.learn(matrices, self.shampoo_beta, start_at_scale=True)
            eigenvalues = factors.values
        else:
            self._accumulate(matrices, self.shampoo_beta, state)
        if is_due(state.step, self.precond_freq):
            momenta = list(map(_slot_as_stack, state.rotated))
            squares = list(map(_slot_as_stack, state.reordered))
            if self.squares == "mix":
                self._refresh(state, momenta, eigenvalues, mixed=squares)
            else:
                self._refresh(state, momenta, [*eigenvalues, *squares])


def _as_stack(tensor: Tensor) -> Tensor:
    return linalg.as_matrices(tensor[None])


def _slot_as_stack(slot: Tensor) -> Tensor:
    """A view of a slot whose last axes are those of the rotated matrix, or of length 1."""
    return slot.view(1, -1, slot.shape[-1])
