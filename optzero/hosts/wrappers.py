"""Refuses chains that would run as another algorithm under a wrapper that divides the model.

FSDP1 and DeepSpeed give each rank flat pieces of the weights, and ZeroRedundancyOptimizer some
whole ones. Unlike a DTensor, neither says where the rest is.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.kinds import Container, Pointwise, Proximal, sees_all_parameters
from optzero.core.node import Node, Trait, label, walk
from optzero.core.selector import Selector
from optzero.engine.engine import Engine
from optzero.engine.fused.stage import FusedStage
from optzero.engine.stages.stage import runs_as
from optzero.engine.torch_compat import is_flattened_by_fsdp
from optzero.hosts.frames import called_from


class Partition(NamedTuple):
    """What each rank is given."""

    description: str
    whole_tensors: bool
    remedy: str


FLAT_SHARDS = Partition(
    "FSDP1 and DeepSpeed give each rank flat pieces of the weights",
    False,
    "Use FSDP2 (`fully_shard`; Lightning's ModelParallelStrategy; Accelerate's `fsdp_version: 2`) "
    "or DDP, or a chain that works entry by entry, such as `adamw`. Clip with the wrapper.",
)
SOME_TENSORS = Partition(
    "ZeroRedundancyOptimizer gives each rank only some of the parameters",
    True,
    "Use FSDP2 (`fully_shard`), or DDP alone. To clip, call clip_grad_norm_ before the step.",
)


def partition_of(params: Collection[Tensor]) -> Partition | None:
    if any(is_flattened_by_fsdp(param) or hasattr(param, "ds_shape") for param in params):
        return FLAT_SHARDS
    return SOME_TENSORS if called_from("torch.distributed.optim.zero_redundancy") else None


def partition_after_swap(old: Sequence[Tensor], new: Sequence[Tensor]) -> Partition | None:
    """Notices a host that has put flat buffers in place of the parameters, as DeepSpeed does."""
    same_shapes = [tensor.shape for tensor in new] == [tensor.shape for tensor in old]
    flat = old and not same_shapes and all(tensor.ndim == 1 for tensor in new)
    return FLAT_SHARDS if flat else None


def check_blueprint(blueprint: Blueprint, partition: Partition | None) -> None:
    """Comes before binding, in which a selector would fail on flat pieces with another message."""
    if partition is None:
        return
    if not partition.whole_tensors and blueprint.state_dtype is torch.int8:
        raise ConfigError(
            f"{partition.description}, and cannot save the scales of `state_dtype: int8` with "
            "them. Use FSDP2 (`fully_shard`) or DDP, or `state_dtype: bfloat16`."
        )
    _refuse(_needs_of_blueprint(blueprint, partition), partition)


def check_engine(engine: Engine, partition: Partition | None) -> None:
    if partition is not None:
        _refuse(_needs_of_engine(engine, partition), partition)


def _refuse(unmet: Iterator[str], partition: Partition) -> None:
    if needs := list(dict.fromkeys(unmet)):
        raise ConfigError(f"{partition.description}, but {'; '.join(needs)}. {partition.remedy}")


def _needs_of_engine(engine: Engine, partition: Partition) -> Iterator[str]:
    if engine.runtime.replicas.divides:
        yield "`process_group` says that all ranks have the same ones"
    for stage in dict.fromkeys(engine.stages.values()):
        measures = stage.measures if isinstance(stage, FusedStage) else ()
        if not all(measure.tensorwise and partition.whole_tensors for measure in measures):
            names = ", ".join(label(site.node) for site in stage.sites)
            yield f"[{names}] takes a norm or a sum over more than that"


def _needs_of_blueprint(blueprint: Blueprint, partition: Partition) -> Iterator[str]:
    for _, node in walk(blueprint.chain, solvers=False):
        if need := _need_of(node, partition.whole_tensors):
            yield f"{label(node)} {need}"
    if partition.whole_tensors and (blueprint.groups or blueprint.layer_decay):
        yield "`groups` and `layer_decay` make parameter groups that it does not know"
    elif blueprint.layer_decay or not all(_by_name(rule.match) for rule in blueprint.groups):
        yield "`groups` or `layer_decay` must know each weight's shape"
    if partition.whole_tensors and blueprint.scheduled():
        yield "its checkpoints would lose the count of steps that `schedules` need"


def _need_of(node: Node, whole_tensors: bool) -> str | None:
    if node.has(Trait.LOSS) or node.has(Trait.GUARDS):
        return "needs all ranks to agree"
    if node.has(Trait.RANDOM):
        return "draws noise by a parameter's place among all"
    if node.has(Trait.SUMS):
        return "takes a sum over all parameters"
    if node.has(Trait.ROWS) and not whole_tensors:
        return "must know each weight's rows"
    if isinstance(node, Container):
        divides = node.divides_parameters() and not whole_tensors
        return "must know each weight's shape and role" if divides else None
    if runs_as(node, Container):
        return None
    if runs_as(node, Pointwise) or (isinstance(node, Proximal) and node.elementwise):
        return None
    if sees_all_parameters(node):
        return "sees all parameters as one vector"
    return None if whole_tensors else "sees each weight with its shape"


def _by_name(match: object) -> bool:
    return isinstance(match, Selector) and match.model_fields_set <= {"name", "exclude", "module"}
