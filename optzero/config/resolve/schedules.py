"""The table under `schedules`, at the top level and in groups."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from optzero.config.document import Findings, Given
from optzero.config.plain import set_fields
from optzero.config.resolve.labels import canonical
from optzero.config.resolve.options import FROM_THE_HOST
from optzero.core.errors import shown, suggest
from optzero.core.node import Chain, Node, Trait, label, nodes_taking, walk
from optzero.core.schedule import Curve, Schedules, check_field, check_rate, check_values, curves_of

SCHEDULED_WORDS = ("lr", "weight_decay", "eps", "momentum")
Total = int | str | None


def read_schedules(table: Given | None, chain: Chain, findings: Findings) -> dict[str, Given]:
    """Each schedule by its target, such as `lr` or `Adam.beta2`. Its value is a `Curve` or None."""
    found = {}
    for key, given in _entries(table, chain, findings):
        if given.value is None:
            found[key] = given
        elif not isinstance(given.value, dict):
            example = "expected a schedule such as {warmup: 100, decay: cosine}"
            findings.refuse(given, f"{example}, not {shown(given.value)}.")
        elif curve := findings.attempt(given, lambda fields: Curve(**fields)):
            found[key] = given.holding(curve)
    return found


def check_schedules(
    entries: Mapping[str, Given],
    chain: Chain,
    lr: float,
    total: Total,
    findings: Findings,
    settled: Mapping[int, Node] = {},
) -> None:
    """Reports each schedule that would ever give `lr` or a field an invalid value.

    For a group, `settled` maps the id of a node to its copy with the group's settings.
    """
    schedules = {key: given.value for key, given in entries.items()}
    waiting = [key for key, curve in schedules.items() if curve and curve.needs_total]
    for key in waiting if total is None else ():
        findings.refuse(entries[key], f"this depends on the length of the run. {FROM_THE_HOST}")
    steps = total if isinstance(total, int) else None
    # Those that wait for the host's total are checked when it comes.
    known = {
        key: curve if steps or key not in waiting else None for key, curve in schedules.items()
    }
    if known.get("lr"):
        findings.attempt(entries["lr"], partial(check_rate, lr=lr, total=steps))
    outside = {path for path, _ in walk(chain, solvers=False)}
    for path, written in walk(chain) if entries else ():
        node, faults = settled.get(id(written), written), len(findings.faults)
        places = {
            field: next(given for given in entries.values() if given.value is curve)
            for field, curve in curves_of(node, schedules, path not in outside).items()
        }
        for field, given in places.items():
            findings.attempt(given.holding(field), partial(check_field, node))
        curves = curves_of(node, known, path not in outside)
        if curves and len(findings.faults) == faults:
            check = partial(check_values, node, written, total=steps)
            findings.attempt(places[next(iter(curves))].holding(curves), check)


def as_table(schedules: Schedules) -> dict[str, Any]:
    """The schedules as a config writes them."""
    table: dict[str, Any] = {}
    for key, curve in schedules.items():
        name, _, field = key.rpartition(".")
        (table.setdefault(name, {}) if name else table)[field] = curve and set_fields(curve)
    return table


def _entries(table: Given | None, chain: Chain, findings: Findings) -> Iterator[tuple[str, Given]]:
    """Each entry of `schedules`, under its flat key such as `Adam.beta2`."""
    if table is None or table.value is None:
        return
    if not isinstance(table.value, dict):
        example = "expected schedules by what they move, such as {lr: {warmup: 100}}"
        findings.refuse(table, f"{example}, not {shown(table.value)}.")
        return
    nodes = {label(node): node for _, node in walk(chain)}
    for name, body in table.items():
        # `lr` and `weight_decay` would also spell nodes.
        node = None if name in SCHEDULED_WORDS else nodes.get(canonical(name))
        if name in SCHEDULED_WORDS:
            if name != "lr" and body.value is not None and not nodes_taking(chain, name):
                findings.refuse(body, f"no node in the chain takes {name}.")
            yield name, body
        elif node is None:
            findings.refuse(body, _no_such_target(name, nodes))
        elif isinstance(body.value, dict):
            yield from _fields(node, body, findings)
        elif body.value is not None:
            findings.refuse(body, f"expected schedules by field, not {shown(body.value)}.")


def _fields(node: Node, body: Given, findings: Findings) -> Iterator[tuple[str, Given]]:
    fields = type(node).model_fields
    for field, given in body.items():
        if field not in fields:
            hint = suggest(field, fields) or f" Its fields: {', '.join(fields) or 'none'}."
            findings.refuse(given, f"{label(node)} has no such field.{hint}")
        else:
            yield "lr" if node.has(Trait.HOLDS_LR) else f"{label(node)}.{field}", given


def _no_such_target(name: str, nodes: Mapping[str, Node]) -> str:
    if name in Curve.model_fields:
        return f"say what it moves, as in `schedules: {{lr: {{{name}: ...}}}}`."
    field = "beta1" if name == "betas" else name
    owners = [own for own, node in nodes.items() if field in type(node).model_fields]
    if owners:
        return f"a node's field goes under its label, as in schedules.{owners[0]}.{field}."
    hint = suggest(name, [*SCHEDULED_WORDS, *nodes]) or f" Its labels: {', '.join(nodes)}."
    return f"the chain has no such node.{hint}"
