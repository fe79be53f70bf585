"""Gives a node whole tensors, however the parameters are stored and sharded."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from optzero.core.node import Trait
from optzero.core.space import Tensors
from optzero.engine.distributed import Ranks
from optzero.engine.distributed.grid import Grid
from optzero.engine.distributed.replicas import on_meshes
from optzero.engine.lists import grouped
from optzero.engine.stages.owned import Bind, Owned
from optzero.engine.stages.stage import InTurn, Runtime, Stage
from optzero.engine.stages.subsets import AsMatrices, ViewStage, is_rearranged, whole
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import SHARED, Param

Kind = Callable[[Runtime, Sequence[Param], Site], Stage]
"""Makes a node's stage for parameters that are whole."""


def on_whole_tensors(
    runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], kind: Kind
) -> Stage:
    """The stage for consecutive nodes that each see one whole tensor at a time.

    Each sharded tensor goes to one rank, unless a child chain ties the tensors together, as a
    global norm does. Then all ranks gather all tensors, and share out only the factorisations.
    """
    bind = partial(_in_turn, sites, kind)
    meshes = [param.sharding.mesh for param in params if param.sharding]
    if not meshes:
        return bind(runtime, params)
    if template := by_tensor(runtime, params, sites, kind):
        return Owned(runtime, params, sites, bind, template)
    if len(meshes) == len(params) and len(set(meshes)) == 1:
        runtime = replace(runtime, replicas=Ranks(partial(on_meshes, meshes[:1]), divides=True))
    return _Gathered(runtime, params, bind)


def by_tensor(
    runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], kind: Kind
) -> Stage | None:
    """The nodes' stage, bound to stand-ins, if each tensor can run it without the others."""
    meta, store = torch.device("meta"), runtime.store.scratch()
    samples = [replace(whole(own[0]), device=meta) for own in grouped(params, lambda p: p.groups)]
    alone = replace(runtime, store=store, replicas=Ranks(), watched=False)
    template = _in_turn(sites, kind, alone, samples)
    shares_state = any(key.startswith(SHARED) for _, key in store.reserved)
    apart = all(own.tensorwise for stage in template.descendants(Stage) for own in stage.measures)
    return template if apart and not shares_state and all(map(_is_cut_into_boxes, params)) else None


def _in_turn(sites: Sequence[Site], kind: Kind, runtime: Runtime, params: Sequence[Param]) -> Stage:
    def bind(site: Site) -> Stage:
        if site.node.has(Trait.MATRICES) and any(map(is_rearranged, params)):
            return AsMatrices(runtime, params, lambda matrices: kind(runtime, matrices, site))
        return kind(runtime, params, site)

    return InTurn(runtime, params, list(map(bind, sites)))


def _is_cut_into_boxes(param: Param) -> bool:
    grid = Grid.of(param.sharding)
    return grid is None or grid.boxes(param.whole_shape, param.sharding) is not None


class _Gathered(ViewStage):
    """Runs a stage on the whole of sharded parameters. Its state is whole on every rank."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], bind: Bind) -> None:
        super().__init__(runtime, params)
        self.children = [bind(runtime, list(map(whole, params)))]

    def _down(self, tensors: Tensors) -> Tensors:
        return [
            p.sharding.gather(part, p.whole_shape) if p.sharding and part is not None else part
            for p, part in zip(self.params, tensors, strict=True)
        ]

    def _up(self, tensors: Tensors) -> Tensors:
        return [
            p.sharding.part_of(full) if p.sharding and full is not None else full
            for p, full in zip(self.params, tensors, strict=True)
        ]
