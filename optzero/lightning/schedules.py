"""Connects an optimizer's schedules to Lightning's trainer."""

import math
from typing import Any

from optzero.core.errors import ConfigError, warn
from optzero.lightning.callback import Callback
from optzero.optimizer.modular import Modular


class FollowTrainer(Callback):
    """Supplies `total_steps: auto` from the trainer, and logs the scheduled values in use.

    They are logged as `optzero/lr` or `optzero/NAG.momentum`, with the index of the optimizer and
    of the group where there are several.
    """

    def on_train_start(self, trainer: Any, _: Any) -> None:
        for optimizer in _ours(trainer).values():
            configured = optimizer.spec.keywords.get("total_steps")
            if configured is None:
                continue
            steps = trainer.estimated_stepping_batches
            known = 0 < steps < math.inf
            if configured == "auto" and not known:
                raise ConfigError(
                    "total_steps is auto, but the trainer cannot tell how long it will run. Set "
                    "its max_steps, or give total_steps."
                )
            if configured == "auto":
                optimizer.total_steps = int(steps)
            elif known and steps != configured:
                warn(f"total_steps is {configured}, and the trainer will take {steps} steps.")

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        for index, optimizer in _ours(trainer).items():
            keys = {"lr", *optimizer.spec._blueprint.scheduled()}
            groups = optimizer.param_groups
            for number, values in enumerate(optimizer.hyperparameters()):
                # The host's scheduler has already set the next step's `lr`.
                values["lr"] = groups[number].get("scheduled_lr", values["lr"])
                place = "optzero" + f"{index}" * (len(trainer.optimizers) > 1)
                place += f"/group{number}" * (len(groups) > 1)
                logged = {f"{place}/{key}": values[key] for key in keys & values.keys()}
                module.log_dict(logged, on_step=True, on_epoch=False)


def _ours(trainer: Any) -> dict[int, Modular]:
    return {i: each for i, each in enumerate(trainer.optimizers) if isinstance(each, Modular)}
