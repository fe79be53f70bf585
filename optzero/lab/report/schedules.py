"""The figure of the leading optimizers' schedules."""

import math
import warnings
from collections import defaultdict
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optzero.core.errors import ChainWarning, ConfigError
from optzero.lab.report.figures import COLOURS, WIDTH, curve_label, featured, legend
from optzero.lab.report.ranking import Entry, Ranking
from optzero.model.groups import settings_of
from optzero.optimizer.courses import Course, courses
from optzero.optimizer.modular import Spec


def courses_of(entry: Entry) -> list[Course]:
    """Those of the config's top level. None if it needs a plugin that is not installed here."""
    record = (entry.finished or entry.runs)[0].record
    if record.optimizer.get("schedules"):
        with suppress(ConfigError), warnings.catch_warnings():
            warnings.simplefilter("ignore", ChainWarning)  # The run has given them.
            blueprint = Spec.load(record.optimizer)._blueprint
            total = blueprint.total_steps
            if not isinstance(total, int):
                total = record.identity.get("steps") or record.step or None
            return list(courses(settings_of({}, blueprint), {}, blueprint.chain, total, 200))
    return []


def schedules_caption(ranking: Ranking) -> str:
    caption = "The configs' schedules, before those of groups and any scheduler of the host."
    return caption if any(map(courses_of, featured(ranking))) else ""


def schedules(ranking: Ranking) -> Figure:
    """A panel for each scheduled field, in the colours of the validation curves."""
    panels, lines, labels = defaultdict(list), [], []
    for entry, colour in zip(featured(ranking), COLOURS, strict=False):
        for course in (own := courses_of(entry)):
            panels[course.name].append((course, colour))
        if own:
            lines.append(Line2D([], [], color=colour))
            labels.append(curve_label(ranking, entry))
    rows = math.ceil(len(panels) / 3)
    figure = Figure((WIDTH, 2.0 * rows + 0.2 * len(lines)), layout="constrained")
    for place, (name, drawn) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, min(3, len(panels)), place, xlabel="steps")
        axes.set_title(name, parse_math=False, fontsize="medium")
        # Each line is thinner than the one beneath it, so that equal schedules all show.
        for (course, colour), width in zip(drawn, np.linspace(2.6, 1, len(drawn)), strict=True):
            axes.plot(course.steps, course.values, color=colour, linewidth=width)
    legend(figure, lines, labels, 1)
    return figure
