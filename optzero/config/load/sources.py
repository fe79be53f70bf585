"""Turns a path, a mapping or a DictConfig, with its overrides, into one `Document`."""

import gc
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from optzero.config.document import Document, Keys, dotted
from optzero.config.hydra_compat import full_key
from optzero.config.load.interpolation import Interpolator, split
from optzero.config.load.overrides import overridden
from optzero.config.load.presets import preset, preset_names
from optzero.config.load.reader import read_file
from optzero.config.plain import is_omegaconf, plain
from optzero.core.errors import ConfigError, shown


def load(
    source: object,
    key: str | None,
    overrides: Mapping[str, Any],
    beneath: Mapping[str, Any] | None = None,
) -> Document:
    """Reads a config, merges the overrides into it, and resolves its interpolations.

    `key` leads to the optimizer in a larger config. `beneath` is the config that this one will be
    laid over, into whose lists an override may index.
    """
    whole = _resolved(source, key) if is_omegaconf(source) else _whole(source)
    if whole.root:
        at, data = whole.root, whole.data
        whole = replace(whole, data=_nested(at, data))
    else:
        at, data = Interpolator(whole).find(key if key and not is_omegaconf(source) else "")
    if not isinstance(data, dict):
        expected = "expected a mapping with a chain or a preset, such as `chain: [Adam]`"
        raise whole.error(at, f"{expected}, not {shown(data)}.")
    if not {"chain", "preset"} & {*data, *overrides} and (found := list(_configs_in(data, at))):
        keys = " or ".join(found)
        raise whole.error(at, f"the optimizer is at {keys}. Pass that as `key`, or with --key.")
    name = overrides.get("preset", data.get("preset"))
    if isinstance(name, str) and name in preset_names():
        beneath = preset(name).data
    whole = overridden(whole, at, overrides, beneath or {})
    interpolator = Interpolator(whole)
    return replace(whole, data=interpolator.resolve(interpolator.find(dotted(at))[1], at), root=at)


def from_keywords(keywords: Mapping[str, Any]) -> Document:
    """The keyword arguments of `Spec` or `Optimizer`. Nothing in them is interpolated."""
    return Document(plain(keywords), key_unknown=any(map(is_omegaconf, keywords.values())))


def placed_in_host(keywords: Mapping[str, Any]) -> Document:
    """The keywords, rooted where a live Hydra config has them, so that overrides can be pasted.

    `instantiate` passes values without their place. Searching is slow, and so only for errors.
    """
    document = from_keywords(keywords)
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None:
        return document

    def search() -> set[Keys]:
        configs = (item for item in gc.get_objects() if type(item) is omegaconf.DictConfig)
        # One with no key is a copy that the host has cut loose.
        return {key_in_root(item) for item in configs if _holds(item, document.data)} - {()}

    if len(places := search()) > 1:
        gc.collect()  # Some may be left from earlier jobs.
        places = search()
    return Document(document.data, root=places.pop()) if len(places) == 1 else document


def _holds(container: Any, data: Mapping[str, Any]) -> bool:
    """Whether `instantiate` would pass these very values for this part of a config."""
    try:
        own = {key for key in container if not str(key).startswith("_")}
        # The host may add arguments of its own to the call.
        if not own or not own <= data.keys() or not {"chain", "preset"} & own:
            return False
        return all(plain(container[key]) == data[key] for key in own)
    except Exception:  # It is half built, or does not resolve.
        return False


def key_in_root(container: Any) -> Keys:
    """The path from the root of a `DictConfig` to this part of it."""
    return tuple(split(full_key(container)))


def _whole(source: object) -> Document:
    if isinstance(source, str | os.PathLike):
        if source in preset_names() and not os.path.isfile(source):
            raise ConfigError(f"There is no file called {source}. Did you mean preset={source!r}?")
        return _with_chain(read_file(source))
    if source is None or isinstance(source, Mapping | list | tuple):
        return _with_chain(Document(plain({} if source is None else source)))
    raise ConfigError(f"A config is a path, a mapping or a list of nodes, not {shown(source)}.")


def _with_chain(document: Document) -> Document:
    """Reads a config that is a bare list as `chain: [...]`."""
    if not isinstance(document.data, list):
        return document
    lines = {("chain", *path): line for path, line in document.lines.items()}
    return Document({"chain": document.data}, document.file, lines)


def _resolved(container: Any, key: str | None) -> Document:
    """The optimizer in a DictConfig, resolved by OmegaConf with all the caller's resolvers."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        branch = OmegaConf.select(container, key or "", throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{key} cannot be resolved: {str(error).splitlines()[0]}") from None
    if not is_omegaconf(branch):
        raise ConfigError(f"The config has no optimizer at {key}.")
    root = () if OmegaConf.is_list(branch) else key_in_root(branch)
    return replace(_with_chain(Document(plain(branch, root))), root=root)


def _nested(path: Keys, data: Any) -> Any:
    return {path[0]: _nested(path[1:], data)} if path else data


def _configs_in(data: dict[str, Any], path: Keys) -> Iterator[str]:
    for key, value in data.items():
        if isinstance(value, dict) and {"chain", "preset"} & set(value):
            yield dotted((*path, key))
        elif isinstance(value, dict):
            yield from _configs_in(value, (*path, key))
