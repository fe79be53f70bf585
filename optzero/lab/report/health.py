"""The page's section on what the runs' monitors recorded."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import NullFormatter

from optzero.engine.watch import ACTED
from optzero.lab.report import figures
from optzero.lab.report.figures import COLOURS, GREY, WIDTH
from optzero.lab.report.page import Block, Heading, Paragraph, Plot
from optzero.lab.report.ranking import Ranking
from optzero.lab.report.remarks import by_run
from optzero.lab.training.health import Health

_MOST_DRAWN = 4
_MOST_LABELS = 28
_PER_ROW = 3
_BY_LAYER = {"update_ratio": "step over weight", "grad_norm": "gradient's norm"}
_CAPTION = (
    "Above: the norms of the gradient and of the step, and what the nodes report. Below: each "
    "weight by step, with the first layer on top. Grey is zero, or not finite."
)


def health_section(ranking: Ranking, figure_numbers: Iterator[int]) -> Iterator[Block]:
    """The remarks on all monitored runs, and figures of the best and of some that draw a remark."""
    if not (runs := list(by_run(ranking))):
        return
    yield Heading("Health")
    for name, _, remarks in runs:
        if remarks:
            yield Paragraph(" ".join(remarks), lead=f"{name}.")
    if quiet := sum(not remarks for *_, remarks in runs):
        which = "the other" if quiet < len(runs) else "the"
        count = f"{quiet} monitored runs" if quiet > 1 else "monitored run"
        yield Paragraph(f"Nothing stands out in {which} {count}.")
    drawn = [run for run in runs if run[1].readings and (run is runs[0] or run[2])]
    for name, health, _ in drawn[:_MOST_DRAWN]:
        place = next(figure_numbers)
        yield Plot(
            f"Figure {place}.", f"{name}. {_CAPTION}", figures.svg(_draw, health, f"figure{place}")
        )


def _draw(health: Health) -> Figure:
    keys = dict.fromkeys(key for reading in health.readings for key in reading.figures)
    of_layers = ("update_ratio/", "update_rms/", "grad_norm/")
    curves = [key for key in keys if not (key.startswith(of_layers) or key.endswith("/skipped"))]
    curves = [key for key in curves if not key.endswith(ACTED) or any(_values(health, key))]
    curves.sort(key=lambda key: (key != "grad_norm", key != "update_norm"))
    places = [own for own in health.parameters if any(k + own.name in keys for k in of_layers)]
    names = [own.name for own in [p for p in places if p.role != "vector"] or places]
    rows = math.ceil(len(curves) / _PER_ROW)
    heights = 1.6 * rows, 1.15 + 0.15 * min(max(len(names), 3), _MOST_LABELS)
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
    for place, key in enumerate(curves, start=1):
        _curve(above.add_subplot(rows, min(len(curves), _PER_ROW), place), health, key)
    _by_depth(below, health, names)
    return figure


def _values(health: Health, key: str) -> list[float]:
    return [reading.figures.get(key, math.nan) for reading in health.readings]


def _curve(axes: Axes, health: Health, key: str) -> None:
    steps, values = [reading.step for reading in health.readings], _values(health, key)
    axes.plot(steps, values, color=COLOURS[0], marker="." if len(steps) < 20 else "")
    positive = [value for value in values if 0 < value < math.inf]
    if key.endswith(ACTED):
        axes.set_ylim(0, 1.05 * max(positive, default=1))
    elif positive and max(positive) > 10 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(key, parse_math=False, fontsize=9)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.set_xlabel("steps")


def _by_depth(figure: SubFigure, health: Health, names: list[str]) -> None:
    steps = np.array([reading.step for reading in health.readings])
    before = steps[0] - (steps[1] - steps[0] if len(steps) > 1 else steps[0])
    edges = np.array([max(before, 0), *steps]), np.arange(len(names) + 1) - 0.5
    panels = figure.subplots(1, len(_BY_LAYER), sharey=True)
    for axes, (kind, title) in zip(panels, _BY_LAYER.items(), strict=True):
        table = np.ma.masked_invalid([_values(health, f"{kind}/{name}") for name in names])
        table = np.ma.masked_less_equal(table, 0)
        low, high = np.percentile(table.compressed(), [1, 100]) if table.count() else (1, 1)
        look = {"cmap": colormaps["viridis"].with_extremes(bad=GREY), "rasterized": True}
        mesh = axes.pcolormesh(*edges, table, norm=LogNorm(min(low, high / 100), high), **look)
        bar = figure.colorbar(mesh, ax=axes, pad=0.02, aspect=25)
        bar.ax.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(False)
        axes.set_title(title, fontsize=9)
        axes.locator_params(axis="x", integer=True, nbins=5)
        axes.set_xlabel("steps")
    shown = range(0, len(names), math.ceil(len(names) / _MOST_LABELS))
    labels = [names[index].removesuffix(".weight") for index in shown]
    labels = [label if len(label) <= 36 else f"…{label[-35:]}" for label in labels]
    panels[0].set_yticks(shown, labels, parse_math=False, fontsize=8)
    panels[0].invert_yaxis()
