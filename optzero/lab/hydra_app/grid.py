"""The points that a sweep will visit, as lists of overrides."""

import itertools
from collections.abc import Iterable

from optzero.config.hydra_compat import parse_overrides
from optzero.core.errors import ConfigError


def bare_key(override: str) -> str:
    """An override's key, without `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def override_labels(overrides: Iterable[str]) -> dict[str, str]:
    """Each override's value by its key, without signs or quotes. `monitor=N` sets no run apart."""
    labels = {}
    for override in overrides:
        value = override.partition("=")[2]
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        if not (bare_key(override).endswith(".monitor") and value.isdigit()):
            labels[bare_key(override)] = "deleted" if override.startswith("~") else value
    return labels


def axes(overrides: Iterable[str], intervals: bool) -> list[list[str]]:
    """For each key, the overrides that it takes in turn. An interval gives its two ends."""
    found = {}
    for override in parse_overrides(overrides):
        key, value = override.get_key_element(), override.value()
        if override.is_interval_sweep():
            if not intervals:
                raise ConfigError(
                    f"{override.input_line}: a grid cannot hold an interval. List the values, "
                    "or add hydra/sweeper=optuna."
                )
            values = [str(value.start), str(value.end)]
        elif override.is_sweep_override():
            values = list(override.sweep_string_iterator())
        else:
            values = [override.get_value_element_as_str()]
        if not values:
            raise ConfigError(f"{override.input_line} gives no values to sweep.")
        found[key] = [f"{key}={value}" for value in values]
    return list(found.values())


def every_point(axes: list[list[str]]) -> list[list[str]]:
    """In the order of Hydra's basic sweeper."""
    return [list(point) for point in itertools.product(*axes)]


def one_at_a_time(axes: list[list[str]]) -> list[list[str]]:
    """Each value of each axis, with the other axes at their first."""
    first = [axis[0] for axis in axes]
    others = (
        [*first[:index], value, *first[index + 1 :]]
        for index, axis in enumerate(axes)
        for value in axis[1:]
    )
    return [first, *others]
