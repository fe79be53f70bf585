"""How `optzero/keep` fits a matrix method to the app's rate. docs/drop-in.md has the benchmark.

A whitened step descends less than one of Adam's of the same size, so it may be longer. That does
not hold for SGD's sizes, which grow with the gradient, so that a longer step can run away. And a
rate that was tuned under a momentum of 0.9 overshoots under a longer one.
"""

from typing import Any

from optzero.config.document import Document
from optzero.config.resolve.resolver import preset_chain, resolve
from optzero.core.node import Trait, any_has, label, walk

_FACTOR = 1.5
_OWN_FACTORS = {"soap_muon": 2.0}
_LONGEST_MOMENTUM = 0.9


def factor(name: str, reference: dict[str, Any]) -> float:
    """How many times as far as the optimizer `reference` the preset steps."""
    return _OWN_FACTORS.get(name, _FACTOR) if _is_adaptive(reference) and _whitens(name) else 1.0


def for_head(name: str, reference: dict[str, Any]) -> dict[str, Any]:
    """What the reference gains if the preset is SOAP or a relative, which rotates the head too.

    A few directions hold most of a head's gradient, and SOAP spreads the step over all of them.
    """
    twice = {"Split": {"match": {"role": "head"}, "then": [{"StepSize": 2.0}]}}
    return {"append": [twice]} if "soap" in name and _is_adaptive(reference) else {}


def settings(name: str, given: set[str]) -> dict[str, Any]:
    """What changes in the preset's `nodes`, unless the top-level keys `given` say otherwise."""
    # Its head has short steps at the preset's own rate. The app's rate suits the head as it is.
    nodes: dict[str, Any] = {"head": None} if name == "soap_muon" else {}
    for _, node in walk(preset_chain(name)) if _whitens(name) else ():
        for word in {"momentum", "betas"}.intersection(node.words) - given:
            field = node.words[word] if word == "momentum" else node.words[word][0]
            if getattr(node, str(field)) > _LONGEST_MOMENTUM:
                nodes[label(node)] = {field: _LONGEST_MOMENTUM}
    return nodes


def _is_adaptive(reference: dict[str, Any]) -> bool:
    return any_has(resolve(Document(reference)).blueprint.chain, Trait.IGNORES_SCALE)


def _whitens(name: str) -> bool:
    return any_has(preset_chain(name), Trait.MATRICES)
