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

    Examples:
        >>> class RunningMean(Pointwise):
        ...     slots = {"mean": zeros}
        ...
        ...     def coefficients(self, state):
        ...         return {"weight": 1 / state.step}
        ...
        ...     def apply(self, update, state):
        ...         return state.mean.lerp_(update, state.weight)
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], RunningMean(), lr=0.25).step(lambda: x.square().sum())
        >>> x.item()
        1.5
    """

    def coefficients(self, state: PointwiseState) -> Mapping[str, float | Sequence[float]]:
        """Numbers computed on the host, once a step, which `apply` finds in its `state`.

        Here `state` has `step` (from 1), `lr` and the `number` slots, and nothing else.
        """
        return {}

    def apply(self, update: Tensor, state: PointwiseState) -> Tensor:
        """The new `update`. Change the slots in `state` in place, and nothing else."""
        raise _missing(self, "apply")

    def to_evaluation(self, state: PointwiseState) -> Tensor:
        """With `Trait.MODES`: what `eval()` subtracts from the parameters, given `state`.

        Examples:
            >>> class AveragedWeights(Pointwise):
            ...     traits = Trait.MODES | Trait.USES_LR
            ...     slots = {"lead": zeros}  # The weights less their moving average.
            ...
            ...     def apply(self, update, state):
            ...         state.lead.sub_(update * state.lr).mul_(0.75)
            ...         return update * state.lr
            ...
            ...     def to_evaluation(self, state):
            ...         return state.lead
            >>> x = torch.tensor([4.0], requires_grad=True)
            >>> optimizer = optzero.Modular([x], AveragedWeights(), lr=4)
            >>> _ = optimizer.step(lambda: x.sum())
            >>> optimizer.eval()
            >>> x.item()
            3.0
        """
        raise _missing(self, "to_evaluation")

    def runs_as(self) -> type[Node]:
        """The kind of node as which the engine runs it. Override it for settings that cannot fuse.

        As a `PerTensor`, `apply` gets stacks of matrices, and `state.sum` and the like cover one
        row. As a `Container`, the node's `run` is called in place of `apply`.
        """
        return Pointwise


class PerTensor(Node):
    """Sees one tensor with its shape.

    Examples:
        >>> class CentreRows(PerTensor):
        ...     def takes_shape(self, shape):
        ...         return len(shape) == 2
        ...
        ...     def apply(self, update, state):
        ...         return update - update.mean(1, keepdim=True)
        >>> x = torch.tensor([[1.0, 3.0]], requires_grad=True)
        >>> _ = optzero.Modular([x], CentreRows(), lr=0.5).step(lambda: x.square().sum())
        >>> x.tolist()
        [[2.0, 2.0]]
    """

    stacks: ClassVar[bool] = False
    """If true, the update and every slot have one more axis in front, along which the engine
    stacks tensors of equal shape."""

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether the node can work on a parameter of this `shape`. Others are refused by name."""
        return True

    def concatenates(self) -> bool:
        """Whether the node's one tensor is all the parameters, joined into a vector."""
        return False

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        """The new `update`. Change the slots in `state` in place, and nothing else."""
        raise _missing(self, "apply")


class WholeVector(Node):
    """Sees all parameters as one vector, and the objective as `state.objective`.

    Examples:
        >>> class Sphere(WholeVector):
        ...     traits = Trait.OFFERS_CURVATURE  # So a trust region may follow.
        ...     slots = {"size": number(1.0)}
        ...
        ...     def observe(self, update, state):
        ...         state.size = update.norm()
        ...
        ...     def apply(self, update, state):
        ...         return update / state.size
        ...
        ...     def curvature(self, state):
        ...         return Curvature(lambda vector: vector * state.size, state.param)
        >>> x = torch.tensor([3.0, 4.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Sphere(), lr=1).step(lambda: x.square().sum())
        >>> x.detach()
        tensor([2.4000, 3.2000])
    """

    honours: ClassVar[Literal["nothing", "separable", "all"]] = "nothing"
    """Which constraints may follow a search, or a node that offers curvature.

    With `separable` (bounds and L1 penalties) the node must keep within `objective.bounds`. With
    `all` it must step to `objective.proximal(point, lr)`.
    """

    def observe(self, update: Tensor, state: WholeVectorState) -> None:
        """Learns from `update` into `state`. It runs at every step, before the next two."""

    def apply(self, update: Tensor, state: WholeVectorState) -> Tensor:
        """The new `update`, given `state`. Not called if a later node takes the curvature."""
        raise _missing(self, "apply")

    def curvature(self, state: WholeVectorState) -> Curvature:
        """With `Trait.OFFERS_CURVATURE`: the node's model of the Hessian, from `state`."""
        raise _missing(self, "curvature")

    def right_hand_side(self, update: Tensor, state: WholeVectorState) -> Tensor:
        """What a search that takes this node's curvature is to solve for, in place of `apply`.

        By default it is the output of the node's `inner` chain in `state`, or else `update`.
        """
        return getattr(state, "inner", update)


class Search(WholeVector):
    """Picks the step, given a direction or (with `Trait.USES_CURVATURE`) `state.curvature`.

    `apply` tries steps with `state.objective.moved(step)` and returns the one it accepts. The
    first trial step or radius is multiplied by `state.lr`.

    Examples:
        >>> class BestOfThree(Search):
        ...     def apply(self, update, state):
        ...         steps = [update * (state.lr * share) for share in (0.25, 0.5, 1)]
        ...         return min(steps, key=lambda step: state.objective.moved(step).value)
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], BestOfThree(), lr=1).step(lambda: x.square().sum())
        >>> x.item()
        0.0
    """

    traits = Trait.PROBES | Trait.USES_LR


class Reshaping(Node):
    """Hands a changed objective down the chain. Its slots are those of a whole-vector node.

    Examples:
        >>> class Root(Reshaping):
        ...     def apply(self, objective, state):
        ...         return objective.mapped(torch.sqrt)
        >>> x = torch.tensor([4.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Root(), lr=1).step(lambda: x.square().sum())
        >>> x.item()
        3.0
    """

    traits = Trait.LOSS

    def apply(self, objective: Objective, state: WholeVectorState) -> Objective:
        """What later nodes minimise in place of `objective`. `state` has the node's slots."""
        raise _missing(self, "apply")


class Container(Node):
    """Decides which child chains run, and whether the step goes on.

    In `state` each child chain is a function from flow to flow, each tensor slot is a list with
    one tensor per parameter, and `finite(tensors)` asks all ranks whether those are finite.

    Examples:
        >>> class EveryOther(Container):
        ...     modules: Branch
        ...
        ...     def run(self, flow, state):
        ...         return state.modules(flow) if state.step % 2 else flow.stopped()
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> optimizer = optzero.Modular([x], EveryOther(modules=["Sign"]), lr=1)
        >>> [optimizer.step(lambda: x.sum()).item() for _ in range(4)]
        [3.0, 2.0, 2.0, 1.0]
    """

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        """Passes `flow` through those child chains of `state` that it picks. Returns the result."""
        raise _missing(self, "run")

    def routes(self, place: str, param: ParamInfo) -> bool:
        """Whether the child chain at `place` (`then`, `modules.0`) takes the parameter `param`."""
        return True

    def divides_parameters(self) -> bool:
        """Whether some child chain may be given only a part of the parameters."""
        return type(self).routes is not Container.routes

    def current(self, step: int) -> int | None:
        """If the children take turns: the index of the one that runs at this `step`."""
        return None


class Projection(Node):
    """Runs a chain in another space, and maps its result back.

    Its methods take and give lists of tensors: all parameters' if it is `joint`, and otherwise
    one parameter's, each with its own slots. `state.updates` and `state.params` are such lists.

    Examples:
        >>> class Total(Projection):
        ...     joint = False
        ...
        ...     def shapes(self, shapes):
        ...         return [()]
        ...
        ...     def down(self, tensors, state):
        ...         return [tensors[0].sum()]
        ...
        ...     def up(self, tensors, state):
        ...         return [tensors[0].expand(state.shapes[0])]
        >>> x = torch.tensor([3.0, -1.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Total(["Sign"]), lr=1).step(lambda: x.square().sum())
        >>> x.tolist()
        [2.0, -2.0]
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
        """Whether the node can work on a parameter of this `shape`. Others are refused by name."""
        return True

    def shapes(self, shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """The shapes that `down` gives for tensors of these `shapes`."""
        raise _missing(self, "shapes")

    def observe(self, tensors: list[Tensor], state: ProjectionState) -> None:
        """Updates the projection in `state` from `tensors`, the incoming update."""

    def has_basis(self, state: ProjectionState) -> bool:
        """Whether `state` has a basis. Until then `observe` and the chain rest, and give zero."""
        return True

    def turn_basis(self, state: ProjectionState) -> None:
        """Changes the basis in `state`, after each step.

        It must convert the inner chain's state to the new basis, in place: momenta are in
        `state.rotated`, and mean squares in `state.reordered`.
        """

    def down(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        """`tensors`, which are updates or gradients, in the other space that `state` defines."""
        raise _missing(self, "down")

    def up(self, tensors: list[Tensor], state: ProjectionState) -> list[Tensor]:
        """The steps `tensors`, back in the shapes of `state`. Searches need `down`'s adjoint."""
        raise _missing(self, "up")


class Proximal(Node):
    """Acts on the new parameters, after the update has been subtracted.

    It stands last in a chain, or in a branch of a container. A constraint gives the nearest point
    of its set. A penalty declares `Trait.USES_LR`, and gives its proximal point for `state.lr`. A
    node that only watches the parameters declares `Trait.OBSERVES`, and returns them.

    Examples:
        >>> class NonNegativeWeights(Proximal):
        ...     elementwise = True
        ...
        ...     def apply(self, param, state):
        ...         return param.clamp(min=0)
        ...
        ...     def separable(self):
        ...         return Separable(lower=0)
        >>> x = torch.tensor([0.5, 3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], NonNegativeWeights(), lr=1).step(lambda: x.sum())
        >>> x.tolist()
        [0.0, 2.0]
    """

    elementwise: ClassVar[bool] = False
    """If true, `apply` is fused into the step, under the rules of `Pointwise.apply`. Otherwise it
    is given one whole tensor at a time."""

    def takes_shape(self, shape: tuple[int, ...]) -> bool:
        """Unless elementwise: whether it works on this `shape`. Others are refused by name."""
        return True

    def coefficients(self, state: ProximalState) -> Mapping[str, float | Sequence[float]]:
        """Numbers computed on the host, once a step, which `apply` finds in its `state`."""
        return {}

    def apply(self, param: Tensor, state: ProximalState) -> Tensor:
        """What to store for the new `param`, which has at least float32. Change only `state`."""
        raise _missing(self, "apply")

    def to_evaluation(self, state: ProximalState) -> Tensor:
        """With `Trait.MODES`: what `eval()` subtracts, from the slots in `state` alone."""
        raise _missing(self, "to_evaluation")

    def separable(self) -> Separable | None:
        """The bounds and the L1 penalty to which the node amounts, if any. Searches plan by it."""
        return None

    def shrinks(self) -> bool:
        """Whether it only moves entries towards zero. Two such nodes keep each other's sets."""
        return False


class UsesHessian(Node):
    """The fields of a node that multiplies by the Hessian.

    Examples:
        >>> class Cauchy(UsesHessian, WholeVector):
        ...     def apply(self, update, state):
        ...         bend = update @ (self.hessian(state.objective) @ update)
        ...         return update * (update @ update) / bend
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> _ = optzero.Modular([x], Cauchy(), lr=1).step(lambda: x.square().sum())
        >>> x.item()
        0.0
    """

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
        """The Hessian of `objective`, as an operator that multiplies by the chosen method."""
        return objective.hessian(self.hvp_method, self.h)


class Dense(Node):
    """The size limit of a node that forms a matrix over all variables.

    Examples:
        >>> class Full(Dense, WholeVector):
        ...     alternative = "LBFGS"
        >>> Full(max_entries=50).check_fits(8, 8)
        Traceback (most recent call last):
        optzero.core.errors.ConfigError: Full needs a matrix of 8 by 8 entries, over its limit...
    """

    max_entries: int = Field(10**8, ge=1, description="Most entries that one matrix may have.")
    alternative: ClassVar[str]
    """The matrix-free method to use instead."""

    def check_fits(self, rows: int, columns: int) -> None:
        """Raises ConfigError if `rows` by `columns` is too many. Call it before allocating."""
        if rows * columns > self.max_entries:
            raise ConfigError(
                f"{label(self)} needs a matrix of {rows:,} by {columns:,} entries, over its limit "
                f"of {self.max_entries:,}. Use {self.alternative}, which is matrix-free, or raise "
                f"nodes.{label(self)}.max_entries."
            )


def action(method: F) -> F:
    """Lets users call a method of a whole-vector node, as `optimizer.node(label).method()`.

    Args:
        method: Takes `self` and `state`, where `state.assign(vector)` sets the parameters.

    Returns:
        `method`, marked.

    Examples:
        >>> class Resettable(WholeVector):
        ...     @action
        ...     def reset(self, state):
        ...         state.assign(torch.zeros_like(state.param))
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> optzero.Modular([x], Resettable(), lr=1).node("Resettable").reset()
        >>> x.item()
        0.0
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
