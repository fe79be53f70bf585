"""What a node's methods are given: its slots, and what it may know of the step."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from optzero.core.curvature import Curvature
from optzero.core.errors import suggest
from optzero.core.fields import Distribution
from optzero.core.objective import Objective
from optzero.core.space import Tensors
from optzero.linalg import empty_like

Reduction = Literal["sum", "mean", "max"]
Reducer = Callable[[Reduction, Sequence[Tensor], bool], Sequence[Tensor]]


class Measure(NamedTuple):
    """A reduction over all parameters, or each one, of `count` tensors at once."""

    kind: Reduction
    count: int  # type: ignore[assignment]
    tensorwise: bool


def reduce_whole(kind: Reduction, tensors: Sequence[Tensor], tensorwise: bool) -> list[Tensor]:
    """Reduces tensors that lie whole on this rank, with no pass or collective."""
    return [getattr(tensor, kind)() for tensor in tensors]


class State:
    """A node's slots and inputs, as attributes. Only slots can be assigned to.

    Each slot and each child field appears under its own name: a tensor, a list for a `ring`, a
    Python number for a `number`. Each kind of node is given a subclass, which lists the rest.

    Examples:
        >>> state = State({"generator": torch.Generator()})  # The engine makes a node's.
        >>> u = torch.tensor([3.0, -4.0])
        >>> state.sum(u), state.average(u), state.max(u), state.norm(u)
        (tensor(-1.), tensor(-0.5000), tensor(3.), tensor(5.))
        >>> state.sample("rademacher", u).abs()
        tensor([1., 1.])
    """

    step: int
    """The count of steps, from 1. A pointwise node has it only in `coefficients`."""
    lr: float
    """The learning rate, for a node with `Trait.USES_LR`."""
    pending_lr: float
    """Unless pointwise: the `lr` that a later node will apply. 1 if an earlier one has."""
    generator: torch.Generator
    """With `Trait.RANDOM`, unless pointwise: seeded by `seed`, node, parameter and step."""

    __slots__ = ("__dict__", "_lazy", "_reduce", "_slots")
    _lazy: Mapping[str, Callable[[], Any]]
    _reduce: Reducer
    _slots: Container[str]

    def __init__(
        self,
        values: dict[str, Any],
        slots: Container[str] = (),
        lazy: Mapping[str, Callable[[], Any]] = {},
        reduce: Reducer = reduce_whole,
    ) -> None:
        assign = object.__setattr__
        assign(self, "__dict__", values)
        assign(self, "_slots", slots)
        assign(self, "_lazy", lazy)
        assign(self, "_reduce", reduce)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._lazy:
            known = [*self.__dict__, *self._lazy] if not name.startswith("_") else []
            raise AttributeError(
                f"This node's state has no {name!r}.{suggest(name, known)} "
                f"It has: {', '.join(known)}."
            )
        value = self.__dict__[name] = self._lazy[name]()
        return value

    def __contains__(self, slot: str) -> bool:
        """Whether the node has declared this slot."""
        return slot in self._slots

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._slots:
            raise AttributeError(f"{name!r} would not be saved. Declare it in the node's `slots`.")
        slot = self.__dict__[name]
        if not isinstance(slot, Tensor):
            self.__dict__[name] = type(slot)(value)
        elif value is not slot:
            slot.copy_(value)

    def sum(self, *tensors: Tensor, tensorwise: bool = False) -> Any:
        """The sum of the entries of each of `tensors`: a tensor for one, else a tuple.

        In a pointwise node this and the other reductions run over all parameters and ranks, or
        with `tensorwise` over each parameter. A whole-vector node's cover all ranks too. Each
        call costs a pass over memory, so reduce what is independent in one call.
        """
        return _unpacked(self._reduce("sum", tensors, tensorwise))

    def average(self, *tensors: Tensor, tensorwise: bool = False) -> Any:
        """The mean of each of `tensors`. `tensorwise` is as for `sum`."""
        return _unpacked(self._reduce("mean", tensors, tensorwise))

    def max(self, *tensors: Tensor, tensorwise: bool = False) -> Any:
        """The largest entry of each of `tensors`. `tensorwise` is as for `sum`."""
        return _unpacked(self._reduce("max", tensors, tensorwise))

    def norm(self, *tensors: Tensor, ord: float | str = 2, tensorwise: bool = False) -> Any:
        """The `ord`-norm of each of `tensors`. `tensorwise` is as for `sum`.

        `ord` may also be "mad" (the mean absolute value), a sample's "std" or "var", or "sum".
        """

        def measure(kind: Reduction, parts: Sequence[Tensor]) -> Sequence[Tensor]:
            return self._reduce(kind, parts, tensorwise)

        if ord == "sum":
            norms = measure("sum", tensors)
        elif ord == "mad":
            norms = measure("mean", [x.abs() for x in tensors])
        elif isinstance(ord, str):
            count, *sums = measure("sum", [torch.ones_like(tensors[0]), *tensors])
            centred = [x - total / count for x, total in zip(tensors, sums, strict=True)]
            squares = measure("sum", [x.square() for x in centred])
            norms = [total / (count - 1).clamp(min=1) for total in squares]
            norms = [variance.sqrt() for variance in norms] if ord == "std" else norms
        elif ord == 2 and self._reduce is reduce_whole and all(x.ndim == 1 for x in tensors):
            norms = [x.dot(x).sqrt() for x in tensors]  # With no temporary of the model's size.
        elif ord == float("inf"):
            norms = measure("max", [x.abs() for x in tensors])
        else:
            powers = [x.square() if ord == 2 else x.abs().pow(ord) for x in tensors]
            norms = [total.pow(1 / ord) for total in measure("sum", powers)]
        return _unpacked(norms)

    def sample(self, distribution: Distribution, like: Tensor) -> Tensor:
        """Noise shaped as `like`. The `distribution` is normal, uniform on ±1, of norm 1, or ±1."""
        noise = empty_like(like)
        if distribution == "uniform":
            return noise.uniform_(-1, 1, generator=self.generator)
        if distribution == "rademacher":
            return noise.bernoulli_(0.5, generator=self.generator).mul_(2).sub_(1)
        noise.normal_(generator=self.generator)
        return noise.div_(noise.norm()) if distribution == "sphere" else noise


class Report(Protocol):
    def __call__(self, reason: str, remark: str = "") -> None: ...


class _SeesTensors(State):
    __slots__ = ()
    grad: Tensor
    """The gradient, shaped like the update."""
    param: Tensor
    """The parameters, shaped like the update."""
    loss: Tensor
    """With `Trait.LOSS`: a tensor with no axes."""


class PointwiseState(_SeesTensors):
    """For a `Pointwise` node. Tensors are flat pieces; each coefficient is here by its name.

    Examples:
        >>> class Decay(Pointwise):
        ...     def apply(self, update: torch.Tensor, state: PointwiseState) -> torch.Tensor:
        ...         return update + 0.01 * state.param
    """

    __slots__ = ()


class PerTensorState(_SeesTensors):
    """For a `PerTensor` node. If that `stacks`, every tensor has a further axis in front.

    Examples:
        >>> class Relative(PerTensor):
        ...     def apply(self, update: torch.Tensor, state: PerTensorState) -> torch.Tensor:
        ...         return update * state.param.norm()
    """

    __slots__ = ()
    share: Callable[..., Tensor]
    """For stacking nodes: `share(function, *stacks)` is that call, divided among the ranks."""


class ProximalState(State):
    """For a `Proximal` node. Each coefficient is here by its name.

    It has `step` only if the node has slots, and then if it is elementwise only in `coefficients`.
    A node with no slots may also be run on a search's trial points.

    Examples:
        >>> class NeverFalls(Proximal):
        ...     def apply(self, param: torch.Tensor, state: ProximalState) -> torch.Tensor:
        ...         return param.maximum(state.param)
    """

    __slots__ = ()
    param: Tensor
    """The parameters as they were before this step."""
    dtype: torch.dtype
    """The dtype in which they are stored. An elementwise node has it only in `coefficients`."""


class WholeVectorState(_SeesTensors):
    """For a `WholeVector`, `Search` or `Reshaping` node. Tensors are vectors of all parameters.

    Examples:
        >>> class ByLoss(WholeVector):
        ...     traits = Trait.LOSS
        ...
        ...     def apply(self, update: torch.Tensor, state: WholeVectorState) -> torch.Tensor:
        ...         return update * state.objective.value
    """

    __slots__ = ()
    objective: Objective
    curvature: Curvature
    """With `Trait.USES_CURVATURE`: the model of the Hessian that an earlier node offers."""
    report: Report
    """Says why a search or a solver stopped: a `Stop`, or other text."""
    assign: Callable[[Tensor], None]
    """In an `@action`: sets the parameters to a vector."""


class ContainerState(State):
    """For a `Container`. A child chain is a function of a flow, and a tensor slot a list.

    Examples:
        >>> class SkipLarge(Container):
        ...     def run(self, flow: Flow, state: ContainerState) -> Flow:
        ...         return flow if state.total_norm(flow.updates) < 100 else flow.stopped()
    """

    __slots__ = ()
    finite: Callable[[Tensors], bool]
    """Whether some tensors, one for each parameter, are finite on all ranks."""
    total_norm: Callable[[Tensors], float]
    """Their norm, on which all ranks agree. Like `finite`, it waits for an accelerator."""
    report: Report
    """Says why the step went no further."""
    restart: Callable[[Sequence[bool]], None]
    """Resets the child chains' state, for the parameters that are marked."""
    buffers: Callable[[], list[list[Tensor]]]
    """For each parameter, those slots of the child chains that have its shape."""
    dot: Callable[[Tensors, Tensors], float]
    """With `Trait.SUMS`: the inner product of two lists of tensors, over all shards."""


class ProjectionState(State):
    """For a `Projection`. Each list has one entry for each parameter that is projected at once.

    Examples:
        >>> class Flat(Projection):
        ...     def up(self, tensors: list[torch.Tensor], state: ProjectionState):
        ...         return [flat.view(shape) for flat, shape in zip(tensors, state.shapes)]
    """

    __slots__ = ()
    shapes: list[tuple[int, ...]]
    updates: list[Tensor]
    params: list[Tensor]
    grads: list[Tensor]
    rotated: list[Tensor]
    """In `turn_basis`: the chain's slots that are like a momentum."""
    reordered: list[Tensor]
    """In `turn_basis`: those that are like a mean square."""


def _unpacked(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return results[0] if len(results) == 1 else tuple(results)
