"""Chooses how nodes that need whole tensors run on sharded parameters."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from optzero.engine.distributed import Ranks
from optzero.engine.distributed.grid import Grid
from optzero.engine.distributed.replicas import on_meshes
from optzero.engine.lists import grouped
from optzero.engine.stages.owned import Bind, Owned
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.stages.subsets import Gathered, whole
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import SHARED, Param
from optzero.engine.state.store import Store


def bind_sharded(
    runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], bind: Bind
) -> Stage:
    """Each tensor gets one owner, unless a child chain ties them together, as a global norm does.

    Then all ranks gather all tensors, and share out only the factorisations.
    """
    if template := by_tensor(runtime, params, bind):
        return Owned(runtime, params, sites, bind, template)
    meshes = [param.sharding.mesh for param in params if param.sharding]
    if len(meshes) == len(params) and len(set(meshes)) == 1:
        runtime = replace(runtime, replicas=Ranks(partial(on_meshes, meshes[:1]), divides=True))
    return Gathered(runtime, params, partial(bind, runtime))


def by_tensor(runtime: Runtime, params: Sequence[Param], bind: Bind) -> Stage | None:
    """The stage, bound to stand-ins, if each tensor can run it without the others."""
    meta = torch.device("meta")
    samples = [replace(whole(own[0]), device=meta) for own in grouped(params, lambda p: p.groups)]
    scratch = Store(defaultdict(dict), runtime.store.anchor, None, None)
    template = bind(replace(runtime, store=scratch, replicas=Ranks(), monitor=None), samples)
    shares_state = any(key.startswith(SHARED) for _, key in scratch.reserved)
    apart = all(own.tensorwise for stage in template.descendants(Stage) for own in stage.measures)
    return template if apart and not shares_state and all(map(_is_cut_into_boxes, params)) else None


def _is_cut_into_boxes(param: Param) -> bool:
    grid = Grid.of(param.sharding)
    return grid is None or grid.boxes(param.whole_shape, param.sharding) is not None
