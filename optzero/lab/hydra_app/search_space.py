"""Writes the Optuna search space of a chain, from the ranges that its nodes' fields carry."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from omegaconf import OmegaConf

from optzero.config.resolve.labels import canonical
from optzero.core.errors import ConfigError, suggest
from optzero.core.fields import SearchRange
from optzero.core.node import Node, label, walk
from optzero.lab.hydra_app.grid import bare_key
from optzero.lab.training.assembly import is_chain
from optzero.lab.training.settings import Settings
from optzero.optimizer.modular import resolve_config

LR_SPAN = 30
"""`lr` is searched from this many times below the config's own to as many above."""


@dataclass(frozen=True)
class Dimension:
    """One setting that can be searched, with its range and the config's value."""

    name: str
    """What `search` calls it: `lr`, `Adam.beta1`."""
    key: str
    """Where an override must write it, given where the config already does."""
    span: SearchRange
    whole: bool = False
    value: Any = 0

    def matches(self, pattern: str) -> bool:
        """A setting that is switched off, or holds a word, is searched only if named in full."""
        return self.name == pattern or (fnmatchcase(self.name, pattern) and _is_number(self.value))

    def interval(self, config: dict[str, Any]) -> str:
        low, high = self.span.low, self.span.high
        # The config's own value is always a candidate.
        if _is_number(self.value) and (self.value > 0 or not self.span.log):
            low, high = min(low, self.value), max(high, self.value)
        text = f"interval({self._end(config, low):.6g}, {self._end(config, high):.6g})"
        text = f"int({text})" if self.whole else text
        return f"tag(log, {text})" if self.span.log else text

    def _end(self, config: dict[str, Any], end: float) -> float:
        """Draws an end towards the config's value until the other settings allow it (c1 < c2)."""
        if not _is_number(self.value):
            return end
        for _ in range(20):
            end = round(end) if self.whole else float(f"{end:.6g}")
            changed = OmegaConf.create(config)
            OmegaConf.update(changed, self.key, end, force_add=True)
            with suppress(ConfigError):
                resolve_config(changed)
                return end
            end = (end + self.value) / 2
        return float(self.value)


def search_space(settings: Settings, axes: list[list[str]]) -> list[str]:
    """Overrides for the settings that `search` names, less those that `axes` already set."""
    if not settings.search:
        return []
    if not is_chain(settings.optimizer):
        raise ConfigError("search: only a chain has ranges. Give your own, with 'search=[]'.")
    for axis in axes:
        if len(axis) > 1 and bare_key(axis[0]) in ("optimizer", "optimizer.chain"):
            raise ConfigError(
                "search: each chain has a space of its own. Search one chain at a time, "
                "or give ranges of your own with 'search=[]'."
            )
    chosen = matching(settings.search, list(dimensions(settings.optimizer)), "search")
    taken = [bare_key(axis[0]) for axis in axes if _settles(axis)]
    return [
        f"++optimizer.{each.key}={each.interval(settings.optimizer)}"
        for each in chosen
        if not any(f"optimizer.{each.key}.".startswith(f"{other}.") for other in taken)
    ]


def matching(patterns: Sequence[str], known: Sequence[Dimension], setting: str) -> list[Dimension]:
    """What the patterns name, in their order. Each must name something."""
    for pattern in patterns:
        if not any(each.matches(pattern) for each in known):
            names = list(dict.fromkeys(each.name for each in known))
            raise ConfigError(
                f"{setting}: nothing matches {pattern}.{suggest(pattern, names)} "
                f"There are {', '.join(names)}."
            )
    return list({each.key: each for p in patterns for each in known if each.matches(p)}.values())


def _settles(axis: list[str]) -> bool:
    """Whether an override gives a value, and not the structure in which values sit."""
    key = bare_key(axis[0])
    return key != "optimizer" and not (axis[0].partition("=")[2][:1] in "[{" and "betas" not in key)


def dimensions(config: dict[str, Any]) -> Iterator[Dimension]:
    """`lr`, and each field of the chain that has a search range."""
    blueprint = resolve_config(config).blueprint
    lr = blueprint.lr
    if lr > 0:
        yield Dimension("lr", "lr", SearchRange(lr / LR_SPAN, lr * LR_SPAN, log=True), value=lr)
    outside_solvers = {path for path, _ in walk(blueprint.chain, solvers=False)}
    for path, node in walk(blueprint.chain):
        for field, info in type(node).model_fields.items():
            span, whole = _declared([info.annotation, *info.metadata])
            if span is None or type(node).__name__ == "LR":
                continue
            value = getattr(node, field)
            takes_words = path in outside_solvers
            word = _word_key(config, node, field) if takes_words else None
            decays = takes_words and node.words.get("weight_decay") == field
            name = "weight_decay" if decays else f"{label(node)}.{field}"
            for key in [word] if word else _written_keys(config, node, field):
                yield Dimension(name, key, span, whole, value)


def _declared(parts: list[Any]) -> tuple[SearchRange | None, bool]:
    """The outermost range in a field's type, and whether the field holds whole numbers."""
    own = [part for part in parts if isinstance(part, SearchRange)]
    span, whole = own[-1] if own else None, any(part is int for part in parts)
    for part in parts:
        if get_origin(part) in (Annotated, Union, UnionType):
            inner_span, inner_whole = _declared(list(get_args(part)))
            span, whole = span or inner_span, whole or inner_whole
    return span, whole and not any(part is float for part in parts)


def _word_key(config: dict[str, Any], node: Node, field: str) -> str | None:
    """The top-level key that sets this field, if the config uses one."""
    for word, fields in node.words.items():
        if config.get(word) is None:
            continue
        if fields == field:
            return word
        if not isinstance(fields, str) and field in fields[: len(config[word])]:
            return f"{word}.{fields.index(field)}"
    return None


def _written_keys(config: dict[str, Any], node: Node, field: str) -> list[str]:
    """Each place where the config writes this field, or else its place under `nodes`."""
    keys, home = [], f"nodes.{label(node)}"
    for key, body in _bodies({key: config.get(key) for key in ("chain", "nodes")}, label(node)):
        in_table = key.count(".") == 1 and key.startswith("nodes.")
        home = key if in_table else home
        if isinstance(body, dict):
            keys += [f"{key}.{field}"] * (field in body)
        elif body is not None and field == node.shorthand:
            keys.append(key)
        elif body is not None and in_table:
            return []  # A second field would take the place of the bare value.
    return keys or [f"{home}.{field}"]


def _bodies(value: Any, name: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """The settings written under a label, inline or in `nodes`, with their keys."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        # A field may spell a type, as `momentum` or `inner` might. Entries stand alone.
        is_entry = isinstance(value, dict) and (path == "nodes." or len(value) == 1)
        if is_entry and canonical(str(key)) == name:
            yield f"{path}{key}", item
        if isinstance(item, dict | list):
            yield from _bodies(item, name, f"{path}{key}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < float("inf")
