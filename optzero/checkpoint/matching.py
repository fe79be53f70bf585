"""Pairs the nodes and the parameters of a checkpoint with those of the optimizer that loads it."""

from collections.abc import Container
from itertools import product, zip_longest

from torch import Tensor

from optzero.checkpoint.header import Groups, Header, refusal
from optzero.engine.state.params import SHARED
from optzero.model.groups import KEY, note_of
from optzero.model.params import Passed
from optzero.model.roles import Infos

_REGROUP = (
    " To regroup them, set `on_load: config`, pass the groups that you passed then, and divide "
    "them with the config's `groups`."
)

Paths = dict[str, list[str]]
"""For the path of each saved node, the paths here that get its buffers: perhaps none, or many."""


def tree_difference(theirs: Header, ours: Header) -> str | None:
    """Describes the first place at which two chains have nodes of different types, if any."""
    trees = [[f"{n['type']} at {n['path']}" for n in h["chain"]] for h in (theirs, ours)]
    for there, here in zip_longest(*trees, fillvalue="no further node"):
        if there != here:
            return f"it has {there} where this chain has {here}"
    return None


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


def as_passed(theirs: Header, passed: Passed, infos: Infos) -> list[Tensor] | None:
    """Our tensor for each saved one, if the host's groups or the names show that it is the same."""
    notes, own = theirs["params"], [t for group in passed.groups for t in group["params"]]
    if theirs["host_groups"] is None or len(own) != len(notes) or set(own) != infos.keys():
        return None
    found = [own[note["position"]] for note in notes]
    same_groups = theirs["host_groups"] == [len(group["params"]) for group in passed.groups]
    named = all(note.get("name") in infos[t].names for t, note in zip(found, notes, strict=True))
    return found if same_groups or named else None


def check_groups(saved: Groups, groups: Groups) -> None:
    """Refuses saved groups of other sizes, or that have lost a setting."""
    sizes = [[len(group["params"]) for group in each] for each in (saved, groups)]
    if sizes[0] != sizes[1]:
        regroups = _REGROUP * (sum(sizes[0]) == sum(sizes[1]))
        raise refusal(
            f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}.{regroups}"
        )
    for index, group in enumerate(saved):
        if missing := {KEY, *note_of(group).get("given", ())} - set(group):
            raise refusal(f"its group {index} lacks {', '.join(sorted(missing))}.")


def check_params(theirs: Header, ours: Header) -> None:
    """Refuses a checkpoint of other shapes, or of the same ones in another order."""
    for index, (old, new) in enumerate(zip(theirs["params"], ours["params"], strict=True)):
        if old["shape"] != new["shape"] and None not in (old["shape"], new["shape"]):
            shapes = f"{tuple(old['shape'])} there and {tuple(new['shape'])} here"
            raise refusal(f"parameter {index} has shape {shapes}.")
    check_order(*([param.get("name") for param in h["params"]] for h in (theirs, ours)))


def check_order(theirs: list[str | None], ours: list[str | None]) -> None:
    """Refuses the same names in another order: state goes by position, so they would trade it."""
    if None not in ours and set(theirs) == set(ours):
        for index, (there, here) in enumerate(zip(theirs, ours, strict=True)):
            if there != here:
                raise refusal(
                    f"parameter {index} is {there} there and {here} here. Pass the parameters "
                    "in the same order, and divide them into the same groups."
                )
