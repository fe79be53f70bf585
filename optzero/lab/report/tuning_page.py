"""The report on a search of the tuner, as one HTML page."""

import shlex
from collections.abc import Iterator

from optzero.lab.report import figures, wording
from optzero.lab.report.page import Block, Heading, Listing, Paragraph, Plot, Table, render
from optzero.lab.report.verdict import Verdict
from optzero.lab.report.wording import Column
from optzero.lab.training.ledger import OWN, Trial


def tuning_page(verdict: Verdict) -> str:
    first, *rest = verdict.sentences()
    spent = wording.duration(sum(trial.cost or 0 for trial in verdict.trials))
    body: list[Block] = [
        Paragraph(" ".join(rest), lead=first),
        Paragraph(f"{wording.tally(verdict.trials)}, in {spent}.", note=True),
    ]
    if verdict.override:
        body.append(Listing("The override.", "Add it to the app's command.", verdict.override))
    if verdict.winner is not None:
        body.append(Listing("best.yaml.", "", wording.winner_yaml(verdict.ranking)))
    body += [*_finalists(verdict), *_search(verdict)]
    body.append(Listing("To reproduce.", "", shlex.join(verdict.tuning.command)))
    return render(f"The best optimizer for {verdict.tuning.task}", body)


def _finalists(verdict: Verdict) -> Iterator[Block]:
    if not verdict.rounds:
        return
    ranking = verdict.ranking
    better = "Higher" if ranking.maximize else "Lower"
    caption = (
        "The best few and the app's own optimizer, on seeds that the search did not see. "
        f"{better} is better. Values are the mean ± the standard deviation."
    )
    yield Heading("The last stage")
    places = [entry.rank for entry in ranking.entries]
    yield Table("Finalists.", caption, wording.columns(ranking), places, verdict.dropped())
    if (curves := verdict.curves) is not None:
        caption = "Against steps (left) and training time (right). Bands span the seeds."
        yield Plot("Curves.", caption, figures.svg(figures.curves, curves, "finalists"))


def _search(verdict: Verdict) -> Iterator[Block]:
    yield Heading("The search")
    if columns := verdict.mattered():
        yield Table("What mattered.", verdict.mattered_note(), columns)
    rates = [trial for trial in verdict.searched if trial.stage != "refine" and trial.settings]
    if any(trial.score is not None for trial in rates):
        ranking = verdict.rank(rates, optimizer=verdict.trials[0].contestant)
        caption = (
            "Each contestant at each rate of the first stage. On the frame, a triangle marks a run "
            "that was stopped, and a cross one that diverged or failed."
        )
        if figures.swept(ranking):
            yield Plot("Rates.", caption, figures.svg(figures.sensitivity, ranking, "rates"))
    trials = sorted(verdict.searched, key=verdict.tuning.badness)
    places = [place * (t.score is not None) or None for place, t in enumerate(trials, start=1)]
    columns = [
        Column("folder", [str(trial.number) for trial in trials]),
        Column("optimizer", [trial.name for trial in trials], numeric=False),
        Column(verdict.metric, ["–" if t.score is None else f"{t.score:.4g}" for t in trials]),
        Column("seconds", [f"{trial.seconds:.1f}" for trial in trials]),
        Column("status", list(map(_status, trials)), numeric=False),
    ]
    faults = [f"{t.name} failed: {t.reason}" for t in verdict.trials if t.status == "failed"]
    caption = f"All had the same seed, and so the best are flattered. The {OWN} is in folder 0."
    yield Table("Every run.", caption, columns, places, faults)


def _status(trial: Trial) -> str:
    early = trial.status in ("stopped", "diverged") and trial.record is not None
    return f"{trial.status} at step {trial.record.step}" if early and trial.record else trial.status
