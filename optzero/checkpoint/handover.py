"""Keeps account of which saved buffers a new engine adopts, and which nodes find none."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from optzero.checkpoint.header import refusal
from optzero.checkpoint.matching import path_of
from optzero.core.node import label, walk
from optzero.engine.engine import PRESENT, Engine
from optzero.engine.state.floats import BITS
from optzero.engine.state.params import SHARED
from optzero.engine.state.rounding import ROUNDING
from optzero.engine.state.store import MISSING, Saved


class Handover:
    """Saved buffers on their way into a new engine.

    `offer` puts them in `state`, the engine is built on that, and `settle` checks what it took.
    """

    def __init__(self, has_counts: bool = True) -> None:
        self._has_counts = has_counts  # Whether the checkpoint keeps every node's count of steps.
        self.state: Saved = defaultdict(dict)
        self.offered: set[Tensor] = set()
        self.lost_all = False
        """After `settle`: whether nodes had saved buffers, and none was adopted."""
        self._offers: dict[tuple[Tensor, str], set[str]] = defaultdict(set)

    def offer(self, param: Tensor, source: str | None, targets: Mapping[str, Any]) -> None:
        """Adds buffers of the saved node `source`, under each key at which they might be wanted."""
        self.offered.add(param)
        for key, value in targets.items():
            self.state[param].setdefault(key, value)
        if source is not None:
            self._offers[param, source] |= targets.keys()

    def settle(
        self, engine: Engine, rebuilt: bool, excused: set[Tensor], rounded: set[Tensor]
    ) -> list[str]:
        """Refuses gaps in the state, drops what no node wants, and gives the warning, if any.

        If the chain has been `rebuilt`, a node that finds no buffer at all starts afresh. `excused`
        parameters may lack state in any case. Only `rounded` ones must have a rounding error.
        """
        store, labels = engine.store, {path: label(node) for path, node in walk(engine.chain)}

        def node_at(owner: int, key: str) -> tuple[int, str, str | None]:
            return owner, key.rpartition("/")[0], path_of(key, labels)

        adopted = store.reserved.keys() - {(id(param.owner), key) for param, key, _ in store.gaps}
        resumed = {node_at(*slot) for slot in adopted}
        fresh: set[tuple[str, int]] = set()
        for param, key, why in store.gaps:
            owner, path = param.owner, path_of(key, labels)
            if owner in excused and not key.startswith(SHARED) and why == MISSING:
                continue
            if key == ROUNDING and owner not in rounded:
                continue
            if key == PRESENT and (rebuilt or owner in self.offered):
                continue
            if not (rebuilt and path and why == MISSING) or node_at(id(owner), key) in resumed:
                raise refusal(
                    f"{key} of {param.name} {why}. Load a whole checkpoint, into an optimizer "
                    "whose settings call for the same buffers as when it was saved."
                )
            if self._has_counts or not store.reserved[id(owner), key][1].host:
                fresh.add((labels[path], id(owner)))
        if not rebuilt:
            return []
        for tensor, entries in self.state.items():
            for key in list(entries):
                if (id(tensor), key.removesuffix(BITS)) not in store.reserved:
                    del entries[key]
        shared = {key for _, key in adopted if key.startswith(SHARED)}
        lost = [
            source
            for (tensor, source), keys in self._offers.items()
            if not any((id(tensor), key) in adopted or key in shared for key in keys)
        ]
        self.lost_all = bool(lost) and len(lost) == len(self._offers)
        fates = {"starts afresh": Counter(node for node, _ in fresh), "is dropped": Counter(lost)}
        parts = [f"the state of {_listed(own)} {fate}" for fate, own in fates.items() if own]
        return [f"This chain is not the checkpoint's, so {', and '.join(parts)}."] if parts else []


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} ({n} tensor{'s' * (n != 1)})" for name, n in sorted(counts.items()))
