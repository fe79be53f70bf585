"""How the commands name a config."""

import argparse
import os
from collections.abc import Sequence

from optzero.config.load import overrides
from optzero.config.load.presets import preset_names
from optzero.core.errors import ConfigError, Fault, suggest
from optzero.optimizer.modular import Spec


def key_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="where a larger config has its optimizer: model.optimizer")


def load(config: str, key: str | None, arguments: Sequence[str] = ()) -> Spec:
    """Loads a file, or else the preset of that name, with a command line's overrides."""
    changes = overrides.parse(arguments)
    for name in changes.keys() & {"key", "source"}:  # The arguments of `Spec.load` itself.
        raise ConfigError(f"{name}: a config has no such key. Did you mean --key?")
    if os.path.isfile(config) or (os.path.exists(config) and config not in preset_names()):
        return Spec.load(config, key=key, **changes)
    if config in preset_names():
        return Spec.load({"preset": config}, key=key, **changes)
    message = f"there is no such file or preset.{suggest(config, preset_names())}"
    raise ConfigError([Fault((), message, config)])
