"""The report on a search of the tuner, as one HTML page."""

import shlex
from collections.abc import Iterator

from optzero.lab.report import figures, wording
from optzero.lab.report.page import Block, Heading, Listing, Paragraph, Plot, Table, render
from optzero.lab.report.verdict import Verdict
from optzero.lab.report.wording import Column
from optzero.lab.training.ledger import Trial


def tuning_page(verdict: Verdict) -> str:
    blocks = [*_answer(verdict), *_finalists(verdict), *_search(verdict)]
    blocks.append(Listing("To reproduce.", "", shlex.join(verdict.tuning.command)))
    return render(f"The best optimizer for {verdict.tuning.task}", blocks)


def _answer(verdict: Verdict) -> Iterator[Block]:
    first, *rest = verdict.sentences()
    yield Paragraph(" ".join(rest), lead=first)
    yield Paragraph(verdict.tally(), note=True)
    if not verdict.winner:
        return
    better = "Higher" if verdict.tuning.maximize else "Lower"
    caption = f"{better} is better. Seconds are those of one call of the app's main function."
    yield Table("The answer.", caption, verdict.columns())
    if verdict.override:
        yield Listing("The override.", "Add it to the app's command.", verdict.override)
    if curves := verdict.curves(verdict.full or [*verdict.own, *verdict.tuned, *verdict.winner]):
        caption = "Against steps (left) and training time (right)."
        caption += " Bands span the seeds." * bool(verdict.rounds)
        yield Plot("Curves.", caption, figures.svg(figures.curves, curves, "curves"))
    yield Listing("best.yaml.", "", wording.winner_yaml(verdict.ranking))


def _finalists(verdict: Verdict) -> Iterator[Block]:
    if verdict.rounds:
        ranking = verdict.ranking
        caption = "On seeds that the search did not see: the mean ± the standard deviation."
        places = [entry.rank for entry in ranking.entries]
        yield Heading("Fresh seeds")
        yield Table("Finalists.", caption, wording.columns(ranking), places)


def _search(verdict: Verdict) -> Iterator[Block]:
    yield Heading("The search")
    rates = [t for t in verdict.searched if t.settings and not t.changes and t.stage != "probe"]
    if any(trial.score is not None for trial in rates) and figures.swept(verdict.rank(rates)):
        caption = (
            "Each contestant at each of its rates. On the frame, a triangle marks a run that was "
            "stopped, and a cross one that diverged or failed."
        )
        yield Plot(
            "Rates.", caption, figures.svg(figures.sensitivity, verdict.rank(rates), "rates")
        )
    trials = verdict.trials
    columns = [
        Column("folder", [str(trial.number) for trial in trials]),
        Column("optimizer", [trial.name for trial in trials], numeric=False),
        Column("seed", [str(trial.seed) for trial in trials]),
        Column(verdict.metric, ["–" if t.score is None else f"{t.score:.4g}" for t in trials]),
        Column("seconds", [f"{trial.seconds:.1f}" for trial in trials]),
        Column("status", list(map(_status, trials)), numeric=False),
    ]
    places = [None if t.score is None else int(t in verdict.winner) for t in trials]
    faults = [f"{t.name} failed: {t.reason}" for t in trials if t.status == "failed"]
    yield Table("Every run.", "In the order in which they began.", columns, places, faults)


def _status(trial: Trial) -> str:
    if trial.status in ("stopped", "diverged") and trial.record:
        return f"{trial.status} at step {trial.record.step}"
    return trial.status + " at full size" * (trial.stage == "full")
