"""Makes what `accelerator.prepare` returns as usable as the optimizer inside it."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from optzero.hosts.driven import Driven
from optzero.hosts.frames import caller

_FORWARDED = "evaluations explain hyperparameters monitor node spec stops total_steps training"


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, which by itself passes on only what all torch optimizers have."""

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED.split():
            return getattr(self.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "total_steps":
            self.optimizer.total_steps = value
        else:
            super().__setattr__(name, value)


def meet(optimizer: Driven) -> None:
    """Upgrades the wrapper that is being made around this optimizer, or that is stepping it."""
    wrapper = caller("accelerate.optimizer.__init__", "accelerate.optimizer.step")
    if type(wrapper) is AcceleratedOptimizer and wrapper.optimizer is optimizer:
        wrapper.__class__ = PreparedOptimizer
        if "total_steps" in vars(wrapper):  # Without device placement, a step is the first contact.
            optimizer.total_steps = vars(wrapper).pop("total_steps")
