"""The node: a frozen, validated set of fields that says what it needs and holds no state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import PlainValidator, PrivateAttr

from optzero.core import names
from optzero.core.errors import ConfigError, Fault
from optzero.core.slots import Slot
from optzero.core.validation import Settings

N = TypeVar("N", bound="Node")

WORDS = ("weight_decay", "betas", "eps", "momentum")
"""The hyperparameters of `torch.optim` that a config or a group sets for all nodes at once."""


class Trait(Flag):
    """What a node declares about itself. The engine, lint and the reference all read these.

    Most nodes need none, or one of the first five. `Search`, `Reshaping` and `UsesHessian` declare
    their own.

    Attributes:
        USES_LR: Applies `state.lr` itself, so its route gets no `LR`.
        LOSS: Reads the loss, so a step needs a closure.
        RANDOM: Draws noise, with `state.sample` or `state.generator`.
        MODES: Keeps other weights for evaluation than for training.
        MATRICES: If per tensor, is given each weight outputs first, and each expert by itself.
        PROBES: Calls the closure more than once in a step.
        HESSIAN: Uses second derivatives at every step, so the graph is kept.
        ESTIMATES: Makes its own gradient, so no backward pass is needed.
        RESIDUALS: Needs a closure that returns residuals.
        ENCLOSES_LR: Its branch must give finished steps, so `LR` goes inside it.
        SIZES_STEPS: Chooses the size of its steps, so that `lr` may be left at 1.
        HOLDS_LR: Its field `lr` is another way to write the config's.
        OFFERS_CURVATURE: Has a model of the Hessian, so a trust region may follow.
        USES_CURVATURE: Needs such a model ahead of it.
        DECAYS: Adds weight decay. This and the next six are for the linter.
        CLIPS: Shortens some updates and not others.
        SCALES: Multiplies by a factor of the user's choosing, and does nothing else.
        IGNORES_SCALE: Gives the same result for any multiple of its input.
        WANTS_GRADIENT: Learns curvature from its input, which should be the gradient.
        OBSERVES: Passes the update on as it is.
        GUARDS: Protects the nodes after it, so it belongs first.
        SUMS: If whole-vector, reshaping or a container, combines entries only through `state.sum`
            and the like. Its vectors may then be one rank's shards.
        READS_GRADIENT: If per tensor or a projection, reads the gradient as well as its input, so
            that a sharded gradient is sent to it.
        ROWS: If a container, sees whole rows of an embedding, and skips those with no gradient.

    Examples:
        >>> class Noise(PerTensor):
        ...     traits = Trait.RANDOM | Trait.USES_LR
        >>> Noise().has(Trait.RANDOM), Noise().has(Trait.LOSS)
        (True, False)
    """

    NONE = 0
    LOSS = auto()
    _PROBES = auto()
    PROBES = _PROBES | LOSS
    _HESSIAN = auto()
    HESSIAN = _HESSIAN | PROBES
    _ESTIMATES = auto()
    ESTIMATES = _ESTIMATES | PROBES
    USES_LR = auto()
    ENCLOSES_LR = auto()
    SIZES_STEPS = auto()
    OFFERS_CURVATURE = auto()
    USES_CURVATURE = auto()
    RANDOM = auto()
    MODES = auto()
    DECAYS = auto()
    CLIPS = auto()
    SCALES = auto()
    IGNORES_SCALE = auto()
    WANTS_GRADIENT = auto()
    OBSERVES = auto()
    GUARDS = auto()
    MATRICES = auto()
    HOLDS_LR = auto()
    RESIDUALS = auto()
    SUMS = auto()
    ROWS = auto()
    READS_GRADIENT = auto()
    OVERSHOOTS = NONE  # Nothing reads it. Nodes that were written for earlier releases may name it.


class Role(Enum):
    """What a child chain is to its parent."""

    OPERAND = auto()  # Transforms the parent's input. It neither counts for `lr` nor gets an LR.
    BRANCH = auto()  # Part of a route from gradient to step.
    SOLVER = auto()  # Minimises another function, out of reach of `lr` and of `WORDS`.


@dataclass(frozen=True)
class Child:
    """Marks a field that holds a chain, or with `many` a list of them."""

    role: Role
    many: bool = False
    numbers: bool = False  # A number may stand in a chain's place.
    called: bool = False  # The node gets it as a function, to call on a tensor of its choice.

    def validate(self, value: Any) -> Any:
        if not self.many:
            return self._one(value)
        if self.numbers and not isinstance(value, list | tuple | None):
            value = [value]  # As in {Mul: 0.5}.
        if not isinstance(value, list | tuple) or not value or any(v is None for v in value):
            raise ValueError(f"expected a list of one or more chains, none null, not {value!r}.")
        return tuple(map(self._one, value))

    def _one(self, value: Any) -> "Chain | float":
        if self.numbers and isinstance(value, int | float):
            if not abs(value) < float("inf"):
                raise ValueError(f"expected a finite number, not {value}.")
            return float(value)
        entries = value if isinstance(value, list | tuple) else [value]
        return tuple(_as_node(entry) for entry in entries if entry is not None)


class Node(Settings, names.Registrable):
    """One step of a chain: a frozen, validated set of fields. Subclass one of its kinds, not this.

    Args:
        *short: The value of the field that `shorthand` names.
        **fields: Its settings.

    Examples:
        >>> adam = optzero.nodes.Adam(beta1=0.8)
        >>> adam.beta1, adam.has(Trait.RANDOM), "mean" in adam.declare((4, 2))
        (0.8, False, True)
    """

    shorthand: ClassVar[str | None] = None
    """The field that `{Name: value}` and Python's one positional argument set."""
    words: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    """Which of `weight_decay`, `betas`, `eps` and `momentum` it takes, and the fields they set."""
    traits: ClassVar[Trait] = Trait.NONE
    slots: ClassVar[Mapping[str, Slot]] = {}
    aliases: ClassVar[tuple[str, ...]] = ()
    example: ClassVar[dict[str, Any]]
    """A whole small config in which the node does its job. By default, the node alone."""
    exempt: ClassVar[Mapping[str, str]] = {}
    """The checks and fields that `check_node` is to leave out, each with its reason."""

    _label: str | None = PrivateAttr(None)

    def __init__(self, /, *short: Any, **fields: Any) -> None:
        name, field = type(self).__name__, self.shorthand
        if short and (field is None or len(short) > 1 or field in fields):
            takes = f"one value without a name, for {field}" if field else "only named settings"
            known = ", ".join(type(self).model_fields) or "none"
            raise ConfigError([Fault((), f"{name} takes {takes}. Its fields: {known}.")])
        super().__init__(**fields, **({field: short[0]} if short and field else {}))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, slot in cls.slots.items():
            if not isinstance(slot, Slot):
                raise TypeError(
                    f"The slot {name} of {cls.__name__} is {slot!r}. Declare it with one of "
                    "optzero.authoring's zeros, ones, full, identity, ring, scalar and number."
                )
        if "example" not in vars(cls):
            cls.example = {"lr": 0.01, "chain": [cls.__name__]}

    def has(self, trait: Trait) -> bool:
        """Whether the node has a `trait`. Override this where one depends on a field."""
        return trait in self.traits

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        """The slots for an update of this `shape`. Override it if they depend on that or fields."""
        return self.slots


Chain = tuple[Node, ...]


def _child(role: Role, **options: bool) -> tuple[Child, Any]:
    marker = Child(role, **options)
    return marker, PlainValidator(marker.validate)


def _as_node(entry: object) -> Node:
    if isinstance(entry, Node):
        return entry
    if isinstance(entry, str):
        try:
            node: Node = names.nodes[entry]()
            return node
        except KeyError as error:
            raise ValueError(error.args[0]) from None
    raise ValueError(f"expected a node or a list of nodes, not {entry!r}.")


_inner = _child(Role.OPERAND)
_operand = _child(Role.OPERAND, numbers=True)
_operands = _child(Role.OPERAND, many=True, numbers=True)
_transform = _child(Role.OPERAND, called=True)
_branch = _child(Role.BRANCH)
_branches = _child(Role.BRANCH, many=True)
_solver = _child(Role.SOLVER)

Inner = Annotated[Chain, _inner[0], _inner[1]]
Operand = Annotated[Chain | float, _operand[0], _operand[1]]
Operands = Annotated[tuple[Chain | float, ...], _operands[0], _operands[1]]
Transform = Annotated[Chain, _transform[0], _transform[1]]
Branch = Annotated[Chain, _branch[0], _branch[1]]
Branches = Annotated[tuple[Chain, ...], _branches[0], _branches[1]]
Solver = Annotated[Chain, _solver[0], _solver[1]]


@cache
def child_fields(node: type[Node]) -> Mapping[str, Child]:
    """The fields of a node class that hold chains."""
    return {
        name: marker
        for name, field in node.model_fields.items()
        for marker in field.metadata
        if isinstance(marker, Child)
    }


def children(node: Node) -> Iterator[tuple[str, Child, Chain]]:
    """Each child chain, with its place in the node (`inner`, `inputs.0`) and its marker."""
    for name, marker in child_fields(type(node)).items():
        value = getattr(node, name)
        for index, chain in enumerate(value if marker.many else [value]):
            if isinstance(chain, tuple):
                yield (f"{name}.{index}" if marker.many else name), marker, chain


def branches(node: Node) -> list[Chain]:
    """Those of a node's child chains that lie on a route from the gradient to the step."""
    return [chain for _, marker, chain in children(node) if marker.role is Role.BRANCH]


def map_children(node: Node, change: Callable[[str, Child, Chain], Any]) -> dict[str, Any]:
    """The node's child fields, with `change(place, marker, chain)` for each chain in them."""

    def one(place: str, marker: Child, chain: Chain | float) -> Any:
        return change(place, marker, chain) if isinstance(chain, tuple) else chain

    return {
        name: tuple(one(f"{name}.{i}", marker, item) for i, item in enumerate(getattr(node, name)))
        if marker.many
        else one(name, marker, getattr(node, name))
        for name, marker in child_fields(type(node)).items()
    }


def map_nodes(chain: Chain, change: Callable[[str, Node], Node], at: str = "") -> Chain:
    """A copy of a chain with `change(path, node)` for each node, children before their parents."""

    def one(path: str, node: Node) -> Node:
        inside = map_children(node, lambda key, _, own: map_nodes(own, change, f"{path}.{key}."))
        changed = {name: value for name, value in inside.items() if value != getattr(node, name)}
        return change(path, replaced(node, **changed) if changed else node)

    return tuple(one(f"{at}{index}", node) for index, node in enumerate(chain))


def walk(chain: Sequence[Node], solvers: bool = True, at: str = "") -> Iterator[tuple[str, Node]]:
    """Goes through a chain and all the chains inside it, parents first.

    Args:
        chain: The nodes.
        solvers: Whether to enter `Solver` fields too.
        at: What each path begins with.

    Yields:
        Each node's path, and the node.

    Examples:
        >>> chain = [optzero.nodes.Sign(), optzero.nodes.Lookahead(modules=["Adam"])]
        >>> [(path, label(node)) for path, node in walk(chain)]
        [('0', 'Sign'), ('1', 'Lookahead'), ('1.modules.0', 'Adam')]
    """
    for index, node in enumerate(chain):
        yield f"{at}{index}", node
        for place, marker, child in children(node):
            if solvers or marker.role is not Role.SOLVER:
                yield from walk(child, solvers, f"{at}{index}.{place}.")


def any_has(chain: Sequence[Node], trait: Trait, solvers: bool = True) -> bool:
    """Whether any node in a chain, at any depth, has the trait."""
    return any(node.has(trait) for _, node in walk(chain, solvers))


def label(node: Node) -> str:
    """What the config calls a node, for messages.

    Args:
        node: Any node.

    Returns:
        Its label, or else the name of its type.

    Examples:
        >>> label(optzero.nodes.Adam())
        'Adam'
    """
    return node._label or type(node).__name__


def labelled(node: N, name: str) -> N:
    """A copy of the node under another label."""
    copy = node.model_copy()
    copy._label = name
    return copy


def replaced(node: N, **fields: Any) -> N:
    """A validated copy with some fields changed."""
    copy = type(node)(**{name: getattr(node, name) for name in node.model_fields_set} | fields)
    copy._label = node._label
    return copy


def nodes_taking(chain: Chain, word: str) -> list[Node]:
    """The nodes that a top-level `weight_decay`, `betas`, `eps` or `momentum` reaches."""
    return [node for _, node in walk(chain, solvers=False) if word in node.words]


def word_value(node: Node, word: str) -> Any:
    """The node's `weight_decay`, `betas`, `eps` or `momentum`, which its `words` must list."""
    fields = node.words[word]
    if isinstance(fields, str):
        return getattr(node, fields)
    return tuple(getattr(node, field) for field in fields)


def word_fields(node: type[Node] | Node, word: str, value: Any) -> dict[str, Any]:
    """The fields that `betas`, say, sets in a node: none, unless its `words` list it.

    A node with three betas takes a pair as its first two.
    """
    fields = node.words.get(word, ())
    if isinstance(fields, str):
        return {fields: value}
    return dict(zip(fields, value, strict=False)) if fields else {}
