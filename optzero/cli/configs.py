"""How the commands name a config."""

import argparse
import os

from optzero.config.load.presets import preset_names
from optzero.core.errors import ConfigError, Fault, suggest
from optzero.optimizer.modular import Source


def key_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="where a larger config has its optimizer: model.optimizer")


def source(config: str) -> Source:
    """The file, or else the preset of that name, as `Spec.load` takes it."""
    if os.path.isfile(config) or (os.path.exists(config) and config not in preset_names()):
        return config
    if config in preset_names():
        return {"preset": config}
    message = f"there is no such file or preset.{suggest(config, preset_names())}"
    raise ConfigError([Fault((), message, config)])
