"""The report on runs and sweeps, as one page."""

import shlex
from collections.abc import Iterator
from itertools import count

from optzero.lab.report import figures, wording
from optzero.lab.report.health import health_section
from optzero.lab.report.page import Block, Heading, Listing, Paragraph, Plot, Table, render
from optzero.lab.report.ranking import Ranking
from optzero.lab.report.runs import Survey
from optzero.lab.report.schedules import schedules, schedules_caption

FIGURES = (
    (figures.curves, figures.curves_caption),
    (figures.sensitivity, figures.sensitivity_caption),
    (schedules, schedules_caption),
)
"""What draws each figure, and what gives its caption: an empty one if there is nothing to draw."""


def sweep_page(rankings: list[Ranking], found: Survey) -> str:
    records = [run.record for run in found.runs]
    blocks: list[Block] = [
        Paragraph(" ".join([f"{wording.tally(records)}.", *found.remarks]), note=True)
    ]
    figure_numbers = count(1)
    for number, ranking in enumerate(rankings, start=1):
        if len(rankings) > 1:
            blocks.append(Heading(ranking.task))
        blocks += _section(ranking, number, figure_numbers)
    if found.commands:
        machines = "; ".join(dict.fromkeys(record.machine for record in records if record.machine))
        commands = "\n".join(shlex.join(["optzero", "run", *words]) for words in found.commands)
        caption = f"Measured with {machines}." if machines else ""
        blocks.append(Listing("To reproduce.", caption, commands))
    return render("Optimizers on " + ", ".join(dict.fromkeys(r.task for r in rankings)), blocks)


def _section(ranking: Ranking, number: int, figure_numbers: Iterator[int]) -> Iterator[Block]:
    if winner := ranking.winner:
        lead = f"The best is {wording.name(ranking, winner)}."
        yield Paragraph(" ".join([*wording.comparison(ranking), *_budget(ranking)]), lead)
    caption = f"Settings in order of {wording.goal(ranking)}. "
    if ranking.has_seeds:
        caption += "Values are the mean ± the standard deviation over the finished seeds. "
    caption += "Seconds count training only, without evaluation."
    places = [entry.rank for entry in ranking.entries]
    yield Table(
        f"Table {number}.", caption, wording.columns(ranking), places, wording.notes(ranking)
    )
    for draw, describe in FIGURES:
        if caption := describe(ranking):
            place = next(figure_numbers)
            yield Plot(f"Figure {place}.", caption, figures.svg(draw, ranking, f"figure{place}"))
    yield from health_section(ranking, figure_numbers)
    if winner:
        caption = "The best optimizer's config."
        yield Listing(f"Listing {number}.", caption, wording.winner_yaml(ranking))
        if overrides := winner.finished[0].record.overrides:
            yield Listing("To repeat it.", "Add this to the app's command.", shlex.join(overrides))


def _budget(ranking: Ranking) -> list[str]:
    """A sentence on the budget of `optzero run`, if all runs had the same."""
    limits = []
    for key in ("steps", "seconds"):
        limit, *others = {run.record.identity.get(key) for e in ranking.entries for run in e.runs}
        if limit is not None and not others:
            limits.append(f"{limit:g} {key}")
    return [f"Each run had {' or '.join(limits)}."] if limits else []
