"""What a release has offered stays. Run this module to add new names to the list."""

import inspect
from pathlib import Path

import optzero
import optzero.authoring
import optzero.lightning
from optzero.lab.training.settings import Settings
from optzero.lab.tuning.options import Options

KEPT = Path(__file__).with_name("public_names.txt")


def offered():
    """For each public thing, its members, arguments or fields."""
    found = {
        "presets": optzero.presets,
        "run": Settings.model_fields,
        "sweeper": Options.model_fields,
    }
    for module in (optzero, optzero.authoring, optzero.testing, optzero.lightning, optzero.linalg):
        found[module.__name__] = module.__all__
    for kind in (optzero.Modular, optzero.Spec, optzero.authoring.State):
        found[kind.__name__] = [name for name in vars(kind) if not name.startswith("_")]
    for kind in (optzero.authoring.Trait, optzero.authoring.Stop):
        found[kind.__name__] = [name for name in kind.__members__ if not name.startswith("_")]
    builders = (optzero.build, optzero.minimize, optzero.register, optzero.Optimizer)
    for function in (*builders, optzero.record, optzero.lightning.RecordRun):
        found[function.__name__] = inspect.signature(function).parameters
    for name, node in optzero.registry.items():
        if node.__module__.startswith("optzero."):
            found[f"nodes.{name}"] = node.model_fields
    return {name: set(members) for name, members in found.items()}


def kept():
    rows = map(str.split, KEPT.read_text().splitlines())
    return {name: set(members) for name, *members in rows}


def test_no_public_name_is_gone():
    before, now = kept(), offered()
    assert before.keys() <= now.keys()
    assert not {name: gone for name, members in before.items() if (gone := members - now[name])}


if __name__ == "__main__":
    before, now = kept(), offered()
    merged = {name: before.get(name, set()) | now.get(name, set()) for name in before | now}
    KEPT.write_text("".join(" ".join([n, *sorted(merged[n])]) + "\n" for n in sorted(merged)))
