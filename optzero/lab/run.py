"""`optzero run`: a Hydra app that trains a task with an optimizer, or sweeps."""

import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.utils import env_override
from hydra.errors import MissingConfigException

from optzero.config.hydra_compat import lazy_help_allowed
from optzero.core.errors import not_installed, plain_warnings, suggest
from optzero.lab.hydra_app.choices import CONFIGS, GROUPS
from optzero.lab.hydra_app.command import CURRENT, Command
from optzero.lab.hydra_app.preflight import Refusal
from optzero.lab.hydra_app.trial import trial
from optzero.lab.report.runs import survey
from optzero.lab.report.wording import tally
from optzero.lab.training.assembly import HAS_WHITELIST
from optzero.lab.training.console import describe, say
from optzero.lab.training.ledger import TUNING

_EXTRAS = {
    "hydra/launcher/joblib": "joblib",
    "hydra/launcher/submitit_local": "submitit",
    "hydra/launcher/submitit_slurm": "submitit",
    "hydra/sweeper/optuna": "optuna",
}


def main(argv: list[str]) -> int:
    """Returns 0, or 1 for a bad config, a run with no score, or a sweep in which one failed."""
    command = None
    try:
        with _own_process_state():
            command = Command.parse(argv)
            with command.held:
                _start(command)
            return _close_sweep(command.folder) if command.sweep and command.folder else 0
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        folder = command.folder if command else None
        resume = f" Continue with: optzero run --resume {_typed(folder)}" if folder else ""
        say(f"Interrupted.{resume}", error=True)
        return 130
    except (Refusal, Exception) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        say(_explain(error.__cause__ or error if isinstance(error, Refusal) else error), error=True)
        return 1


def _start(command: Command) -> None:
    sys.argv = ["optzero run", *command.for_hydra()]
    options: dict[str, Any] = {"version_base": "1.3"}
    if HAS_WHITELIST:
        options = {"execution_whitelist": ["optzero.lab.*", "optuna.samplers.*"]}
    token = CURRENT.set(command)
    try:
        # So told, Hydra hands its errors over and does not print their tracebacks.
        with env_override({"HYDRA_FULL_ERROR": "1"}), lazy_help_allowed():
            hydra.main(config_path=str(CONFIGS), config_name="run", **options)(trial)()
    finally:
        CURRENT.reset(token)


@contextmanager
def _own_process_state() -> Iterator[None]:
    """A block with plain warnings, after which the caller has its arguments and folder back."""
    argv, cwd = sys.argv, os.getcwd()
    try:
        with plain_warnings():
            # SQLAlchemy says so of Optuna 2, and the user can do nothing about it.
            warnings.filterwarnings("ignore", "Deprecated API features detected")
            yield
    finally:
        sys.argv = argv
        os.chdir(cwd)


def _close_sweep(folder: Path) -> int:
    if (folder / TUNING).exists():  # The tuner has reported, and passes over failed runs.
        return 0
    records = [run.record for run in survey(folder).runs]
    say(f"{tally(records)}. For the ranking: optzero report {_typed(folder)}")
    return int(any(record.status == "failed" for record in records))


def _explain(error: BaseException) -> str:
    if not isinstance(error, MissingConfigException):
        return describe(error)
    missing = error.missing_cfg_file or ""
    group, _, name = missing.rpartition("/")
    if extra := _EXTRAS.get(missing):
        return not_installed(missing, extra)
    if group in GROUPS:
        options = error.options or ()
        return (
            f"There is no {group} called {name}.{suggest(name, options)}\n"
            f"Give a .yaml file, or one of: {', '.join(options)}."
        )
    return re.split(r"\s*Config search path:", str(error))[0]


def _typed(folder: Path) -> str:
    return shlex.quote(
        str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
