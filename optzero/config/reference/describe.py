"""What the reference says of a node. All of it is read from the node's class."""

import inspect
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic import PlainValidator
from pydantic.fields import FieldInfo

import optzero.nodes
from optzero.config.plain import plain
from optzero.config.resolve.export import as_yaml
from optzero.core import kinds
from optzero.core.functions import as_function
from optzero.core.node import Node, Trait, child_fields
from optzero.core.registry import registry
from optzero.core.selector import as_match
from optzero.core.validation import annotations, interval

_KINDS = {
    kinds.Pointwise: "pointwise",
    kinds.PerTensor: "per tensor",
    kinds.Search: "search",
    kinds.WholeVector: "whole vector",
    kinds.Reshaping: "objective",
    kinds.Projection: "projection",
    kinds.Container: "container",
    kinds.Proximal: "proximal",
}
_TRAITS = {
    "LOSS": "needs a closure",
    "PROBES": "may call it more than once",
    "HESSIAN": "uses second derivatives",
    "ESTIMATES": "needs no backward pass",
    "USES_LR": "applies lr",
    "ENCLOSES_LR": "has lr applied inside its chain",
    "SIZES_STEPS": "sizes its own steps",
    "OFFERS_CURVATURE": "offers its curvature to a trust region",
    "USES_CURVATURE": "needs curvature ahead of it",
    "RANDOM": "draws random numbers",
    "MODES": "has train and eval modes",
    "DECAYS": "decays weights",
    "CLIPS": "clips",
    "SCALES": "multiplies by a chosen factor",
    "IGNORES_SCALE": "ignores the scale of its input",
    "WANTS_GRADIENT": "expects the gradient as its input",
    "OBSERVES": "leaves the update as it is",
    "GUARDS": "belongs first",
    "HOLDS_LR": "has the top-level lr as a field",
    "RESIDUALS": "needs residuals",
    "SUMS": "runs on shards",
    "ROWS": "leaves rows without a gradient alone",
    "READS_GRADIENT": "reads the gradient as well as its input",
    "MATRICES": "sees each weight as outputs by inputs, and each expert by itself",
}
_TYPES = {float: "number", int: "integer", bool: "true or false", str: "text", type(None): "null"}


@dataclass(frozen=True)
class FieldEntry:
    name: str
    default: str
    values: str
    meaning: str


@dataclass(frozen=True)
class Description:
    name: str
    doc: str
    facts: dict[str, str]
    fields: list[FieldEntry]
    exemptions: dict[str, str]
    example: str

    @property
    def summary(self) -> str:
        return summary(self.doc)


def summary(doc: str) -> str:
    return " ".join(doc.split("\n\n")[0].split())


def families() -> dict[str, list[type[Node]]]:
    """The registered nodes by their module under `optzero.nodes`, or else by their package."""
    found = defaultdict(list)
    for node in dict.fromkeys(registry.values()):
        module = node.__module__.removeprefix(f"{optzero.nodes.__name__}.")
        found[module.partition(".")[0]].append(node)
    return dict(sorted(found.items()))


def describe(node: type[Node]) -> Description:
    """A node's docstring, traits, fields and example, as text."""
    traits = (
        _TRAITS.get(name, name.lower().replace("_", " "))
        for name, trait in Trait.__members__.items()
        if trait and trait in node.traits and not name.startswith("_")
    )
    words = (
        word if fields == word else f"{word} (as {_listed(fields)})"
        for word, fields in node.words.items()
    )
    facts = {
        "Kind": next((text for kind, text in _KINDS.items() if issubclass(node, kind)), ""),
        "Also called": _listed(vars(node).get("aliases", ())),
        "Shorthand": node.shorthand or "",
        "Takes torch's": ", ".join(words),
        "Traits": ", ".join(traits),
    }
    return Description(
        node.__name__,
        inspect.cleandoc(node.__doc__ or ""),
        {key: text for key, text in facts.items() if text},
        [
            FieldEntry(name, _default(field), _values(node, name), field.description or "")
            for name, field in node.model_fields.items()
        ],
        dict(node.exempt),
        as_yaml(node.example),
    )


def reads_with(field: FieldInfo, function: object) -> bool:
    """Whether this function validates the field, as `as_match` does a selector."""
    validators = (item for item in annotations(field) if isinstance(item, PlainValidator))
    return any(validator.func is function for validator in validators)


def _listed(names: str | tuple[str, ...]) -> str:
    return names if isinstance(names, str) else ", ".join(names)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = plain(field.get_default(call_default_factory=True), named=True)
    if isinstance(value, float):
        return f"{value:g}" if float(f"{value:g}") == value else repr(value)
    return json.dumps(value, default=lambda thing: type(thing).__name__).replace('"', "")


def _values(node: type[Node], name: str) -> str:
    field = node.model_fields[name]
    if marker := child_fields(node).get(name):
        if marker.many:
            return "list of chains or numbers" if marker.numbers else "list of chains"
        return "chain or number" if marker.numbers else "chain"
    if reads_with(field, as_match):
        return "selector"
    if reads_with(field, as_function):
        return "function"
    return " or ".join(dict.fromkeys(_alternatives(field.annotation, interval(field))))


def _alternatives(annotation: Any, bounds: str | None) -> list[str]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (int, float) and bounds:
        return [f"{_TYPES[annotation]} in {bounds}"]
    if origin is Literal:
        return [json.dumps(choice).strip('"') for choice in arguments]
    if origin in (tuple, list):
        return [f"list (each {' or '.join(_alternatives(arguments[0], bounds))})"]
    if isinstance(origin, type) and issubclass(origin, Mapping):
        return ["mapping"]
    if hasattr(annotation, "__metadata__"):
        return _alternatives(arguments[0], bounds)
    if arguments:
        return [text for member in arguments for text in _alternatives(member, bounds)]
    return [_TYPES.get(annotation, getattr(annotation, "__name__", "anything"))]
