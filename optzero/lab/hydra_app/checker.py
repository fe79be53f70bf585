"""Checks the points of a sweep as its jobs will see them, without training."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from torch import nn

from optzero.config.hydra_compat import parse_overrides, sweep_job_config
from optzero.core.errors import ConfigError
from optzero.lab.hydra_app.choices import GROUPS
from optzero.lab.hydra_app.grid import bare_key
from optzero.lab.hydra_app.trial import launcher_of, new_record
from optzero.lab.training import assembly
from optzero.lab.training.console import describe, say
from optzero.lab.training.record import Record, earlier_record
from optzero.lab.training.settings import Settings

_PROGRESS_SECONDS = 2


@dataclass
class _Job:
    """What a check needs of a job's composed config."""

    settings: Settings
    shape: tuple[str, ...]
    """The job's overrides, less their plain values. Jobs of one shape share a composition."""
    subdir: str | None
    choices: dict[str, Any]
    hydra: Any
    """What `HydraConfig` holds in this job or in one like it, since a task may ask."""


class Checker:
    """Composes a sweep's points, validates each, and builds an optimizer for each value.

    Hydra takes a tenth of a second to compose one. So points that differ only in plain values
    share a composition, unless it has interpolations, which might depend on those values.
    """

    def __init__(self, config: DictConfig, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self._last: tuple[object, nn.Module] | None = None
        self._templates: dict[tuple[str, ...], tuple[dict[str, Any], _Job]] = {}
        self._built: set[tuple[tuple[str, ...], str]] = set()
        self._valid: dict[str, dict[str, Any]] = {}
        self._parsed = cache(lambda override: parse_overrides([override])[0].value())

    def check(
        self, points: list[list[str]], axes: list[list[str]], numbered: bool = False
    ) -> list[tuple[Settings, Record]]:
        """`numbered` says that the points are the sweep's jobs, in order."""
        swept = {override for axis in axes if len(axis) > 1 for override in axis}
        checked, faults = [], defaultdict(list)
        names: dict[str, str] = {}
        shown = time.monotonic()
        for number, point in enumerate(points):
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                say(f"Checked {number} of {len(points)} points.")
                shown = time.monotonic()
            name = " ".join(override.lstrip("+") for override in point if override in swept)
            try:
                settings, record = self._one(point, number if numbered else None)
            except MissingConfigException:
                raise
            except Exception as error:
                faults[describe(error)].append(name)
                continue
            checked.append((settings, record))
            key = settings.model_dump_json()
            if numbered and key in names:
                faults[f"This is the same run as {names[key]}."].append(name)
            names.setdefault(key, name)
        if faults:
            raise ConfigError(_summary(faults, len(points)))
        return checked

    def _one(self, point: list[str], number: int | None) -> tuple[Settings, Record]:
        job = self._job(point, number or 0)
        settings = job.settings
        key = repr((settings.optimizer, settings.lr_scale))
        # What a model can refuse follows from a chain's structure and from single values.
        fresh = {(job.shape, each) for each in point} - self._built
        if fresh or not assembly.is_chain(settings.optimizer):
            if "slurm" not in launcher_of(job.choices):  # A login node need not have the device.
                assembly.usable_device(settings)
            with _in_job(job.hydra):
                assembly.make_optimizer(settings, self._task_of(settings))
            self._built |= fresh
        if key not in self._valid:
            self._valid[key] = assembly.checked_config(settings)
        if number is not None and job.subdir is not None:
            earlier_record(self.folder / job.subdir, settings.identity())
        record = new_record(settings, point, job.choices)
        record.optimizer = self._valid[key]
        return settings, record

    def _job(self, point: list[str], number: int) -> _Job:
        values = {bare_key(each): each for each in point if self._is_plain(each, point)}
        shape = tuple(bare_key(each) if each in values.values() else each for each in point)
        if shape in self._templates:
            data, like = self._templates[shape]
            data = copy.deepcopy(data)
            if all(_put(data, key, self._parsed(each)) for key, each in values.items()):
                return replace(like, settings=Settings.from_data(data), subdir=str(number))
        job = sweep_job_config(self.config, point)
        job.hydra.job.num = number
        subdir = OmegaConf.select(job, "hydra.sweep.subdir", throw_on_resolution_failure=False)
        written: Any = OmegaConf.to_container(job)
        hydra = written.pop("hydra")
        with as_job(job, number, self.folder / str(subdir)):
            place = None if subdir is None else str(subdir)
            choices, held = hydra["runtime"]["choices"], HydraConfig.instance().cfg
            found = _Job(Settings.read(job), shape, place, choices, held)
        if hydra["sweep"]["subdir"] == "${hydra.job.num}" and not _is_lazy(written):
            self._templates[shape] = written, found
        return found

    def _is_plain(self, override: str, point: list[str]) -> bool:
        """Whether it only replaces one value, which no other override touches."""
        key, _, text = override.partition("=")
        key, others = key.lstrip("+"), (bare_key(each) for each in point if each is not override)
        if key in GROUPS or key.startswith(("~", "hydra")) or any(sign in key for sign in "/@["):
            return False
        if "{" in text or "???" in text or (override[0] == "+" and override[1] != "+"):
            return False
        return not any(
            f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
            for other in others
            if other not in GROUPS
        )

    def _task_of(self, settings: Settings) -> nn.Module:
        """Only the last task is kept, since a user's may be large."""
        key = settings.task, settings.metric
        if self._last is None or self._last[0] != key:
            task = assembly.make_task(settings)
            if settings.device == "cpu":  # A task meant for a GPU could take very long here.
                assembly.measure(task.eval(), settings.metric)
            self._last = key, task
        return self._last[1]


def _is_lazy(data: dict[str, Any]) -> bool:
    """Whether a config has interpolations or missing values."""
    return "${" in (text := str(data)) or "???" in text


def _put(data: dict[str, Any], key: str, value: Any) -> bool:
    """Replaces the value at a dotted key, or returns False if there is none."""
    holder: Any = data
    *path, last = (int(part) if part.isdigit() else part for part in key.split("."))
    try:
        for part in path:
            holder = holder[part]
        holder[last]
    except (LookupError, TypeError):
        return False
    holder[last] = copy.deepcopy(value)
    return True


@contextmanager
def as_job(config: DictConfig, number: int, folder: Path) -> Iterator[None]:
    """A block in which a config reads as in its job, `${hydra:...}` included."""
    config.hydra.job.num = number
    config.hydra.runtime.output_dir = str(folder)
    with _in_job(None):
        HydraConfig.instance().set_config(config)
        yield


@contextmanager
def _in_job(hydra: Any) -> Iterator[None]:
    before, HydraConfig.instance().cfg = HydraConfig.instance().cfg, hydra
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


def _summary(faults: dict[str, list[str]], total: int) -> str:
    count = sum(map(len, faults.values()))
    lines = [f"Nothing was trained: {count} of the {total} points checked cannot run."]
    for fault, names in faults.items():
        more = [f"and {len(names) - 5} more"] if len(names) > 5 else []
        lines += ["", *filter(None, names[:5]), *more]
        lines += [f"    {line}" for line in fault.splitlines()]
    return "\n".join(lines)
