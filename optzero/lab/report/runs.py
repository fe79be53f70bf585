"""Finds the runs under a folder, including those that never started."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from hydra.errors import HydraException

from optzero.core.errors import ConfigError, suggest
from optzero.lab.hydra_app import grid
from optzero.lab.report.trials import as_record, score_name
from optzero.lab.training.health import Health
from optzero.lab.training.ledger import ABANDONED, TUNING, Tuning, trials_in
from optzero.lab.training.record import (
    CLOCKS,
    METRICS,
    PLAN,
    SPARE_METRICS,
    Plan,
    Record,
    usual_direction,
)


@dataclass
class Run:
    record: Record
    folder: Path | None
    """Relative to the report's folder. A run that never started has none."""
    origin: Path
    """The top folder of the command that made it."""
    at_best: bool = False
    """Whether it is scored where its metric was best, and not at its end."""
    health: Health | None = None
    """What its optimizer's monitor measured, if that was on."""

    @property
    def scored(self) -> dict[str, float]:
        """The point of a finished run's history by which it is ranked."""
        record = self.record
        if not self.at_best:
            return record.history[-1]
        points = (point for point in record.history if record.metric in point)
        return (max if record.maximize else min)(points, key=lambda point: point[record.metric])


@dataclass
class Survey:
    runs: list[Run] = field(default_factory=list)
    commands: list[list[str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What a reader must know is missing."""


def survey(root: Path) -> Survey:
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Name one that `optzero run` wrote.")
    found = Survey()
    plans = {}
    for path in sorted(root.rglob(PLAN)):
        try:
            plans[path.parent.relative_to(root)] = Plan.load(path.parent)
        except ConfigError:
            found.remarks.append(f"{path.relative_to(root)} cannot be read, and is left out.")
    tuned = [path.parent.relative_to(root) for path in sorted(root.rglob(TUNING))]
    for origin in (each for each in tuned if not each.name.startswith(ABANDONED)):
        try:
            found.runs += _trials(root, origin)
            found.remarks.append(
                "Most of the tuner's runs had one seed, which flatters the best of them. For the "
                f"winner on fresh seeds, give `optzero report {root / origin}` no other option."
            )
        except ConfigError as error:
            found.remarks.append(f"The search in {root / origin} is left out: {error}")
    files = {path.parent: path for name in (METRICS, SPARE_METRICS) for path in root.rglob(name)}
    for path in sorted(files.values(), key=lambda path: (len(str(path.parent)), path)):
        folder = path.parent.relative_to(root)
        if any(origin in folder.parents for origin in tuned):
            continue
        origin = next((above for above in (folder, *folder.parents) if above in plans), folder)
        if record := Record.found_in(path.parent):
            found.runs.append(Run(record, folder, origin, health=Health.found_in(path.parent)))
        else:
            found.remarks.append(f"{path.relative_to(root)} cannot be read, and is left out.")
    for origin, plan in plans.items():
        found.commands.append(plan.arguments)
        started = [run.record.identity for run in found.runs if run.origin == origin]
        if not plan.runs and len(started) < plan.count:
            found.remarks.append(
                f"The search is unfinished: {len(started)} of its {plan.count} trials have started."
            )
        for record in plan.runs:
            if record.identity in started:
                started.remove(record.identity)
            else:
                found.runs.append(Run(record, None, origin))
    for path in sorted(root.rglob("multirun.yaml")):
        folder = path.parent.relative_to(root)
        if folder in plans:
            continue
        recorded = sum(
            run.folder is not None and folder in run.folder.parents for run in found.runs
        )
        if recorded < (count := _grid_size(path)):
            found.remarks.append(
                f"The sweep in {path.parent} is unfinished: {recorded} of its {count} jobs have a "
                "record."
            )
    if not found.runs:
        problem = (
            f"{root} holds no runs. Name a folder that `optzero run` wrote, or give your own "
            "app a call of optzero.record or the callback optzero.lightning.RecordRun."
        )
        raise ConfigError("\n".join([problem, *found.remarks]))
    return found


def rescored(runs: list[Run], metric: str | None, maximize: bool | None, best: bool) -> list[Run]:
    """The runs as ranked by another of their metrics, or by their best value."""
    finished = [run for run in runs if run.record.status == "finished"]
    lacking = [run for run in finished if metric and metric not in run.record.history[-1]]
    if lacking:
        names = [name for name in lacking[0].record.history[-1] if name not in CLOCKS]
        raise ConfigError(
            f"--metric: the run in {lacking[0].folder} has no final {metric}."
            f"{suggest(metric, names)} It has {', '.join(names)}."
        )
    changed = []
    for run in runs:
        name, higher = metric or run.record.metric, maximize
        if higher is None:
            higher = run.record.maximize if name == run.record.metric else usual_direction(name)
        if higher is None:
            raise ConfigError(f"Add --maximize if a higher {name} is better, and else --minimize.")
        record = run.record.model_copy(update={"metric": name, "maximize": higher})
        changed.append(replace(run, record=record, at_best=best))
    return changed


def _trials(root: Path, origin: Path) -> list[Run]:
    tuning, trials = Tuning.load(root / origin), trials_in(root / origin)
    metric = score_name(trials)
    return [Run(as_record(t, tuning, metric), origin / str(t.number), origin) for t in trials]


def _grid_size(path: Path) -> int:
    """How many jobs another app's sweep has, by Hydra's note of it, or 0 if that does not tell."""
    try:
        hydra = yaml.safe_load(path.read_bytes())["hydra"]
        if not hydra["sweeper"]["_target_"].endswith(".BasicSweeper"):
            return int(hydra["sweeper"].get("n_trials", 0))
        listed = [f"{key}={value}" for key, value in (hydra["sweeper"].get("params") or {}).items()]
        return math.prod(map(len, grid.axes(listed + hydra["overrides"]["task"], intervals=False)))
    except (ConfigError, HydraException, yaml.YAMLError, LookupError, TypeError):
        return 0  # A glob, for one, needs the app.
