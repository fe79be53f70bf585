"""The learning rate, and factors on it."""

from pydantic import Field
from torch import Tensor

from optzero.core.kinds import Pointwise
from optzero.core.node import Trait
from optzero.core.registry import register
from optzero.core.state import State


@register
class LR(Pointwise):
    """Multiplies by the group's `lr`. A route that applies `lr` nowhere else ends with this."""

    lr: float | None = Field(None, ge=0, description="Another way to write the top-level `lr`.")
    shorthand = "lr"
    traits = Trait.USES_LR

    def apply(self, update: Tensor, state: State) -> Tensor:
        return update * state.lr
