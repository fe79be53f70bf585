"""The command `optzero`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from optzero.cli import catalogue, check, explain
from optzero.core.errors import ConfigError, plain_warnings, suggest

_OWN = {
    "check": ("Validate configs.", check.arguments, check.run),
    "explain": ("Show the optimizer that a config makes.", explain.arguments, explain.run),
    "nodes": ("List the nodes, or describe one.", catalogue.arguments, catalogue.nodes),
    "schema": ("Print a JSON Schema of configs, for editors.", None, catalogue.schema),
}
_LAB = {
    "run": "Train on a task, or sweep with -m. Takes Hydra's overrides.",
    "report": "Rank the runs of a sweep.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, or 1 for a faulty config. Wrong arguments exit with 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Formulas have signs that cp1252 lacks.
            stream.reconfigure(errors="backslashreplace")
    try:
        with plain_warnings():
            status = _dispatch(words)
        sys.stdout.flush()
    except (ConfigError, ModuleNotFoundError) as error:
        print(error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # As with `optzero nodes | head`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status


def _dispatch(words: list[str]) -> int:
    command = words[0] if words else "--help"
    if command in _LAB:
        return import_module(f"optzero.lab.{command}").main(words[1:]) or 0
    if command not in _OWN:
        parser = _overview()
        parser.parse_args([command])
        parser.error(f"there is no command {command}.{suggest(command, [*_LAB, *_OWN])}")
    description, arguments, run = _OWN[command]
    parser = argparse.ArgumentParser(f"optzero {command}", description=description)
    if arguments is not None:
        arguments(parser)
    return run(parser.parse_intermixed_args(words[1:]))


def _overview() -> argparse.ArgumentParser:
    commands = _LAB | {name: description for name, (description, _, _) in _OWN.items()}
    parser = argparse.ArgumentParser(
        "optzero",
        usage="optzero [-h] [--version] COMMAND ...",
        description="A configuration-driven optimizer factory for PyTorch.\n\ncommands:\n"
        + "\n".join(f"  {name:<10}{description}" for name, description in commands.items()),
        epilog="`optzero COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"optzero {version('optzero')}")
    return parser
