"""Gives every Hydra app the config group `optzero`, whose options are the presets.

Hydra runs this module in every app of the environment, so it imports neither optzero nor torch.
"""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_GROUP = "optzero"


class OptzeroSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # A wheel has the configs inside the package, and a checkout has them beside it.
        root = Path(__file__).parents[2]
        packaged = root / "optzero" / "configs"
        presets = (packaged if packaged.is_dir() else root / "configs") / _GROUP
        search_path.append("optzero", f"{OptzeroPresets.scheme()}://{presets}")


class OptzeroPresets(ConfigSource):
    """One folder, seen as one group.

    Putting its parent on the search path would also give the app our `task`, `sweep` and `run`.
    """

    @staticmethod
    def scheme() -> str:
        return "optzero"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        return config_path.strip("/") in ("", _GROUP)

    def is_config(self, config_path: str) -> bool:
        group = config_path.strip("/").rpartition("/")[0]
        return group == _GROUP and self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        config = OmegaConf.load(self._file(config_path))
        return ConfigResult(self.provider, self.full_path(), config, header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path.strip("/") == "" and results_filter is not ObjectType.CONFIG:
            return [_GROUP]
        if config_path.strip("/") == _GROUP and results_filter is not ObjectType.GROUP:
            return sorted(file.stem for file in Path(self.path).glob("*.yaml"))
        return []

    def _file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.rpartition('/')[2].removesuffix('.yaml')}.yaml")
