"""The rule that every route from gradient to step applies `lr` once."""

from optzero.core.kinds import Proximal
from optzero.core.node import Chain, Child, Node, Role, Trait, branches, map_children, replaced
from optzero.nodes.step_size.step_size import LR


def consumes_lr(node: Node) -> bool:
    """Whether a node multiplies the update by `lr`. A `Proximal` one may read it, and does not."""
    return node.has(Trait.USES_LR) and not isinstance(node, Proximal)


def applies_lr(node: Node) -> bool:
    """Whether routes through this node have had `lr` applied when they leave it."""
    return (
        consumes_lr(node)
        or node.has(Trait.ENCLOSES_LR)
        or any(applies_lr(inner) for branch in branches(node) for inner in branch)
    )


def applies_lr_itself(node: Node) -> bool:
    """Whether a node multiplies by `lr`, and does not leave that to its branches."""
    return consumes_lr(node) and not node.has(Trait.ENCLOSES_LR)


def with_lr(chain: Chain) -> Chain:
    """The chain with LR at the end of each route that lacks a consumer, ahead of any `Proximal`."""
    if not any(map(applies_lr, chain)):
        end = next((i for i, node in enumerate(chain) if isinstance(node, Proximal)), len(chain))
        return (*chain[:end], LR(), *chain[end:])
    return tuple(map(_with_lr_inside, chain))


def _with_lr_inside(node: Node) -> Node:
    if applies_lr_itself(node) or not applies_lr(node) or not branches(node):
        return node

    def complete(place: str, marker: Child, chain: Chain) -> Chain:
        return with_lr(chain) if marker.role is Role.BRANCH else chain

    return replaced(node, **map_children(node, complete))


def needs_lr(chain: Chain) -> bool:
    """Whether some route leaves the size of its steps to `lr`, so that 1 is no safe default."""
    return not any(map(_sizes_steps, chain))


def _sizes_steps(node: Node) -> bool:
    if node.has(Trait.OFFERS_CURVATURE) or node.has(Trait.USES_LR | Trait.PROBES):
        return True
    if branches(node):
        return not any(map(needs_lr, branches(node)))
    return node.has(Trait.SIZES_STEPS)
