"""What passes from one node of a chain to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from optzero.core.curvature import Curvature
from optzero.core.objective import Objective
from optzero.core.space import Tensors


class Flow(NamedTuple):
    """What a container passes to a child chain, and gets back. Nobody writes to its tensors.

    Attributes:
        objective: The function being minimised.
        rewritten: The updates, or None while they are still the gradient. Read `updates`.
        curvature: A model of the Hessian, if a node has offered one.

    Examples:
        >>> class Halves(Container):
        ...     def run(self, flow, state):
        ...         if not state.finite(flow.updates):
        ...             return flow.stopped()
        ...         first, second = flow.updates
        ...         return flow.merged(
        ...             flow.with_updates([first / 2, None]), flow.with_updates([None, second])
        ...         )
        >>> x, y = (torch.zeros(1, requires_grad=True) for _ in range(2))
        >>> _ = optzero.Modular([x, y], Halves(), lr=1).step(lambda: (x + y).sum())
        >>> x.item(), y.item()
        (-0.5, -1.0)
    """

    objective: Objective
    rewritten: Tensors | None = None  # None while the update is still the objective's gradient.
    curvature: Curvature | None = None

    @property
    def updates(self) -> Tensors:
        """The update so far of each parameter, or None for one that takes no part."""
        return self.objective.grads if self.rewritten is None else self.rewritten

    @property
    def active(self) -> Sequence[bool]:
        """Which parameters take part in this step. Asking computes no gradient."""
        if self.rewritten is None:
            return self.objective.active
        return [update is not None for update in self.rewritten]

    def with_updates(self, updates: Tensors | None) -> "Flow":
        """A new flow with these `updates`. With None, the update is the gradient again."""
        return Flow(self.objective, updates, self.curvature)

    def stopped(self) -> "Flow":
        """A flow on which no later node advances, and no parameter moves."""
        return self.with_updates([None] * len(self.objective.space.members))

    def merged(self, *branches: "Flow") -> "Flow":
        """One flow from the results of `branches` that each took other parameters."""
        columns = zip(*(branch.updates for branch in branches), strict=True)
        return self.with_updates([next((u for u in us if u is not None), None) for us in columns])
