"""`build` and `Optimizer`: the two ways to make a `Modular` straight from a config's keys."""

from typing import Any

from torch import nn

from optzero.optimizer.modular import Modular, Source, Spec

UNSET = "unset"
"""The default of an argument that None would not leave alone: None clears a preset's value.

It is text so that LightningCLI can write it to a config.
"""

_NO_KEYS = ("self", "params", "model", "process_group", "config")


def build(
    params: Any,
    source: Source = None,
    *,
    model: nn.Module | None = None,
    process_group: Any = None,
    **overrides: Any,
) -> Modular:
    """Makes an optimizer from a config.

    Args:
        params: A module, or tensors, named tensors or group dicts.
        source: A config, as `Spec.load` takes it.
        model: The module that owns bare tensors. Without it, that is searched for if the config
            depends on names, roles or layouts.
        process_group: The ranks that hold copies of the parameters and take every step together,
            and so can share out matrix factorisations: a `ProcessGroup`, "world", or "self".
        **overrides: Top-level or dotted keys, which beat those of `source`.

    Returns:
        The optimizer, with its state allocated.

    Examples:
        >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="soap", lr=3e-3)
        >>> optimizer.param_groups[0]["lr"]
        0.003
    """
    return Spec.load(source, **overrides)(params, model=model, process_group=process_group)


class Optimizer(Modular):
    """A `Modular` whose constructor names a config's keys: the usual `_target_` for Hydra.

    Args:
        params: A module, or tensors, named tensors or group dicts.
        model: As for `build`.
        process_group: As for `build`.
        **config: Like the other arguments, top-level keys of a config. One that is left out keeps
            the preset's value, and None clears that.

    Examples:
        >>> model = torch.nn.Linear(4, 2)
        >>> optzero.Optimizer(model.parameters(), 3e-4, preset="adamw").param_groups[0]["lr"]
        0.0003
    """

    def __init__(
        self,
        params: Any,
        lr: Any = UNSET,
        *,
        weight_decay: Any = UNSET,
        betas: Any = UNSET,
        eps: Any = UNSET,
        momentum: Any = UNSET,
        preset: Any = UNSET,
        chain: Any = UNSET,
        nodes: Any = UNSET,
        groups: Any = UNSET,
        seed: Any = UNSET,
        compile: Any = UNSET,
        state_dtype: Any = UNSET,
        rounding: Any = UNSET,
        buckets: Any = UNSET,
        unknown_keys: Any = UNSET,
        prepend: Any = UNSET,
        append: Any = UNSET,
        lr_like: Any = UNSET,
        lr_scale: Any = UNSET,
        layer_decay: Any = UNSET,
        schedules: Any = UNSET,
        total_steps: Any = UNSET,
        on_load: Any = UNSET,
        monitor: Any = UNSET,
        model: Any = None,
        process_group: Any = None,
        **config: Any,
    ) -> None:
        # LightningCLI accepts only the arguments that a signature names.
        named = {name: value for name, value in locals().items() if name not in _NO_KEYS}
        given = {k: v for k, v in named.items() if not (isinstance(v, str) and v == UNSET)}
        self._set_up(params, Spec(**given, **config), model, process_group)
