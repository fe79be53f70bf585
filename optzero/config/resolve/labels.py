"""The table under `nodes`: settings by label, gathered from a config and its preset."""

import re
from dataclasses import dataclass, field

from optzero.config.document import Findings, Given
from optzero.core.errors import shown, suggest
from optzero.core.node import Node, child_fields
from optzero.core.registry import registry

LABEL = r"[^\W\d][\w-]*"


@dataclass
class Entry:
    """The settings of one label. `bodies` has the preset's first, and the user's last."""

    node: type[Node] | None  # None: not said, though a Python object may bring it.
    place: Given
    bodies: list[Given] = field(default_factory=list)
    broken: bool = False  # A fault in it has been reported.

    @property
    def off(self) -> bool:
        return self.place.value is None


def canonical(name: str) -> str:
    """A type's proper name however it is spelt, or else the label as it is."""
    return registry[name].__name__ if name in registry else name


def read_table(tables: list[Given], findings: Findings) -> dict[str, Entry]:
    """Merges the `nodes` of several documents by label. Later ones override earlier ones."""
    entries: dict[str, Entry] = {}
    for table in tables:
        for label, body in labelled_bodies(table, findings).items():
            if body.value is None and body.path in body.document.blanks:
                message = f"nothing follows, which switches {label} off. Write null, or else {{}}."
                findings.warn(body, message)
            entries[label] = _laid_over(entries.get(label), label, body, findings)
    return entries


def labelled_bodies(table: Given, findings: Findings) -> dict[str, Given]:
    """The entries of one table under `nodes`, with each type's name in its proper spelling."""
    if not isinstance(table.value, dict):
        expected = "expected settings by label, such as {Adam: {beta1: 0.8}}"
        findings.refuse(table, f"{expected}, not {shown(table.value)}.")
        return {}
    bodies: dict[str, Given] = {}
    for name, body in table.items():
        if not re.fullmatch(LABEL, name):
            findings.refuse(body, "a label is a letter, then letters, digits, _ or -.")
        elif (label := canonical(name)) in bodies:
            findings.refuse(body, f"this and {bodies[label]} both spell {label}. Keep one.")
        else:
            bodies[label] = body
    return bodies


def _laid_over(below: Entry | None, label: str, body: Given, findings: Findings) -> Entry:
    node = below.node if below else registry.get(label)
    entry = Entry(node, body, list(below.bodies) if below else [])
    if isinstance(body.value, Node):
        findings.refuse(body, "a Node object belongs in the chain. Here, write its settings.")
        entry.broken = True
    elif isinstance(body.value, dict) and "type" in body.value:
        entry.node = _named_type(label, body["type"], findings)
        entry.broken = entry.node is None
        settings = {name: value for name, value in body.value.items() if name != "type"}
        # A preset's settings for one type mean nothing to another.
        entry.bodies = [*(entry.bodies if entry.node is node else []), body.holding(settings)]
    elif not entry.off:
        entry.bodies.append(body)
    return entry


def _named_type(label: str, name: Given, findings: Findings) -> type[Node] | None:
    if not isinstance(name.value, str) or name.value not in registry:
        hint = suggest(name.value, registry)
        findings.refuse(name, f"there is no node called {shown(name.value)}.{hint}")
        return None
    node = registry[name.value]
    if registry.get(label, node) is not node:
        message = f"the label spells {label}, another type than {node.__name__}. Choose another."
        findings.refuse(name, message)
        return None
    return node


def fields_in(node: type[Node], body: Given, findings: Findings) -> dict[str, Given]:
    """The fields that a mapping of settings sets, or that a bare value sets as the shorthand."""
    if isinstance(body.value, dict):
        name = next(iter(body.value), "")
        is_entry = len(body.value) == 1 and name not in node.model_fields and name in registry
        if is_entry and node.shorthand is not None and node.shorthand in child_fields(node):
            findings.refuse(
                body,
                f"a mapping here holds the fields of {node.__name__}, and {name} is a node. "
                f"Put it in brackets: [{{{name}: ...}}].",
            )
            return {node.shorthand: body}
        return dict(body.items())
    if body.value is None:
        return {}
    if node.shorthand is not None:
        return {node.shorthand: body}
    findings.refuse(
        body,
        f"{node.__name__} takes only named settings, not {shown(body.value)}. "
        f"Its fields: {', '.join(node.model_fields) or 'none'}.",
    )
    return {}
