"""The kinds of node. Each is told only what it needs, through `state`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field
from torch import Tensor

from optzero.core import fields
from optzero.core.curvature import Curvature
from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.node import Branch, Node, Trait, label
from optzero.core.objective import Objective
from optzero.core.selector import ParamInfo
from optzero.core.separable import Separable
from optzero.core.state import (
    ContainerState,
    PerTensorState,
    PointwiseState,
    ProjectionState,
    ProximalState,
    WholeVectorState,
)

F = TypeVar("F", bound=Callable[..., object])


class Pointwise(Node):
    """Sees elements, with no notion of shape. Runs fused with its neighbours.

    `apply` is called on flat pieces of many parameters, and may be traced for compiling. So it
    must not read a tensor's value on the host or branch on a float field (unless that is marked
    `Static`) or on a coefficient. For a sum or a norm, use `state.sum` and the like.
    """

    def coefficients(self, state: PointwiseState) -> Mapping[str, float | Sequence[float]]:
        """Numbers computed on the host, once a step, which `apply` finds in its `state`.

        Here `state` has `step` (from 1), `lr` and the `number` slots, and nothing else.
        """
        return {}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        """The new update. Change slots in place, and nothing else."""
        raise _missing(self, "apply")

    def to_evaluation(self, state: PointwiseState) -> Tensor:
        """With `Trait.MODES`: what to subtract from the parameters to evaluate them."""
        raise _missing(self, "to_evaluation")

    def runs_as(self) -> type[Node]:
        """The kind of node as which the engine runs it. Override it for settings that cannot fuse.

        As a `PerTensor`, `apply` gets stacks of matrices, and `state.sum` and the like cover one
        row. As a `Container`, the node's `run` is called in place of `apply`.
        """
        return Pointwise


class PerTensor(Node):
    """Sees one tensor with its shape."""

    stacks: ClassVar[bool] = False
    """If true, the update and every slot have one more axis in front, along which the engine
    stacks tensors of equal shape."""

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether the node can work on a parameter of this shape. Others are refused by name."""
        return True

    def concatenates(self) -> bool:
        """Whether the node's one tensor is all the parameters, joined into a vector."""
        return False

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        """The new update. Change slots in place, and nothing else."""
        raise _missing(self, "apply")


class WholeVector(Node):
    """Sees all parameters as one vector, and the objective as `state.objective`."""

    honours: ClassVar[Literal["nothing", "separable", "all"]] = "nothing"
    """Which constraints may follow a search, or a node that offers curvature.

    With `separable` (bounds and L1 penalties) the node must keep within `objective.bounds`. With
    `all` it must step to `objective.proximal(point, lr)`.
    """

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        """Updates the node's statistics. Called at every step, before `apply` or `curvature`."""

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        """The new update. Not called when a later node takes this one's curvature instead."""
        raise _missing(self, "apply")

    def curvature(self, state: WholeVectorState) -> Curvature:
        """With `Trait.OFFERS_CURVATURE`: the node's model of the Hessian."""
        raise _missing(self, "curvature")

    def right_hand_side(self, update: Tensor, state: WholeVectorState) -> Tensor:
        """What a search that takes this node's curvature is to solve for, in place of `apply`.

        By default it is the output of the node's `inner` chain, if it has one, or else the update.
        """
        return getattr(state, "inner", update)


class Search(WholeVector):
    """Picks the step, given a direction or (with `Trait.USES_CURVATURE`) `state.curvature`.

    `apply` tries steps with `state.objective.moved(step)` and returns the one it accepts. The
    first trial step or radius is multiplied by `state.lr`.
    """

    traits = Trait.PROBES | Trait.USES_LR


class Reshaping(Node):
    """Hands a changed objective down the chain. Its slots are those of a whole-vector node."""

    traits = Trait.LOSS

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        """What later nodes minimise: see `Objective.mapped` and `Objective.with_gradient`."""
        raise _missing(self, "apply")


class Container(Node):
    """Decides which child chains run, and whether the step goes on.

    In `state` each child chain is a function from flow to flow, each tensor slot is a list with
    one tensor per parameter, and `finite(tensors)` asks all ranks whether those are finite.
    """

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        """Passes the flow through the child chains of its choice, and returns the result."""
        raise _missing(self, "run")

    def routes(self, place: str, param: ParamInfo) -> bool:
        """Whether the child chain at `place` (`then`, `modules.0`) takes this parameter."""
        return True

    def divides_parameters(self) -> bool:
        """Whether some child chain may be given only a part of the parameters."""
        return type(self).routes is not Container.routes

    def current(self, step: int) -> int | None:
        """If the children take turns: which one runs at this step."""
        return None


class Projection(Node):
    """Runs a chain in another space, and maps its result back.

    Its methods take and give lists of tensors: all parameters' if it is `joint`, and otherwise
    one parameter's, each with its own slots. `state.updates` and `state.params` are such lists.
    """

    modules: Branch = Field(description="The chain that runs in the other space.")
    project_update: bool = Field(
        True, description="Whether the chain starts from the update, or else from the gradient."
    )
    project_params: bool = Field(
        False, description="Whether the chain sees the parameters, and so the whole objective."
    )
    project_grad: bool = Field(False, description="Whether the chain sees the gradient.")
    shorthand: ClassVar[str | None] = "modules"
    exempt = dict.fromkeys(
        ("project_update", "project_params", "project_grad"),
        "It decides what the chain inside may read, which matters only to some chains.",
    )
    joint: ClassVar[bool] = True

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether the node can work on a parameter of this shape. Others are refused by name."""
        return True

    def shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """The shapes that `down` gives for tensors of these shapes."""
        raise _missing(self, "shapes")

    def observe(self, tensors: list[Tensor], state: ProjectionState) -> None:
        """Updates the projection from the incoming update."""

    def has_basis(self, state: ProjectionState) -> bool:
        """Whether the basis exists yet. Until then the chain does not run, and the step is zero."""
        return True

    def turn_basis(self, state: ProjectionState) -> None:
        """Changes the basis, after each step.

        It must convert the inner chain's state to the new basis, in place: momenta are in
        `state.rotated`, and mean squares in `state.reordered`.
        """

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        """Maps updates and gradients to the other space."""
        raise _missing(self, "down")

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        """Maps steps back, to `state.shapes`. For searches it must be the adjoint of `down`."""
        raise _missing(self, "up")


class Proximal(Node):
    """Acts on the new parameters, after the update has been subtracted.

    It stands last in a chain, or in a branch of a container. A constraint gives the nearest point
    of its set. A penalty declares `Trait.USES_LR`, and gives its proximal point for `state.lr`. A
    node that only watches the parameters declares `Trait.OBSERVES`, and returns them.
    """

    elementwise: ClassVar[bool] = False
    """If true, `apply` is fused into the step, under the rules of `Pointwise.apply`. Otherwise it
    is given one whole tensor at a time."""

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Unless elementwise: whether it works on this shape. Others are refused by name."""
        return True

    def coefficients(self, state: ProximalState) -> Mapping[str, float | Sequence[float]]:
        """Numbers computed on the host, once a step, which `apply` finds in its `state`."""
        return {}

    def apply(self, param: Tensor, state: ProximalState) -> Tensor:
        """The values to store, given the new ones in at least float32. Change only slots."""
        raise _missing(self, "apply")

    def to_evaluation(self, state: ProximalState) -> Tensor:
        """With `Trait.MODES`: what `eval()` subtracts and `train()` adds back, from slots alone."""
        raise _missing(self, "to_evaluation")

    def separable(self) -> Separable | None:
        """The bounds and the L1 penalty to which the node amounts, if any. Searches plan by it."""
        return None

    def shrinks(self) -> bool:
        """Whether it only moves entries towards zero. Two such nodes keep each other's sets."""
        return False


class UsesHessian(Node):
    """The fields of a node that multiplies by the Hessian."""

    hvp_method: fields.HvpMethod = Field(
        "auto", description="Exact products, differences, or exact ones where they can be had."
    )
    h: Annotated[float, fields.SearchRange(1e-6, 1e-2, log=True)] = Field(
        1e-3, gt=0, description="Step of the differences, along the unit vector."
    )
    traits = Trait.HESSIAN

    def has(self, trait: Trait) -> bool:
        by_differences = self.hvp_method in ("forward", "central")
        return super().has(trait) and not (trait is Trait.HESSIAN and by_differences)

    def hessian(self, objective: Objective) -> Curvature:
        """The objective's Hessian, as an operator that multiplies by the chosen method."""
        return objective.hessian(self.hvp_method, self.h)


class Dense(Node):
    """The size limit of a node that forms a matrix over all variables."""

    max_entries: int = Field(10**8, ge=1, description="Most entries that one matrix may have.")
    alternative: ClassVar[str]
    """The matrix-free method to use instead."""

    def check_fits(self, rows: int, columns: int) -> None:
        """Raises ConfigError if such a matrix is over `max_entries`. Call it before allocating."""
        if rows * columns > self.max_entries:
            raise ConfigError(
                f"{label(self)} needs a matrix of {rows:,} by {columns:,} entries, over its limit "
                f"of {self.max_entries:,}. Use {self.alternative}, which is matrix-free, or raise "
                f"nodes.{label(self)}.max_entries."
            )


def action(method: F) -> F:
    """Lets users call a whole-vector node's `method(self, state)` as `opt.node(label).method()`.

    There `state.assign(vector)` sets the parameters.
    """
    method.is_action = True  # type: ignore[attr-defined]
    return method


def _missing(node: Node, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(node).__name__} must define the method `{method}`.")


def sees_all_parameters(node: Node) -> bool:
    """Whether a node takes all its parameters as one vector."""
    if isinstance(node, PerTensor):
        return node.concatenates()
    return node.joint if isinstance(node, Projection) else isinstance(node, WholeVector | Reshaping)


def shares_a_slot(node: Node) -> bool:
    """Whether a pointwise node keeps a number for all parameters, whose groups must then agree."""
    return isinstance(node, Pointwise) and any(slot.shared for slot in node.declare(()).values())
