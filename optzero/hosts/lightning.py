"""Keeps optimizers in step with Lightning's trainer, in either of its packages.

The package `optzero_lightning` calls `follow` at the start of each fit. Nothing here imports a
package of Lightning that the program has not.
"""

import math
import sys
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

from optzero.core.errors import ConfigError
from optzero.core.kinds import Search
from optzero.core.node import Trait, any_has, label, walk
from optzero.hosts import lengths
from optzero.hosts.driven import (
    Driven,
    health_to_log,
    rate_shapes,
    steps_taken,
    unwrapped,
    values_to_log,
)
from optzero.hosts.frames import called_from, caller

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FINDERS = ("lr_finder", "batch_size_finder")


class Follower:
    """The hooks of the callback. It has no state, so checkpoints do not mention it."""

    def on_fit_start(self, trainer: Any, _: Any) -> None:
        follow(trainer)

    def on_train_start(self, trainer: Any, _: Any) -> None:
        for optimizer in _ours(trainer).values():
            _check(trainer, optimizer)
            if trainer.fast_dev_run:
                lengths.supply_for_trial(optimizer)
            elif _is_steady(trainer):
                lengths.supply(optimizer, trainer.estimated_stepping_batches, trainer.global_step)
            else:
                _guess_length(trainer, optimizer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        _switch(trainer, training=True)
        for optimizer in filter(lengths.is_open, _ours(trainer).values()):
            if not (trainer.fast_dev_run or _is_steady(trainer)):
                (batches, steps), done = _limits(trainer), trainer.fit_loop.total_batch_idx
                progress = max(done / batches, trainer.global_step / steps)
                lengths.extrapolate(optimizer, progress, done)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        for index, optimizer in _ours(trainer).items():
            prefix = f"optzero{index}" if len(trainer.optimizers) > 1 else "optzero"
            if trainer._logger_connector.should_update_logs:
                module.log_dict(values_to_log(optimizer, prefix), on_step=True, on_epoch=False)
            # `log_dict` would drop those that fall between two of `log_every_n_steps`.
            if health := health_to_log(optimizer, prefix):
                for logger in trainer.loggers:
                    logger.log_metrics(health, trainer.fit_loop.epoch_loop._batches_that_stepped)

    def on_validation_start(self, trainer: Any, _: Any) -> None:
        _switch(trainer, training=False)

    on_train_epoch_end = on_train_end = on_validation_start

    def on_exception(self, trainer: Any, _: Any, error: BaseException) -> None:
        # The user may go on to test or save the model. But a rank that has failed alone must not
        # wait for the others, and a broken device must not hide the first error.
        if trainer.world_size == 1 or isinstance(error, KeyboardInterrupt):
            with suppress(RuntimeError, ConfigError):
                _switch(trainer, training=False)


def follow(trainer: Any) -> None:
    """Gives a trainer that has an optzero optimizer one `Follower`, ahead of its other callbacks.

    Those then see the evaluation weights when they validate, export or save.
    """
    for optimizer in _ours(trainer).values():
        lengths.note(optimizer)
    if _ours(trainer):
        followers = {type(each): each for each in trainer.callbacks if isinstance(each, Follower)}
        others = [each for each in trainer.callbacks if not isinstance(each, Follower)]
        trainer.callbacks = [*(followers.values() or [_follower(_package_of(trainer))]), *others]
        # No hook comes before a checkpoint is gathered, and under `save_weights_only` none after.
        vars(trainer).setdefault("save_checkpoint", partial(_save_checkpoint, trainer))


def _save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _switch(trainer, training=False)
    return type(trainer).save_checkpoint(trainer, *args, **kwargs)


def meet(optimizer: Driven) -> None:
    """Readies an optimizer for a step that no `Follower` has prepared.

    Lightning's Tuner removes all callbacks, and a copy of optzero that is only on the path has no
    entry points.
    """
    trainer = caller(*(f"{package}.trainer.trainer._fit_impl" for package in _PACKAGES))
    if trainer is None or optimizer not in _ours(trainer).values():
        return
    if called_from(*(f"{package}.tuner.lr_finder" for package in _PACKAGES)):
        _refuse_rate_schedule(optimizer, "lr_find", rising=True)
    if called_from(*(f"{package}.callbacks.{name}" for package in _PACKAGES for name in _FINDERS)):
        lengths.supply_for_trial(optimizer)
    elif not any(isinstance(callback, Follower) for callback in trainer.callbacks):
        follow(trainer)
        trainer.callbacks[0].on_train_start(trainer, trainer.lightning_module)
    optimizer.train()


def _package_of(trainer: Any) -> str:
    imported = (name for name in _PACKAGES if name in sys.modules)
    return next(name for name in imported if isinstance(trainer, sys.modules[name].Trainer))


def _follower(package: str) -> Follower:
    return _follower_class(package)()


@cache
def _follower_class(package: str) -> type[Follower]:
    bases = Follower, import_module(package).Callback
    return type("FollowTrainer", bases, {"__reduce__": lambda _: (_follower, (package,))})


def _ours(trainer: Any) -> dict[int, Driven]:
    found = enumerate(map(unwrapped, trainer.optimizers))
    return {index: optimizer for index, optimizer in found if optimizer is not None}


def _has_callback(trainer: Any, *names: str) -> bool:
    return any(base.__name__ in names for each in trainer.callbacks for base in type(each).__mro__)


def _switch(trainer: Any, training: bool) -> None:
    for optimizer in _ours(trainer).values():
        optimizer.train(training)


def _check(trainer: Any, optimizer: Driven) -> None:
    """Refuses the trainer's settings under which the chain would train wrongly."""
    chain = optimizer._binding.blueprint.chain
    for _, node in walk(chain) if trainer.gradient_clip_val else ():
        if isinstance(node, Search) or Trait.HESSIAN in node.traits:
            raise ConfigError(
                f"{label(node)} needs the true gradient of the loss, and Lightning clips it inside "
                "the closure. Leave gradient_clip_val unset. To limit the steps, put ClipNorm in "
                "the chain."
            )
    if _has_callback(trainer, "StochasticWeightAveraging"):
        _refuse_rate_schedule(optimizer, "StochasticWeightAveraging", rising=False)
    averages = _has_callback(trainer, "StochasticWeightAveraging", "WeightAveraging")
    if averages and any_has(chain, Trait.MODES):
        raise ConfigError(
            "This chain keeps weights of its own for evaluation, which Lightning's weight "
            "averaging would overwrite. Remove that callback, or use a chain such as `adamw`."
        )


def _refuse_rate_schedule(optimizer: Driven, tool: str, rising: bool) -> None:
    if any(shape.falls or (rising and shape.rises) for shape in rate_shapes(optimizer)):
        raise ConfigError(
            f"Lightning's {tool} sets the learning rate, and the config's schedule would multiply "
            "it. Remove that schedule from the config. A torch scheduler can take its place: "
            "Lightning sets those aside."
        )


def _is_steady(trainer: Any) -> bool:
    """Whether the trainer knows how often the optimizer will step."""
    automatic = trainer.lightning_module.automatic_optimization
    return automatic and not _has_callback(trainer, "GradientAccumulationScheduler")


def _limits(trainer: Any) -> tuple[float, float]:
    """The most batches, and the most steps of all optimizers together, that the run may take."""
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
    return epochs * trainer.num_training_batches, steps


def _guess_length(trainer: Any, optimizer: Driven) -> None:
    """Assumes that each optimizer steps once for each batch, until the run shows otherwise."""
    configured = optimizer._binding.blueprint.total_steps
    shares_limit = configured == trainer.max_steps and len(trainer.optimizers) > 1
    resumed = steps_taken(optimizer) and optimizer.total_steps
    if shares_limit or (lengths.is_open(optimizer) and not resumed):
        batches, steps = _limits(trainer)
        count = len(trainer.optimizers)
        lengths.supply(optimizer, min(batches, steps / count), trainer.global_step // count)
