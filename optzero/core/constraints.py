"""Where `Proximal` nodes may stand, and which chains can honour them."""

from collections.abc import Iterator
from itertools import combinations

from optzero.core.kinds import Container, Projection, Proximal, Search, WholeVector
from optzero.core.node import Chain, Node, Role, Trait, children, label, walk


def misplaced(chain: Chain, barrier: Node | None = None) -> Iterator[tuple[Node, str]]:
    """Each node that breaks the rule that `Proximal` nodes stand last, with the error message.

    `barrier` is an enclosing node, such as a projection, inside which none may stand.
    """
    earlier = None
    for node in chain:
        if isinstance(node, Proximal):
            earlier = node
            if barrier is not None:
                yield node, (
                    f"{label(node)} acts on the new parameters, which {label(barrier)} does not "
                    f"have. Move it out, to the end of the chain that holds {label(barrier)}."
                )  # fmt: skip
        elif earlier is not None and not _only_proximal(node):
            yield node, (
                f"{label(node)} comes after {label(earlier)}, which acts on the new parameters and "
                f"so must stand last. Move {label(node)} ahead of it."
            )  # fmt: skip
        for _, marker, child in children(node):
            is_open = isinstance(node, Container) and marker.role is Role.BRANCH
            yield from misplaced(child, barrier or (None if is_open else node))


def _only_proximal(node: Node) -> bool:
    """Whether a node is proximal, or a container that only hands parameters to such nodes."""
    inside = [inner for _, _, child in children(node) for inner in child]
    routes = isinstance(node, Container) and bool(inside) and all(map(_only_proximal, inside))
    return routes or isinstance(node, Proximal)


def acts(node: Node) -> bool:
    """Whether a node is a constraint or a penalty."""
    return isinstance(node, Proximal) and not node.has(Trait.OBSERVES)


def top_search(chain: Chain) -> Search | None:
    """The search of the outermost chain, if any. It applies the penalties itself."""
    return next((node for node in chain if isinstance(node, Search)), None)


def unhonoured(chain: Chain, bounded: bool = False) -> Iterator[tuple[Node, str]]:
    """Each node that cannot work under the chain's constraints, with the error message.

    `bounded` says that `minimize` has been given `bounds` as well.
    """
    nodes = dict(walk(chain, solvers=False))
    rules = [node for node in nodes.values() if isinstance(node, Proximal) and acts(node)]
    if not (rules or bounded):
        return
    first = label(rules[0]) if rules else "`bounds`"
    joint = next((rule for rule in rules if rule.separable() is None), None)
    penalty = next((rule for rule in rules if rule.has(Trait.USES_LR)), None)
    stateful = next((rule for rule in rules if rule.slots or rule.has(Trait.RANDOM)), None)
    if bounded and joint:
        yield joint, f"{label(joint)} and `bounds` would undo each other. Keep one."
    for path, node in nodes.items():
        name = label(node)
        around = (other for at, other in nodes.items() if path.startswith(f"{at}."))
        projection = next((other for other in around if isinstance(other, Projection)), None)
        if node.has(Trait.MODES) and not isinstance(node, Proximal):
            why = f"{first}, which would not reach the weights that it keeps for evaluation. Use a "
            why += "chain with momentum and a schedule"
        elif node.has(Trait.ESTIMATES) and penalty and top_search(chain):
            why = f"{label(penalty)}, whose kink spoils its differences. Leave out the search"
        elif not (isinstance(node, WholeVector) and _plans(node)):
            continue
        elif projection:
            why = f"{first}, which it cannot see from inside {label(projection)}. Move it out"
        elif stateful:
            why = f"{label(stateful)}, which has state and so cannot run on trial points. Use a "
            why += "first-order chain"
        elif node.honours == "nothing":
            why = f"{first}. Use LBFGS, Newton or GaussNewton, with a line search or a trust region"
        elif node.honours == "separable" and joint:
            why = f"{label(joint)}, only bounds and L1Prox. Use FISTA, or a first-order chain"
        elif node.honours == "all" and "." in path:
            why = f"{first} from inside another node. Move it to the outermost chain"
        elif penalty and not top_search(chain):
            why = f"{label(penalty)} unless the outermost chain has a search, as `owlqn` has"
        else:
            continue
        yield node, f"{name} cannot honour {why}."


def doubtful(chain: Chain) -> Iterator[tuple[Node, str]]:
    """Each constraint or penalty that probably does not do what was meant, and why."""
    nodes = [node for _, node in walk(chain, solvers=False)]
    sizer = next((node for node in nodes if node.has(Trait.SIZES_STEPS)), None)
    for node in nodes if sizer and not top_search(chain) else ():
        if sizer and acts(node) and node.has(Trait.USES_LR):
            yield node, (
                f"{label(node)} is scaled by lr, but {label(sizer)} chooses a step size of its "
                "own, so the penalty does not have its stated strength. Use the preset `fista`."
            )  # fmt: skip
    for route in [chain, *(child for node in nodes for _, _, child in children(node))]:
        rules = [node for node in route if isinstance(node, Proximal) and acts(node)]
        for earlier, later in combinations(rules, 2):
            boxes = earlier.separable() and later.separable() and not later.has(Trait.USES_LR)
            if not (earlier.has(Trait.USES_LR) or boxes or (earlier.shrinks() and later.shrinks())):
                yield later, (
                    f"{label(later)} may move the parameters out of the set of {label(earlier)}. "
                    "Put last the one that must hold."
                )  # fmt: skip


def _plans(node: WholeVector) -> bool:
    """Whether a node's step is wrong, and not just cut short, if a constraint changes it."""
    solves = node.honours != "nothing" and node.has(Trait.HESSIAN)
    return solves or isinstance(node, Search) or node.has(Trait.OFFERS_CURVATURE)
