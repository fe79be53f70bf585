"""What the matrix methods share: when a factorisation is redone, and what if it fails."""

from collections.abc import Sequence

import torch
from torch import Tensor

from optzero.authoring import Node, State, full, label, linalg

FAILURES = {"failures": full(0, (), torch.int32)}
"""The slot in which `succeeded` counts each tensor's failed factorisations in a row."""
_PATIENCE = 3
_SLACK = 2


def is_due(step: int, every: int) -> bool:
    """True at steps 1, `1 + every`, and so on."""
    return (step - 1) % every == 0


def restrained(result: Tensor, growths: Sequence[Tensor], root: float) -> Tensor:
    """Shortens each result of stale roots to about twice what fresh ones would give, at most.

    A stale root takes a direction that is new since it was computed for a rare one, and amplifies
    it without limit. `growths` has the `linalg.growth` of each statistic along the result.
    """
    factor = _SLACK * torch.stack(list(growths)).pow(-1 / root).prod(0)
    # A result of zeros has no direction, and so a growth of NaN.
    return result * factor.where(factor < 1, 1).view(-1, *[1] * (result.ndim - 1))


def succeeded(node: Node, state: State, results: Sequence[Tensor]) -> Tensor:
    """For each tensor of a stack, whether its factorisations all gave finite results.

    Shaped to choose among matrices with `where`. Raises at a tensor's third failure in a row.
    """
    good = torch.stack([linalg.finite(result) for result in results]).all(0)
    state.failures.add_(1).mul_(~good.view_as(state.failures))
    if state.failures.max() >= _PATIENCE:
        sizes = " and ".join(str(tuple(result.shape[1:])) for result in results)
        raise FloatingPointError(
            f"{label(node)} failed {_PATIENCE} times in a row to compute factors of shape {sizes}, "
            "in float64 too. Most likely a gradient held NaN or infinity, or its square "
            "overflowed. Go back to a checkpoint, and lower lr or put SkipNonFinite or ClipNorm "
            "first in the chain."
        )
    return good[:, None, None]


def adopt(node: Node, state: State, slots: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Stores new factorisations. A tensor for which one failed keeps its old ones."""
    good = succeeded(node, state, results)
    for slot, result in zip(slots, results, strict=True):
        torch.where(good, result, slot, out=slot)
