"""The report as CSV: a row for each entry of the ranking, and a row for each run."""

import csv
import io
from typing import Any

from optzero.lab.report.ranking import Entry, Ranking, number
from optzero.lab.training.record import CLOCKS

Row = dict[str, Any]


def sheets(rankings: list[Ranking]) -> dict[str, str]:
    """The text of each file, by its name."""
    pairs = [(ranking, entry) for ranking in rankings for entry in ranking.entries]
    return {
        "ranking.csv": _csv([_entry_row(*pair) for pair in pairs]),
        "runs.csv": _csv([row for pair in pairs for row in _run_rows(*pair)]),
    }


def _entry_row(ranking: Ranking, entry: Entry) -> Row:
    row: Row = {"task": ranking.task, "rank": entry.rank, **entry.labels, "status": entry.status}
    row["finished_seeds"] = len(entry.finished)
    ends = (name for run in entry.finished for name in run.scored)
    for name in dict.fromkeys([ranking.metric, *ends]):
        row |= {f"{name}_mean": entry.mean(name), f"{name}_sd": entry.spread(name)}
    if ranking.baseline is not None:
        reached = ranking.reaches(entry, ranking.baseline) or {}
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


def _csv(rows: list[Row]) -> str:
    titles = list(dict.fromkeys(title for row in rows for title in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_as_text, titles))
    writer.writerows([_as_text(row.get(title)) for title in titles] for row in rows)
    return text.getvalue()


def _as_text(value: object) -> str:
    """Puts a quote before what a spreadsheet would run as a formula."""
    text = "" if value is None else str(value)
    formula = text.lstrip().startswith(("=", "+", "-", "@")) and number(text) is None
    return "'" + text if formula else text
