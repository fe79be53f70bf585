"""Collects what the stages see in a step that a monitor looks at. It changes nothing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from optzero.core.flow import Flow
from optzero.core.node import Node, Trait, label
from optzero.core.space import Tensors
from optzero.engine.norms import over_shards, squared_norms
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param

WEIGHT, GRADIENT, STEP = "weight", "gradient", "step"
"""The sources that are no nodes: the weights before the step, its input, and what it subtracts."""

ACTED = "/acted"
"""Ends the source that is above zero if a clip has changed its input."""

Squares = dict[Param, float]


def name_of(site: Site) -> str:
    """A node as the monitor calls it, such as `1.Adam`."""
    return f"{site.path}.{label(site.node)}"


def order_of(site: Site) -> list[str]:
    """A key that sorts nodes as they run: each after its operands."""
    return [*(part.zfill(4) for part in site.path.split(".")), "~"]


def is_clip(node: Node) -> bool:
    """Whether a node passes small updates on as they are, and shortens the others."""
    kind = type(node)  # Its fields may be tensors that are being traced.
    stateless = not kind.slots and kind.declare is Node.declare
    return stateless and Trait.CLIPS in kind.traits and Trait.IGNORES_SCALE not in kind.traits


class Watch:
    """Sums of squares over this rank's entries, by source and parameter, in the order of the step.

    A source is a node's output, under `name_of`, or one of the constants above. Only `join_shards`
    involves other ranks, so one rank can look at a step alone. If the chain `estimates` its
    gradient, none is asked for.
    """

    def __init__(self, estimates: bool) -> None:
        self.squares: dict[str, Squares] = {}
        self.seconds: dict[str, float] = {}
        self.accumulated: Squares | None = None
        """The output of a node that adds up gradients, if the chain has one."""
        self._estimates = estimates
        self._spent = 0.0  # On looking, which no node's time includes.

    def look(self, source: str, params: Sequence[Param], tensors: Tensors) -> Squares:
        """Notes the squares of one tensor for each parameter that has one."""
        with self.untimed(params):
            found = _squares(params, tensors)
        self.squares.setdefault(source, {}).update(found)
        return found

    def timed(
        self,
        sites: Sequence[Site],
        stage: Callable[[Flow], Flow],
        flow: Flow,
        params: Sequence[Param],
    ) -> Flow:
        """Runs a stage, and gives its time to each of its nodes."""
        start = _now(params) - self._spent
        flow = stage(flow)
        seconds = _now(params) - self._spent - start
        self.seconds |= {name_of(site): seconds for site in sites if not site.in_solver}
        return flow

    def around(
        self,
        sites: Sequence[Site],
        stage: Callable[[Flow], Flow],
        flow: Flow,
        params: Sequence[Param],
    ) -> Flow:
        """Runs a stage that is not fused, and looks at its output. Several nodes count as one."""
        if not sites or sites[0].in_solver:
            return stage(flow)
        node, before = sites[0].node, None
        if len(sites) == 1 and is_clip(node):
            with self.untimed(params):
                before = _squares(params, flow.updates)
        flow = self.timed(sites, stage, flow, params)
        if flow.rewritten is None and self._estimates:
            return flow
        after = self.look("+".join(map(name_of, sites)), params, flow.updates)
        if before is not None:  # Two sums of the same entries may differ in their last digits.
            shortened = {p: float(after[p] < before[p] * (1 - 1e-5)) for p in after}
            self.squares.setdefault(label(node) + ACTED, {}).update(shortened)
        if after and getattr(node, "calls_per_update", 1) > 1:
            self.accumulated = self.squares[name_of(sites[0])]
        return flow

    @contextmanager
    def untimed(self, params: Sequence[Param]) -> Iterator[None]:
        start = _now(params)
        yield
        self._spent += time.perf_counter() - start

    def join_shards(self) -> None:
        """Adds up each sum over the ranks that hold its parameter's shards. All must call this."""
        tables = [self.squares[source] for source in sorted(self.squares)]
        places = [(table, param) for table in tables for param in table if param.sharding]
        totals = over_shards([param for _, param in places], [own[param] for own, param in places])
        for (table, param), total in zip(places, totals, strict=True):
            table[param] = total


def not_finite(squares: Squares) -> list[Param]:
    """The parameters whose sum is not finite."""
    if math.isfinite(sum(squares.values())):
        return []
    return [param for param, square in squares.items() if not math.isfinite(square)]


def _squares(params: Sequence[Param], tensors: Tensors) -> Squares:
    present = {p: tensor for p, tensor in zip(params, tensors, strict=True) if tensor is not None}
    return dict(zip(present, squared_norms(list(present.values())), strict=True))


def _now(params: Sequence[Param]) -> float:
    if params and params[0].device.type == "cuda":
        torch.cuda.synchronize(params[0].device)
    return time.perf_counter()
