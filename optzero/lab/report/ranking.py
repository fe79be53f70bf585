"""Reads the runs under a folder, pools their seeds and ranks them."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from optzero.core.errors import ConfigError, suggest
from optzero.lab.report.runs import Run
from optzero.lab.training.identity import differences

Point = dict[str, float]

# Overrides that do not tell one entry of a ranking from another.
_NOT_COMPARED = ("seed", "task", "sweep", "search", "checkpoint_seconds", "dry_run")
# Configs that differ in more keys than this are labelled by their folders.
_MOST_EDITS = 3


@dataclass
class Entry:
    """One setting of the swept values, with a run for each seed."""

    labels: dict[str, str]
    runs: list[Run]
    rank: int | None = None
    edges: list[str] = field(default_factory=list)
    """Where this is the best of its family: the swept numbers that lie on the grid's edge."""

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.record.status == "finished"]

    @property
    def broken(self) -> bool:
        return any(run.record.status in ("diverged", "failed") for run in self.runs)

    @property
    def status(self) -> str:
        statuses = [run.record.status for run in self.runs]
        if len(set(statuses)) == 1:
            return statuses[0]
        others = sorted(set(statuses) - {"finished"})
        return ", ".join(f"{statuses.count(s)} of {len(statuses)} {s}" for s in others)

    def finals(self, name: str) -> list[float]:
        """The value of a metric, or of `step` or `seconds`, where each finished run is scored."""
        ends = (run.scored for run in self.finished)
        return [end[name] for end in ends if name in end]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(values) if (values := self.finals(name)) else None

    def spread(self, name: str) -> float | None:
        """The sample standard deviation over seeds."""
        return statistics.stdev(values) if len(values := self.finals(name)) > 1 else None

    def curve(self, name: str) -> list[Point]:
        """`step`, `seconds`, and the `mean`, `low` and `high` of a metric over the seeds."""
        runs = self.finished or [
            r for r in self.runs if r.record.status in ("unfinished", "stopped")
        ]
        histories = [[p for p in run.record.history if name in p] for run in runs]
        histories = [history for history in histories if history]
        # Under a time budget, seeds end at different steps. Their ends are pooled all the same.
        columns = [c for c in zip(*histories, strict=False) if len({p["step"] for p in c}) == 1]
        if self.finished and any(len(history) > len(columns) for history in histories):
            columns.append(tuple(history[-1] for history in histories))
        return [
            {
                "step": statistics.fmean(point["step"] for point in column),
                "seconds": statistics.fmean(point["seconds"] for point in column),
                "mean": statistics.fmean(point[name] for point in column),
                "low": min(point[name] for point in column),
                "high": max(point[name] for point in column),
            }
            for column in columns
        ]


@dataclass
class Ranking:
    """The entries that share a task and a metric, best first."""

    task: str
    metric: str
    maximize: bool
    keys: list[str]
    entries: list[Entry]
    baseline: Entry | None = None

    @property
    def winner(self) -> Entry | None:
        return self.entries[0] if self.entries[0].rank else None

    @property
    def scoring(self) -> str:
        """Which value of each run's metric counts."""
        return "best" if self.entries[0].runs[0].at_best else "final"

    @property
    def has_seeds(self) -> bool:
        return any(len(entry.finished) > 1 for entry in self.entries)

    def is_numeric(self, key: str) -> bool:
        return all(number(entry.labels[key]) is not None for entry in self.entries)

    def families(self) -> dict[tuple[str, ...], list[Entry]]:
        """The entries that differ only in numbers, in the order of each family's best."""
        named = [key for key in self.keys if not self.is_numeric(key)]
        found = defaultdict(list)
        for entry in self.entries:
            found[tuple(entry.labels[key] for key in named)].append(entry)
        return dict(found)

    def unlabelled(self) -> list[str]:
        """The keys at which the entries' configs differ, and for which no label accounts."""
        first, *others = (entry.runs[0] for entry in self.entries)
        places = (run.record.optimizer_key for run in (first, *others))
        known = tuple(f"{key.split('@')[-1].replace('/', '.')}." for key in (*self.keys, *places))
        keys = dict.fromkeys(key for other in others for key in _differing(first, other))
        return [key for key in keys if not f"{key}.".startswith(known) and key != "folder"]

    def reaches(self, entry: Entry, other: Entry | None) -> Point | None:
        """The first point at which an entry's mean curve is as good as the score of `other`."""
        target = other.mean(self.metric) if other else None
        if target is None or not entry.finished:
            return None
        sign = -1 if self.maximize else 1
        return next((p for p in entry.curve(self.metric) if sign * (p["mean"] - target) <= 0), None)


def rank(runs: Iterable[Run], baseline: str | None = None) -> list[Ranking]:
    """One ranking for each task. `baseline` is the label of the entry that others are timed to."""
    by_task = defaultdict(list)
    for run in runs:
        by_task[run.record.task, run.record.metric, run.record.maximize].append(run)
    rankings = []
    for (task, metric, maximize), own in by_task.items():
        entries = _pool(own)
        keys = [
            key
            for key in dict.fromkeys(key for entry in entries for key in entry.labels)
            if key == "optimizer" or len({entry.labels.get(key) for entry in entries}) > 1
        ]
        for entry in entries:
            entry.labels = {key: entry.labels.get(key, "") for key in keys}
        ranking = Ranking(task, metric, maximize, keys, entries)
        _order(ranking)
        _flag_edges(ranking)
        if baseline is not None:
            ranking.baseline = _find(ranking, baseline)
        rankings.append(ranking)
    return rankings


def number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _pool(runs: list[Run]) -> list[Entry]:
    """An entry for each config. Those that their overrides do not tell apart get more labels."""
    places = {run.record.optimizer_key for run in runs} - {""}
    given = [{_renamed(k, places): v for k, v in run.record.labels.items()} for run in runs]
    keys = [key for key in dict.fromkeys(chain(*given)) if key not in _NOT_COMPARED]
    by_labels: dict[tuple[str, ...], list[list[Run]]] = defaultdict(list)
    for run, labels in zip(runs, given, strict=True):
        pools = by_labels[tuple(_label(run, key, labels.get(key)) for key in keys)]
        if pool := next((each for each in pools if not _differing(each[0], run)), None):
            pool.append(run)
        else:
            pools.append([run])
    edited = dict.fromkeys(
        key
        for first, *others in by_labels.values()
        for other in others
        for key in _differing(first[0], other[0])
    )
    entries = []
    for values, pools in by_labels.items():
        for pool in pools:
            if len(edited) > _MOST_EDITS or "folder" in edited:
                more = {"folder": str(pool[0].folder or pool[0].origin)}
            else:
                more = {key: _label(pool[0], key) for key in edited}
            entries.append(Entry(dict(zip(keys, values, strict=True)) | more, _one_per_seed(pool)))
    return entries


def _renamed(key: str, places: set[str]) -> str:
    """`model.optimizer.lr` of the app's own optimizer shares a column with a preset's `lr`."""
    place = next((each for each in places if key.startswith(f"{each}.")), None)
    return key if place is None else f"optimizer{key.removeprefix(place)}"


def _differing(one: Run, other: Run) -> list[str]:
    """The keys at which two runs' configs differ, other than those that hold each run's seed."""
    ours, theirs = one.record.identity, other.record.identity
    seeds = str(ours["seed"]), str(theirs["seed"])
    keys = [
        key
        for key, *values in differences(ours, theirs)
        if not (key.endswith("seed") and tuple(map(str, values)) == seeds)
    ]
    # An app's config is the cause of what differs in the optimizer that it built.
    return [key.removeprefix("config.") for key in keys if key.startswith("config.")] or keys


def _label(run: Run, key: str, text: str | None = None) -> str:
    """What a run was given for `key`, or else what its config held. `1e-3` and `0.001` agree."""
    if text is None:
        identity = run.record.identity
        found = (_at(config, key) for config in (identity.get("config"), identity))
        held = next((value for value in found if value is not ...), "default")
        text = held if isinstance(held, str) else json.dumps(held)
    value = number(text)
    if value is None or key == "optimizer" or text.isdigit():
        return text
    return repr(value).removesuffix(".0")


def _at(config: Any, key: str) -> Any:
    """The value at a dotted key, or `...` if there is none."""
    for part in key.split("."):
        if isinstance(config, list):
            config = {str(index): item for index, item in enumerate(config)}
        config = config.get(part, ...) if isinstance(config, dict) else ...
    return config


def _one_per_seed(runs: list[Run]) -> list[Run]:
    """A run made twice is one sample, and a finished copy stands for an unfinished one."""
    ordered = sorted(runs, key=lambda run: run.record.status != "unfinished")
    by_seed = {run.record.identity["seed"]: run for run in ordered}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _order(ranking: Ranking) -> None:
    def badness(entry: Entry) -> tuple[bool, bool, float, float]:
        score = entry.mean(ranking.metric)
        signed = -(score or 0) if ranking.maximize else score or 0
        # The mean of the seeds that survived flatters a setting under which others diverged.
        # Rounding lets equal accuracies tie, and the loss decide.
        return score is None, entry.broken, float(f"{signed:.7g}"), entry.mean("loss") or 0

    ranking.entries.sort(key=badness)
    for place, entry in enumerate(ranking.entries, start=1):
        entry.rank = place if entry.finished else None


def _flag_edges(ranking: Ranking) -> None:
    for family in ranking.families().values():
        best = family[0]
        for key in ranking.keys:
            value = number(best.labels[key])
            tried = {n for entry in family if (n := number(entry.labels[key])) is not None}
            if best.rank is None or value is None or len(tried) < 2 or key == "optimizer":
                continue
            if value == max(tried):
                best.edges.append(f"the largest {key}")
            elif value == min(tried) and value != 0:  # Zero switches a thing off: no less exists.
                best.edges.append(f"the smallest {key}")


def _find(ranking: Ranking, label: str) -> Entry:
    finished = [entry for entry in ranking.entries if entry.rank]
    for entry in finished:
        if label in entry.labels.values():
            return entry
    known = {value for entry in finished for value in entry.labels.values()}
    raise ConfigError(
        f"--baseline: no finished run of {ranking.task} is labelled {label}."
        + suggest(label, known)
    )
