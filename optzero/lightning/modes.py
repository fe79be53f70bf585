"""Tells schedule-free optimizers when Lightning evaluates."""

from typing import Any

from optzero.lightning.callback import Callback
from optzero.optimizer.modular import Modular


class SwitchModes(Callback):
    """Validates, saves and ends on a schedule-free chain's averaged weights.

    Lightning never tells optimizers to evaluate. Other optimizers are left alone.
    """

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        _switch(trainer, training=True)

    def on_validation_start(self, trainer: Any, _: Any) -> None:
        _switch(trainer, training=False)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        _switch(trainer, training=False)

    def on_save_checkpoint(self, trainer: Any, _: Any, checkpoint: dict[str, Any]) -> None:
        if not _switch(trainer, training=False):
            return
        # Lightning has gathered both before it calls this hook.
        strategy = trainer.strategy
        checkpoint["state_dict"] = strategy.lightning_module_state_dict()
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = list(map(strategy.optimizer_state, trainer.optimizers))


def _switch(trainer: Any, training: bool) -> bool:
    """Says whether any weights have changed."""
    ours = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Modular)]
    before = [optimizer.training for optimizer in ours]
    for optimizer in ours:
        optimizer.train(training)
    return before != [optimizer.training for optimizer in ours]
