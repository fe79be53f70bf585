"""`optzero report`: turns a folder of runs into a ranking, CSV, a page and the winner's YAML."""

import argparse
import re
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from optzero.core.errors import ConfigError, optional_import
from optzero.lab.report import wording
from optzero.lab.report.ranking import Ranking, rank
from optzero.lab.report.runs import Survey, rescored, survey
from optzero.lab.report.sheets import write_sheets
from optzero.lab.report.verdict import Verdict
from optzero.lab.training.console import say
from optzero.lab.training.ledger import TUNING

_SIGNATURE = "# Written by `optzero report`, whose next run replaces this file.\n"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="optzero report",
        description="Ranks the runs under a folder, and writes CSV, an HTML page and the winner.",
    )
    parser.add_argument("folder", type=Path, help="a sweep's folder, or one that holds several")
    parser.add_argument("--out", type=Path, help="where to write; by default, the same folder")
    parser.add_argument(
        "--baseline",
        metavar="LABEL",
        help="add the steps and seconds needed to match the best run so labelled, as in adamw",
    )
    parser.add_argument("--metric", metavar="NAME", help="rank by this recorded metric")
    parser.add_argument(
        "--best", action="store_true", help="rank each run by its best value, not by its last"
    )
    direction = parser.add_mutually_exclusive_group()
    for flag, higher in (("--maximize", True), ("--minimize", False)):
        text = f"a {'higher' if higher else 'lower'} metric is better, if its name does not tell"
        direction.add_argument(flag, dest="maximize", action="store_const", const=higher, help=text)
    try:
        given = parser.parse_args(argv)
        folder, out = given.folder, given.out or given.folder
        asked = given.baseline or given.metric or given.best or given.maximize is not None
        if (folder / TUNING).is_file() and not asked:
            report_tuning(folder, out)
        else:
            found = survey(folder)
            found.runs = rescored(found.runs, given.metric, given.maximize, given.best)
            _report(found, folder, out, given.baseline)
    except SystemExit as stop:
        return int(stop.code or 0)
    except (ConfigError, ModuleNotFoundError) as error:
        say(str(error), error=True)
        return 1
    except OSError as error:
        say(f"{error.filename}: {error.strerror}. Name another folder with --out.", error=True)
        return 1
    return 0


def report_tuning(folder: Path, out: Path) -> None:
    """Prints the answer of the tuner's search in `folder`, and writes its files to `out`."""
    every = rank(survey(folder).runs)
    verdict = Verdict(folder)
    say(f"\n{wording.tally(verdict.trials)}.")
    if verdict.rounds:
        _print(wording.columns(verdict.ranking), [entry.rank for entry in verdict.ranking.entries])
        for line in verdict.dropped():
            say(line)
    if columns := verdict.mattered():
        _print(columns, [0] * len(columns[0].cells))
        say(f"{verdict.mattered_note()}\n")
    say("\n".join(verdict.sentences()))
    if verdict.override:
        say(f"\nTo use it, add this to the app's command:\n{verdict.override}\n")
    out.mkdir(parents=True, exist_ok=True)
    for path in (*_write_winners([verdict.ranking], out), *write_sheets(every, out)):
        say(f"Wrote {path}")
    optional_import("matplotlib", extra="lab")
    from optzero.lab.report.tuning_page import tuning_page

    (out / "report.html").write_text(tuning_page(verdict), encoding="utf-8")
    say(f"Wrote {out / 'report.html'}")


def _report(found: Survey, folder: Path, out: Path, baseline: str | None) -> None:
    rankings = rank(found.runs, baseline)
    for ranking in rankings:
        _show(ranking, folder)
    for line in (f"{wording.tally(run.record for run in found.runs)}.", *found.remarks):
        say(line)
    out.mkdir(parents=True, exist_ok=True)
    for path in (*_write_winners(rankings, out), *write_sheets(rankings, out)):
        say(f"Wrote {path}")
    optional_import("matplotlib", extra="lab")
    from optzero.lab.report.page import page

    (out / "report.html").write_text(page(rankings, found), encoding="utf-8")
    say(f"Wrote {out / 'report.html'}")


def _print(columns: list[wording.Column], places: list[int | None]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(Text(column.title), justify="right" if column.numeric else "left")
    for index, place in enumerate(places):
        style = {1: "bold", None: "dim"}.get(place)
        table.add_row(*(Text(column.cells[index]) for column in columns), style=style)
    # At its full width, since a narrow terminal or a pipe would cut digits off.
    Console(width=10_000).print(table)


def _show(ranking: Ranking, folder: Path) -> None:
    say(f"{ranking.task}, by {wording.goal(ranking)}")
    _print(wording.columns(ranking), [entry.rank for entry in ranking.entries])
    for note in wording.notes(ranking):
        say(note)
    if ranking.winner is not None:
        places = (str(folder / run.folder) for run in ranking.winner.finished if run.folder)
        say(f"The best setting ran in {', '.join(places)}.")
        say(f"\n{wording.winner_yaml(ranking)}")


def _write_winners(rankings: list[Ranking], out: Path) -> list[Path]:
    """Replaces those of an earlier report, and no other file."""
    texts = {}
    for ranking in rankings:
        suffix = re.sub(r"[^\w.-]", "_", f"-{ranking.task}-{ranking.metric}")
        path = out / f"best{suffix if len(rankings) > 1 else ''}.yaml"
        if ranking.winner is not None:
            texts[path] = wording.winner_yaml(ranking) + _SIGNATURE
    named = [*out.glob("best.yaml"), *out.glob("best-*-*.yaml")]
    earlier = {path for path in named if _SIGNATURE in path.read_text("utf-8", "replace")}
    if foreign := [path for path in named if path in texts and path not in earlier]:
        raise ConfigError(f"{foreign[0]} is not from a report. Rename it, or give another --out.")
    for path in earlier - texts.keys():
        path.unlink()
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return list(texts)
