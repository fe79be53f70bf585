"""What a schedule-free chain needs under Lightning, which never tells optimizers to evaluate."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from optzero.factory.modular import Modular

__all__ = ["SwitchModes"]

# Lightning is published under two names, and each accepts only callbacks of its own class.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_BASES = [import_module(module).Callback for name, module in _PACKAGES.items() if find_spec(name)]
if not _BASES:
    raise ImportError("optzero.lightning needs Lightning. Run `pip install lightning`.")


class SwitchModes(*_BASES):  # type: ignore[misc]
    """Validates, saves and ends on the averaged weights. Other optimizers are left alone."""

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
