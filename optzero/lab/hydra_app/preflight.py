"""Checks a run, or every point of a sweep, before any of it starts."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override

from optzero.core.errors import ConfigError
from optzero.lab.hydra_app import grid
from optzero.lab.hydra_app.checker import Checker, as_job
from optzero.lab.hydra_app.command import CURRENT
from optzero.lab.hydra_app.search_space import search_space
from optzero.lab.hydra_app.trial import new_record
from optzero.lab.training import assembly
from optzero.lab.training.console import quietly, say
from optzero.lab.training.ledger import TUNING
from optzero.lab.training.lock import locked
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.record import PLAN, Plan, changes, earlier_record
from optzero.lab.training.settings import Settings


class Refusal(BaseException):
    """Carries its cause past Hydra, which turns a callback's `Exception` into a warning."""


class Preflight(Callback):
    """The Hydra callback that refuses a bad command, and otherwise writes its `plan.json`."""

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with _refusing():
            _prepare_run(config)

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with _refusing(), flag_override(config.hydra, "readonly", False):
            _prepare_sweep(config)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        with quietly():  # Or each optimizer that is built for a check would log its summary.
            yield
    except Exception as error:
        raise Refusal from error


def _prepare_run(config: DictConfig) -> None:
    folder = Path(config.hydra.run.dir).resolve()
    with as_job(job := copy.deepcopy(config), 0, folder):
        settings = Settings.read(job)
        if settings.search or config.hydra.sweeper.get("params"):
            raise ConfigError("This config describes a sweep. Add -m.")
        assembly.checked_config(settings)
        assembly.usable_device(settings)
        if settings.dry_run:
            assembly.make_optimizer(settings, assembly.make_task(settings))
    if Ranks.from_environment().leads:
        _refuse_tuned(folder)
        earlier_record(folder, settings.identity())
        record = new_record(settings, config.hydra.overrides.task, config.hydra.runtime.choices)
        _begin(folder, settings, sweep=False, count=1, runs=[record])


def _prepare_sweep(config: DictConfig) -> None:
    """Checks a grid point by point, or hands a search to its own checks."""
    if Ranks.from_environment().count > 1:
        raise ConfigError("torchrun launches one run. For a sweep, use -m hydra/launcher=joblib.")
    sweeper, folder = config.hydra.sweeper, Path(config.hydra.sweep.dir).resolve()
    typed = [str(each) for each in OmegaConf.to_container(config.hydra.overrides.task) or ()]
    # The command line beats a sweep's file, whether or not the two spell a key with the same `+`.
    listed = [
        CURRENT.get().choices.translate(f"{key}={value}")
        for key, value in (sweeper.get("params") or {}).items()
        if grid.bare_key(key) not in map(grid.bare_key, typed)
    ]
    if sweeper._target_.endswith(".OptzeroSweeper"):
        _prepare_tuning(config, Checker(config, folder), typed)
        return
    _refuse_tuned(folder)
    is_grid = sweeper._target_.endswith(".BasicSweeper")
    axes = grid.axes([*listed, *typed], intervals=not is_grid)
    config.hydra.overrides.task = [*listed, *typed]
    if sweeper.get("params"):
        _tell_sweeper(config, "params", None)
    checker = Checker(config, folder)
    if is_grid:
        points = checker.check(grid.every_point(axes), axes, numbered=True)
        settings, runs = points[0][0], [record for _, record in points]
        if settings.search:
            raise ConfigError(
                "search needs the Optuna sweeper or the tuner. Add sweep=optuna or sweep=tune."
            )
        _begin(folder, settings, sweep=True, count=len(runs), runs=runs)
    else:
        _prepare_search(config, checker, axes)


def _prepare_tuning(config: DictConfig, checker: Checker, typed: list[str]) -> None:
    """Checks the run as it stands, and passes its settings on. The tuner checks its own."""
    axes = grid.axes(typed, intervals=True)
    [(settings, _)] = checker.check([[axis[0] for axis in axes]], axes)
    direction = "maximize" if settings.maximize else "minimize"
    given = "hydra.sweeper.direction" in map(grid.bare_key, config.hydra.overrides.hydra)
    if given and config.hydra.sweeper.direction != direction:
        raise ConfigError(
            f"hydra.sweeper.direction: `optzero run` will {direction} {settings.metric}. "
            "Leave it out, and set `metric` or `maximize`."
        )
    _tell_sweeper(config, "direction", direction)
    if settings.search:
        _tell_sweeper(config, "search", settings.search)


def _prepare_search(config: DictConfig, checker: Checker, axes: list[list[str]]) -> None:
    """Checks a search by Optuna or another sweeper, and gives it the ranges of `search`."""
    sweeper = config.hydra.sweeper
    points = checker.check(grid.one_at_a_time(axes), axes)
    settings, first = points[0]
    if len({(each.metric, each.maximize) for each, _ in points}) > 1:
        raise ConfigError("A search needs one metric. Search each task on its own.")
    space = search_space(settings, axes)
    base = [axis[0] for axis in axes]
    written = grid.axes(space, intervals=True)
    checker.check([[*base, end] for axis in written for end in axis], written)
    if not any(len(axis) > 1 for axis in (*axes, *written)):
        raise ConfigError(
            "There is nothing to search. Add 'search=[lr]', or a range of your own. "
            "A key that an override sets to one value is not searched."
        )
    config.hydra.overrides.task.extend(space)
    if "optuna" in sweeper._target_:
        _tell_sweeper(config, "direction", "maximize" if settings.maximize else "minimize")
        # With a seed, a resumed search asks for the same trials again, and finds them done.
        if sweeper.sampler.get("seed", 0) is None:
            _tell_sweeper(config, "sampler.seed", 0)
    search = {"settings": first.identity, "axes": [*axes, *written]}
    if (checker.folder / PLAN).exists():
        earlier = Plan.load(checker.folder).search
        if earlier != json.loads(json.dumps(search)) or sweeper.get("storage"):
            why = "; ".join(changes(earlier, search)) or "a stored study numbers its trials afresh"
            raise ConfigError(f"{checker.folder} holds another search ({why}). Use another folder.")
    params = dict(override.split("=", 1) for override in space)
    text = OmegaConf.to_yaml({"hydra": {"sweeper": {"params": params}}})
    if space:
        say(f"# The search space\n{text}")
    _begin(checker.folder, settings, sweep=True, count=sweeper.get("n_trials", 0), search=search)
    if space:
        (checker.folder / "search_space.yaml").write_text(text, encoding="utf-8")


def _refuse_tuned(folder: Path) -> None:
    if (folder / TUNING).exists():
        raise ConfigError(f"{folder} holds a search of the tuner. Use another folder.")


def _tell_sweeper(config: DictConfig, key: str, value: str | int | list[str] | None) -> None:
    OmegaConf.update(config.hydra.sweeper, key, value)
    # Each job composes its config anew, and Hydra 1.4 requires that its sweeper be the same.
    config.hydra.overrides.hydra.append(f"hydra.sweeper.{key}={json.dumps(value)}")


def _begin(folder: Path, settings: Settings, **plan: Any) -> None:
    if settings.dry_run:
        say(f"The config is valid, and makes {plan['count']} run(s). This was a dry run.")
        raise SystemExit(0)
    command = CURRENT.get()
    command.held.enter_context(locked(folder))
    if (folder / PLAN).exists() and Plan.load(folder).sweep != plan["sweep"]:
        held = "a single run" if plan["sweep"] else "a sweep"
        raise ConfigError(f"{folder} holds {held}. Use another folder.")
    Plan(arguments=command.arguments, cwd=os.getcwd(), **plan).save(folder)
    command.folder, command.sweep = folder, plan["sweep"]
