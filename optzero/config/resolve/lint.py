"""Chains that cannot work, or probably do not do what was meant, found from nodes' traits."""

from collections.abc import Callable, Iterator

from optzero.config.document import Findings, Given
from optzero.config.resolve.routes import applies_lr, applies_lr_itself, consumes_lr
from optzero.core.constraints import doubtful, misplaced, unhonoured
from optzero.core.kinds import Projection, Proximal, Reshaping
from optzero.core.node import Chain, Node, Role, Trait, children, label, walk

Test = Callable[[Node], bool]


def _has(trait: Trait) -> Test:
    return lambda node: node.has(trait)


_ignores_scale = _has(Trait.IGNORES_SCALE)


def _keeps_scale(node: Node) -> bool:
    """Whether a node may use the scale of its input, although one of its operands ignores it."""
    operands = [(m, chain) for _, m, chain in children(node) if m.role is Role.OPERAND]
    # A lone operand that could also be a number is combined with the input, as in Mul.
    if len(operands) == 1 and operands[0][0].numbers:
        return True
    return not all(any(_ignores_scale(n) for _, n in walk(chain)) for _, chain in operands)


def _reshapes(node: Node) -> bool:
    return isinstance(node, Reshaping)


def _rewrites(node: Node) -> bool:
    return not _reshapes(node) and not node.has(Trait.GUARDS) and not node.has(Trait.OBSERVES)


def _alters_step(node: Node) -> bool:
    """Whether a node changes the step. Those that decay or ignore scale have their own warnings."""
    return _rewrites(node) and not node.has(Trait.DECAYS) and not node.has(Trait.IGNORES_SCALE)


# What an earlier node on the route is, what a later one is, and why the two sit badly together.
_DOUBTFUL: tuple[tuple[Test, Test, str], ...] = (
    (
        _has(Trait.DECAYS),
        _has(Trait.DECAYS),
        "{later} decays the weights a second time, after {earlier}. Keep one.",
    ),
    (
        applies_lr,
        _has(Trait.DECAYS),
        "{later} comes after {earlier} has applied lr, so neither lr nor a schedule scales the "
        "decay. Move it earlier.",
    ),
    (
        _has(Trait.CLIPS),
        _has(Trait.WANTS_GRADIENT),
        "{later} learns curvature from its input, which {earlier} distorts. Clip after it.",
    ),
    (
        applies_lr,
        _ignores_scale,
        "{later} ignores the scale of its input, so it undoes the lr that {earlier} applied. "
        "Move it earlier.",
    ),
    (
        _has(Trait.SCALES),
        _ignores_scale,
        "{later} ignores the scale of its input, so it undoes {earlier}. Move it earlier.",
    ),
    (
        _has(Trait.MODES),
        _alters_step,
        "{later} changes the step of {earlier}, whose average then no longer matches the "
        "parameters. Move it inside {earlier}.",
    ),
    (
        _rewrites,
        _reshapes,
        "{later} changes the objective, but not the update that {earlier} has already made from "
        "the old one. Move it earlier.",
    ),
    (
        lambda node: not node.has(Trait.GUARDS),
        _has(Trait.GUARDS),
        "{later} protects only the nodes after it, and so not {earlier}. Put it first.",
    ),
)


def inner_momenta(chain: Chain) -> Iterator[tuple[Node, Node, str]]:
    """Each schedule-free node, with a node inside it that has a momentum too, and that field."""
    for _, outer in walk(chain, solvers=False):
        inside = [node for _, node in walk([outer], solvers=False)][1:]
        for node in inside if outer.has(Trait.MODES) and "momentum" in outer.words else ():
            for word in {"betas", "momentum"}.intersection(node.words):
                fields = node.words[word]
                yield outer, node, fields if isinstance(fields, str) else fields[0]


def doubled_momentum(
    chain: Chain, settle: Callable[[Node], Node] = lambda node: node
) -> Iterator[tuple[Node, str]]:
    """Each node with a momentum above 0.5 inside a schedule-free one, which has its own.

    `settle` gives a node the settings of a parameter group.
    """
    for outer, node, field in inner_momenta(chain):
        if (value := getattr(settle(node), field)) > 0.5:
            yield node, (
                f"{label(node)} has a momentum ({field} is {value:g}) inside "
                f"{label(outer)}, which is a momentum already, so it acts twice. Set "
                f"{field} to 0: what its authors call the first beta is `momentum` here."
            )  # fmt: skip


class Linter:
    """Reports errors and warnings about a chain. `place` says where a node was written."""

    def __init__(self, place: Callable[[Node], Given], findings: Findings) -> None:
        self._place, self._findings = place, findings

    def check_whole(self, chain: Chain) -> None:
        """Checks a config's whole chain: the order of its nodes, `lr`, and its constraints."""
        self.check(chain)
        for node, message in [*misplaced(chain)] or unhonoured(chain):
            self._findings.refuse(self._place(node), message)
        for node, message in (*doubled_momentum(chain), *doubtful(chain)):
            self._findings.warn(self._place(node), message)

    def check(
        self,
        chain: Chain,
        before: Chain = (),
        role: Role = Role.BRANCH,
        spent: Node | None = None,
        keeps_scale: bool = False,
    ) -> Chain:
        """Checks a chain that follows the nodes `before`, of which `spent` has applied `lr`.

        With `keeps_scale`, the scale of its input reaches the step by some other way. Returns the
        nodes that come before whatever follows it.
        """
        for index, node in enumerate(chain):
            if isinstance(node, Proximal):  # It has no part in making the update.
                continue
            self._check_node(node, chain[:index])
            self._check_order(node, before, role, keeps_scale)
            self._check_lr(node, role, spent)
            before = (*before, *self._check_children(node, before, role, spent, keeps_scale), node)
            spent = spent or (node if applies_lr(node) else None)
        return before

    def _check_children(
        self, node: Node, before: Chain, role: Role, spent: Node | None, keeps_scale: bool
    ) -> Chain:
        passed: list[Node] = []
        spent = spent or (node if applies_lr_itself(node) else None)
        for _, marker, chain in children(node):
            if marker.role is Role.SOLVER:
                self.check(chain, (), Role.SOLVER)
            elif marker.role is Role.OPERAND:
                inner = Role.SOLVER if role is Role.SOLVER else Role.OPERAND
                self.check(chain, before, inner, keeps_scale=keeps_scale or _keeps_scale(node))
            else:
                passed += self.check(chain, before, role, spent, keeps_scale)[len(before) :]
        return tuple(passed)

    def _check_node(self, node: Node, earlier: Chain) -> None:
        if node.has(Trait.USES_CURVATURE) and not any(map(_has(Trait.OFFERS_CURVATURE), earlier)):
            self._findings.refuse(
                self._place(node),
                f"{label(node)} needs curvature, and no earlier node in its chain offers any. "
                "Put a Newton or quasi-Newton node ahead of it.",
            )
        if isinstance(node, Projection) and not (
            node.project_update or node.project_params or node.project_grad
        ):
            self._findings.refuse(
                self._place(node),
                f"{label(node)} projects nothing. "
                "Set one of project_update, project_params and project_grad.",
            )

    def _check_order(self, node: Node, before: Chain, role: Role, keeps_scale: bool) -> None:
        for is_earlier, is_later, message in _DOUBTFUL:
            if keeps_scale and is_later is _ignores_scale:
                continue
            if is_later(node) and not (role is Role.SOLVER and is_earlier is applies_lr):
                earlier = next(filter(is_earlier, before), None)
                if earlier is not None:
                    text = message.format(earlier=label(earlier), later=label(node))
                    self._findings.warn(self._place(node), text)

    def _check_lr(self, node: Node, role: Role, spent: Node | None) -> None:
        if role is Role.OPERAND and consumes_lr(node):
            self._findings.warn(
                self._place(node),
                f"{label(node)} applies lr inside an operand, and the route applies it again. "
                "For a factor of the operand's own, use StepSize.",
            )
        elif (
            role is Role.BRANCH
            and spent
            and (node.has(Trait.USES_LR) or node.has(Trait.ENCLOSES_LR))
        ):
            self._findings.refuse(
                self._place(node),
                f"{label(node)} applies lr, which {label(spent)} at {self._place(spent)} has "
                "applied already. Keep one. For a further factor, use StepSize.",
            )
