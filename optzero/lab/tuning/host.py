"""The tuned app's config: where its optimizer and its seed are, and how to replace them."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from optzero.config.load.presets import preset_names
from optzero.config.plain import plain
from optzero.config.resolve.options import IGNORED, IGNORED_IF_FALSE
from optzero.core.errors import ConfigError, shown, suggest
from optzero.core.node import WORDS
from optzero.lab.training.assembly import is_chain, with_target

Config = dict[str, Any]

_BUILDERS = ("optzero.Optimizer", "optzero.Modular", "optzero.Spec", "optzero.build")
_HOW_TO_BUILD = ("_target_", "_partial_", "_recursive_", "_convert_")


@dataclass(frozen=True)
class Host:
    key: str
    optimizer: Config
    """The app's own, resolved."""
    compose: Callable[[list[str]], DictConfig]
    """Gives the app's config with some more overrides."""
    rigid: bool = False
    """Whether it is a dataclass, whose keys can be neither deleted nor set to null."""

    @classmethod
    def find(cls, compose: Callable[[list[str]], DictConfig], key: str | None) -> "Host":
        config = compose([])
        found = list(_optimizers(OmegaConf.to_container(config), ""))
        if key is None and len(found) != 1:
            seen = f"several optimizers: {', '.join(found)}" if found else "no optimizer in sight"
            raise ConfigError(
                f"The app's config has {seen}. Set hydra.sweeper.key to the mapping, with a "
                "_target_, from which the app instantiates the optimizer to tune."
            )
        key = found[0] if key is None else key
        node = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if not isinstance(node, DictConfig) or not (key in found or _builds_optimizer(node)):
            hint = f" The config has one at {' and at '.join(found)}." if found else ""
            raise ConfigError(
                f"hydra.sweeper.key: there is no optimizer at {key}, which must be a mapping with "
                f"the _target_ of one.{hint}"
            )
        return cls(key, _resolved(node), compose, rigid=OmegaConf.get_type(node) is not dict)

    def optimizer_with(self, overrides: list[str]) -> Config:
        """The config that the app instantiates when it is given these overrides."""
        return _resolved(OmegaConf.select(self.compose(overrides), self.key))

    @property
    def foreign_keys(self) -> list[str]:
        """The keys of a torch optimizer that a chain would refuse."""
        known = ("lr", *WORDS, *IGNORED)
        return [
            name
            for name, value in self.optimizer.items()
            if not is_chain(self.optimizer) and name not in known
            if value or name not in IGNORED_IF_FALSE
        ]

    def setting(self, path: str, value: Any) -> str:
        """The override that sets one value in the optimizer's config."""
        return f"{'++' * (path not in self.optimizer)}{self.key}.{path}={as_override(value)}"

    def replacing(self, config: Config) -> list[str]:
        """The overrides that turn the app's optimizer into `config`, with nothing left over."""
        chain, own = is_chain(config), self.optimizer
        written = with_target(config) if chain and not is_chain(own) else dict(config)
        removed = []
        for name, value in own.items():
            harmless = name in IGNORED or (name in IGNORED_IF_FALSE and not value)
            if name in written:
                # Two mappings would merge.
                removed += [name] * (isinstance(value, dict) and value != written[name])
            elif name in _HOW_TO_BUILD or (chain and harmless):
                continue
            elif chain and name in self.foreign_keys and (self.rigid or value is None):
                written["unknown_keys"] = "warn"
            elif chain and name in WORDS and not self.rigid:
                written[name] = None  # Other keys of the app may refer to it.
            elif value is not None and not self.rigid:
                removed.append(name)
        changed = {k: v for k, v in written.items() if k not in own or v != own[k]}
        return [
            *(f"~{self.key}.{name}" for name in removed),
            *("++" * (name in removed) + self.setting(name, changed[name]) for name in changed),
        ]


def _resolved(node: DictConfig) -> Config:
    given = [str(name) for name in node if not OmegaConf.is_missing(node, str(name))]
    return {name: plain(node[name]) for name in given if name != "params"}


def find_seed(config: DictConfig, key: str | None) -> tuple[str | None, int]:
    """The key of the app's seed, if it has one, and the seed on which to search."""
    absent = object()
    value = OmegaConf.select(config, key or "seed", default=absent)
    if value is absent and key is None:
        return None, 0
    if value is absent:
        keys = _keys(OmegaConf.to_container(config), "")
        raise ConfigError(f"hydra.sweeper.seed_key: the config has no {key}.{suggest(key, keys)}")
    if value is not None and type(value) is not int:
        raise ConfigError(
            f"hydra.sweeper.seed_key: {key or 'seed'} is {shown(value)}, not a whole number. "
            "Name the key of the app's seed."
        )
    # Many apps take null, or a negative number, for "any seed", and 0 for false.
    return key or "seed", 1 if value is None or value < 0 else value


def as_override(value: Any) -> str:
    """Plain data in the grammar of Hydra's overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_override, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    special = value.lower() in ("null", "true", "false", "inf", "nan")
    if re.fullmatch(r"[A-Za-z_][\w.]*", value, re.ASCII) and not special:
        return value
    # Backslashes are special only ahead of a quote, the closing one included.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + "\\'" * len(m[2]), value) + "'"


def _optimizers(value: Any, path: str) -> Iterator[str]:
    """The keys of the mappings that look like an optimizer. Nothing is imported to find out."""
    if isinstance(value, dict):
        target = str(value.get("_target_", ""))
        schedules = re.search("schedul|swa_utils", target.replace("schedulefree", ""))
        name = path.rpartition(".")[2].lower()
        named = name == "optimizer" or ("optim" in name and "lr" in value)
        chain = isinstance(value.get("chain"), list) or value.get("preset") in preset_names()
        peer = target and not schedules and (target.startswith("torch.optim.") or named)
        if path and (target in _BUILDERS or peer or (chain and not target)):
            yield path
            return
    for key, item in _items(value):
        if path or key != "hydra":
            yield from _optimizers(item, f"{path}.{key}" if path else str(key))


def _builds_optimizer(node: DictConfig) -> bool:
    """Whether a `_target_` is an optimizer's class, or a function, which may return one."""
    try:
        made = get_object(node["_target_"])
    except Exception:  # Importing runs the app's code, which may raise anything.
        return False
    return not inspect.isclass(made) or issubclass(made, torch.optim.Optimizer)


def _keys(value: Any, path: str) -> Iterator[str]:
    for key, item in _items(value):
        yield f"{path}{key}"
        yield from _keys(item, f"{path}{key}.")


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []
