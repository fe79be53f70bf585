"""The chains that enter a search, and the variants of each that the search may run."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from optzero.config.load.presets import preset_names
from optzero.core.errors import ConfigError, LintWarning, suggest
from optzero.lab.hydra_app.search_space import Dimension, dimensions
from optzero.lab.training.assembly import is_chain
from optzero.lab.training.ledger import OWN
from optzero.lab.tuning.edits import EDITS
from optzero.lab.tuning.host import Host
from optzero.optimizer.modular import Spec

Config = dict[str, Any]

USUAL_FIELDS = ("lr", "*.momentum", "*.beta*", "weight_decay")
"""What is searched if `search` is not given."""

_CARRIED_OVER = ("seed", "compile", "state_dtype", "rounding", "on_load", "layer_decay")


@dataclass(frozen=True)
class Contestant:
    name: str
    config: Config
    """In a `Spec`'s normal form, with the `lr` at which its bracket starts."""
    is_own: bool = False
    """Whether it takes the very steps of the app's own optimizer, so trial 0 stands for it."""

    @property
    def lr(self) -> float:
        return float(self.config["lr"])

    @cached_property
    def dimensions(self) -> list[Dimension]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LintWarning)
            return list(dimensions(self.config))

    def variant(self, settings: Mapping[str, float]) -> Config | None:
        """The config with these settings, or None if the validator or the linter objects."""
        changed = OmegaConf.create(self.config)
        for each in self.dimensions:
            if each.name in settings:
                value = settings[each.name]
                OmegaConf.update(changed, each.key, round(value) if each.whole else value)
        config: Any = OmegaConf.to_container(changed)
        for group in config.get("groups", ()):
            if group.get("lr"):
                group["lr"] = float(f"{group['lr'] * settings['lr'] / self.lr:.6g}")
        try:
            for name, edit in EDITS.items():
                if name in settings:
                    config = edit.apply(config, settings[name])
            config, doubts = _checked(config)
        except ConfigError:
            return None
        return config if doubts <= self._doubts else None

    @cached_property
    def _doubts(self) -> int:
        return _checked(self.config)[1]


def gather(
    names: Sequence[str], host: Host, from_group: Callable[[str], Config | None]
) -> dict[str, Contestant]:
    """The contestants by name. `from_group` reads a chain from the app's config group `optzero`."""
    own = _checked(host.optimizer)[0] if is_chain(host.optimizer) else None
    found: dict[str, Contestant] = {}
    for name in dict.fromkeys(names):
        if name in preset_names():
            contestant = _from_preset(name, host, own)
        else:
            contestant = _from_file(name, host, own, from_group)
        if contestant.name in found:
            raise ConfigError(f"hydra.sweeper.presets: two are called {contestant.name}.")
        found[contestant.name] = contestant
    if own is not None and own.get("lr") and not any(each.is_own for each in found.values()):
        found[OWN] = Contestant(OWN, own, is_own=True)
    return found


def check_patterns(patterns: Sequence[str], contestants: Mapping[str, Contestant]) -> None:
    known = [each for contestant in contestants.values() for each in contestant.dimensions]
    for pattern in patterns:
        if not any(each.matches(pattern) for each in known):
            names = list(dict.fromkeys(each.name for each in known))
            raise ConfigError(
                f"hydra.sweeper.search: nothing matches {pattern}.{suggest(pattern, names)} "
                f"The contestants have {', '.join(names)}."
            )


def _from_preset(name: str, host: Host, own: Config | None) -> Contestant:
    """A preset takes the app's `lr` and decay, and the rest too if it is the app's optimizer."""
    config = Spec(preset=name).to_dict()
    same = str(host.optimizer.get("_target_")).lower().endswith(f".{name}")
    kept = {word: value for word, value in host.words.items() if same or word == "weight_decay"}
    # An lr of 1 belongs to a chain that finds its own step size, and means nothing to others.
    if host.lr and (same or 1 not in (host.lr, config["lr"])):
        config["lr"] = host.lr
    try:
        config = _checked({"preset": name, "lr": config["lr"], **kept})[0]
    except ConfigError:  # It has no node that decays weights.
        same = False
    config = _fitted(config, host, own)
    return Contestant(name, config, config == own or (same and host.twin == name))


def _from_file(
    name: str, host: Host, own: Config | None, from_group: Callable[[str], Config | None]
) -> Contestant:
    path = Path(name).expanduser()
    is_file = path.suffix.lower() in (".yaml", ".yml", ".json")
    source = path if is_file else from_group(name)
    if source is None:
        raise ConfigError(
            f"hydra.sweeper.presets: there is no preset called {name}."
            f"{suggest(name, preset_names())} Give a preset, a .yaml file, or the name of a file "
            "in the app's config group `optzero`."
        )
    config = _checked(source)[0]
    if not config.get("lr"):
        config = _checked(config | {"lr": host.lr or 1.0})[0]
    Spec.load(config)  # Its own doubts are said once, here.
    config = _fitted(config, host, own)
    return Contestant(path.stem if is_file else name, config, config == own)


def _fitted(config: Config, host: Host, own: Config | None) -> Config:
    """With what stays of the app's config under any chain."""
    staying = {key: own[key] for key in _CARRIED_OVER if own and key in own}
    if own and "lr" in own.get("schedules", {}) and "schedules" not in config:
        staying["schedules"] = {"lr": own["schedules"]["lr"]}
        staying |= {key: own[key] for key in ("total_steps",) if key in own}
    return _checked((host.words if host.rigid else {}) | staying | config)[0]


def _checked(source: Config | Path) -> tuple[Config, int]:
    """A chain's normal form, and how many doubts the linter has of it."""
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        config = Spec.load(copy.deepcopy(source)).to_dict()
    config.pop("unknown_keys", None)
    return config, sum(issubclass(each.category, LintWarning) for each in doubts)
