"""Checks what a host has done to parameters and state since the engine was bound."""

from collections.abc import Mapping

from torch import Tensor

from optzero.core.errors import StateWarning, suggest, warn
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.state.params import SHARED, real_shape
from optzero.engine.state.store import Saved

_TORCH_SLOTS = """step exp_avg exp_avg_sq max_exp_avg_sq momentum_buffer square_avg grad_avg sum
acc_delta exp_inf mu_product prev step_size row_var col_var variance"""


def restart_reshaped(state: Saved, former: Engine) -> None:
    """Drops all state of a parameter whose shape has changed: its step count must go too."""
    for param in former.params:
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
