"""Rewrites a chain for `lr_like`: a `Graft` goes around the nodes that find the direction.

    [ClipNorm, SOAP, WeightDecay]  ->  [ClipNorm, Graft(SOAP, like=Adam), WeightDecay]

What prepares the gradient stays ahead of it. Weight decay, closing factors and `lr` follow it.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from optzero.config.resolve.routes import applies_lr, needs_lr
from optzero.core.kinds import Container, Pointwise, Projection, Proximal, Reshaping
from optzero.core.node import (
    Chain,
    Node,
    Trait,
    any_has,
    branches,
    child_fields,
    label,
    labelled,
    map_children,
    replaced,
    walk,
)
from optzero.nodes.arithmetic.sources import Identity
from optzero.nodes.control.routing import Split
from optzero.nodes.norms.grafting import Graft
from optzero.nodes.norms.radial import Hyperball
from optzero.nodes.preconditioners.adafactor import Adafactor
from optzero.nodes.step_size.step_size import LR
from optzero.nodes.weight_decay.weight_decay import WeightDecay

LABEL = "lr_like"


def with_lr_like(chain: Chain, reference: Chain) -> Chain:
    """The chain with steps as large as those of `reference`. Raises ValueError if it cannot be."""
    if not needs_lr(reference):
        raise ValueError("that optimizer finds the size of its own steps, so it has no rate.")
    like = _as_reference(reference) or (labelled(Identity(), f"{LABEL}.Identity"),)
    return _grafted(_at_plain_rate(chain), like)


def _as_reference(chain: Chain) -> Chain:
    """The chain without weight decay and LR, under labels that a group's settings cannot reach."""
    kept = (node for node in chain if not isinstance(node, LR | WeightDecay))
    return tuple(
        labelled(_rewritten(node, _as_reference), f"{LABEL}.{label(node)}") for node in kept
    )


def _at_plain_rate(chain: Chain) -> Chain:
    """The chain, with `lr` as a plain factor where it was a share of each tensor's norm."""
    nodes: list[Node] = []
    for node in chain:
        if isinstance(node, Adafactor | Hyperball):
            nodes.append(replaced(node, relative=False))
            if isinstance(node, Adafactor):
                nodes.append(WeightDecay(weight_decay=node.weight_decay, ord=2))
        else:
            nodes.append(_rewritten(node, _at_plain_rate))
    return tuple(nodes)


def _grafted(chain: Chain, like: Chain) -> Chain:
    if not needs_lr(chain):
        raise ValueError(
            "this chain finds the size of its own steps, so it has no rate to carry over. "
            "Set lr_like to null."
        )
    head = tuple(takewhile(_prepares_gradient, chain))
    rest = chain[len(head) :]
    if rest and _encloses_steps(rest[0]):
        inside = map_children(rest[0], lambda place, _, own: _in_child(place, own, like))
        return (*head, replaced(rest[0], **inside), *rest[1:])
    direction, after = _divided(rest, closing=True)
    lost = [n for _, n in walk(after) if n.has(Trait.IGNORES_SCALE)]
    lost += [n for _, n in walk(direction) if n.has(Trait.MODES)]
    if lost:
        raise ValueError(
            f"with {label(lost[0])} where it is, the direction cannot be told from the step. Set "
            "lr_like to null, and put a Graft with `like` around the nodes that find the direction."
        )
    fields: dict[str, Any] = {"direction": direction, "like": like}
    return (*head, labelled(Graft(**fields), LABEL), *after)


def _in_child(place: str, chain: Chain, like: Chain) -> Chain:
    return chain if place == "outer" else _grafted(chain, like)  # `outer` is given whole rounds.


def _divided(chain: Chain, closing: bool) -> tuple[Chain, Chain]:
    """The nodes that find the direction, and those that go after the `Graft`.

    `closing` says that no later node changes the direction, so that a last factor is deliberate.
    """
    end = next((i for i in range(len(chain)) if _finishes(chain, i)), len(chain))
    direction: Chain = ()
    after = chain[end:]
    # A factor after ShapeScale only converts its units.
    closing &= not any(n.has(Trait.SCALES) and n.has(Trait.MATRICES) for n in chain[:end])
    for node in reversed(chain[:end]):
        last = closing and not direction
        if isinstance(node, Split):
            then, otherwise = _divided(node.then, last), _divided(node.otherwise, last)
            early, late = (
                replaced(node, then=a, otherwise=b) for a, b in zip(then, otherwise, strict=True)
            )
            if early.then or early.otherwise:
                direction, late = (early, *direction), labelled(late, f"{label(node)}.after")
            after = (late, *after) if late.then or late.otherwise else after
        elif _decays(node) or (last and node.has(Trait.SCALES)):
            after = (node, *after)
        else:
            direction = (node, *direction)
    return direction, after


def _finishes(chain: Chain, index: int) -> bool:
    """Whether this node makes a step of the direction. MADGRAD reads `lr`, but finds the latter."""
    node = chain[index]
    finds_direction = all(map(_decays, chain[:index])) and any(
        slot.shape is None for slot in node.slots.values()
    )
    takes_lr = applies_lr(node) and not isinstance(node, Split) and not finds_direction
    return takes_lr or isinstance(node, Proximal)


def _prepares_gradient(node: Node) -> bool:
    gate = isinstance(node, Container) and not child_fields(type(node))
    clips = node.has(Trait.CLIPS) and not node.declare((2, 2))
    return gate or clips or isinstance(node, Reshaping)


def _encloses_steps(node: Node) -> bool:
    """Whether the node's child chains are whole optimizers, as that of ScheduleFree is."""
    if isinstance(node, Split | Projection) or not child_fields(type(node)):
        return False
    return applies_lr(node) or any(any_has(own, Trait.DECAYS) for own in branches(node))


def _decays(node: Node) -> bool:
    return isinstance(node, Pointwise) and node.has(Trait.DECAYS)


def _rewritten(node: Node, change: Callable[[Chain], Chain]) -> Node:
    fields = map_children(node, lambda place, marker, chain: change(chain))
    changed = {name: value for name, value in fields.items() if value != getattr(node, name)}
    return replaced(node, **changed) if changed else node
