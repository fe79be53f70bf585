"""The cells and sentences that the terminal and the page share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from optzero.config.resolve.export import dumped
from optzero.core.node import WORDS
from optzero.lab.report.intervals import Estimate, rounded
from optzero.lab.report.ranking import Entry, Ranking, number
from optzero.lab.report.trials import CHANGES
from optzero.lab.training.assembly import is_chain
from optzero.lab.training.ledger import Trial
from optzero.lab.training.record import CLOCKS, Record
from optzero.optimizer.modular import Spec

EDGE = "†"
_MOST_METRICS = 3  # In a table. The CSV has them all.
_NOT_SHOWN = (*CLOCKS, "train_loss")


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool = True


def print_table(columns: list[Column], places: Sequence[int | None] = ()) -> None:
    """`places` are the rows' ranks: the first is set in bold, and those with none in grey."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(Text(column.title), justify="right" if column.numeric else "left")
    for index, place in enumerate(places or [0] * len(columns[0].cells)):
        style = {1: "bold", None: "dim"}.get(place)
        table.add_row(*(Text(column.cells[index]) for column in columns), style=style)
    # At its full width, since a narrow terminal or a pipe would cut digits off.
    Console(width=10_000).print(table)


def short_key(key: str) -> str:
    return key.removeprefix("optimizer.").removeprefix("nodes.")


def short_value(text: str) -> str:
    """A search's seventeen digits are cut to four. The CSV and the winner keep them all."""
    value = number(text)
    return f"{value:.4g}" if value is not None and len(text) > 10 else text


def name(ranking: Ranking, entry: Entry) -> str:
    """An entry in a few words: `adamw, lr 0.003`."""
    return ", ".join(
        value if key in ("optimizer", CHANGES) else f"{short_key(key)} {short_value(value)}"
        for key in ranking.keys
        if (value := entry.labels[key])
    )


def duration(seconds: float) -> str:
    """As in `45 s`, `12 min` and `1 h 5 min`."""
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h " * (hours > 0) + f"{minutes} min"


def tally(records: Iterable[Record | Trial]) -> str:
    counts = Counter(record.status for record in records)
    parts = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    return f"{counts.total()} run{'s' * (counts.total() != 1)}: {parts}"


def validation(metric: str) -> str:
    """`validation loss` for `loss`. A name such as `val_loss` already says what it is."""
    return metric if re.match("val|eval|test|train", metric) else f"validation {metric}"


def goal(ranking: Ranking) -> str:
    better = "higher" if ranking.maximize else "lower"
    return f"{ranking.scoring} {validation(ranking.metric)} ({better} is better)"


def columns(ranking: Ranking) -> list[Column]:
    entries = ranking.entries
    found = [Column("#", [f"{EDGE * bool(e.edges)}{e.rank or '–'}" for e in entries])]
    for key in ranking.keys:
        cells = [short_value(entry.labels[key]) for entry in entries]
        found.append(Column(short_key(key), cells, ranking.is_numeric(key)))
    if "lr_scale" in ranking.keys:
        lrs = (str(entry.runs[0].record.optimizer.get("lr", "")) for entry in entries)
        found.append(Column("scaled lr", [short_value(lr) for lr in lrs]))
    recorded = dict.fromkeys(name for e in entries for run in e.finished for name in run.scored)
    others = (name for name in ("loss", *recorded) if name in recorded and name not in _NOT_SHOWN)
    for metric in list(dict.fromkeys([ranking.metric, *others]))[:_MOST_METRICS]:
        found.append(Column(metric, [_estimate(entry, metric) for entry in entries]))
    if len({entry.mean("step") for entry in entries if entry.finished}) > 1:
        found.append(Column("steps", [_optional(entry.mean("step"), ".0f") for entry in entries]))
    found.append(Column("seconds", [_optional(entry.mean("seconds"), ".2f") for entry in entries]))
    if ranking.baseline is not None:
        reached = [ranking.reaches(entry, ranking.baseline) or {} for entry in entries]
        found += [
            Column("steps to baseline", [_optional(p.get("step"), ".0f") for p in reached]),
            Column("seconds to baseline", [_optional(p.get("seconds"), ".2f") for p in reached]),
        ]
    if any(len(entry.runs) > 1 for entry in entries):
        found.append(Column("seeds", [str(len(entry.finished)) for entry in entries]))
    if any(entry.status != "finished" for entry in entries):
        found.append(Column("status", [entry.status for entry in entries], numeric=False))
    return found


def comparison(ranking: Ranking) -> list[str]:
    """Sentences on how far the winner is ahead of the second, how sure that is, and how soon."""
    if len(ranking.entries) < 2 or not ranking.entries[1].rank or ranking.entries[1].broken:
        return []
    first, second = ranking.entries[:2]
    said = [
        f"Its {ranking.metric} is {first.mean(ranking.metric):.4g}, against "
        f"{second.mean(ranking.metric):.4g} for the next best ({name(ranking, second)}).",
    ]
    ours, theirs = ranking.reaches(first, second), ranking.reaches(second, second)
    if ours and theirs and ours["step"] < theirs["step"]:
        said.append(
            f"It matches that in {ours['step']:.0f} steps and {rounded(ours['seconds'], 2)} s, "
            f"where the next best takes {theirs['step']:.0f} and {rounded(theirs['seconds'], 2)} s."
        )
    return [*said, _certainty(ranking, *([first, second] if ranking.maximize else [second, first]))]


def _certainty(ranking: Ranking, higher: Entry, lower: Entry) -> str:
    scores = [
        {run.record.identity["seed"]: run.scored[ranking.metric] for run in entry.finished}
        for entry in (higher, lower)
    ]
    try:
        lead = Estimate.of_difference(*scores)
    except ModuleNotFoundError as error:
        return f"The lead has no interval: {error}"
    if lead.margin is None:
        return "More seeds would show how much of the lead is chance."
    if not higher.spread(ranking.metric) and not lower.spread(ranking.metric):
        return "Every seed gave the same result."
    return f"The lead is {lead} (95% interval){': too close to call' * (lead.mean <= lead.margin)}."


def notes(ranking: Ranking) -> list[str]:
    """What to know before trusting the table."""
    found = [
        f"{EDGE} {name(ranking, entry)} is on the edge of the grid, with "
        f"{' and '.join(entry.edges)} tried. A better value may lie beyond."
        for entry in ranking.entries
        if entry.edges
    ]
    if ranking.baseline is not None:
        found.append(
            f"The baseline is the {ranking.scoring} {ranking.metric} of "
            f"{name(ranking, ranking.baseline)}."
        )
    if ranking.winner is None:
        found.append("No run has finished, so there is no winner.")
    elif ranking.winner.broken:
        found.append("Every setting diverged or failed on some seed, including the best.")
    if keys := ranking.unlabelled():
        listed = ", ".join(keys[:5]) + f" and {len(keys) - 5} more keys" * (len(keys) > 5)
        found.append(f"These settings' configs also differ in {listed}.")
    records = [run.record for entry in ranking.entries for run in entry.finished]
    if early := [record for record in records if record.history[-1]["step"] < record.step]:
        found.append(
            f"{len(early)} run(s) trained on after their last validation, and are scored by that: "
            f"one at step {early[0].history[-1]['step']:.0f} of {early[0].step}."
        )
    for entry in ranking.entries:
        reasons = (run.record.reason for run in entry.runs if run.record.status == "failed")
        found += [f"{name(ranking, entry)} failed: {reason}" for reason in dict.fromkeys(reasons)]
    return found


def winner_yaml(ranking: Ranking) -> str:
    """The best optimizer, for a Hydra config or for `optzero run optimizer=best.yaml`."""
    winner = ranking.winner
    assert winner is not None
    record = winner.finished[0].record
    comments = [f"{ranking.task}: {ranking.metric} {_estimate(winner, ranking.metric)}"]
    beside = {
        key: value
        for key, value in winner.labels.items()
        if key.split(".")[0] not in ("optimizer", "lr_scale", "folder") and value
    }
    for key, plain in (("schedule", "constant"), ("warmup", 0)):
        if record.identity.get(key, plain) != plain:
            beside[key] = record.identity[key]
    if beside:
        comments.append("with " + " ".join(f"{key}={value}" for key, value in beside.items()))
    head = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
    if not record.optimizer:
        return head + "# Its optimizer was not seen: it took no step after the first record.\n"
    return head + dumped(_closed(record.optimizer), allow_unicode=True)


def _closed(config: dict[str, Any]) -> dict[str, Any]:
    """With a null for each word that is unset, or the word of an app's old config would stay."""
    if not is_chain(config):
        return config
    unset = set(WORDS) - config.keys()
    if config.get("preset"):
        unset -= Spec(preset=config["preset"]).keywords.keys()
    return config | {word: None for word in WORDS if word in unset}


def _estimate(entry: Entry, metric: str) -> str:
    mean, spread = entry.mean(metric), entry.spread(metric)
    if mean is None:
        return "–"
    if mean != 0 and not 0.01 <= abs(mean) < 1000:
        return f"{mean:.2e}" + ("" if spread is None else f" ± {spread:.1e}")
    digits = 4 if abs(mean) < 10 else 2
    return f"{mean:.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")


def _optional(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
