"""The changes to a chain's structure that the tuner tries, each with one number to search."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optzero.core.errors import ConfigError
from optzero.core.fields import SearchRange
from optzero.core.node import Chain, Trait, any_has, walk
from optzero.lab.training.ledger import Facts
from optzero.optimizer.modular import resolve_config

Config = dict[str, Any]
Start = tuple[float, SearchRange | None]


@dataclass(frozen=True)
class Edit:
    start: Callable[[Facts], Start | None]
    """The value to try first and the range to search, or None if it does not suit the app."""
    apply: Callable[[Config, float], Config]
    """Raises ConfigError if the chain has the like already."""
    whole: bool = False


def _warmup_start(facts: Facts) -> Start | None:
    if facts.warms_up or facts.steps < 20:
        return None
    return facts.steps // 10, SearchRange(max(2, facts.steps / 100), facts.steps / 2, log=True)


def _add_warmup(config: Config, steps: float) -> Config:
    nodes = [node for _, node in walk(_chain(config))]
    schedule = config.get("schedules", {}).get("lr") or {}
    rises = any(type(n).__name__ == "Warmup" or getattr(n, "warmup_steps", 0) for n in nodes)
    if rises or schedule.get("warmup") or schedule.get("points"):
        raise ConfigError("The chain has a warm-up.")
    return config | {"chain": [*config["chain"], {"Warmup": round(steps)}]}


def _clip_start(facts: Facts) -> Start:
    """At the app's typical norm, so that it acts on a loss of any scale."""
    norm = float(f"{facts.gradient_norm or 1:.2g}")
    return norm, SearchRange(norm / 30, norm * 3, log=True)


def _add_clipping(config: Config, max_norm: float) -> Config:
    if any_has(_chain(config), Trait.CLIPS):
        raise ConfigError("The chain clips.")
    return config | {"chain": [{"ClipNorm": max_norm}, *config["chain"]]}


def _add_mask(config: Config, _: float) -> Config:
    """Puts the mask after the direction, and so ahead of the decay and the rates that follow."""
    chain, entries = _chain(config), config["chain"]
    if any(type(node).__name__ == "Cautious" for _, node in walk(chain)):
        raise ConfigError("The chain has a mask.")
    at, closing = len(entries), (Trait.DECAYS, Trait.USES_LR, Trait.SCALES)
    while at > 1 and any(map(chain[at - 1].has, closing)):
        at -= 1
    return config | {"chain": [*entries[:at], {"Cautious": {"normalize": True}}, *entries[at:]]}


def _scale_embeddings(config: Config, scale: float) -> Config:
    group = {"match": {"role": "embedding"}, "lr_scale": scale, "fallthrough": True}
    return config | {"groups": [group, *config.get("groups", ())]}


def _chain(config: Config) -> Chain:
    return resolve_config(config).blueprint.chain


EDITS = {
    "embedding_lr_scale": Edit(
        lambda facts: (3, SearchRange(0.1, 30, log=True)) if facts.embeddings else None,
        _scale_embeddings,
    ),
    "warmup": Edit(_warmup_start, _add_warmup, whole=True),
    "clip": Edit(_clip_start, _add_clipping),
    "cautious": Edit(lambda _: (1, None), _add_mask),
}
"""In the order in which they are tried. A small budget reaches only the first few."""
