"""`optzero report`: turns a folder of runs into a ranking, CSV, a page and the winner's YAML."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from optzero.core.errors import ConfigError, optional_import
from optzero.lab.report import wording
from optzero.lab.report.files import write_files
from optzero.lab.report.ranking import Ranking, rank
from optzero.lab.report.remarks import by_run
from optzero.lab.report.runs import Survey, rescored, survey
from optzero.lab.report.sheets import sheets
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
    verdict = Verdict(folder)
    say(f"\n{verdict.tally()}")
    if verdict.winner:
        wording.print_table(verdict.columns())
    say("\n".join(verdict.sentences()))
    if verdict.override:
        say(f"\nTo use it, add this to the app's command:\n{verdict.override}\n")

    def page() -> str:
        from optzero.lab.report.tuning_page import tuning_page

        return tuning_page(verdict)

    publish(out, [verdict.ranking], rank(survey(folder).runs), page)


def publish(
    out: Path, winners: list[Ranking], every: list[Ranking], page: Callable[[], str]
) -> None:
    """Writes the best of each of `winners` as YAML, `every` ranking as CSV, and the page.

    `page` is called only if the `lab` extra is installed. The rest is written without it.
    """
    texts = sheets(every)
    for ranking in winners:
        suffix = re.sub(r"[^\w.-]", "_", f"-{ranking.task}-{ranking.metric}")
        if ranking.winner is not None:
            name = f"best{suffix * (len(winners) > 1)}.yaml"
            texts[name] = wording.winner_yaml(ranking) + _SIGNATURE
    try:
        for module in ("matplotlib", "jinja2"):
            optional_import(module, extra="lab")
        texts["report.html"] = page()
    finally:
        write_files(out, texts)


def _report(found: Survey, folder: Path, out: Path, baseline: str | None) -> None:
    rankings = rank(found.runs, baseline)
    for ranking in rankings:
        _show(ranking, folder)
    for line in (f"{wording.tally(run.record for run in found.runs)}.", *found.remarks):
        say(line)

    def page() -> str:
        from optzero.lab.report.sweep_page import sweep_page

        return sweep_page(rankings, found)

    publish(out, rankings, rankings, page)


def _show(ranking: Ranking, folder: Path) -> None:
    say(f"{ranking.task}, by {wording.goal(ranking)}")
    wording.print_table(wording.columns(ranking), [entry.rank for entry in ranking.entries])
    for note in wording.notes(ranking):
        say(note)
    for name, _, remarks in by_run(ranking):
        for remark in remarks:
            say(f"{name}: {remark}")
    if ranking.winner is not None:
        say(f"The best is {wording.name(ranking, ranking.winner)}.")
        for sentence in wording.comparison(ranking):
            say(sentence)
        places = (str(folder / run.folder) for run in ranking.winner.finished if run.folder)
        say(f"The best setting ran in {', '.join(places)}.")
        say(f"\n{wording.winner_yaml(ranking)}")
