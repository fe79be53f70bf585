"""The figure of the leading optimizers' schedules."""

import math
from collections import defaultdict
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optzero.core.errors import ConfigError
from optzero.lab.report.figures import COLOURS, WIDTH, curve_label, featured, legend
from optzero.lab.report.ranking import Entry, Ranking
from optzero.model.groups import settings_of
from optzero.optimizer.modular import resolve_config
from optzero.optimizer.trajectories import Trajectory, trajectories


def trajectories_of(entry: Entry) -> list[Trajectory]:
    """The values of the config's top-level schedules. Empty if it needs a missing plugin."""
    record = (entry.finished or entry.runs)[0].record
    if record.optimizer.get("schedules"):
        with suppress(ConfigError):
            blueprint = resolve_config(record.optimizer).blueprint
            total = blueprint.total_steps
            if not isinstance(total, int):
                total = record.identity.get("steps") or record.step or None
            return list(trajectories(settings_of({}, blueprint), {}, blueprint.chain, total, 200))
    return []


def schedules_caption(ranking: Ranking) -> str:
    caption = "The configs' schedules, before those of groups and any scheduler of the host."
    return caption if any(map(trajectories_of, featured(ranking))) else ""


def schedules(ranking: Ranking) -> Figure:
    """A panel for each scheduled field, in the colours of the validation curves."""
    panels, lines, labels = defaultdict(list), [], []
    for entry, colour in zip(featured(ranking), COLOURS, strict=False):
        for trajectory in (own := trajectories_of(entry)):
            panels[trajectory.name].append((trajectory, colour))
        if own:
            lines.append(Line2D([], [], color=colour))
            labels.append(curve_label(ranking, entry))
    rows = math.ceil(len(panels) / 3)
    figure = Figure((WIDTH, 2.0 * rows + 0.2 * len(lines)), layout="constrained")
    for place, (name, drawn) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, min(3, len(panels)), place, xlabel="steps")
        axes.set_title(name, parse_math=False, fontsize="medium")
        # Each line is thinner than the one beneath it, so that equal schedules all show.
        for (trajectory, colour), width in zip(drawn, np.linspace(2.6, 1, len(drawn)), strict=True):
            axes.plot(trajectory.steps, trajectory.values, color=colour, linewidth=width)
    legend(figure, lines, labels, 1)
    return figure
