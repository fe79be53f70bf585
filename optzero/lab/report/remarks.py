"""Says what stands out in the figures that a run's monitor recorded."""

import math
import statistics
from collections.abc import Iterator, Sequence

from optzero.engine.watch import ACTED
from optzero.lab.report import wording
from optzero.lab.report.ranking import Ranking
from optzero.lab.training.health import Health
from optzero.optimizer.monitor import Reading
from optzero.optimizer.monitor.places import Place

# A layer stands out if its steps do so both as a share of its weights and in absolute size. The
# first alone is large for any weight that starts small, and falls as a racing weight grows.
_RACING, _ALSO_RACING = 50, 3
_STILL, _ALSO_STILL = 1 / 100, 1 / 10
_ALWAYS = 0.9
_FEWEST_READINGS = 3
_NAMED = 3


def by_run(ranking: Ranking) -> Iterator[tuple[str, Health, list[str]]]:
    """Each monitored run, best first: its name, its figures and the remarks on them."""
    for entry in ranking.entries:
        for run in entry.runs:
            if run.health:
                seed = f", seed {run.record.identity['seed']}" * (len(entry.runs) > 1)
                yield wording.name(ranking, entry) + seed, run.health, remarks(run.health)


def remarks(health: Health) -> list[str]:
    """One sentence or two for each thing that stands out. A healthy run has none."""
    moving = [own for own in health.readings if 0 < own.figures["update_norm"] < math.inf]
    found = [health.fault] if health.fault else []
    if moving:
        halves = moving[: (len(moving) + 1) // 2], moving[len(moving) // 2 :]
        found += [*_racing(health, halves), *_still(health, halves[1])]
    found += _clips(health)
    for name, count in health.skipped.items():
        found.append(f"{name} skipped {count:,} step{'s' * (count != 1)}.")
    return found


def _racing(health: Health, stretches: Sequence[Sequence[Reading]]) -> Iterator[str]:
    times: dict[str, float] = {}
    for readings in stretches:
        excuses = _larger_gradients(health, readings)
        for layer, (share, size) in _against_the_rest(health, readings).items():
            if (
                max(share, size) >= _RACING
                and min(share, size / excuses.get(layer, 1)) >= _ALSO_RACING
            ):
                times[layer] = max(share, size, times.get(layer, 0))
    if times:
        most = (
            f"{'up to' if len(times) > 1 else 'about'} {float(f'{max(times.values()):.2g}'):,.0f}"
        )
        yield f"{_subject(list(times), 'moves', 'move')} {most} times more than the other layers."


def _larger_gradients(health: Health, readings: Sequence[Reading]) -> dict[str, float]:
    """How many times the median matrix's gradient each table and head has, in RMS, or else 1.

    Theirs are often far larger, and under SGD their steps then are too.
    """
    sizes = {
        place: _mean(readings, f"grad_norm/{place.name}") / math.sqrt(max(place.size, 1))
        for place in _matrices(health)
    }
    usual = statistics.median_low([size for size in sizes.values() if size > 0] or [math.inf])
    ends = (place for place in sizes if place.role != "hidden")
    return {_layer(place.name): max(1, sizes[place] / usual) for place in ends}


def _mean(readings: Sequence[Reading], key: str) -> float:
    return statistics.fmean(reading.figures.get(key, 0) for reading in readings)


def _still(health: Health, readings: Sequence[Reading]) -> Iterator[str]:
    last, by_matrix = readings[-1].figures, {_layer(own.name) for own in _matrices(health)}
    layers: dict[str, list[str]] = {}  # One that has a matrix is judged by that, not by its bias.
    for name, role, *_ in health.parameters:
        trains = f"grad_norm/{name}" in last or f"update_ratio/{name}" in last
        if trains and (role != "vector" or _layer(name) not in by_matrix):
            layers.setdefault(_layer(name), []).append(name)

    def without(kind: str, absent: float) -> list[str]:
        return [
            layer
            for layer, names in layers.items()
            if not any(own.figures.get(f"{kind}/{n}", absent) for own in readings for n in names)
        ]

    unreached = without("grad_norm", absent=1)  # A chain that estimates its gradient has none.
    unreached = unreached if len(unreached) < len(layers) else []  # Else the run has converged.
    if unreached:
        learns = _subject(unreached, "does not learn: it gets", "do not learn: they get")
        yield f"{learns} no gradient."
    pairs = _against_the_rest(health, readings).items()
    slow = [layer for layer, (share, size) in pairs if share <= _STILL and size <= _ALSO_STILL]
    still = {*slow, *without("update_rms", absent=0)}.difference(unreached)
    if still:
        subject = _subject([layer for layer in layers if layer in still], "does", "do")
        yield f"{subject} not move, or less than a hundredth as much as the other layers."


def _against_the_rest(health: Health, readings: Sequence[Reading]) -> dict[str, tuple[float, ...]]:
    """Each matrix's mean `update_ratio` and `update_rms`, over the median of the others'.

    One that starts at zero is left out, with the one before it, whose gradient is in proportion to
    it: so are both factors of LoRA.
    """
    matrices = _matrices(health)
    names = [
        place.name
        for index, place in enumerate(matrices)
        if not any(own.from_zero for own in matrices[index : index + 2])
    ]
    means = {
        name: [_mean(readings, f"{kind}/{name}") for kind in ("update_ratio", "update_rms")]
        for name in names
    }
    means = {name: pair for name, pair in means.items() if all(0 < own < math.inf for own in pair)}
    if len(means) < 2:
        return {}
    columns = [sorted(column) for column in zip(*means.values(), strict=True)]
    return {
        _layer(name): tuple(map(_over_the_others, pair, columns)) for name, pair in means.items()
    }


def _over_the_others(value: float, ordered: list[float]) -> float:
    """A value over the median of the others. Of two middle ones, the nearer counts."""
    middle = (len(ordered) - 1) // 2
    if len(ordered) % 2:
        return value / ordered[middle]
    return value / ordered[middle + (value <= ordered[middle])]


def _clips(health: Health) -> Iterator[str]:
    last = health.readings[-1].figures if len(health.readings) >= _FEWEST_READINGS else {}
    for key, share in last.items():
        name = key.removesuffix(ACTED)
        if key.endswith(ACTED) and share >= _ALWAYS and f"{name}/skipped" not in last:
            steps = (
                "every measured step"
                if share == 1
                else f"{math.floor(100 * share)}% of the measured steps"
            )
            yield f"{name} acted on {steps}, so it rescales all updates, and not only outliers."


def _matrices(health: Health) -> list[Place]:
    return [place for place in health.parameters if place.role != "vector"]


def _layer(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _subject(layers: list[str], one: str, many: str) -> str:
    """The start of a sentence, as in `The layers a and b move`."""
    if len(layers) == 1:
        return f"The layer {layers[0]} {one}"
    if len(layers) > _NAMED + 1:
        layers = [*layers[:_NAMED], f"{len(layers) - _NAMED} more"]
    return f"The layers {', '.join(layers[:-1])} and {layers[-1]} {many}"
