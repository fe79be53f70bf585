"""What all stages have in common. A stage is a node, or several, bound to parameters."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.kinds import PerTensor, Pointwise, Projection, Proximal
from optzero.core.node import Chain, Child, Node, Role, Trait, label, map_children
from optzero.core.slots import Slot
from optzero.core.space import Space, Tensors
from optzero.core.state import Measure
from optzero.engine.distributed import Ranks
from optzero.engine.lists import added
from optzero.engine.run_info import RunInfo
from optzero.engine.state.hyperparameters import Hyperparameters, Site
from optzero.engine.state.numbers import Numbers
from optzero.engine.state.params import Param
from optzero.engine.state.store import STEP, Store, buffers
from optzero.engine.watch import Watch

T = TypeVar("T")
S = TypeVar("S", bound="Stage")

_RESERVED = {"step", "lr", "grad", "param", "loss", "objective", "curvature", "generator"}


@dataclass(frozen=True)
class Runtime:
    """The services and settings that an engine gives to each of its stages."""

    store: Store
    hyperparameters: Hyperparameters
    run_info: RunInfo
    replicas: Ranks
    """The processes that hold copies of the parameters, and take each step together."""
    bind: Callable[["Runtime", Chain, Sequence[Param], str, bool], "Stage"]
    """Binds a child chain, given its path and whether it is inside a solver."""
    seed: int
    compiled: bool
    watched: bool = field(default=True, kw_only=True)
    """Whether a monitor sees these stages. It cannot see those that only some ranks run."""
    sparse: bool = field(default=False, kw_only=True)
    """Whether an update may be sparse."""
    lr_paths: set[str] = field(default_factory=set, kw_only=True)
    """The paths of the nodes bound so far that apply `lr`."""
    work_given: Counter[tuple[int, ...]] = field(default_factory=Counter, kw_only=True)
    """The cost of the sharded tensors that the stages bound so far have given to each rank."""

    @property
    def watch(self) -> Watch | None:
        """Where to note the nodes' outputs, if a monitor looks at this step."""
        return self.run_info.watch if self.watched else None

    def reserve(
        self,
        site: Site,
        param: Param,
        counted: bool = True,
        keep: Callable[[Param, str, Slot], None] | None = None,
    ) -> dict[str, Slot]:
        """Reserves a node's state for one parameter, and gives the slots.

        `counted` adds a step count. `keep` stands in for `store.reserve`.
        """
        node = self.hyperparameters.node(site, param.groups)
        slots = dict(asked(node, param, node.declare, param.whole_shape))
        if taken := _RESERVED.intersection(slots):
            raise TypeError(f"{label(node)} has a slot called {min(taken)}. That name is taken.")
        if node.has(Trait.USES_LR):
            self.hyperparameters.lr(site, param.groups)
            self.lr_paths.add(site.path)
        if counted or any(slot.length for slot in slots.values()):
            slots["step"] = STEP
        for name, slot in buffers(slots):
            (keep or self.store.reserve)(param, site.key(name), slot)
        return slots

    def numbers(self, site: Site, params: Sequence[Param], slots: Mapping[str, Slot]) -> Numbers:
        """Those of a node's slots that stay on the CPU, for some parameters."""
        keys = {name: site.key(name) for name, slot in slots.items() if slot.host}
        return Numbers(self.store, params, keys)


class Stage:
    """A function from flow to flow, for a fixed list of parameters. Stages form a tree."""

    sites: Sequence[Site] = ()
    """The nodes that this stage runs itself, and not through a child."""
    reads: frozenset[str] = frozenset()
    """Which of `grad`, `param` and `loss` those nodes are known to read."""
    measures: Sequence[Measure] = ()
    """The sums, means and maxima over parameters that they are known to take."""

    def __init__(self, runtime: Runtime, params: Sequence[Param]) -> None:
        self.runtime = runtime
        self.params = params
        self.space = Space(params)
        self.children: list[Stage] = []

    def by_path(self) -> dict[str, "Stage"]:
        """For each node at or below this stage, by its path, the stage that runs it."""
        found: dict[str, Stage] = {site.path: self for site in self.sites}
        for child in self.children:
            found |= child.by_path()
        return found

    def descendants(self, kind: type[S]) -> Iterator[S]:
        """The stages of a class at or below this one, in the order in which they run."""
        if isinstance(self, kind):
            yield self
        for child in self.children:
            yield from child.descendants(kind)

    def __call__(self, flow: Flow) -> Flow:
        raise NotImplementedError

    def to_evaluation(self) -> Tensors:
        """What to subtract from the parameters to evaluate them."""
        return [None] * len(self.params)

    def leaves_absent_rows(self, param: Param, lazy: bool) -> bool:
        """Whether it neither reads nor moves the rows that a table's sparse gradient lacks.

        `lazy` says that it stands inside a node, such as `LazyRows`, that leaves those alone.
        """
        return False

    def children_leave_absent_rows(self, param: Param, lazy: bool) -> bool:
        reached = (child for child in self.children if param in child.params)
        return all(child.leaves_absent_rows(param, lazy) for child in reached)


class InTurn(Stage):
    """Passes the flow through one child stage after another."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], stages: list[Stage]) -> None:
        super().__init__(runtime, params)
        self.children = stages

    def __call__(self, flow: Flow) -> Flow:
        for stage in self.children:
            flow = stage(flow)
        return flow

    def to_evaluation(self) -> Tensors:
        return added((stage.to_evaluation() for stage in self.children), len(self.params))

    def leaves_absent_rows(self, param: Param, lazy: bool) -> bool:
        return self.children_leave_absent_rows(param, lazy)


class NodeStage(Stage):
    """The stage of one node that is not pointwise."""

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params)
        self.site = site
        self.sites = [site]
        self._follows_lr = any(_precedes(path, site.path) for path in runtime.lr_paths)

    def bind_child(self, place: str, marker: Child, chain: Chain, params: Sequence[Param]) -> Stage:
        """Binds the child chain at `place`, such as `inner`, and makes it a child of this stage."""
        in_solver = self.site.in_solver or marker.role is Role.SOLVER
        at = f"{self.site.path}.{place}."
        self.children.append(self.runtime.bind(self.runtime, chain, params, at, in_solver))
        return self.children[-1]

    def check_shape(self, node: PerTensor | Projection | Proximal, param: Param) -> None:
        if not node.takes_shape(param.whole_shape):
            raise ConfigError(
                f"{label(node)} does not take {param.name}, of shape {param.whole_shape}. Put the "
                "node in a Split that sends only the parameters that it takes, such as "
                "`match: {min_ndim: 2}`."
            )

    def bind_operands(self) -> dict[str, Any]:
        """For each child field of the node, its stage or stages. Numbers stay as they are."""
        return map_children(self.site.node, partial(self.bind_child, params=self.params))

    def as_vector(self) -> Param:
        """The parameters as one vector. If they are not the ones they were, the node restarts."""
        store = self.runtime.store
        store.track_vector(self.site.path, label(self.site.node), self.params)
        return store.joined(self.params)

    def common_inputs(self, node: Node, param: Param, step: int) -> dict[str, Callable[[], Any]]:
        """The inputs that a node of any kind may ask for, each as a function that computes it."""

        def generator() -> torch.Generator:
            # Seeded afresh at each step, so there is no generator state to save or to share.
            words = (self.runtime.seed, self.site.path, param.index, param.prefix, step)
            digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
            return torch.Generator(param.device).manual_seed(int.from_bytes(digest, "little"))

        found: dict[str, Callable[[], Any]] = {}
        if node.has(Trait.RANDOM):
            found["generator"] = generator
        if node.has(Trait.USES_LR):
            found["lr"] = lambda: self.runtime.hyperparameters.lr(self.site, param.groups)
        # For a node that must know the length of the step, and leaves `lr` to another.
        found["pending_lr"] = lambda: (
            1.0 if self._follows_lr else self.runtime.hyperparameters.lr(self.site, param.groups)
        )
        return found

    def checked(self, result: object, update: Tensor) -> Tensor:
        """A node's result in the update's dtype, if it has the update's shape."""
        if not isinstance(result, Tensor) or result.shape != update.shape:
            got = tuple(result.shape) if isinstance(result, Tensor) else result
            raise TypeError(
                f"{label(self.site.node)} must return a tensor of its input's shape, "
                f"{tuple(update.shape)}, not {got}."
            )
        return result.to(update.dtype)


def runs_as(node: Node, kind: type[Node]) -> bool:
    """Whether a node needs the stage of this kind."""
    return issubclass(node.runs_as() if isinstance(node, Pointwise) else type(node), kind)


def _precedes(earlier: str, later: str) -> bool:
    """Whether the node at one path is, or is inside, an earlier entry of a chain than another."""
    ours, theirs = earlier.split("."), later.split(".")
    for at, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            # An index that another follows counts branches, as the first in `modules.1.0` does.
            in_chain = one.isdigit() and not "".join(ours[at + 1 : at + 2]).isdigit()
            return in_chain and int(one) < int(other)
    return False


def asked(node: Node, param: Param, method: Callable[..., T], *args: Any) -> T:
    """Calls a node's method. If it fails, as on a shape that it did not expect, names both."""
    try:
        return method(*args)
    except (ValueError, LookupError, RuntimeError, AssertionError) as error:
        if not isinstance(error, ConfigError) and not hasattr(error, "names_its_node"):
            where = f"{label(node)}.{method.__name__} failed on {param.name}"
            error.args = (f"{where}, of shape {param.whole_shape}: {error}",)
            vars(error)["names_its_node"] = True
        raise
