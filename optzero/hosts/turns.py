"""Steps under DeepSpeed's ZeRO, which calls `step` once for each flat piece of the model.

During each call it hides the other pieces from `param_groups`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optzero.core.errors import ConfigError
from optzero.engine.state.params import SHARED
from optzero.engine.state.store import Saved


class Turns:
    """Makes one optimizer step of the calls for all pieces: a round, until a piece comes again.

    During a call the optimizer has all pieces in its groups, so none loses its state, and only
    those that the host has shown have gradients. Each call of a round starts from the same counts,
    so schedules and nodes such as `Switch` advance once in a round.
    """

    def __init__(self) -> None:
        self._groups: dict[Tensor, dict[str, Any]] = {}  # Of each piece that has been seen.
        self._filled: set[Tensor] = set()  # Those that have had any entries.
        self._done: set[Tensor] = set()
        self._steps = 0
        self._shared: dict[str, Tensor] = {}

    def see(self, groups: Sequence[dict[str, Any]]) -> None:
        """Notes the pieces in these groups. A `Parameter` is the model's own, and no piece."""
        self._groups |= {
            piece: group
            for group in groups
            for piece in group["params"]
            if not isinstance(piece, nn.Parameter)
        }
        self._filled |= {piece for piece in self._groups if piece.numel()}

    def restart(self) -> None:
        """Makes the next call the start of a round, as after a load."""
        self._done.clear()

    @contextmanager
    def all_pieces(self, optimizer: torch.optim.Optimizer) -> Iterator[set[Tensor]]:
        """A block in which `param_groups` has every piece. Gives those that the host had there."""
        shown = optimizer.param_groups
        self.see(shown)
        due = {piece for group in shown for piece in group["params"]}
        known = {id(group): group for group in self._groups.values()}
        groups = shown if known.keys() <= set(map(id, shown)) else list(known.values())
        if any(not piece.numel() for piece in self._filled):
            raise ConfigError(
                "The host has moved pieces of the weights out of memory, as `offload_optimizer` "
                "to NVMe does, and their state would be lost. Offload to the CPU."
            )
        held = [group["params"] for group in groups]
        grads = {piece: piece.grad for piece in self._groups if piece not in due}
        for group in groups:
            group["params"] = [piece for piece, own in self._groups.items() if own is group]
        for piece in grads:
            piece.grad = None
        optimizer.param_groups = groups
        try:
            yield due
        finally:
            optimizer.param_groups = shown
            for group, params in zip(groups, held, strict=True):
                group["params"] = params
            for piece, grad in grads.items():
                piece.grad = grad

    def begin(self, due: set[Tensor], progress: Any, state: Saved) -> None:
        """Saves `progress.steps` and shared state at the start of a round, or restores them."""
        shared = {k: v for own in state.values() for k, v in own.items() if k.startswith(SHARED)}
        if self._done and self._done.isdisjoint(due):
            self._done |= due
            progress.steps = self._steps
            for key, value in self._shared.items():
                shared[key].copy_(value)
        else:
            self._done, self._steps = set(due), progress.steps
            self._shared = {key: value.clone() for key, value in shared.items()}
