"""Refuses chains that would run as another algorithm under a wrapper that divides the model.

FSDP1 and DeepSpeed give each rank flat pieces of the weights, and ZeroRedundancyOptimizer some
whole ones. Unlike a DTensor, neither says where the rest is.
"""

import multiprocessing
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.core.accumulation import calls_per_update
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
    """What a wrapper gives the optimizer on each rank, in place of the model's parameters."""

    description: str
    whole_tensors: bool
    remedy: str
    copies: bool = False
    """Whether they are copies, swapped in after the build, which reach the model only in a step."""
    divided: bool = True
    """Whether a rank lacks some of the weights."""


_NOT_FLAT = (
    "Use FSDP2 (`fully_shard`; Lightning's ModelParallelStrategy; Accelerate's `fsdp_version: 2`) "
    "or DDP, or a chain that works entry by entry, such as `adamw`."
)

FLAT_SHARDS = Partition(
    "FSDP1 and DeepSpeed give each rank flat pieces of the weights",
    False,
    f"{_NOT_FLAT} Clip with the wrapper.",
)
FLAT_COPIES = Partition(
    "DeepSpeed gives the optimizer flat pieces of a copy of the weights",
    False,
    f"{_NOT_FLAT} Clip and accumulate with DeepSpeed's own `gradient_clipping` and "
    "`gradient_accumulation_steps`.",
    copies=True,
)
WHOLE_COPIES = Partition(
    "In 16 bits DeepSpeed gives the optimizer a copy of the weights",
    True,
    "Use torch's autocast, or a chain that is not schedule-free.",
    copies=True,
    divided=False,
)
SOME_TENSORS = Partition(
    "ZeroRedundancyOptimizer gives each rank only some of the parameters",
    True,
    "Use FSDP2 (`fully_shard`), or DDP alone. To clip, call clip_grad_norm_ before the step.",
)


def partition_of(params: Collection[Tensor]) -> Partition | None:
    """The partition that the parameters of a new optimizer are part of, if any."""
    if any(is_flattened_by_fsdp(param) or hasattr(param, "ds_shape") for param in params):
        return FLAT_SHARDS
    return SOME_TENSORS if called_from("torch.distributed.optim.zero_redundancy") else None


def partition_after_swap(old: Sequence[Tensor], new: Sequence[Tensor]) -> Partition | None:
    """The same, for a host that has replaced the tensors `old` by `new` in `param_groups`."""
    if any(map(is_flattened_by_fsdp, new)):
        return FLAT_SHARDS
    if any(isinstance(tensor, torch.nn.Parameter) for tensor in new):
        return None
    same_shapes = [tensor.shape for tensor in new] == [tensor.shape for tensor in old]
    if steps_in_turns() or (old and not same_shapes and all(tensor.ndim == 1 for tensor in new)):
        return FLAT_COPIES
    return WHOLE_COPIES if called_from("deepspeed.runtime") else None


def steps_in_turns() -> bool:
    """Whether the caller is DeepSpeed's ZeRO, which calls `step` once for each flat piece.

    Stages 1 and 2 put the piece's group alone in `param_groups`. Stage 3 keeps all groups there,
    empty but for the piece, and also empty between steps.
    """
    return called_from("deepspeed.runtime.zero.stage")


def saver_names_parameters() -> bool:
    """Whether torch.distributed.checkpoint is asking for the state dict.

    It names parameters itself, and would look for `param_names` in checkpoints that lack the key.
    """
    return called_from("torch.distributed.checkpoint")


def has_lost_logging() -> bool:
    """Whether this is rank 0 of a Hydra app under `ddp_spawn`, which lacks Hydra's logging."""
    spawned = multiprocessing.parent_process() is not None and "hydra" in sys.modules
    ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    return spawned and ranked and torch.distributed.get_rank() == 0


def check_blueprint(blueprint: Blueprint, partition: Partition | None) -> None:
    """Refuses nodes and settings that need more than the partition gives.

    It comes before binding, in which a selector would fail on flat pieces with another message.
    """
    if partition is None:
        return
    if not partition.whole_tensors and blueprint.state_dtype is torch.int8:
        raise ConfigError(
            f"{partition.description}, and cannot save the scales of `state_dtype: int8` with "
            "them. Use FSDP2 (`fully_shard`) or DDP, or `state_dtype: bfloat16`."
        )
    _refuse(_needs_of_blueprint(blueprint, partition), partition)


def check_engine(engine: Engine, partition: Partition | None) -> None:
    """Refuses norms and sums that span more than the partition gives. Only an engine knows them."""
    if partition is not None and partition.divided:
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
        if node.has(Trait.MODES) and (partition.copies or partition.whole_tensors):
            yield f"{label(node)} could not give the model its weights for evaluation"
        elif partition.divided and (need := _need_of(node, partition)):
            yield f"{label(node)} {need}"
    if partition.copies:  # The groups were made before the swap, of the model's own parameters.
        return
    if partition.whole_tensors and (blueprint.groups or blueprint.layer_decay):
        yield "`groups` and `layer_decay` make parameter groups that it does not know"
    elif blueprint.layer_decay or not all(_by_name(rule.match) for rule in blueprint.groups):
        yield "`groups` or `layer_decay` must know each weight's shape"
    if partition.whole_tensors and blueprint.scheduled():
        yield "its checkpoints would lose the count of steps that `schedules` need"


def _need_of(node: Node, partition: Partition) -> str | None:
    whole_tensors = partition.whole_tensors
    if partition.copies and calls_per_update((node,)) > 1:
        return "must see all gradients in one call"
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
