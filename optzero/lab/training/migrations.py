"""All that knows the files which earlier releases left of a run, a sweep or a search."""

import math
import re
from pathlib import Path
from typing import Any

from optzero.lab.training.identity import app_identity

# Before reports kept a list of their files, each could be told by how it began or ended.
_REPORT_FILES = {
    "ranking.csv": r"task,rank,.*status,finished_seeds,.*,edge(,.*)?\n(?s:.*)",
    "runs.csv": r"task,rank,.*seed,status,step,.*run_folder,reason(,.*)?\n(?s:.*)",
    "report.html": r'(?s)<!doctype html>\n<html lang="en">\n.*\ntr\.unranked \{.*',
    ".yaml": r"(?s).*\n# Written by `optzero report`, whose next run replaces this file\.\n",
}


def upgrade_record(record: dict[str, Any], folder: Path) -> None:
    """Brings the contents of a `metrics.json` up to date, in place."""
    identity = record["identity"]
    if "overrides" in identity:  # Of a user's app, before its whole config was kept.
        record["identity"] = app_identity(folder, ".hydra", record["labels"], record["optimizer"])
    _add_settings(identity)
    # `RecordRun` used to keep the points at which its metric was not finite.
    record["history"] = [
        point for point in record["history"] if math.isfinite(point.get(record["metric"], 0))
    ]


def upgrade_plan(plan: dict[str, Any]) -> None:
    """Brings the contents of a `plan.json` up to date, in place."""
    for record in plan["runs"]:
        _add_settings(record["identity"])
    _add_settings(plan["search"].get("settings", {}))


def upgraded_trial(trial: Any) -> Any:
    """The contents of a `trial.json`, which once had the app's config under `applied`."""
    has_two = isinstance(trial, dict) and trial.get("applied")
    return trial | {"optimizer": trial["applied"]} if has_two else trial


def upgraded_tuning(tuning: Any) -> Any:
    """The contents of a `tuning.json`. Format 1 has no number, and had other contestants."""
    if isinstance(tuning, dict) and tuning.get("format", 1) == 1:
        return tuning | {"format": 1, "keeps_contestants": True, "repeats_best_rate": False}
    return tuning


def is_from_an_old_report(path: Path) -> bool:
    """Whether a report that kept no list of its files wrote this one, as it wrote `ranking.csv`."""
    return all(
        each.is_file()
        and re.fullmatch(
            _REPORT_FILES.get(each.name, _REPORT_FILES[".yaml"]), each.read_text("utf-8", "replace")
        )
        for each in (path, path.with_name("ranking.csv"))
    )


def _add_settings(identity: dict[str, Any]) -> None:
    """Adds the settings that `optzero run` has gained, at the values that older runs had."""
    if "lr_scale" in identity:
        identity.setdefault("stop_early", False)
