"""Validated, frozen settings whose faults are worded for the person who wrote the config."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from optzero.core.errors import ConfigError, Fault, shown, suggest

_BOUNDS = {"greater_than", "greater_than_equal", "less_than", "less_than_equal"}
_NO_COMMA = " A number takes a decimal point, and no comma."


class Settings(BaseModel):
    """A frozen pydantic model that raises `ConfigError`, and never reads `true` as 1."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        arbitrary_types_allowed=True,
        defer_build=True,  # Importing the catalogue builds no validator that goes unused.
    )

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ConfigError(
                faults_of(error, type(self).__name__, type(self).model_fields)
            ) from None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A field that was added after the pickle was made has its default."""
        saved, fields = state["__dict__"], type(self).model_fields
        values = {name: saved.get(name, field.default) for name, field in fields.items()}
        super().__setstate__(state | {"__dict__": values | saved})

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, bool) for item in items) and not _takes_booleans(
            cls, info.field_name
        ):
            raise ValueError(
                f"{shown(value)} is a boolean (YAML reads true, false, yes, no, on and off so), "
                "which this field does not take."
            )
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _read_exponents(cls, value: Any, info: ValidationInfo) -> Any:
        """PyYAML reads 1e3 as text, which pydantic takes for a float but not for an integer."""
        if isinstance(value, str) and re.fullmatch(r"[0-9.]+[eE]\+?[0-9]+", value):
            field = cls.model_fields[str(info.field_name)]
            return float(value) if any(item is int for item in annotations(field)) else value
        return value


def annotations(field: FieldInfo) -> Iterator[Any]:
    """Every type and marker in a field's annotation, however deep in unions and tuples."""
    pending = [field.annotation, *field.metadata]
    while pending:
        item = pending.pop()
        yield item
        pending += item.metadata if isinstance(item, FieldInfo) else get_args(item)


def interval(field: FieldInfo) -> str | None:
    """A numeric field's range as it is written in mathematics, such as '[0, 1)'."""
    bounds = {
        kind: getattr(item, kind)
        for item in annotations(field)
        for kind in ("ge", "gt", "le", "lt")
        if isinstance(getattr(item, kind, None), int | float)
    }
    if not bounds:
        return None
    low = f"[{bounds['ge']:g}" if "ge" in bounds else f"({bounds.get('gt', float('-inf')):g}"
    high = f"{bounds['le']:g}]" if "le" in bounds else f"{bounds.get('lt', float('inf')):g})"
    return f"{low}, {high}"


@cache
def _takes_booleans(model: type[BaseModel], name: str) -> bool:
    return any(item is bool or item is Any for item in annotations(model.model_fields[name]))


def faults_of(
    error: ValidationError,
    subject: str,
    fields: Mapping[str, FieldInfo],
    root: tuple[str, ...] = (),
) -> list[Fault]:
    """Pydantic's errors, worded for the author of a config: one for each field, even of a union.

    Args:
        error: What a model, or a function under `validate_call`, has raised.
        subject: What messages call that model or function.
        fields: Its fields, for hints and ranges. `FieldInfo()` will do for a function's argument.
        root: The path that leads to it in the config.
    """
    faults: list[Fault] = []
    by_field: dict[tuple[str | int, ...], list[Mapping[str, Any]]] = {}
    for detail in error.errors():
        cause = detail.get("ctx", {}).get("error")
        path = (*root, *detail["loc"][:1])
        if isinstance(cause, ConfigError):
            faults += [Fault((*path, *inner.path), inner.message) for inner in cause.faults]
        else:
            by_field.setdefault(path, []).append(detail)
    return faults + [Fault(at, _message(subject, fields, found)) for at, found in by_field.items()]


def _message(
    subject: str, fields: Mapping[str, FieldInfo], details: list[Mapping[str, Any]]
) -> str:
    first = next((detail for detail in details if detail["type"] in _BOUNDS), details[0])
    kind, value = first["type"], first["input"]
    if kind == "value_error":
        return str(first["ctx"]["error"])
    name = first["loc"][0] if first["loc"] else ""
    if name not in fields:
        hint = suggest(name, fields) or f" Its fields: {', '.join(fields) or 'none'}."
        if str(name).isdigit():  # As from {beta1: 0,9}
            hint = _NO_COMMA
        return f"{subject} has no such field.{hint}"
    field = fields[name]
    if kind.startswith("missing"):
        return f"{subject} needs this field. {field.description or ''}".strip()
    if kind == "finite_number":
        return f"expected a finite number, not {value}."
    if kind in _BOUNDS and interval(field):
        return f"{value} is not in {interval(field)}."
    wanted = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in details)
    expected = " or ".join(text.split(", unable to")[0] for text in wanted)
    choices = [item for item in annotations(field) if isinstance(item, str)]
    return f"expected {expected}, not {shown(value)}.{_slip(value) or suggest(value, choices)}"


def _slip(value: object) -> str:
    """The remedy for a decimal comma, or for Python's None in YAML. Otherwise empty."""
    if not isinstance(value, str):
        return ""
    if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", value):
        return _NO_COMMA
    return " YAML writes None as null." if value == "None" else ""
