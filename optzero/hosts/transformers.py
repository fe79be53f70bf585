"""Keeps an optimizer in step with the `Trainer` of transformers."""

import weakref
from copy import copy
from functools import partial
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from optzero.core.errors import ConfigError
from optzero.core.node import walk
from optzero.hosts import lengths
from optzero.hosts.driven import Driven, health_to_log, rate_shapes, unwrapped, values_to_log
from optzero.hosts.frames import caller
from optzero.hosts.training_arguments import adopt_arguments
from optzero.nodes.momentum.iterate_averaging import ScheduleFree

_TRAIN, _CREATE = "transformers.trainer.train", "transformers.trainer.create_optimizer"


class FollowTrainer(TrainerCallback):
    """Connects an optzero optimizer to the `Trainer`. The optimizer adds it by itself.

    - Every saved model, and the finished one, has a chain's evaluation weights.
    - `total_steps: auto` becomes the length of the run.
    - The default linear decay gives way to a schedule in the config, or to a schedule-free chain.
    - Scheduled values are logged, as `optzero/lr` and the like, and so are a monitor's figures.

    Examples:
        >>> callbacks = [FollowTrainer()]  # Giving a `Trainer` these changes nothing.
    """

    _followed: "weakref.ref[Driven] | None" = None
    _begun = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, optimizer = caller(_TRAIN), unwrapped(kwargs["optimizer"])
        if trainer is not None and optimizer is not None:
            _follow(trainer, optimizer)._begin(trainer, optimizer)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _switch(kwargs["optimizer"], training=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = unwrapped(kwargs["optimizer"])
        if optimizer is not None and (health := health_to_log(optimizer)):
            _log_quietly(caller(_TRAIN), health)
        if control.should_evaluate or control.should_save:
            _switch(kwargs["optimizer"], training=False)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # `on_train_end` would be too late: the best model has been loaded by then.
        _switch(kwargs["optimizer"], training=False)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, optimizer = kwargs["logs"], unwrapped(kwargs["optimizer"])
        if optimizer is None or "learning_rate" not in logs:
            return
        if scheduled := optimizer._binding.blueprint.scheduled():
            values = values_to_log(optimizer)
            if "lr" in scheduled:  # The Trainer knows only its own scheduler's rate.
                values["learning_rate"] = next(iter(values.values()))
            logs.update(values)
            state.log_history[-1].update(values)

    def _begin(self, trainer: Any, optimizer: Driven) -> None:
        self._begun = True
        lengths.supply(optimizer, trainer.state.max_steps, trainer.state.global_step)
        if trainer._created_lr_scheduler:  # Else the scheduler is the user's own.
            _yield_schedule(trainer, optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def meet(optimizer: Driven, stepping: bool) -> None:
    """Has the `Trainer` on the call stack follow this optimizer, if it is that trainer's."""
    trainer = caller(_CREATE)
    if trainer is None or trainer.optimizer is not None:
        trainer = caller(_TRAIN)
        if trainer is None or unwrapped(trainer.optimizer) is not optimizer:
            return
    callback = _follow(trainer, optimizer)
    if stepping:
        if not callback._begun:
            callback._begin(trainer, optimizer)
        optimizer.train()


def _follow(trainer: Any, optimizer: Driven) -> FollowTrainer:
    """The trainer's callback. On first meeting an optimizer, it settles that one's settings."""
    callbacks = trainer.callback_handler.callbacks
    callback = next((c for c in callbacks if isinstance(c, FollowTrainer)), None) or FollowTrainer()
    if callback._followed is None or callback._followed() is not optimizer:
        # After the default flow, which decides when to save, and before the loggers. The list is
        # a new one, since the trainer may be going through the old.
        first, *others = (each for each in callbacks if not isinstance(each, FollowTrainer))
        trainer.callback_handler.callbacks = [first, callback, *others]
        # Callbacks may save the model at any time, and no hook comes before that.
        vars(trainer).setdefault("save_model", partial(_save_model, weakref.ref(trainer)))
        lengths.note(optimizer)
        callback._followed, callback._begun = weakref.ref(optimizer), False
        try:
            adopt_arguments(trainer, optimizer)
        except ConfigError:
            callback._followed = None  # So that another try is checked as well.
            raise
    return callback


def _switch(wrapped: Any, training: bool) -> None:
    if (optimizer := unwrapped(wrapped)) is not None:
        optimizer.train(training)


def _log_quietly(trainer: Any, values: dict[str, float]) -> None:
    """As `Trainer.log`, which would also print them, and cancel this step's log of the loss."""
    state, handler = trainer.state, copy(trainer.callback_handler)
    printers = PrinterCallback, ProgressCallback
    handler.callbacks = [each for each in handler.callbacks if not isinstance(each, printers)]
    state.log_history.append(values | {"epoch": state.epoch, "step": state.global_step})
    handler.call_event("on_log", trainer.args, state, trainer.control, logs=values)


def _save_model(weak_trainer: "weakref.ref[Any]", *args: Any, **kwargs: Any) -> Any:
    trainer: Any = weak_trainer()
    _switch(trainer.optimizer, training=False)
    return type(trainer).save_model(trainer, *args, **kwargs)


def _yield_schedule(trainer: Any, optimizer: Driven) -> None:
    """Takes the default decay off each group that has a schedule of its own, or needs none."""
    kind = trainer.args.lr_scheduler_type
    warmup = 0 if kind == "constant" else trainer.args.get_warmup_steps(trainer.state.max_steps)
    shapes = rate_shapes(optimizer)
    if warmup and any(shape.rises for shape in shapes):
        raise ConfigError(
            "The Trainer's warmup_steps and the optimizer's config both warm up the learning "
            "rate, and the two would multiply. Remove one."
        )
    decays = kind not in ("linear", "constant", "constant_with_warmup")
    if decays and any(shape.falls for shape in shapes):
        raise ConfigError(
            "The Trainer's lr_scheduler_type and the optimizer's config both decay the learning "
            "rate, and the two would multiply. Remove one."
        )
    if curves := getattr(trainer.lr_scheduler, "lr_lambdas", None):
        chain = optimizer._binding.blueprint.chain
        free = any(isinstance(node, ScheduleFree) for _, node in walk(chain))
        curves[:] = [
            partial(_warm_up, warmup) if kind == "linear" and (free or any(shape)) else curves[0]
            for shape in shapes
        ]


def _warm_up(steps: int, done: int) -> float:
    """The factor of the Trainer's own warm-up, which starts at zero."""
    return done / steps if done < steps else 1.0
