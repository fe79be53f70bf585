"""Makes presets and users' own files into options of Hydra's config groups."""

import inspect
import re
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from optzero.config.load.presets import FOLDER, preset_names
from optzero.config.load.reader import read_file
from optzero.core.errors import ConfigError
from optzero.lab.training.assembly import is_chain, with_target
from optzero.lab.training.settings import Settings
from optzero.optimizer.modular import resolve_config

CONFIGS = FOLDER.parent
GROUPS = ("optimizer", "task", "sweep")


class Choices:
    """Fills Hydra's config store, which launchers send to their workers.

    So a file is read once, and editing it does not change a sweep that is under way.
    """

    def __init__(self) -> None:
        self._files: dict[tuple[str, str], Path] = {}
        for name in preset_names():
            alias = {"defaults": [f"/optzero/{name}@_here_"]}
            _store(name, alias, group="optimizer", provider="optzero")

    def translate(self, override: str) -> str:
        """The override as Hydra needs it: names for files, and `++` where optzero checks keys."""
        key, equals, value = override.partition("=")
        if key.lstrip("+") in GROUPS and equals:
            group = key.lstrip("+")
            return f"{group}={','.join(self._option(group, part) for part in value.split(','))}"
        if re.fullmatch(r"\w[\w.\[\]-]*", key) and key.split(".")[0] != "hydra":
            return override if key in Settings.model_fields else f"++{override}"
        return override

    def _option(self, group: str, text: str) -> str:
        path = Path(text.strip().strip("'\""))
        if path.suffix.lower() not in (".yaml", ".yml", ".json"):
            return text
        path = path.expanduser()
        name = self._name(group, path)
        data = _read_optimizer(path) if group == "optimizer" else _read_mapping(path)
        # A task's file may be the task alone, or hold it under `task` beside its budget.
        whole = group == "sweep" or (group == "task" and "_target_" not in data)
        _store(name, data, group=group, package="_global_" if whole else None, provider=str(path))
        return name if re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) else f"'{name}'"

    def _name(self, group: str, path: Path) -> str:
        """The file's stem, or more of its path if a shipped config or another file has that."""
        shipped = FOLDER if group == "optimizer" else CONFIGS / group
        for spelling in (path.stem, str(path), str(path.resolve())):
            name = re.sub(r"[^\w-]+", "_", spelling).strip("_") or "file"
            if (shipped / f"{name}.yaml").exists() or name.lower() in _NOT_NAMES:
                continue
            if self._files.setdefault((group, name), path.resolve()) == path.resolve():
                return name
        raise ConfigError(f"{path} is named too much like another file here. Rename it.")


_NOT_NAMES = ("null", "true", "false", "inf", "nan")


def _store(name: str, config: dict[str, Any], **options: Any) -> None:
    store = ConfigStore.instance().store
    if "replace" in inspect.signature(store).parameters:  # Hydra 1.4 must be told.
        options["replace"] = True
    store(name, config, **options)


def _read_mapping(path: Path) -> dict[str, Any]:
    data = read_file(path).data
    if not isinstance(data, dict):
        raise ConfigError(f"{path}: expected a mapping of settings.")
    return data


def _read_optimizer(path: Path) -> dict[str, Any]:
    data = read_file(path).data
    if not isinstance(data, dict) or (is_chain(data) and "${" not in str(data)):
        resolve_config(path)  # Faults found now come with their lines.
    if not isinstance(data, dict):
        data = {"chain": data}
    data = {key: value for key, value in data.items() if key != "_partial_"}
    return with_target(_rerooted(data, set(data)))


def _rerooted(value: Any, own: set[str]) -> Any:
    """`${lr}` means the file's own key, which is now at `optimizer.lr`. `${steps}` is the run's."""
    if isinstance(value, dict):
        return {key: _rerooted(item, own) for key, item in value.items()}
    if isinstance(value, list):
        return [_rerooted(item, own) for item in value]
    if not isinstance(value, str):
        return value
    reference = r"(\$\{\s*(?:oc\.select:\s*)?)(\w+)"
    return re.sub(reference, lambda m: f"{m[1]}optimizer.{m[2]}" if m[2] in own else m[0], value)
