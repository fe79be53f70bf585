"""Finds, for each node of a checkpoint, the node of this optimizer that takes over its state."""

from collections.abc import Container
from itertools import product

from optzero.checkpoint.header import Header, tree_difference
from optzero.engine.state.params import SHARED

Paths = dict[str, list[str]]
"""For the path of each saved node, the paths here that get its buffers: perhaps none, or many."""


def match(theirs: Header, ours: Header, by_label: bool) -> Paths:
    """Nodes match by label and type. In a tree of the same types, they may also match by place."""

    def paths(header: Header) -> dict[tuple[str, str], list[str]]:
        found: dict[tuple[str, str], list[str]] = {}
        for node in header["chain"]:
            found.setdefault((node["label"], node["type"]), []).append(node["path"])
        return found

    old, new = paths(theirs), paths(ours)
    if tree_difference(theirs, ours) is None and not (by_label and old.keys() == new.keys()):
        return {node["path"]: [node["path"]] for node in theirs["chain"]}
    matched: Paths = {}
    for name, saved in old.items():
        here = new.get(name, [])
        in_turn = len(here) == len(saved)
        # If a node is now used more or less often, each parameter finds the use that it reaches.
        matched |= {path: [here[index]] if in_turn else here for index, path in enumerate(saved)}
    return matched


def moved_header(theirs: Header, ours: Header, paths: Paths) -> Header:
    """The saved header as if its chain had been ours: matched nodes at their paths here."""
    chain = {new: node | {"path": new} for node in theirs["chain"] for new in paths[node["path"]]}
    kept = {node["label"] for node in chain.values()}
    gone = {node["label"] for node in theirs["chain"]} - kept
    added = {node["label"] for node in ours["chain"]} - kept
    schedules = {k: v for k, v in theirs["options"]["schedules"].items() if k not in gone}
    schedules |= {k: v for k, v in ours["options"]["schedules"].items() if k in added}
    options = theirs["options"] | {"schedules": schedules}
    return theirs | {"chain": list(chain.values()), "config": None, "options": options}


def moved_keys(key: str, paths: Paths) -> list[str]:
    """What a key of the saved state becomes. Each part between slashes may start with a path."""

    def options(part: str) -> list[str]:
        rest = part.removeprefix(SHARED)
        path = path_of(rest, paths)
        if path is None:  # The index of an expert, or a key of the engine's own.
            return [part]
        return [part[: len(part) - len(rest)] + new + rest[len(path) :] for new in paths[path]]

    return ["/".join(parts) for parts in product(*map(options, key.split("/")))]


def path_of(key: str, paths: Container[str]) -> str | None:
    """The path of the node whose slot has this key, or None if it is no node's."""
    text = key.rpartition("/")[2].removeprefix(SHARED)
    end = len(text)
    while (end := text.rfind(".", 0, end)) > 0:
        if text[:end] in paths:
            return text[:end]
    return None
