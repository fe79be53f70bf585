"""The report as CSV: a row for each entry of the ranking, and a row for each run."""

import csv
from pathlib import Path
from typing import Any

from optzero.lab.report.ranking import Entry, Ranking, number
from optzero.lab.training.record import CLOCKS

Row = dict[str, Any]


def write_sheets(rankings: list[Ranking], folder: Path) -> list[Path]:
    pairs = [(ranking, entry) for ranking in rankings for entry in ranking.entries]
    return [
        _write(folder / "ranking.csv", [_entry_row(*pair) for pair in pairs]),
        _write(folder / "runs.csv", [row for pair in pairs for row in _run_rows(*pair)]),
    ]


def _entry_row(ranking: Ranking, entry: Entry) -> Row:
    row: Row = {"task": ranking.task, "rank": entry.rank, **entry.labels, "status": entry.status}
    row["finished_seeds"] = len(entry.finished)
    ends = (name for run in entry.finished for name in run.scored)
    for name in dict.fromkeys([ranking.metric, *ends]):
        row |= {f"{name}_mean": entry.mean(name), f"{name}_sd": entry.spread(name)}
    if ranking.baseline is not None:
        reached = ranking.reaches_baseline(entry) or {}
        row["steps_to_baseline"] = reached.get("step")
        row["seconds_to_baseline"] = reached.get("seconds")
    return row | {"edge": "; ".join(entry.edges)}


def _run_rows(ranking: Ranking, entry: Entry) -> list[Row]:
    rows = []
    for run in entry.runs:
        record = run.record
        final = run.scored if record.status == "finished" else {}
        rows.append(
            {"task": ranking.task, "rank": entry.rank, **entry.labels}
            | {"seed": record.identity["seed"], "status": record.status, "step": record.step}
            | {f"{ranking.scoring}_{k}": value for k, value in final.items() if k not in CLOCKS}
            | {"train_seconds": record.train_seconds, "eval_seconds": record.eval_seconds}
            | {"run_folder": run.folder, "reason": record.reason}
        )
    return rows


def _write(path: Path, rows: list[Row]) -> Path:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, titles))
        writer.writerows([_as_text(row.get(title)) for title in titles] for row in rows)
    return path


def _as_text(value: object) -> str:
    """Puts a quote before what a spreadsheet would run as a formula."""
    text = "" if value is None else str(value)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and number(text) is None
    return "'" + text if formula else text
