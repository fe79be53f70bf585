"""What passes from one node of a chain to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from optzero.core.curvature import Curvature
from optzero.core.objective import Objective
from optzero.core.space import Tensors


class Flow(NamedTuple):
    """Nobody writes to these tensors: a node that changes the update gives a new flow."""

    objective: Objective
    rewritten: Tensors | None = None  # None while the update is still the objective's gradient.
    curvature: Curvature | None = None

    @property
    def updates(self) -> Tensors:
        return self.objective.grads if self.rewritten is None else self.rewritten

    @property
    def active(self) -> Sequence[bool]:
        """Which parameters take part in this step. Asking computes no gradient."""
        if self.rewritten is None:
            return self.objective.active
        return [update is not None for update in self.rewritten]

    def with_updates(self, updates: Tensors | None) -> "Flow":
        """With None, the update is the gradient again."""
        return Flow(self.objective, updates, self.curvature)

    def stopped(self) -> "Flow":
        """A flow on which no later node advances, and no parameter moves."""
        return self.with_updates([None] * len(self.objective.space.members))

    def merged(self, *branches: "Flow") -> "Flow":
        """Joins the results of branches that each took other parameters."""
        columns = zip(*(branch.updates for branch in branches), strict=True)
        return self.with_updates([next((u for u in us if u is not None), None) for us in columns])
