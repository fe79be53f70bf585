"""Turns a chain of nodes into a sequence of stages for some parameters."""

from collections.abc import Sequence
from itertools import takewhile

from optzero.core.constraints import acts, top_search
from optzero.core.flow import Flow
from optzero.core.kinds import (
    Container,
    PerTensor,
    Pointwise,
    Projection,
    Proximal,
    Reshaping,
    WholeVector,
    sees_all_parameters,
)
from optzero.core.node import Chain, Node, Trait, any_has, label, walk
from optzero.engine.constraints.stages import Deferred, Landing
from optzero.engine.fused.nodes import fusable, is_short
from optzero.engine.fused.stage import FusedStage
from optzero.engine.stages.container import ContainerStage
from optzero.engine.stages.owned import Owned
from optzero.engine.stages.per_tensor import PerTensorStage
from optzero.engine.stages.projection import ProjectionStage
from optzero.engine.stages.stage import InTurn, Runtime, Stage, runs_as
from optzero.engine.stages.whole_tensors import by_tensor, on_whole_tensors
from optzero.engine.stages.whole_vector import ConcatenatedStage, ReshapingStage, VectorStage
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param


class BoundChain(InTurn):
    """The stage of a whole chain.

    `at` starts the paths of its nodes. A `final` chain ends by subtracting the update from the
    parameters, and running the `Proximal` nodes of all its branches on the result. If those are
    elementwise and stand last, that is fused into the last pass.
    """

    def __init__(
        self,
        runtime: Runtime,
        chain: Chain,
        params: Sequence[Param],
        at: str = "",
        in_solver: bool = False,
        final: bool = False,
    ) -> None:
        super().__init__(runtime, params, [])
        sites = [Site(node, f"{at}{i}", in_solver) for i, node in enumerate(chain)]
        proximal = [path for path, node in walk(chain) if isinstance(node, Proximal)]
        searched = top_search(chain) is not None
        tail = _fusable_tail(sites) if final and not searched else []
        defers = len(tail) < len(proximal)
        head = sites if defers else sites[: len(sites) - len(tail)]
        sharded = any(param.sharding for param in params)
        runs = _runs(head, sharded) if params else []
        if sharded and _ride_along(runtime, params, runs):
            runs[:2] = [runs[0] + runs[1]]
        subtracts = bool(params) and final and not defers
        if subtracts:
            if not runs or not runs_as(runs[-1][-1].node, Pointwise):
                runs.append([])
            runs[-1] += tail
        self._runs = runs
        for run in runs:
            last = subtracts and run is runs[-1]
            if last or runs_as(run[-1].node, Pointwise):
                stage: Stage = FusedStage(runtime, params, run, last)
            elif _sees_each_tensor(run[-1].node):
                stage = on_whole_tensors(runtime, params, run, _kind)
                if isinstance(stage, Owned) and self.children:
                    stage.overwrites = isinstance(self.children[-1], FusedStage)
            else:
                stage = self._bind(run[0], sites[sites.index(run[0]) + 1 :])
            self.children.append(stage)
        if params and final and defers:
            places = list(self.descendants(Deferred))
            places = [p for p in places if not (searched and _is_penalty(p.site.node))]
            self.children.append(Landing(runtime, params, places))

    def __call__(self, flow: Flow) -> Flow:
        if (watch := self.runtime.watch) is None:
            for stage in self.children:
                flow = stage(flow)
            return flow
        runs = [*self._runs, []]  # A Landing may follow them.
        for stage, run in zip(self.children, runs, strict=False):
            if isinstance(stage, FusedStage):  # It shows its nodes' outputs itself.
                flow = watch.timed(stage.sites, stage, flow, self.params)
            else:
                flow = watch.around(run, stage, flow, self.params)
        return flow

    def _bind(self, site: Site, later: Sequence[Site]) -> Stage:
        """The stage for a node of any other kind. `later` are the nodes after it."""
        node, binding = site.node, (self.runtime, self.params, site)
        if isinstance(node, Proximal):
            return Deferred(site, bind_proximal(*binding))
        if isinstance(node, PerTensor) and node.concatenates():
            return ConcatenatedStage(*binding)
        if isinstance(node, WholeVector):
            return VectorStage(*binding, offers=_is_model(site, later))
        if isinstance(node, Reshaping):
            return ReshapingStage(*binding)
        if runs_as(node, Container):
            return ContainerStage(*binding)
        if isinstance(node, Projection):
            return ProjectionStage(*binding)
        raise TypeError(f"{label(node)} must subclass a kind of node, such as Pointwise.")


def bind_proximal(runtime: Runtime, params: Sequence[Param], site: Site) -> Stage:
    """The stage that runs a `Proximal` node on a flow whose updates are new parameters."""
    assert isinstance(site.node, Proximal)
    if site.node.elementwise:
        return FusedStage(runtime, params, [site], final=False)
    return on_whole_tensors(runtime, params, [site], _kind)


def _kind(runtime: Runtime, params: Sequence[Param], site: Site) -> Stage:
    """The stage of a node that is given whole tensors."""
    if runs_as(site.node, Pointwise):
        return FusedStage(runtime, params, [site], final=False)
    kind = ProjectionStage if isinstance(site.node, Projection) else PerTensorStage
    return kind(runtime, params, site)


def _sees_each_tensor(node: Node) -> bool:
    shaped = runs_as(node, PerTensor) or isinstance(node, Projection)
    return shaped and not sees_all_parameters(node)


def _ride_along(runtime: Runtime, params: Sequence[Param], runs: list[list[Site]]) -> bool:
    """Whether the pointwise nodes at a chain's head should run on the owners of sharded tensors.

    If the next nodes read the gradient, only that then travels, and not the update as well.
    """
    if len(runs) < 2 or any(param.info.stacked for param in params):
        return False
    head, next_nodes = ([site.node for site in run] for run in runs[:2])
    reads = _sees_each_tensor(next_nodes[0]) and any_has(next_nodes, Trait.READS_GRADIENT)
    return reads and fusable(head) and bool(by_tensor(runtime, params, runs[0] + runs[1], _kind))


def _is_penalty(node: Node) -> bool:
    return acts(node) and node.has(Trait.USES_LR)


def _fusable_tail(sites: Sequence[Site]) -> list[Site]:
    """The elementwise `Proximal` nodes with which a chain ends."""
    tail = takewhile(lambda s: isinstance(s.node, Proximal) and s.node.elementwise, sites[::-1])
    return list(tail)[::-1]


def _runs(sites: Sequence[Site], sharded: bool) -> list[list[Site]]:
    """Groups consecutive pointwise nodes, and leaves every other node in a list of its own.

    If the parameters are `sharded`, nodes that see them alike also share a trip to their owners.
    """

    def joins(run: list[Site], node: Node) -> bool:
        first = run[0].node
        if runs_as(first, Pointwise):
            return fusable([node]) and is_short([*(site.node for site in run), node])
        alike = first.has(Trait.MATRICES) == node.has(Trait.MATRICES)
        return sharded and alike and _sees_each_tensor(first) and _sees_each_tensor(node)

    runs: list[list[Site]] = []
    for site in sites:
        if runs and joins(runs[-1], site.node):
            runs[-1].append(site)
        else:
            runs.append([site])
    return runs


def _is_model(site: Site, later: Sequence[Site]) -> bool:
    """Whether a later search takes this node's curvature in place of its direction."""
    dealers = (
        other.node
        for other in later
        if other.node.has(Trait.USES_CURVATURE) or other.node.has(Trait.OFFERS_CURVATURE)
    )
    taker = next(dealers, None)
    offers = site.node.has(Trait.OFFERS_CURVATURE)
    return offers and taker is not None and taker.has(Trait.USES_CURVATURE)
