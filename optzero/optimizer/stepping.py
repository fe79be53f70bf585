"""What happens around the engine in one step of an optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from optzero.core.errors import warn
from optzero.core.node import Trait, any_has
from optzero.core.objective import Objective
from optzero.engine.autocast import in_special_mode, outside_autograd, shielded
from optzero.engine.engine import Engine
from optzero.hosts.frames import warn_if_lightning_ignores_modes
from optzero.model.groups import show_rates
from optzero.optimizer.binding import Bound

_RUN_OUT = (
    "The schedule of lr has ended at zero, so these steps change nothing. Raise total_steps; when "
    "resuming, also set `on_load: config`, or the checkpoint's value holds."
)


class Stepping(Bound):
    """The part of `Modular` that takes steps, and switches between training and evaluation."""

    _training: bool
    _first_step: bool
    _modes_unused: bool  # Whether the chain has modes, and the host has not yet set one.
    _step_ends_eval: bool  # Set by a host that manages the modes, but cannot always be asked.

    def _step(self, closure: Callable[..., Any] | None = None) -> Any:
        if in_special_mode():
            with shielded(closure) as own:
                return self._step(own)
        if not self._training:
            if not self._step_ends_eval:
                raise RuntimeError("The optimizer is in eval mode. Call its train() before step().")
            self._set_mode(True)
        if self._first_step:
            closure = self._before_first_step(closure)
        with torch.set_grad_enabled(False):
            engine = self._current()
            if engine.runtime.hyperparameters.lacks_total:
                raise RuntimeError(
                    "total_steps is auto, and nothing has supplied it. Add the callback "
                    "optzero.lightning.FollowTrainer, or set optimizer.total_steps."
                )
            point = engine.evaluate(closure)
            try:
                reshaped = self._read_groups(engine)
                # The closure may have thawed, moved or reshaped a parameter.
                if reshaped or (closure is not None and self._outdated(engine)):
                    engine = self._rebind()
                    self._read_groups(engine)
                    point = engine.evaluate(closure, begun=point)
                returned = point.returned
                engine.step(point)
            except BaseException:
                self._seen = None  # The engine may be half updated. The next is made from `state`.
                raise
        self._steps += 1
        return returned

    def _read_groups(self, engine: Engine) -> bool:
        """Gives the engine this step's settings. True if those call for other state."""
        hyperparameters = engine.runtime.hyperparameters
        hyperparameters.seek(self._steps + 1)
        hyperparameters.read(self.param_groups)
        if hyperparameters.adjusts:
            show_rates(hyperparameters, self.param_groups)
            if hyperparameters.has_run_out() and _RUN_OUT not in self._doubts:
                self._doubts.add(_RUN_OUT)
                warn(_RUN_OUT)
        return hyperparameters.reshaped

    def _before_first_step(self, closure: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """Gives the closure for this step. Lazy modules need one call of it to get their shapes."""
        self._first_step = False
        if self._modes_unused:
            warn_if_lightning_ignores_modes()
        params = self._params()
        if closure is None and all(p.is_meta and p.grad is None for p in params):
            warn(
                "The optimizer's parameters are on the meta device, so nothing trains: `to_empty` "
                "gives a model new ones. Build the optimizer after it."
            )
        if closure is None or not any(map(is_lazy, params)):
            return closure
        with torch.enable_grad():
            result = closure()
        if not any_has(self.spec._blueprint.chain, Trait.PROBES):
            return lambda: result
        self.zero_grad()
        return closure

    @contextmanager
    def _repeating(self, closure: Callable[..., Any]) -> Iterator[Callable[[], Objective]]:
        """A block in which every step has this closure, and the closure never changes.

        It gives a function for the objective at the present parameters. That costs no call of
        the closure beyond those of the steps. `.grad` is cleared here, and restored afterwards.
        """
        params = self._params()
        grads = [param.grad for param in params]

        def objective() -> Objective:
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if grad is None else torch.zeros_like(grad)
            return self._ready().look_ahead(closure)

        self._run_info.repeatable = True
        try:
            with torch.no_grad():
                yield objective
        finally:
            self._run_info.repeatable = False
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            torch.autograd.graph.increment_version(params)
            self._rebind()  # The old engine holds evaluations of this closure.

    def _has_modes(self) -> bool:
        return any_has(self.spec._blueprint.chain, Trait.MODES)

    def _set_mode(self, training: bool) -> None:
        self._modes_unused = False
        if training != self._training and self._has_modes():
            with outside_autograd():
                self._ready().set_mode(training)
            self._training = training
