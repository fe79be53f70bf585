"""The page's figures, as SVG."""

import io
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from optzero.lab.report import wording
from optzero.lab.report.ranking import Entry, Ranking

T = TypeVar("T")

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
MARKERS = "osD^vP<>"
GREY = "#C4C4C4"
WIDTH = 7.6

STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9,
    "axes.formatter.min_exponent": 3,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ECECEC",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
}


def svg(draw: Callable[[T], Figure], subject: T, name: str) -> str:
    """`name` keeps the ids inside this figure apart from those of others on the page."""
    text = io.StringIO()
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        # The browser draws the text, with whatever font has the glyph.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        draw(subject).savefig(text, format="svg", metadata=metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def featured(ranking: Ranking) -> list[Entry]:
    """The entries drawn in colour: each family's best, or the best few of a single family."""
    families = ranking.families().values()
    chosen = [family[0] for family in families] if len(families) > 1 else ranking.entries[:5]
    return chosen[: len(COLOURS)]


def swept(ranking: Ranking) -> list[str]:
    return [key for key in ranking.keys if len({e.labels[key] for e in ranking.entries}) > 1]


def crop(ranking: Ranking) -> tuple[float, float] | None:
    """Limits for the metric's axis, if a few bad settings would flatten all the others."""
    means = sorted(_means(ranking), reverse=ranking.maximize)
    if len(means) < 4 or _spans_decades(means, ranking.metric):
        return None
    bests = [family[0].mean(ranking.metric) for family in ranking.families().values()]
    reach = 4 * abs(means[len(means) // 2] - means[0])
    kept = [mean for mean in means if abs(mean - means[0]) <= reach or mean in bests]
    span = abs(kept[-1] - kept[0])
    if not 0 < 3 * span < abs(means[-1] - means[0]):
        return None
    margin = 0.12 * span + (ranking.entries[0].spread(ranking.metric) or 0)
    return min(kept) - margin, max(kept) + margin


def curves_caption(ranking: Ranking) -> str:
    chosen = featured(ranking)
    if not any(entry.curve(ranking.metric) for entry in chosen):
        return ""
    caption = "Validation curves against steps (left) and training time (right)."
    caption += " Lines are means over seeds, and bands span the seeds." * ranking.has_seeds
    return caption + " Other settings are in grey." * (len(chosen) < len(ranking.entries))


def curves(ranking: Ranking) -> Figure:
    """Validation loss, and the ranked metric, against steps and against seconds."""
    names = dict.fromkeys(["loss", ranking.metric])
    metrics = [name for name in names if any(entry.curve(name) for entry in ranking.entries)]
    chosen = [
        (entry, colour)
        for entry, colour in zip(featured(ranking), COLOURS, strict=False)
        if entry.curve(ranking.metric)
    ]
    labels = [curve_label(ranking, entry) for entry, _ in chosen]
    per_row = max(1, min(3, 105 // (max(map(len, labels), default=0) + 8)))
    height = 2.4 * len(metrics) + 0.25 + 0.18 * math.ceil(len(labels) / per_row)
    figure = Figure((WIDTH, height), layout="constrained")
    grid = figure.subplots(len(metrics), 2, sharex="col", sharey="row", squeeze=False)
    for row, metric in zip(grid, metrics, strict=True):
        _scale_y(row[0], (p["mean"] for entry, _ in chosen for p in entry.curve(metric)), metric)
        row[0].set_ylabel(wording.validation(metric), parse_math=False)
        for axes, clock in zip(row, ("step", "seconds"), strict=True):
            for place, (entry, colour) in enumerate(chosen):
                _draw_curve(axes, entry, metric, clock, colour, zorder=20 - place)
        _zoom(row[0], [entry for entry, _ in chosen], metric)
        # The others are context: they must not stretch the axes.
        for axes, clock in zip(row, ("step", "seconds"), strict=True):
            for entry in ranking.entries[:60]:
                if all(entry is not other for other, _ in chosen):
                    points = entry.curve(metric)
                    line = ([p[clock] for p in points], [p["mean"] for p in points])
                    axes.add_artist(Line2D(*line, color=GREY, linewidth=0.6, zorder=1.6))
    grid[-1][0].locator_params(axis="x", integer=True)
    grid[-1][0].set_xlabel("steps")
    grid[-1][1].set_xlabel("training seconds")
    lines = [Line2D([], [], color=c, linestyle="-" if e.finished else "--") for e, c in chosen]
    legend(figure, lines, labels, per_row)
    return figure


def sensitivity_caption(ranking: Ranking) -> str:
    keys = swept(ranking)
    numeric = any(map(ranking.is_numeric, keys))
    # Of two names, the table has said it all.
    if ranking.winner is None or not keys or not (numeric or len(ranking.entries) > 2):
        return ""
    caption = f"Sensitivity of the {ranking.scoring} {ranking.metric} to each swept value."
    if numeric:
        caption += " Against a number, each point is the best setting with that value"
        caption += ", and the ring marks the winner."
        if any(entry.broken for entry in ranking.entries):
            caption += " A cross on the frame marks runs that diverged or failed."
        if any(entry.status == "stopped" for entry in ranking.entries):
            caption += " A triangle on the frame marks runs that were stopped."
    if 1 < len(ranking.families()) < len(ranking.entries):
        caption += " Against a name, the filled point is the best of its kind."
    caption += " The worst settings are off the scale." * bool(crop(ranking))
    return caption + " Bars are one standard deviation over seeds." * ranking.has_seeds


def sensitivity(ranking: Ranking) -> Figure:
    """The ranked metric against each swept value."""
    keys = swept(ranking)
    per_row = 2 if len(keys) in (2, 4) else 3
    rows = math.ceil(len(keys) / per_row)
    named = [len({e.labels[k] for e in ranking.entries}) for k in keys if not ranking.is_numeric(k)]
    row_height = max([2.3, *(0.6 + 0.2 * count for count in named)])
    figure = Figure((WIDTH, rows * row_height + 0.3), layout="constrained")
    families = list(ranking.families().items())
    for place, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, min(per_row, len(keys)), place)
        draw = _draw_numeric if ranking.is_numeric(key) else _draw_named
        draw(axes, ranking, key)
    if len(families) > 1:
        shown = families[: len(COLOURS)]
        lines = [Line2D([], [], **_look(index)) for index in range(len(shown))]
        labels = [_shorten(", ".join(filter(None, family)), 48) for family, _ in shown]
        legend(figure, lines, labels, max(1, 105 // (max(map(len, labels)) + 9)))
    return figure


def _draw_curve(
    axes: Axes, entry: Entry, metric: str, clock: str, colour: str, zorder: int
) -> None:
    points = entry.curve(metric)
    x, mean, low, high = ([p[name] for p in points] for name in (clock, "mean", "low", "high"))
    axes.fill_between(x, low, high, color=colour, alpha=0.16, linewidth=0, zorder=2)
    axes.plot(x, mean, "-" if entry.finished else "--", color=colour, zorder=zorder)


def _draw_numeric(axes: Axes, ranking: Ranking, key: str) -> None:
    values = sorted({float(entry.labels[key]) for entry in ranking.entries})
    is_grid = len(values) <= 10 and all(len(e.labels[key]) <= 10 for e in ranking.entries)
    lower_half = values[(len(values) - 1) // 2] < 0.4 * values[-1]
    if values[0] > 0 and values[-1] >= 8 * values[0] and lower_half:
        axes.set_xscale("log")
    if is_grid and (axes.get_xscale() == "log" or values[1] - values[0] > 0.08 * values[-1]):
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.xaxis.set_minor_locator(NullLocator())
    _scale_y(axes, _means(ranking), ranking.metric)
    for index, family in enumerate(ranking.families().values()):
        best_at: dict[float, Entry] = {}
        for entry in family:
            best_at.setdefault(float(entry.labels[key]), entry)
        x = sorted(best_at)
        # NaN breaks the line where nothing finished.
        y = [_or_nan(best_at[value].mean(ranking.metric)) for value in x]
        spread = [best_at[value].spread(ranking.metric) or 0 for value in x]
        look = _look(index)
        look["linestyle"] = "-" if is_grid else "none"
        axes.errorbar(x, y, spread, capsize=2, elinewidth=0.8, **look)
        broken = [value for value in x if best_at[value].broken]
        stopped = [value for value in x if best_at[value].status == "stopped"]
        on_frame = axes.get_xaxis_transform()
        style = {"color": look["color"], "clip_on": False, "in_layout": False}
        for marked, mark in ((broken, "x"), (stopped, "v" if ranking.maximize else "^")):
            worst = [0 if ranking.maximize else 1] * len(marked)
            axes.plot(marked, worst, mark, fillstyle="none", transform=on_frame, **style)
    if (winner := ranking.winner) is not None:
        at = ([float(winner.labels[key])], [_or_nan(winner.mean(ranking.metric))])
        axes.plot(*at, "o", markersize=11, fillstyle="none", color="black", markeredgewidth=0.8)
    axes.set_ylim(crop(ranking) or axes.get_ylim())
    axes.set_xlabel(_shorten(wording.short_key(key), 40), parse_math=False)
    axes.set_ylabel(ranking.metric, parse_math=False)


def _draw_named(axes: Axes, ranking: Ranking, key: str) -> None:
    values = list(dict.fromkeys(entry.labels[key] for entry in ranking.entries))
    if _spans_decades(_means(ranking), ranking.metric):
        axes.set_xscale("log")
    for index, family in enumerate(ranking.families().values()):
        row, look = values.index(family[0].labels[key]), _look(index)
        for entry in family:
            mean = _or_nan(entry.mean(ranking.metric))
            if entry is family[0]:
                spread = entry.spread(ranking.metric)
                axes.errorbar([mean], [row], xerr=spread, capsize=2, elinewidth=0.8, **look)
            else:
                axes.plot([mean], [row], fillstyle="none", markeredgewidth=0.7, **look)
    axes.set_yticks(range(len(values)), [_shorten(v, 30) for v in values], parse_math=False)
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.set_xlim(crop(ranking) or axes.get_xlim())
    axes.set_ylabel(_shorten(wording.short_key(key), 30), parse_math=False)
    axes.set_xlabel(ranking.metric, parse_math=False)


def _zoom(axes: Axes, entries: list[Entry], metric: str) -> None:
    """Crops the first tenth of training where it would squeeze the rest into a sliver."""
    every = [point for entry in entries for point in entry.curve(metric)]
    late = [p for e in entries if (c := e.curve(metric)) for p in c[len(c) // 10 :]]
    if axes.get_yscale() == "log" or not every:
        return
    low, high = min(p["low"] for p in late), max(p["high"] for p in late)
    whole = max(p["high"] for p in every) - min(p["low"] for p in every)
    if 0 < high - low < whole / 2:
        axes.set_ylim(low - 0.08 * (high - low), high + 0.08 * (high - low))


def _scale_y(axes: Axes, values: Iterable[float], metric: str) -> None:
    if _spans_decades(list(values), metric):
        axes.set_yscale("log")


def _spans_decades(values: list[float], metric: str) -> bool:
    """A value of exactly zero is allowed: its curve leaves through the foot of the plot."""
    positive = [value for value in values if value > 0]
    if not positive or min(values) < 0 or metric == "accuracy":
        return False
    return max(positive) > 10 * min(positive)


def _means(ranking: Ranking) -> list[float]:
    return [mean for e in ranking.entries if (mean := e.mean(ranking.metric)) is not None]


def _look(index: int) -> dict[str, Any]:
    if index >= len(COLOURS):
        return {"color": "#999999", "marker": "o", "zorder": 2}
    return {"color": COLOURS[index], "marker": MARKERS[index], "zorder": 20 - index}


def curve_label(ranking: Ranking, entry: Entry) -> str:
    place = f"{entry.status}:" if entry.rank is None else f"#{entry.rank}"
    return _shorten(f"{place} {wording.name(ranking, entry)}", 110)


def legend(figure: Figure, lines: list[Line2D], labels: list[str], per_row: int) -> None:
    if not lines:
        return
    # Labels are set afterwards: given here, one that starts with an underscore would be dropped.
    drawn = figure.legend(lines, ["x"] * len(lines), loc="outside upper center", ncols=per_row)
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _shorten(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
