"""Makes the runs that a search asks for, within its budget, and keeps their results on disk."""

import json
import math
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra_plugins.optzero_sweeper.job import RESULT
from optzero.core.errors import ConfigError
from optzero.lab.report.wording import duration
from optzero.lab.training.console import say
from optzero.lab.training.ledger import Facts, Trial
from optzero.lab.training.record import Record
from optzero.lab.tuning.faults import NO_NUMBER, Futile, check_app, with_overwritten_rates
from optzero.lab.tuning.folder import set_aside
from optzero.lab.tuning.host import as_override
from optzero.lab.tuning.search import FULL_RUNS, Search
from optzero.lab.tuning.sources import digests, edited
from optzero.lab.tuning.workers import Workers

MOST_CRASHES = 2
"""A run that has raised or died this many times has failed."""

_PROXY_SHARE = 0.25
"""The share of a budget of time that goes to the runs with the proxy."""


@dataclass
class Runner:
    search: Search
    workers: Workers
    folder: Path
    arguments: list[str]
    """The user's own overrides."""
    config_changes: Callable[[], list[str]]
    """How the app's config, composed anew, differs from that of the search."""

    def __post_init__(self) -> None:
        self.tuning, self.trials = self.search.tuning, self.search.trials
        self._began = time.monotonic() - self.tuning.seconds(self.trials)
        self._launched: dict[int, float] = {}

    def run(self) -> None:
        """Runs the search to its end. A place that becomes free is filled at once."""
        goal = "highest" if self.tuning.maximize else "lowest"
        names, ended = ", ".join(self.search.contestants), len(self.trials) - len(self._waiting())
        say(f"Tuning {self.search.own.host.key} for the {goal} result, with {names}.")
        say(f"{f'Going on after {ended} run(s) in' if ended else 'Its files go to'} {self.folder}")
        try:
            for trial in self._waiting():  # Their jobs may have outlived an earlier tuner.
                if (self._place(trial) / RESULT).exists():
                    self._take(trial, "")
            self._fill()
            while self.workers.places:
                number, ending = self.workers.next_ended()
                self._take(next(t for t in self.trials if t.number == number), ending)
                self._fill()
        except Futile as error:
            self.workers.close()
            raise Futile(f"{error}\nThe runs' folders are in {set_aside(self.folder)}") from None
        finally:
            self.workers.close()
        self.tuning.done, self.tuning.caveats = True, self.search.caveats()
        self._save()

    def runs_left(self) -> int:
        """How many more runs may begin."""
        seconds, count = self.tuning.budget
        left = math.inf if count is None else count - len(self.trials)
        if seconds is None:
            return max(0, int(left))
        searching = seconds * (_PROXY_SHARE if self.tuning.proxy else 1) - self._spent()
        cost, size = self._run_cost(), self.workers.size
        fitting = size  # Until a run has ended, there is no telling.
        if cost:
            fitting = round((searching * size - len(self.workers.places) * cost / 2) / cost)
            fitting *= searching > cost / 2
        full = FULL_RUNS if self.tuning.proxy and self._spent() < seconds else 0
        return max(0, int(min(left, fitting + full)))

    def _fill(self) -> None:
        check_app(self.search)
        while len(self.workers.places) < self.workers.size:
            waiting, left = self._waiting(), self.runs_left()
            if (trial := waiting[0] if waiting else self.search.next(left)) is None:
                break
            self._check_unchanged()
            if not waiting:
                self._admit(trial, left)
            self._start(trial)
        self._save()

    def _admit(self, trial: Trial, left: int) -> None:
        finalists = self.search.finalists(left) if trial.stage == "final" else []
        self.tuning.finalists = [each.number for each in finalists]
        if trial.repeats is None and trial.number:
            trial.overrides = self.search.contestants[trial.contestant].overrides(trial.optimizer)
        self.trials.append(trial)

    def _start(self, trial: Trial) -> None:
        self._save()
        trial.save(self._place(trial))
        key = self.tuning.seed_key
        overrides = [
            *self.arguments,
            *(self.tuning.proxy if trial.stage != "full" else ()),
            *trial.overrides,
            *([f"++{key}={trial.seed}"] if key else []),
            f"hydra.sweep.dir={as_override(str(self.folder))}",
            f"hydra.sweep.subdir='{trial.number}'",
        ]
        self._launched[trial.number] = time.monotonic()
        self.workers.start(trial.number, overrides, self._place(trial))

    def _take(self, trial: Trial, ending: str) -> None:
        """Reads how a run went. `ending` is the reason to give if it has left no result."""
        place = self._place(trial)
        result = json.loads((place / RESULT).read_bytes()) if (place / RESULT).exists() else {}
        self.tuning.sources = digests(result.get("sources", ())) | self.tuning.sources
        _read_outcome(trial, result, Record.found_in(place), ending)
        launched = self._launched.pop(trial.number, None)
        trial.cost = trial.seconds if launched is None else time.monotonic() - launched
        trial.crashes += trial.status == "failed"
        if trial.status == "failed" and trial.crashes < MOST_CRASHES and "returned" not in result:
            say(f"#{trial.number} {trial.name} will be tried again. {trial.reason}")
            trial.status, trial.reason, trial.record = "unfinished", "", None
            (place / RESULT).unlink(missing_ok=True)
        trial.save(place)
        if trial.status != "unfinished":
            say(self._progress(trial))
        for spoilt in with_overwritten_rates(self.search):
            say(f"#{spoilt.number} is void: the app sets lr itself. The search varies lr_scale.")
            self.tuning.overwrites_lr = True
            self.trials.remove(spoilt)
            shutil.rmtree(self._place(spoilt))

    def _check_unchanged(self) -> None:
        """Each run reads the app's code and configs anew."""
        found = [f"{file} has changed" for file in edited(self.tuning.sources)]
        if found := found or self.config_changes():
            raise ConfigError(
                f"{found[0]}, so more runs could not be compared with those so far. The same "
                "command goes on with this search if you undo that. To edit the app while it is "
                "being tuned, tune a copy."
            )

    def _progress(self, trial: Trial) -> str:
        stage = f"seed {trial.seed}" if trial.stage == "final" else trial.stage
        result = f"{trial.status}. {trial.reason}" if trial.score is None else f"{trial.score:.5g}"
        done = sum(each.status != "unfinished" for each in self.trials)
        seconds, count = self.tuning.budget
        left = (self.runs_left() + len(self.trials) - done) * self._run_cost() / self.workers.size
        runs = f"{done} of {count} runs" if count else f"{done} runs"
        wait = "" if self.tuning.proxy and not seconds else f", about {duration(left)} left"
        leaders = [f"{each.name} ({each.score:.5g})" for each in self.search.ranked()[:1]]
        return (
            f"#{trial.number} [{stage}] {trial.name}: {result}\n"
            f"   {runs}{wait}. Leader: {leaders[0] if leaders else 'none yet'}"
        )

    def _waiting(self) -> list[Trial]:
        """The trials that have no result, and are not running."""
        going = self.workers.places
        return [t for t in self.trials if t.status == "unfinished" and t.number not in going]

    def _run_cost(self) -> float:
        """The seconds of a whole run of a leading optimizer, or 0 before any has ended."""
        costs = [trial.cost for trial in self.search.ranked()[:3] or self.trials if trial.cost]
        return statistics.fmean(costs or [0])

    def _spent(self) -> float:
        return time.monotonic() - self._began

    def _save(self) -> None:
        self.tuning.spent = self._spent()
        self.tuning.save(self.folder)

    def _place(self, trial: Trial) -> Path:
        return self.folder / str(trial.number)


def _read_outcome(trial: Trial, result: dict[str, Any], record: Record | None, ending: str) -> None:
    trial.facts, trial.seconds = Facts(**result.get("facts", {})), result.get("seconds", 0)
    trial.record, trial.status = record, "failed"
    if not result:
        trial.reason = ending
    elif record and record.status in ("stopped", "diverged"):
        trial.status, trial.reason = record.status, record.reason
    elif "error" in result:
        trial.reason = f"{result['error'].rstrip('.')}. See {trial.number}/error.txt."
    elif record and record.status == "failed":
        trial.reason = record.reason
    elif "returned" in result:
        trial.reason = f"{NO_NUMBER}, and it returned {result['returned']}."
    elif math.isfinite(result["score"]):
        trial.status, trial.score = "finished", result["score"]
    else:
        trial.status, trial.reason = "diverged", f"The app returned {result['score']}."
