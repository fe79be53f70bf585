"""A JSON Schema of the config language, so that editors complete and check it.

It knows each field on its own. Conflicts, lint and which labels exist are left to `Spec`.
"""

from typing import Annotated, Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from optzero.config.load.presets import preset_names
from optzero.config.reference.describe import describe, reads_with
from optzero.config.resolve import options
from optzero.config.resolve.labels import LABEL
from optzero.config.resolve.schedules import SCHEDULED_WORDS
from optzero.core.blueprint import LayerDecay
from optzero.core.functions import as_function
from optzero.core.names import functions, spelling
from optzero.core.node import Node, child_fields
from optzero.core.registry import registry
from optzero.core.schedule import Curve
from optzero.core.selector import Selector, as_match

Schema = dict[str, Any]

_NULL: Schema = {"type": "null"}
_HAS_TYPE: Schema = {"type": "object", "required": ["type"]}
_TYPE: Schema = {"type": {"type": "string"}}


def json_schema() -> Schema:
    """The schema for all nodes that are now registered."""
    nodes = dict.fromkeys(registry.values())
    keys = _fields(options.Options) | {
        "preset": _any({"enum": [*preset_names(), None]}, _ref("interpolation")),
        **dict.fromkeys(("chain", "prepend", "append"), _ref("chain")),
        "replaces": {"type": ["string", "object", "null"]},
        "schedules": _ref("schedules"),
        "layer_decay": _any(_field(LayerDecay, "factor"), _closed(_fields(LayerDecay)), _NULL),
        "lr_like": _any(
            {"enum": [*preset_names(), None]}, {"type": "object"}, _ref("interpolation")
        ),
        "nodes": _any(
            _table(_any(_ref("typed"), {"not": _HAS_TYPE})), _NULL, _ref("interpolation")
        ),
        "groups": _any(_list(_any(_ref("group"), _NULL)), _NULL, _ref("interpolation")),
    }
    keys |= {name: {} for name in options.IGNORED}
    keys |= {name: {"enum": [False, None]} for name in options.IGNORED_IF_FALSE}
    typed_or_off = _any(_HAS_TYPE, _NULL, _ref("interpolation"))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An optzero config",
        **_closed(keys),
        # A label needs a type, unless a preset may have given it one.
        "if": {"required": ["preset"]},
        "else": {
            "required": ["chain"],
            "properties": {"nodes": _any(_table(typed_or_off), {"not": {"type": "object"}})},
        },
        "definitions": _language()
        | {f"node.{node.__name__}": _settings(node) for node in nodes}
        | {f"fields.{node.__name__}": _closed(_fields(node) | _TYPE) for node in nodes},
    }


def _language() -> dict[str, Schema]:
    """The definitions of entries, chains, groups and schedules."""
    names = {"enum": list(registry)}
    # Inline, a capital letter is taken to begin a type's name, so that a misspelt one shows.
    inline = _table({}) | {
        "minProperties": 1,
        "maxProperties": 1,
        "propertyNames": _any(names, {"pattern": "^[^A-Z]"}),
    }
    typed = [
        {
            "if": {"properties": {"type": {"pattern": _spellings(name)}}},
            "then": _ref(f"fields.{node.__name__}"),
        }
        for name, node in registry.items()
    ]
    any_spelling = {"type": "string", "pattern": "|".join(map(_spellings, registry))}
    group = _fields(options.GroupOptions) | {"match": _ref("match"), "schedules": _ref("schedules")}
    group["nodes"] = _any(_table({}), _NULL)
    by_field = {"type": "object", "additionalProperties": _ref("schedule")}
    schedules = {
        "type": "object",
        "properties": dict.fromkeys(SCHEDULED_WORDS, _ref("schedule")),
        "additionalProperties": _any(by_field, _NULL, _ref("interpolation")),
    }
    return {
        "interpolation": {"type": "string", "pattern": r"\$\{|^\?\?\?$"},
        # YAML 1.1 reads 1e-3 as text.
        "numeral": {"type": "string", "pattern": r"^[-+]?(inf|[0-9._]+([eE][-+]?[0-9]+)?)$|\$\{"},
        "entry": _any(
            names, {"type": "string", "pattern": f"^{LABEL}$"}, inline, _NULL, _ref("interpolation")
        ),
        "chain": _any(_ref("entry"), _list(_ref("entry"))),
        "typed": _HAS_TYPE | {"properties": {"type": _any(names, any_spelling)}, "allOf": typed},
        "function": _any({"enum": sorted(functions)}, {"type": "string"}, {"type": "object"}),
        "match": _any(_closed(_fields(Selector)), {"type": "string"}),
        "schedule": _any(_closed(_fields(Curve)), _NULL, _ref("interpolation")),
        "schedules": _any(schedules, _NULL, _ref("interpolation")),
        "group": _closed(group) | {"required": ["match"]},
    }


def _table(label: Schema) -> Schema:
    """Settings under the names of types, however spelt, and `label` under any other name."""
    settings = {name: _ref(f"node.{node.__name__}") for name, node in registry.items()}
    return {
        "properties": settings,
        "patternProperties": {_spellings(name): schema for name, schema in settings.items()},
        "additionalProperties": label,
        "type": "object",
    }


def _settings(node: type[Node]) -> Schema:
    forms = [_ref(f"fields.{node.__name__}"), _NULL, _ref("interpolation")]
    if node.shorthand:
        forms.append({"allOf": [{"not": {"type": "object"}}, _field(node, node.shorthand)]})
    return _any(*forms) | {"description": describe(node).summary}


def _fields(model: type[BaseModel]) -> dict[str, Schema]:
    return {
        name: _field(model, name) | {"description": field.description or ""}
        for name, field in model.model_fields.items()
    }


def _field(model: type[BaseModel], name: str) -> Schema:
    field = model.model_fields[name]
    if issubclass(model, Node) and (marker := child_fields(model).get(name)):
        one = _any(_ref("chain"), {"type": "number"}, _ref("numeral"))
        one = one if marker.numbers else _any(_ref("chain"))
        if not marker.many:
            return one
        many = _list({"allOf": [one, {"not": _NULL}]}) | {"minItems": 1}
        lone = {"allOf": [one, {"not": {"type": ["null", "array"]}}]}  # As in {Mul: 0.5}.
        return _any(many, lone if marker.numbers else _ref("interpolation"))
    if reads_with(field, as_match):
        return _any(_ref("match"))
    if reads_with(field, as_function):
        return _any(_ref("function"), _NULL)
    annotation: Any = Annotated[(field.annotation, *field.metadata, None)]
    try:
        schema = _with_numerals(TypeAdapter(annotation).json_schema())
    except PydanticUserError:  # A type that JSON has no word for.
        return {}
    forms = [schema, _ref("interpolation")]
    if model in (Selector, LayerDecay):  # One name stands for a list of one.
        forms += [form["items"] for form in schema.get("anyOf", ()) if "items" in form]
    if name == "state_dtype":
        forms.append({"type": "string", "pattern": r"^torch\.(b?float(16|32|64)|int8)$"})
    plain_default = isinstance(field.default, str | int | float) and field.default != float("inf")
    return _any(*forms) | ({"default": field.default} if plain_default else {})


def _with_numerals(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_numerals, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") in ("number", "integer"):
        return _any(schema, _ref("numeral"))
    return {key: _with_numerals(value) for key, value in schema.items()}


def _spellings(name: str) -> str:
    letters = (f"[{letter}{letter.upper()}]" for letter in spelling(name))
    return f"^{'_?'.join(letters)}$"


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _closed(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}
