"""A run's identity: the settings that runs must share to be seeds of one, or to be continued."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

UNSET = "unset"

# These say where a job runs, and not what it computes.
_PLACEMENT = re.compile(r"SLURM_.*|.*RANK|.*_VISIBLE_DEVICES|HOSTNAME")


def app_identity(
    folder: Path, subdir: str | None, labels: Mapping[str, str], optimizer: dict[str, Any]
) -> dict[str, Any]:
    """The identity of a job of a user's app, from the config that Hydra saved in `subdir`.

    Interpolations stay unresolved, since many give each job a name or a path of its own. If Hydra
    saved no config, only the jobs of one sweep are known to share theirs.
    """
    try:
        saved = OmegaConf.load(folder / str(subdir) / "config.yaml")
        config = as_json(OmegaConf.to_container(saved))
    except (OSError, ValueError, yaml.YAMLError):
        here = folder.resolve()
        sweep = next((above for above in here.parents if (above / "multirun.yaml").exists()), here)
        config = {"folder": str(sweep)}
    seed = labels.get("seed", config.get("seed", ""))
    return dict(unmonitored({"seed": str(seed), "optimizer": optimizer, "config": config}))


def variables(config: dict[str, Any]) -> dict[str, str]:
    """The environment variables that a config reads, as `$NAME`, with their `shown_value`."""
    names = re.findall(r"\$\{\s*oc\.env:\s*(\w+)", str(config))
    return {f"${name}": shown_value(name) for name in names if not _PLACEMENT.fullmatch(name)}


def shown_value(variable: str) -> str:
    """An environment variable's value. Text may be a secret, so it is hashed."""
    if (value := os.environ.get(variable)) is None:
        return UNSET
    is_number = re.fullmatch(r"[\d.e+-]{1,8}", value)
    return value if is_number else hashlib.sha256(os.fsencode(value)).hexdigest()[:6]


def unmonitored(config: Any) -> Any:
    """A config without the `monitor` of optzero's optimizers in it, which changes no result."""
    if isinstance(config, list):
        return list(map(unmonitored, config))
    if not isinstance(config, dict):
        return config
    is_ours = config.get("_target_") in ("optzero.Optimizer", "optzero.Spec", "optzero.build")
    return {k: unmonitored(v) for k, v in config.items() if not (is_ours and k == "monitor")}


def as_json(value: Any) -> Any:
    """The value as it would be read back from a record."""
    return json.loads(json.dumps(value, default=str))


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each dotted key at which two configs differ, with both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            inner = f"{path}.{key}" if path else key
            yield from differences(old.get(key, UNSET), new.get(key, UNSET), inner)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        yield from differences(dict(enumerate(old)), dict(enumerate(new)), path)
    elif old != new and repr(old) != repr(new):  # NaN is not equal to itself.
        yield path, old, new
