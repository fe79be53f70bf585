"""Every private name of torch that optzero uses, why, and what happens when it is missing."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


def _copy_one_by_one(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] = (
    _find("torch", "_foreach_copy_") or _copy_one_by_one
)
"""Copies many tensors in one call. Without torch's own, it is a slower loop."""


def _norms_one_by_one(tensors: Sequence[Tensor], order: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


norm_all: Callable[..., Sequence[Tensor]] = _find("torch", "_foreach_norm") or _norms_one_by_one
"""The norms of many tensors in one call. Without torch's own, it is a slower loop."""

write_count: Callable[[Tensor], int] = (
    attrgetter("_version") if hasattr(Tensor, "_version") else lambda _: 0
)
"""How often a tensor has been written to, which shows an edit without reading the values.

Without it, edits in place go unnoticed: of a step count by the host, of a gradient by a closure
that runs no backward pass, and of its input by a faulty node.
"""


def local_shard(dtensor: Any) -> Tensor:
    """A DTensor's own shard. The public `to_local`, used without it, makes a new view each time."""
    shard: Tensor | None = getattr(dtensor, "_local_tensor", None)
    return dtensor.to_local() if shard is None else shard


def with_local_shard(like: Any, shard: Tensor) -> Any:
    """A DTensor laid out as `like`, around this very shard.

    The public `from_local`, used without it, would move a shard that is offloaded to the CPU.
    """
    spec = getattr(like, "_spec", None)
    if spec is None:
        layout = {"shape": like.shape, "stride": like.stride()}
        return type(like).from_local(shard, like.device_mesh, like.placements, **layout)
    return type(like)(shard, spec, requires_grad=False)


def is_flattened_by_fsdp(param: Tensor) -> bool:
    """Whether FSDP1 has made a parameter a flat shard. Without these marks, that goes unnoticed."""
    return any(getattr(param, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


never_traced: Callable[[Any], Any] = (
    _find("torch._compile", "_disable_dynamo") or torch.compiler.disable
)
"""Keeps torch.compile out of a function. The public decorator adds a second to the import."""

_GLOBAL_STEP_HOOKS = [
    _find("torch.optim.optimizer", f"_global_optimizer_{when}_hooks") for when in ("pre", "post")
]


def step_is_watched(optimizer: Any) -> bool:
    """Whether a hook or the profiler needs torch's wrapper around `step`.

    The wrapper costs a quarter of a small model's step. If a name is missing, it is always used.
    """
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _GLOBAL_STEP_HOOKS != [{}, {}]
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """The "pre" or "post" hooks of `load_state_dict`, which optzero replaces and so must call.

    If they are missing, loading raises AttributeError: skipping a hook could load wrong values.
    """
    return list(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks").values())


def trace(
    function: Callable[..., Any],
    samples: Sequence[Tensor],
    is_known: Callable[[Any], bool] = lambda _: True,
) -> fx.GraphModule:
    """The function as a graph of symbolic sizes. Raises if torch cannot, and nodes run eagerly.

    An elementwise operation that is not known is broken into simpler ones, if torch has a rule.
    """
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx

    rules: dict[Any, Any] = {
        operation: rule
        for operation, rule in decomposition_table.items()
        if torch.Tag.pointwise in getattr(operation, "tags", ()) and not is_known(operation)
    }
    graph: fx.GraphModule = make_fx(function, rules, tracing_mode="symbolic")(*samples)
    return graph
