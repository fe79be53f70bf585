"""One job of Hydra's: a run, alone or in a sweep."""

import math
import os
import platform
import traceback
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from optzero.core.errors import ConfigError
from optzero.lab.hydra_app.grid import override_labels
from optzero.lab.training import assembly
from optzero.lab.training.console import outcome, progress_bar, say
from optzero.lab.training.files import replacing
from optzero.lab.training.lock import locked
from optzero.lab.training.loop import Loop
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.record import CHECKPOINT, Record, earlier_record
from optzero.lab.training.settings import Settings


def trial(config: DictConfig) -> float:
    """Trains, and returns the score. A trial that has none gets the worst, and a sweep goes on."""
    hydra = HydraConfig.get()
    sweeping = hydra.mode == RunMode.MULTIRUN
    ranks = Ranks.from_environment()
    settings = Settings.read(config)
    with ranks.connected(), ExitStack() as held:
        folder = ranks.leaders(Path(hydra.runtime.output_dir))
        # The command holds its top folder, and a job may outlive its command, as under SLURM.
        if sweeping and folder.resolve() != Path(hydra.sweep.dir).resolve():
            held.enter_context(locked(folder))
        earlier = ranks.leaders(earlier_record(folder, settings.identity()))
        record = earlier or new_record(settings, hydra.overrides.task, hydra.runtime.choices)
        note = "Already done. " * (record.status in ("finished", "stopped", "diverged"))
        if not note:
            # Bars from several processes would overwrite each other.
            shown = ranks.leads and (not sweeping or launcher_of(hydra.runtime.choices) == "basic")
            _attempt(settings, record, folder, ranks, shown)
    failed = record.status == "failed"
    if ranks.leads or failed:
        prefix = f"#{hydra.job.num} " if sweeping else ""
        say(prefix + note + outcome(record), error=failed)
    if ranks.leads and not sweeping and not failed:
        say(f"The config, the metrics and the checkpoint are in {os.path.relpath(folder)}")
    if record.score is not None:
        return record.score
    if not sweeping:
        raise SystemExit(1)
    return -math.inf if settings.maximize else math.inf


def new_record(settings: Settings, overrides: Iterable[str], choices: Mapping[str, Any]) -> Record:
    """The record of a run that has not started. `choices` are those of its config groups."""
    labels = override_labels(overrides)
    task = choices.get("task")
    return Record(
        task=str(settings.task.get("_target_")) if task in (None, "custom") else task,
        metric=settings.metric,
        maximize=settings.maximize,
        labels={"optimizer": str(choices.get("optimizer")), **labels},
        identity=settings.identity(),
    )


def launcher_of(choices: Mapping[str, Any]) -> str:
    return str(choices["hydra/launcher"])


def _attempt(settings: Settings, record: Record, folder: Path, ranks: Ranks, shown: bool) -> None:
    record.status, record.reason = "unfinished", ""
    log = folder / ("error.txt" if ranks.leads else f"error-rank{ranks.rank}.txt")
    log.unlink(missing_ok=True)
    try:
        _train(settings, record, folder, ranks, shown)
    except Exception as error:
        record.status, record.reason = "failed", str(error)
        if not isinstance(error, ConfigError):
            record.reason = f"{error!r}. The traceback is in {os.path.relpath(log)}"
        with suppress(OSError, ConfigError):  # On a full disk, the reason is still printed.
            log.write_text(traceback.format_exc(), encoding="utf-8")
            if ranks.leads:
                record.save(folder)


def _train(settings: Settings, record: Record, folder: Path, ranks: Ranks, shown: bool) -> None:
    record.optimizer = assembly.optimizer_config(settings)
    if ranks.leads:
        resolved = settings.model_dump() | {"optimizer": record.optimizer, "lr_scale": 1}
        with replacing(folder / "config.yaml") as file:
            file.write(OmegaConf.to_yaml(resolved).encode())
    if settings.threads is not None:
        torch.set_num_threads(settings.threads)
    device = assembly.usable_device(settings)
    record.machine = _machine(device, ranks)
    task = assembly.make_task(settings).to(device)
    loop = Loop(settings, task, assembly.make_optimizer(settings, task), record, folder, ranks)
    if ranks.leaders((folder / CHECKPOINT).exists()):
        loop.restore()
        if ranks.leads:
            say(f"Resuming from step {record.step}.")
    else:
        record.history, record.step, record.train_seconds, record.eval_seconds = [], 0, 0, 0
    with progress_bar(record, shown) as advance:
        loop.run(lambda: advance(loop.progress))


def _machine(device: torch.device, ranks: Ranks) -> str:
    hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    elif device.type != "cpu":
        hardware = device.type
    processes = f", processes: {ranks.count}" if ranks.count > 1 else ""
    return f"torch {torch.__version__}, {hardware}{processes}"
