"""Runs the tuner's own `Search` on the drop-in's tasks, taking each run from their shared file."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import hydra
from omegaconf import DictConfig

from optzero.lab.training.ledger import OWN, Trial, Tuning
from optzero.lab.training.record import Record
from optzero.lab.training.stopping import Watch
from optzero.lab.tuning.contestants import gather
from optzero.lab.tuning.host import Host
from optzero.lab.tuning.search import Search
from scripts.benchmarks.dropin.runs import CONF, TASKS, Result, Runs

Overrides = tuple[str, ...]


@dataclass
class Answer:
    overrides: Overrides
    name: str
    seconds: float
    """Of CPU, for all the search's runs, each as far as it went."""


class App:
    """One task under AdamW. Its rates are the tuned one times powers of 2, so runs are shared."""

    def __init__(
        self, runs: Runs, task: str, presets: Sequence[str], tag: str, size: Overrides = ()
    ) -> None:
        self._runs, self.task, self._tag, self._size = runs, task, tag, size
        self.tuned: float = TASKS[task].lr.adamw
        self.contestants = gather(presets, Host.find(self._compose, "model.optimizer"))
        self._overrides = cache(self._written)

    def overrides(self, name: str, settings: dict[str, float]) -> Overrides:
        return self._overrides(name, tuple(settings.items()))

    def run(self, overrides: Overrides, seed: int, proxy: Sequence[str] = ()) -> Result:
        tag = self._tag if any("optzero" in word for word in overrides) else ""
        return self._runs(self.task, seed, ["host=adamw", *overrides, *(proxy or self._size)], tag)

    def search(
        self, names: Sequence[str], start: float, count: int, seed: int, proxy: Sequence[str] = ()
    ) -> Answer:
        """What the tuner answers in `count` runs, for an app whose rate is `start`."""
        entered = (self.contestants[name] for name in (OWN, *names) if name in self.contestants)
        contestants = {c.name: replace(c, config=c.config | {"lr": start}) for c in entered}
        tuning = Tuning(task=self.task, maximize=False, proxy=list(proxy))
        search = Search(tuning, contestants, [], app_seed=seed)
        while trial := search.next(left := count - len(search.trials)):
            finalists = search.finalists(left) if trial.stage == "final" else []
            search.trials.append(trial)
            overrides = self.overrides(trial.contestant, trial.settings)
            self._play(trial, self.run(overrides, trial.seed, proxy if trial.in_search else ()))
            winner = search.ranked("full") or search.ranked()
            winner = sorted(finalists, key=lambda each: _fresh_loss(each, search.trials)) or winner
        best = winner[0]
        seconds = sum(trial.seconds for trial in search.trials)
        return Answer(self.overrides(best.contestant, best.settings), best.name, seconds)

    def _play(self, trial: Trial, result: Result) -> None:
        """Gives the trial the outcome that the whole run has under the trial's limits."""
        steps = result.curve[-1][0]
        trial.record = Record(task=self.task, metric="loss", maximize=False, labels={})
        watch = Watch("loss", trial.limits)
        for step, loss in result.curve:
            trial.seconds = result.seconds * step / steps
            if ending := watch.see(step, loss):
                trial.status = ending.status
                return
            trial.record.history.append({"step": step, "loss": loss})
        trial.status, trial.score = "finished", result.loss

    def _written(self, name: str, settings: tuple[tuple[str, float], ...]) -> Overrides:
        contestant = self.contestants[name]
        variant = contestant.variant(dict(settings))
        assert variant is not None
        return tuple(contestant.overrides(variant))

    def _compose(self, overrides: list[str]) -> DictConfig:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose("config", [f"task={self.task}", "host=adamw", *overrides])


def _fresh_loss(finalist: Trial, trials: Sequence[Trial]) -> float:
    scores = [t.score or math.inf for t in trials if t.repeats == finalist.number]
    return statistics.fmean(scores or [math.inf])
