"""Gives every Hydra app the presets, as the config groups `optzero` and `optzero/keep`.

Hydra runs this module in every app of the environment, so it imports neither optzero nor torch.

Merging a preset overwrites the `_target_` of the app's own optimizer, so each option of
`optzero/keep` is merged in two steps. The first sets one key to an interpolation, and the second
sets that key again. OmegaConf resolves an interpolation before it merges into it, and at that
moment `note_host` copies what the app had to the key `replaces`. The composed config is plain
data, which means the same in any process, with or without a Hydra job.
"""

import re
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

_GROUP = "optzero"
_KEEP = f"{_GROUP}/keep"
_FIRST_STEP = "_note_host"
_RESOLVER = "optzero.note_host"
_HOSTS_OWN = ("lr", "weight_decay", "betas", "eps", "momentum")
_NOTED = ("lr", "betas", "eps", "momentum", "preset", "chain", "nodes")
_FACTORIES = {
    "functools.partial": "_args_",
    "hydra.utils.get_class": "path",
    "hydra.utils.get_method": "path",
    "hydra.utils.get_object": "path",
}
"""Targets that give the app something to call, each with the key that names the class."""
_RELATIVE = re.compile(r"\$\{\s*(oc\.select:\s*)?\.")


class OptzeroSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # A wheel has the configs inside the package, and a checkout has them beside it.
        root = Path(__file__).parents[2]
        packaged = root / "optzero" / "configs"
        presets = (packaged if packaged.is_dir() else root / "configs") / _GROUP
        search_path.append("optzero", f"{OptzeroPresets.scheme()}://{presets}")


class OptzeroPresets(ConfigSource):
    """One folder, seen as a group and its subgroup.

    Putting its parent on the search path would also give the app our `task`, `sweep` and `run`.
    """

    @staticmethod
    def scheme() -> str:
        return "optzero"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        return config_path.strip("/") in ("", _GROUP, _KEEP)

    def is_config(self, config_path: str) -> bool:
        group, name = _split(config_path)
        is_preset = group in (_GROUP, _KEEP) and self._file(name).is_file()
        return is_preset or (group, name) == (_KEEP, _FIRST_STEP)

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = _split(config_path)
        if name == _FIRST_STEP:
            _register_resolver()
            config: Any = OmegaConf.create({"unknown_keys": f"${{{_RESOLVER}:}}"})
        else:
            config = OmegaConf.load(self._file(name))
            config = _keeping(name, config) if group == _KEEP else config
        return ConfigResult(self.provider, self.full_path(), config, header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        group, names = config_path.strip("/"), []
        if results_filter is not ObjectType.CONFIG:
            names += {"": [_GROUP], _GROUP: ["keep"]}.get(group, [])
        if results_filter is not ObjectType.GROUP and group in (_GROUP, _KEEP):
            names += [file.stem for file in Path(self.path).glob("*.yaml")]
        return sorted(names)

    def _file(self, name: str) -> Path:
        return Path(self.path, f"{name}.yaml")


def note_host(*, _parent_: DictConfig) -> None:
    """Copies to `replaces` the optimizer's class, and the values that an override may change."""
    host: Any = OmegaConf.to_container(_parent_)
    if host.get("replaces"):  # It is the saved config of a run under `optzero/keep`.
        return
    target = host.get("_target_")
    if (key := _FACTORIES.get(target)) and key in host:
        named = host[key][0] if key == "_args_" else host
        target = named.get("path") if isinstance(named, dict) else None
        del _parent_[key]
        _parent_["_partial_"] = True
    # Whatever fills a mandatory value is the app's own.
    had = {k: f"${{.{k}}}" if host[k] == "???" else host[k] for k in _NOTED if k in host}
    _parent_["replaces"] = _one_level_down({"target": target, **had})


def _one_level_down(value: Any) -> Any:
    """A copy whose relative interpolations still reach their keys from a mapping further in."""
    if isinstance(value, dict):
        return {key: _one_level_down(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_one_level_down, value))
    return _RELATIVE.sub(r"\g<0>.", value) if isinstance(value, str) else value


def _keeping(name: str, preset: Any) -> DictConfig:
    """The preset less the keys that an app may have. `unknown_keys` must precede `_target_`."""
    own = {key: preset[key] for key in preset if key not in _HOSTS_OWN}
    first = {"defaults": [_FIRST_STEP, "_self_"], "unknown_keys": "warn", "replaces": {}}
    return OmegaConf.create({**first, "preset": name, **own})


def _register_resolver() -> None:
    from omegaconf import __version__

    old = __version__.startswith("2.3.")  # Each release deprecates the other name.
    register: Any = OmegaConf.register_new_resolver if old else OmegaConf.register_resolver
    register(_RESOLVER, note_host, replace=True)


def _split(config_path: str) -> tuple[str, str]:
    group, _, name = config_path.strip("/").rpartition("/")
    return group, name.removesuffix(".yaml")
