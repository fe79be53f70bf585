"""Writes a resolved config back out, in one normal form that has no conflicts and no preset."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from optzero.config.document import Keys
from optzero.config.plain import plain, set_fields
from optzero.config.resolve.schedules import as_table
from optzero.core.blueprint import Blueprint, GroupRule
from optzero.core.errors import ConfigError, Fault, shown
from optzero.core.node import (
    WORDS,
    Chain,
    Node,
    child_fields,
    label,
    nodes_taking,
    walk,
    word_fields,
)
from optzero.core.registry import registry


def keywords(options: Mapping[str, Any], chain: Chain, blueprint: Blueprint) -> dict[str, Any]:
    """The config as top-level keys. `chain` is the one before `LR` and `lr_like` were added.

    Settings that all uses of a label share go under `nodes`, and the rest stay inline.
    """
    kept = {name: value for name, value in options.items() if _holds(chain, name, value)}
    writer = _Writer(chain, {word: kept[word] for word in WORDS if word in kept})
    written = {
        "chain": writer.chain(chain),
        "nodes": writer.table(),
        "groups": list(map(_group, blueprint.groups)),
        "schedules": as_table(blueprint.schedules),
        "layer_decay": written_layer_decay(blueprint),
    }
    config = kept | {key: value for key, value in written.items() if value or key == "chain"}
    return dict(plain(config, named=True))


def written_layer_decay(blueprint: Blueprint) -> Any:
    """`layer_decay` as a config writes it: null, the bare factor, or a mapping."""
    decay = blueprint.layer_decay
    return decay and (plain(decay) if decay.blocks else decay.factor)


def _group(rule: GroupRule) -> dict[str, Any]:
    extras = {
        "fallthrough": rule.fallthrough,
        "nodes": rule.nodes,
        "schedules": as_table(rule.schedules),
    }
    scale = {} if rule.lr_scale == 1 else {"lr_scale": rule.lr_scale}
    return {"match": rule.match, **rule.words, **scale, **{k: v for k, v in extras.items() if v}}


def as_data(value: Any, path: Keys = ()) -> Any:
    """A copy of a config's keywords that JSON can hold."""
    if isinstance(value, dict):
        return {key: as_data(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [as_data(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Node) or callable(value):
        name = (
            type(value).__name__ if isinstance(value, Node) else getattr(value, "__name__", value)
        )
        message = f"{name} is not registered, so no file can name it. Pass it to optzero.register."
    else:
        message = f"{shown(value)} is not plain data, so no file can hold it."
    raise ConfigError([Fault(path, message)])


def as_yaml(config: Mapping[str, Any]) -> str:
    """A config as the text of a file. Raises ConfigError for what no file can hold."""
    return dumped(as_data(plain(config, named=True)), width=100)


def dumped(data: Mapping[str, Any], **options: Any) -> str:
    """A mapping as YAML: one key to a line, with the innermost lists and mappings in brackets."""

    def dump(key: str, value: Any) -> str:
        style = None if isinstance(value, dict | list) else False
        return str(
            yaml.safe_dump({key: value}, sort_keys=False, default_flow_style=style, **options)
        )

    return "".join(dump(*item) for item in data.items())


def _holds(chain: Chain, name: str, value: Any) -> bool:
    """Whether a top-level value can be written out: no node that it reaches has another."""
    if name not in WORDS:
        return True
    nodes = nodes_taking(chain, name)
    if not nodes:
        return name == "weight_decay" and not value
    return all(
        getattr(node, field) == part
        for node in nodes
        for field, part in word_fields(node, name, value).items()
    )


class _Writer:
    """Divides the settings of a chain's nodes between `nodes` and the entries of `chain`."""

    def __init__(self, chain: Chain, words: Mapping[str, Any]) -> None:
        reached = {path for path, _ in walk(chain, solvers=False)}
        self._own: dict[int, dict[str, Any]] = {}
        self._shared: dict[str, dict[str, Any]] = {}
        self._types: dict[str, type[Node]] = {}
        for path, node in walk(chain):
            own = self._own[id(node)] = set_fields(node)
            for word, value in words.items() if path in reached else ():
                for field in word_fields(node, word, value):
                    own.pop(field, None)
            if registry.get(type(node).__name__) is type(node):
                self._types[label(node)] = type(node)
                shared = self._shared.get(label(node), own)
                self._shared[label(node)] = {
                    name: value
                    for name, value in shared.items()
                    if name in own and own[name] == value
                }

    def chain(self, chain: Chain) -> list[Any]:
        return list(map(self._entry, chain))

    def table(self) -> dict[str, Any]:
        return {
            name: ({} if name == node.__name__ else {"type": node.__name__})
            | self._fields(node, self._shared[name])
            for name, node in self._types.items()
            if self._shared[name] or name != node.__name__
        }

    def _entry(self, node: Node) -> Any:
        name = label(node)
        if name not in self._types:
            return node
        inline = {k: v for k, v in self._own[id(node)].items() if k not in self._shared[name]}
        return {name: self._fields(type(node), inline)} if inline else name

    def _fields(self, node: type[Node], fields: Mapping[str, Any]) -> dict[str, Any]:
        def child(value: Chain | float) -> Any:
            return self.chain(value) if isinstance(value, tuple) else value

        written = dict(fields)
        for name, marker in child_fields(node).items():
            if name in fields:
                written[name] = (
                    list(map(child, fields[name])) if marker.many else child(fields[name])
                )
        return written
