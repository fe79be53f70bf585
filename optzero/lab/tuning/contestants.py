"""The optimizers that enter a search, and the overrides that give the app a variant of each."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from hydra.utils import get_object
from omegaconf import OmegaConf

from optzero.config.load.presets import preset_names
from optzero.config.load.reader import read_file
from optzero.config.plain import plain
from optzero.config.resolve.export import as_data
from optzero.core.errors import ConfigError, suggest
from optzero.hosts.keep import Replaced, kept
from optzero.lab.hydra_app.search_space import Dimension, dimensions
from optzero.lab.training.assembly import is_chain
from optzero.lab.training.ledger import OWN
from optzero.lab.tuning.host import Config, Host
from optzero.optimizer.modular import Spec, resolve_config

Settings = dict[str, float]

_CARRIED_OVER = ("seed", "compile", "state_dtype", "rounding", "on_load", "layer_decay")
_STRUCTURE = {"nodes", "groups", "prepend", "append", "replaces"}


@dataclass(frozen=True)
class Contestant:
    """A chain, or an optimizer of another package, of which only `lr` is searched."""

    name: str
    host: Host
    config: Config
    """At the rate from which its search starts. A chain is in a `Spec`'s normal form."""
    entry: list[str]
    """The overrides that give the app `config`."""
    twin: "Contestant | None" = None
    """For an optimizer of torch's, the chain that takes the same steps, and has fields."""

    @cached_property
    def lr(self) -> float | None:
        """Its first rate, or None if it has none to search."""
        lr = self.config.get("lr")
        if "lr" not in self.config and not is_chain(self.config):
            with suppress(Exception):  # Importing runs a package's code, which may raise anything.
                lr = inspect.signature(get_object(self.config["_target_"])).parameters["lr"].default
        return float(lr) if isinstance(lr, int | float) and lr > 0 else None

    @cached_property
    def dimensions(self) -> list[Dimension]:
        if not is_chain(self.config):
            return self.twin.dimensions if self.twin else []
        return [each for each in dimensions(self.config) if not each.name.startswith("lr_like.")]

    def variant(self, settings: Settings, app_lr: float | None = None) -> Config | None:
        """The config with these settings, or None if the validator or the linter objects.

        `app_lr` is for an app that overwrites `lr` with that. The rate then goes into `lr_scale`.
        """
        if not is_chain(self.config):
            if settings.keys() - {"lr"} or app_lr:
                return self.twin.variant(settings, app_lr) if self.twin else None
            return self.config | settings
        if settings.keys() - {"lr", *(each.name for each in self.dimensions)}:
            return None
        changed = OmegaConf.create(self.config)
        for each in self.dimensions:
            if each.name in settings and each.name != "lr":
                value = settings[each.name]
                OmegaConf.update(changed, each.key, round(value) if each.whole else value)
        config: Config = plain(changed)
        if "lr" in settings and self.lr:
            _set_rate(config, settings["lr"], app_lr)
        try:
            config, doubts = _checked(config)
        except ConfigError:
            return None
        return config if doubts <= _checked(self.config)[1] else None

    def overrides(self, variant: Config) -> list[str]:
        """The entry and what differs from it, or all of `variant` if that would merge amiss."""
        if self.twin and is_chain(variant):
            return self.twin.overrides(variant)
        changes = [self.host.setting(*change) for change in _changes(self.config, variant)]
        keys = {change.partition("=")[0].lstrip("+") for change in changes}
        short = [w for w in self.entry if w.partition("=")[0].lstrip("+") not in keys] + changes
        if not is_chain(variant) or _composed(self.host, short) == variant:
            return short
        return self.host.replacing(variant)


def gather(names: Sequence[str], host: Host) -> dict[str, Contestant]:
    """The contestants by name: the app's own optimizer, and each of `names` that is another."""
    own = _own(host)
    found = {OWN: own}
    for name in dict.fromkeys(names):
        is_preset = name in preset_names()
        contestant = _from_preset(name, host) if is_preset else _from_file(name, host, own)
        if contestant.name in found:
            raise ConfigError(f"hydra.sweeper.presets: two are called {contestant.name}.")
        if not (is_preset and _is_same_method(contestant.config, (own.twin or own).config)):
            found[contestant.name] = contestant
    return found


def _own(host: Host) -> Contestant:
    if is_chain(host.optimizer):
        return Contestant(OWN, host, _checked(host.optimizer)[0], [])
    target, twin = host.optimizer["_target_"], None
    if target.startswith("torch.optim.") and (name := Replaced(target, host.optimizer).preset):
        with suppress(ConfigError):
            twin = _from_preset(name, host)
    return Contestant(OWN, host, host.optimizer, [], twin)


def _from_preset(name: str, host: Host) -> Contestant:
    """What `optzero/keep` makes of a preset: by that group, if the app's config can take it."""
    own, entry = host.optimizer, [f"+optzero/keep@{host.key}={name}"]
    if not host.rigid and not own.keys() & _STRUCTURE and (config := _composed(host, entry)):
        return Contestant(name, host, config, entry)
    if is_chain(own):
        own = _checked(own)[0]
        method = ("lr", "lr_like", "chain", "nodes", "weight_decay", "betas", "eps", "momentum")
        own = {key: own[key] for key in method if key in own} | _staying(own)
    return _written_out(name, host, _without_note(kept(own, name)))


def _from_file(name: str, host: Host, own: Contestant) -> Contestant:
    """A file's optimizer starts at its own `lr`. It may be a chain, or have any `_target_`."""
    path = Path(name).expanduser()
    source: Path | Config
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        name, data, source = path.stem, read_file(path).data, path
    else:
        data = source = _in_group(name, host)
    if isinstance(data, dict) and not is_chain(data):
        return _of_another_package(name, host, plain(OmegaConf.create(data)))
    has_rate = isinstance(data, dict) and data.keys() & {"lr", "preset"}
    rate: Config = {} if has_rate else {"lr": own.lr}
    config = Spec.load(source, **rate).to_dict()  # Its doubts are said once, here.
    staying = _staying(own.config) if is_chain(own.config) else {}
    return _written_out(name, host, {"lr": 1.0} | staying | config)


def _of_another_package(name: str, host: Host, config: Config) -> Contestant:
    config.pop("_partial_", None)  # That is the app's to say.
    try:
        get_object(config["_target_"])
    except Exception as error:
        raise ConfigError(
            f"hydra.sweeper.presets: {config['_target_']}, the _target_ of {name}, cannot be "
            f"imported ({error.__cause__ or error}). Install its package, or mend the name."
        ) from error
    return Contestant(name, host, config, host.replacing(config))


def _in_group(name: str, host: Host) -> Config:
    """A file of the app's config group `optzero`, resolved within the app's config."""
    if name.replace("-", "_").replace("/", "_").isidentifier():
        with suppress(MissingConfigException):
            return dict(plain(host.compose([f"+optzero@contestant={name}"]).contestant))
    raise ConfigError(
        f"hydra.sweeper.presets: there is no preset called {name}."
        f"{suggest(name, preset_names())} Give a preset, a .yaml file, or the name of a file "
        "in the app's config group `optzero`."
    )


def _written_out(name: str, host: Host, config: Config) -> Contestant:
    entry = host.replacing(config)
    try:
        return Contestant(name, host, _checked(host.optimizer_with(entry))[0], entry)
    except (ConfigError, HydraException) as error:
        raise ConfigError(f"{name} cannot take the place of {host.key}: {error}") from error


def _staying(own: Config) -> Config:
    """What stays of the app's own chain under any other."""
    staying = {key: own[key] for key in (*_CARRIED_OVER, "total_steps") if key in own}
    if "lr" in own.get("schedules", {}):
        staying["schedules"] = {"lr": own["schedules"]["lr"]}
    return staying


def _is_same_method(config: Config, own: Config) -> bool:
    """Whether two chains take the same steps. Without decay, its place makes no difference."""

    def method(chain: Config) -> list[Any]:
        nodes = [n for n in chain["chain"] if n != "WeightDecay" or chain.get("weight_decay")]
        return [nodes, chain.get("nodes")]

    return is_chain(own) and method(config) == method(own)


def _set_rate(config: Config, lr: float, app_lr: float | None) -> None:
    if app_lr is None:
        for group in config.get("groups", ()):
            if group.get("lr"):
                group["lr"] = float(f"{group['lr'] * lr / config['lr']:.6g}")
        config["lr"] = lr
    # With `host.lr`, the optimizer brings the app's rates to the level of its own.
    elif (scale := lr / (config["lr"] if "host" in config else app_lr)) != 1:
        config["lr_scale"] = float(f"{config.get('lr_scale', 1) * scale:.6g}")


def _changes(old: Config, new: Config, path: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and the values that `new` has and `old` has not."""
    for key, value in new.items():
        if isinstance(value, dict):
            inner = old.get(key)
            yield from _changes(inner if isinstance(inner, dict) else {}, value, f"{path}{key}.")
        elif key not in old or value != old[key]:
            yield f"{path}{key}", value


def _composed(host: Host, overrides: list[str]) -> Config | None:
    """The chain that the app gets with these overrides, or None if they are refused."""
    try:
        return _checked(host.optimizer_with(overrides))[0]
    except (ConfigError, HydraException):
        return None


def _checked(source: Config) -> tuple[Config, int]:
    """A chain's normal form, and how many doubts the linter has of it."""
    resolved = resolve_config(source)
    return _without_note(as_data(resolved.keywords)), len(resolved.warnings)


def _without_note(config: Config) -> Config:
    """Without the account of the app's settings that `optzero/keep` adds for the log."""
    level = config.pop("host", {}).get("lr")
    host = {"note": "A scheduler gives only the shape of lr.", "lr": level}
    return config | {"host": host} if level else config
