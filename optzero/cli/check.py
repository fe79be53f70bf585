"""`optzero check`: validates many configs, and says of each whether it is sound."""

import argparse
import sys

from optzero.cli import configs
from optzero.core.errors import ConfigError
from optzero.optimizer.modular import resolve_config


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a file, or a preset's name")
    configs.key_argument(parser)
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")


def run(options: argparse.Namespace) -> int:
    sound = [_check(config, options.key, options.strict) for config in options.configs]
    return 0 if all(sound) else 1


def _check(config: str, key: str | None, strict: bool) -> bool:
    try:
        doubts = resolve_config(configs.source(config), key).warnings
    except ConfigError as error:
        print(error, file=sys.stderr)
        print(f"{config}: {_counted(len(error.faults), 'fault')}", flush=True)
        return False
    for doubt in doubts:
        print(f"warning: {doubt}", file=sys.stderr)
    print(f"{config}: {_counted(len(doubts), 'warning') if doubts else 'ok'}", flush=True)
    return not (strict and doubts)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
