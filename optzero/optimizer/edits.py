"""Checks what a host has done to parameters and state since the engine was bound."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from optzero.core.errors import StateWarning, suggest, warn
from optzero.core.selector import ParamInfo
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.state.params import SHARED, real_shape
from optzero.engine.state.store import Saved

_TORCH_SLOTS = """step exp_avg exp_avg_sq max_exp_avg_sq momentum_buffer square_avg grad_avg sum
acc_delta exp_inf mu_product prev step_size row_var col_var variance"""


def check_updatable(info: ParamInfo, index: int) -> ParamInfo:
    """Returns `info`, or raises if its tensor is of a kind that the engine cannot update."""
    tensor, shard = info.tensor, local(info.tensor)
    name = info.names[0] if info.names else f"Parameter {index}"
    whole_complex = tensor.dtype in (torch.complex64, torch.complex128) and shard is tensor
    if not (tensor.is_floating_point() or whole_complex) or shard.layout is not torch.strided:
        kind = "complex, and sharded or narrow" if tensor.is_complex() else "sparse or integer"
        raise TypeError(
            f"{name} is {kind} ({tensor.dtype}), which optzero cannot update. Keep a dense, real "
            "parameter, and convert it in the model, as by torch.view_as_complex."
        )
    freed = type(shard) in (Tensor, nn.Parameter) and not shard.untyped_storage().nbytes()
    if freed and shard.numel() and tensor.grad is not None:
        raise RuntimeError(
            f"{name} has a gradient, but its memory has been freed. Restore it before the step, "
            "or set its grad to None."
        )
    return info


def restart_reshaped(state: Saved, former: Engine, present: Container[Tensor]) -> None:
    """Drops all state of a parameter whose shape has changed: its step count must go too."""
    for param in (param for param in former.params if param.owner in present):
        shape = real_shape(local(param.owner))
        if shape != param.shape and (entries := state.get(param.owner)):
            state[param.owner] = {key: v for key, v in entries.items() if key.startswith(SHARED)}
            warn(
                f"{param.name} had shape {param.shape} and now has {shape}, so its state starts "
                "again.",
                StateWarning,
            )


def check_new_keys(state: Saved, known: Mapping[Tensor, set[str]]) -> None:
    """Objects to an entry that a host has added to `state`, since no node would read it."""
    for param, entries in state.items():
        slots = sorted(known.get(param, ()))
        for key in entries.keys() - slots if slots else ():
            message = (
                f"No node reads state[parameter][{key!r}].{suggest(key, slots)} This parameter's "
                f"slots are {', '.join(slots)}: write to those, or clear its state to restart it."
            )
            if key in _TORCH_SLOTS.split():
                del entries[key]
                raise ValueError(f"{message} The entry has been removed.")
            warn(message, StateWarning)
