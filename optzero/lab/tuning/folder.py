"""Chooses the folder of a search, and takes up the search that it holds."""

import copy
import glob
import re
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from optzero.core.errors import ConfigError
from optzero.lab.training.console import say
from optzero.lab.training.ledger import ABANDONED, TRIAL, TUNING, Tuning
from optzero.lab.training.lock import locked
from optzero.lab.training.record import METRICS, PLAN, Plan, changes
from optzero.lab.tuning.sources import edited


def claim(config: DictConfig, tuning: Tuning, held: ExitStack) -> tuple[Path, Tuning]:
    """Locks the search's folder. Returns it with `tuning`, or with the earlier search there.

    Hydra's default folder is named by the time, so a repeated command would never find its own.
    If the name holds the time, the latest unfinished search with the same settings is taken up.
    """
    folder = Path(config.hydra.sweep.dir).resolve()
    if _is_named_by_the_time(config) and not (folder / TUNING).exists():
        for path in _searches_beside(folder):
            with suppress(ConfigError):  # It is damaged, or still running.
                earlier = Tuning.load(path.parent)
                if earlier.done or _differences(earlier, tuning):
                    continue
                if not (files := edited(earlier.sources)):
                    held.enter_context(locked(path.parent))
                    return path.parent, _continued(earlier, tuning)
                say(f"{files[0]} has changed since the search in {path.parent}. This is another.")
    held.enter_context(locked(folder))
    if (folder / TUNING).exists():
        earlier = Tuning.load(folder)
        if found := _differences(earlier, tuning):
            raise ConfigError(
                f"{folder} holds another search: {'; '.join(found[:5])}. Use another folder."
            )
        if not (files := edited(earlier.sources)):
            return folder, _continued(earlier, tuning)
        aside = set_aside(folder)
        say(f"{files[0]} has changed, so this is a new search. The old one is in {aside}")
    planned = (folder / PLAN).exists() and Plan.load(folder).count > 0
    if planned or (folder / "multirun.yaml").exists() or (folder / METRICS).exists():
        raise ConfigError(f"{folder} holds other runs. Use another folder.")
    return folder, tuning


def set_aside(folder: Path) -> Path:
    """Moves a search into a folder within its own, so that another can begin there."""
    aside = Path(tempfile.mkdtemp(prefix=ABANDONED, dir=folder))
    for path in [*(trial.parent for trial in folder.glob(f"[0-9]*/{TRIAL}")), folder / TUNING]:
        path.rename(aside / path.name)
    return aside


def _is_named_by_the_time(config: DictConfig) -> bool:
    """Whether the sweep's folder holds `${now:...}`, itself or by way of other keys."""
    fresh = copy.deepcopy(config)
    OmegaConf.clear_cache(fresh)
    _ = fresh.hydra.sweep.dir
    return "now" in OmegaConf.get_cache(fresh)


def _searches_beside(folder: Path) -> list[Path]:
    """The files of the searches whose folders differ from this only in numbers, latest first.

    The path's part that the working folder shares must match, or `app2` would take `app1`'s runs.
    """
    shared = (above for above in folder.parents if Path.cwd().is_relative_to(above))
    base = next(shared, Path(folder.anchor))
    pattern = re.sub(r"\d+", "[0-9]*", glob.escape(str(folder.relative_to(base) / TUNING)))
    return sorted(base.glob(pattern), reverse=True)


def _differences(earlier: Tuning, now: Tuning) -> list[str]:
    """A score is a fact whichever way is better, so the direction may change."""
    old, new = ([w for w in each.command if "sweeper.presets" in w] for each in (earlier, now))
    free = ("direction", "presets") if earlier.keeps_contestants and old == new else ("direction",)
    keys = tuple(f"hydra.sweeper.{key}" for key in free)
    return [text for text in changes(earlier.identity, now.identity) if not text.startswith(keys)]


def _continued(earlier: Tuning, now: Tuning) -> Tuning:
    given = now.model_dump(include={"command", "budget", "maximize", "done"})
    return earlier.model_copy(update=given | {"sources": now.sources | earlier.sources})
