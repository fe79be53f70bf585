"""Autograd's graph at one point, for the nodes that differentiate further."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from optzero.core.space import Space, Tensors


class NoGraph(RuntimeError):
    """The closure cannot be differentiated as often as was asked.

    Examples:
        >>> class Noisy(DerivedObjective):
        ...     @property
        ...     def traced(self):
        ...         raise NoGraph("its gradient has noise added")
    """


@dataclass(frozen=True)
class Trace:
    """Differentiates what depends on the parameters, and answers in its objective's space."""

    leaves: Sequence[Tensor | None]
    space: Space
    to_space: Callable[[Tensor], Tensor] | None = None
    around: Callable[[], AbstractContextManager[None]] = nullcontext  # Each backward pass.
    batches: bool = True  # Whether many passes may run as one.

    def mapped(self, down: Callable[[Tensor], Tensor]) -> "Trace":
        first = self.to_space
        return replace(self, to_space=(lambda vector: down(first(vector))) if first else down)

    def attached(self, point: Tensor) -> Tensor:
        """The objective's `point`, as a vector that autograd can follow to the parameters."""
        with torch.enable_grad():
            vector = self.space.flatten(self.leaves)
            vector = self.to_space(vector) if self.to_space else vector
            return point + (vector - vector.detach())

    def pull(self, output: Tensor, weights: Tensor, create_graph: bool = False) -> Tensor:
        """The gradient of `sum(weights * output)`."""
        with torch.set_grad_enabled(create_graph):
            vector = self.space.flatten(self._grads(output, weights, create_graph))
            return self.to_space(vector) if self.to_space else vector

    def jacobian(
        self, output: Tensor, vectorize: bool = True, create_graph: bool = False
    ) -> Tensor:
        """The derivatives of a vector, one row per entry."""
        basis = torch.eye(len(output), dtype=output.dtype, device=output.device)
        with torch.set_grad_enabled(create_graph):
            if vectorize and self.batches:
                try:
                    grads = self._grads(output, basis, create_graph, batched=True)
                except RuntimeError:
                    pass  # Some operation has no batched derivative: go row by row.
                else:
                    rows = self.space.flatten(grads, rows=len(basis))
                    return torch.stack([*map(self.to_space, rows)]) if self.to_space else rows
            return torch.stack([self.pull(output, row, create_graph) for row in basis])

    def _grads(
        self, output: Tensor, weights: Tensor, create_graph: bool, batched: bool = False
    ) -> Tensors:
        leaves = [leaf for leaf in self.leaves if leaf is not None]
        if not (output.requires_grad and leaves):
            return [None] * len(self.leaves)
        with self.around():
            grads = torch.autograd.grad(
                output,
                leaves,
                weights.to(output),
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
                is_grads_batched=batched,
            )
        found = iter(grads)
        return [None if leaf is None else next(found) for leaf in self.leaves]


@dataclass(frozen=True)
class Traced:
    """The `loss` and the `gradient`, still attached to the graph, which `trace` differentiates.

    Examples:
        >>> class HessianTimesUpdate(WholeVector):
        ...     traits = Trait.HESSIAN
        ...
        ...     def apply(self, update, state):
        ...         traced = state.objective.traced
        ...         return traced.trace.pull(traced.gradient, update)
        >>> x = torch.ones(1, requires_grad=True)
        >>> _ = optzero.Modular([x], HessianTimesUpdate(), lr=1).step(lambda: x.square().sum())
        >>> x.item()
        -3.0
    """

    loss: Tensor
    gradient: Tensor
    trace: Trace


@dataclass(frozen=True)
class Residual:
    """The vector `r` of a loss `sum(r**2)`, `attached` to the graph that `trace` differentiates.

    Examples:
        >>> class Look(WholeVector):
        ...     traits = Trait.RESIDUALS | Trait.HESSIAN
        ...
        ...     def apply(self, update, state):
        ...         residual = state.objective.residual
        ...         print(residual.jacobian().tolist(), residual.gram()(torch.ones(1)).tolist())
        ...         return update
        >>> x = torch.ones(1, requires_grad=True)
        >>> _ = optzero.Modular([x], Look(), lr=1).step(lambda: x * torch.tensor([3.0, 4.0]))
        [[3.0], [4.0]] [25.0]
    """

    attached: Tensor
    trace: Trace

    @property
    def values(self) -> Tensor:
        """`r`, without its graph."""
        return self.attached.detach()

    def jacobian(self) -> Tensor:
        """The matrix `J`: by a pass per variable where that is cheaper and sound, else per row."""
        if len(self.attached) > 4 * self.trace.space.size:
            with suppress(RuntimeError):
                transposed, weights, forward = self._transposed()
                matrix = forward.jacobian(transposed).T.to(transposed)
                if _reproduces(transposed, weights, matrix):
                    return matrix
        return self.trace.jacobian(self.attached)

    def gram(self) -> Callable[[Tensor], Tensor] | None:
        """The map from `v` to `JᵀJ v`, with no matrix formed. None without double backward."""
        with suppress(RuntimeError):
            transposed, weights, forward = self._transposed()
            probe = transposed.detach().sign()
            if _reproduces(transposed @ probe, weights, forward.pull(transposed, probe)):
                return lambda v: self.trace.pull(self.attached, forward.pull(transposed, v))
        return None

    def _transposed(self) -> tuple[Tensor, Tensor, Trace]:
        """`Jᵀ w`, `w` and its trace. The first is linear in `w`, so its derivative is `Jᵀ`."""
        values = self.values
        weights = torch.arange(len(values), device=values.device).to(values).cos().requires_grad_()
        transposed = self.trace.pull(self.attached, weights, create_graph=True)
        return transposed, weights, Trace([weights], Space([weights]))


def _reproduces(expected: Tensor, weights: Tensor, columns: Tensor) -> bool:
    """A hand-written backward pass may have no derivative, and its terms then go missing unsaid."""
    allowed = torch.finfo(columns.dtype).eps ** 0.5 * (weights.abs() @ columns.abs())
    return bool(((weights @ columns - expected).abs() <= allowed).all())
