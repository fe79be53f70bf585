"""Settles each setting that both `TrainingArguments` and an optimizer's config can give.

A value that the user wrote beats a default, on whichever side it stands.
"""

from typing import Any

from transformers import TrainingArguments

from optzero.config.resolve.lint import inner_momenta
from optzero.config.resolve.routes import needs_lr
from optzero.core.errors import ConfigError, warn
from optzero.core.node import nodes_taking, word_value
from optzero.hosts.driven import Driven, steps_taken
from optzero.nodes.adam.adam import Adam

Group = dict[str, Any]

_ARGUMENTS = {
    "lr": ("learning_rate",),
    "weight_decay": ("weight_decay",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "momentum": ("adam_beta1",),
}


def adopt_arguments(trainer: Any, optimizer: Driven) -> None:
    """Rebuilds the optimizer with those of the trainer's arguments that its config leaves open."""
    if steps_taken(optimizer):  # Its run has begun, with the settings that it has.
        return
    overrides, passed = {}, optimizer._binding.roster.passed.groups
    for word in _ARGUMENTS:
        if (value := _written_value(trainer.args, word, optimizer)) is None:
            continue
        if _config_sets(optimizer, word):
            if value != optimizer.defaults.get(word):
                _warn_of_both(optimizer, word, value)
        elif not all(word in group for group in passed):  # A group's own value beats any other.
            overrides[word] = value
    groups = _with_decay(trainer, optimizer, bool(overrides.get("weight_decay")))
    changed = {word: v for word, v in overrides.items() if v != optimizer.defaults.get(word, 0)}
    _check(optimizer, changed, has_scheduler=trainer.lr_scheduler is not None)
    if trainer.lr_scheduler is None and (changed or groups):
        optimizer._rebuild(groups or passed, **changed)


def _is_written(args: Any, name: str) -> bool:
    # An argument that was left out is the very object of the default. `5e-5`, typed, is another.
    return getattr(args, name) is not getattr(TrainingArguments, name)


def _written_value(args: Any, word: str, optimizer: Driven) -> Any:
    """What the user's arguments say of one of torch's words, or None."""
    names, chain = _ARGUMENTS[word], optimizer._binding.blueprint.chain
    written = {name for name in names if _is_written(args, name)}
    # The first beta of schedule-free AdamW is the `momentum` of ScheduleFree, and not Adam's.
    is_free = any(isinstance(node, Adam) for _, node, _ in inner_momenta(chain))
    if word != ("momentum" if is_free else "betas"):
        written.discard("adam_beta1")
    if not written:
        return None
    if word in ("betas", "eps"):  # These arguments are Adam's by name.
        takers = nodes_taking(chain, word)
        if word not in optimizer.defaults or not all(isinstance(node, Adam) for node in takers):
            return None
    if word != "betas":
        return getattr(args, names[0])
    pairs = zip(names, optimizer.defaults[word], strict=True)
    return tuple(getattr(args, name) if name in written else own for name, own in pairs)


def _config_sets(optimizer: Driven, word: str) -> bool:
    """Whether the user's config sets a word, at the top level or in a node's own field."""
    resolved = optimizer._binding.resolved
    if word in resolved.written:
        return True
    for node in nodes_taking(resolved.blueprint.chain, word):
        default = word_value(type(node).model_construct(), word)
        inherited = resolved.keywords.get(word, default)
        if word_value(node, word) != (tuple(inherited) if word == "betas" else inherited):
            return True
    return False


def _warn_of_both(optimizer: Driven, word: str, value: Any) -> None:
    used = value if any(g.get(word) == value for g in optimizer.param_groups) else "the config's"
    warn(
        f"The Trainer's {' and '.join(_ARGUMENTS[word])} is {value}, and the optimizer's config "
        f"sets another {word}. As with a torch optimizer, {used} is used. Remove one."
    )


def _with_decay(trainer: Any, optimizer: Driven, from_arguments: bool) -> list[Group] | None:
    """Groups that decay the weights which the trainer would, or None if no change is needed.

    The trainer exempts biases and norms. Its own groups all have `weight_decay` 0 if its argument
    was left out, which must not cancel the config's.
    """
    groups = optimizer._binding.roster.passed.groups
    cancelled = (
        not _is_written(trainer.args, "weight_decay")
        and all(group.get("weight_decay") == 0 for group in groups)
        and _config_sets(optimizer, "weight_decay")
    )
    if not cancelled and not (from_arguments and all("weight_decay" not in g for g in groups)):
        return None
    names = set(trainer.get_decay_parameter_names(trainer.model))
    decayed = {param for name, param in trainer.model.named_parameters() if name in names}
    divided = []
    for group in groups:
        shared = {key: value for key, value in group.items() if key != "weight_decay"}
        for decays, exemption in ((True, {}), (False, {"weight_decay": 0.0})):
            places = [i for i, param in enumerate(group["params"]) if (param in decayed) == decays]
            lists = group.keys() & {"params", "param_names"}
            if places or (decays and not group["params"]):
                part = {key: [group[key][place] for place in places] for key in lists}
                divided.append(shared | part | exemption)
    return divided


def _check(optimizer: Driven, changed: dict[str, Any], has_scheduler: bool) -> None:
    if "lr" in changed and not needs_lr(optimizer._binding.blueprint.chain):
        raise ConfigError(
            f"This chain finds its own step size, and the Trainer's learning_rate of "
            f"{changed['lr']} would scale it down. Remove learning_rate, or give the optimizer "
            f"`lr={optimizer.defaults['lr']}`."
        )
    chain = optimizer._binding.blueprint.chain
    if changed.get("weight_decay") and not nodes_taking(chain, "weight_decay"):
        raise ConfigError(
            "The Trainer has a weight_decay, but no node of the chain takes one. Remove it, or "
            "add WeightDecay to the chain."
        )
    if changed and has_scheduler:
        settings = ", ".join(f"{word}={value}" for word, value in changed.items())
        raise ConfigError(
            "The Trainer's arguments cannot reach an optimizer that already has a scheduler. "
            f"Build the optimizer with `{settings}`."
        )
