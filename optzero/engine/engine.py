"""The top of the engine: evaluates the closure, and passes the result through the chain."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optzero.core.blueprint import Blueprint
from optzero.core.constraints import top_search
from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.kinds import Container, Pointwise, Reshaping, WholeVector, sees_all_parameters
from optzero.core.node import Chain, Trait, any_has, label, walk
from optzero.core.objective import Objective, Trials
from optzero.core.slots import Slot, zeros
from optzero.core.space import masked
from optzero.engine.chain import BoundChain, bind_proximal
from optzero.engine.closure.call import as_real
from optzero.engine.closure.evaluator import ClosureInfo, Evaluator
from optzero.engine.closure.gradients import Gradients
from optzero.engine.closure.objective import ClosureObjective
from optzero.engine.constraints.orthant import Orthant
from optzero.engine.constraints.region import Interval, Region
from optzero.engine.distributed import local
from optzero.engine.fused.blocks import sizes_for
from optzero.engine.run_info import RunInfo
from optzero.engine.stages.owned import Owned
from optzero.engine.stages.stage import Runtime, Stage, runs_as
from optzero.engine.state.dither import Dither
from optzero.engine.state.hyperparameters import Hyperparameters
from optzero.engine.state.params import Param
from optzero.engine.state.rounding import LOW_PRECISION, ROUNDING, Rounding, subtract
from optzero.engine.state.store import Saved, Store

COMPILE_FROM = 2**20
"""`compile: auto` compiles from this many elements on: below, it would seldom repay its time."""

PRESENT = "present"
"""The key of a parameter that has no other state: torch.distributed.checkpoint needs some."""

_trainable = attrgetter("requires_grad")
_form = attrgetter("shape", "dtype")
_NO_PARAMETER = torch.empty(0)


class Engine:
    """Runs one chain on one set of parameters.

    It caches views of the parameters and of the state. When a host changes either, the optimizer
    makes a new engine, which adopts the state that is there. `former` is the engine that it
    replaces.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        params: Sequence[Param],
        state: Saved,
        hyperparameters: Hyperparameters,
        run_info: RunInfo,
        statistics: Callable[[], list[Tensor]],
        former: "Engine | None" = None,
    ) -> None:
        self.chain = blueprint.chain
        self.params = params
        if any(param.sharding for param in params):
            _refuse_whole_vectors(blueprint.chain)
        self._leaves = [param.owner for param in params]
        self._on_cuda = any(param.device.type == "cuda" for param in params)
        self._run_info = run_info
        self._trials = Trials()
        self._ahead: ClosureObjective | None = None
        size = sum(leaf.numel() for leaf in self._leaves)
        compiled = size >= COMPILE_FROM if blueprint.compile == "auto" else blueprint.compile
        compensated = blueprint.rounding == "compensated"
        exact = compensated and blueprint.state_dtype not in (torch.int8, *LOW_PRECISION)
        dither = None if exact else Dither(blueprint.seed)
        store = Store(state, self._holder(), former.store if former else None, dither)
        self.store: Store = store
        self.runtime = Runtime(
            store,
            hyperparameters,
            run_info,
            run_info.replicas.of(self._leaves),
            BoundChain,
            blueprint.seed,
            compiled,
            sparse=any_has(blueprint.chain, Trait.ROWS),
        )
        for param in params:
            if compensated and param.owner.dtype in LOW_PRECISION:
                store.reserve(param, ROUNDING, zeros)
        self._chain = BoundChain(self.runtime, blueprint.chain, params, final=True)
        self.stages = self._chain.by_path()
        self._owned = list(self._chain.descendants(Owned))
        if any(leaf.is_complex() for leaf in self._leaves):
            _refuse_complex(blueprint.chain, params, self.stages)
        stateful = {owner for owner, _ in store.reserved}
        for param in params:
            if id(param.owner) not in stateful:
                store.reserve(param, PRESENT, Slot(1, (), torch.bool, host=True))

        def first(trait: Trait) -> str | None:
            nodes = (node for _, node in walk(blueprint.chain, solvers=False))
            return next((label(node) for node in nodes if node.has(trait)), None)

        lazy = first(Trait.ROWS) and not first(Trait.LOSS)
        self._info = ClosureInfo(
            params,
            data=[as_real(local(leaf).data) for leaf in self._leaves],
            store=store,
            run_info=run_info,
            statistics=statistics,
            needs_loss=first(Trait.LOSS),
            probes=first(Trait.PROBES),
            estimates=first(Trait.ESTIMATES),
            keeps_graph=bool(first(Trait.HESSIAN)),
            replicas=self.runtime.replicas,
            constraints=None,
            needs_residuals=bool(first(Trait.RESIDUALS)),
            tables=_lazy_tables(self._chain) if lazy else set(),
            compiled=compiled,
        )
        search = top_search(blueprint.chain)
        self._by_orthants = search is not None and search.honours == "separable"
        self.confine(former.region.given if former else {})
        self._layout = self._look()

    def confine(self, bounds: Mapping[Tensor, Interval]) -> None:
        """Keeps parameters within these bounds, as well as the chain's, here and in successors."""
        self.region: Region = Region(
            self.runtime, self.chain, self.params, self.stages, bind_proximal, bounds
        )
        self._info.constraints = self.region or None
        self._ahead = None  # An evaluation made for the next step has the old bounds.

    def move_inside(self) -> None:
        """Moves the trainable parameters to the nearest point that the constraints allow."""
        if self.region and self.params:
            self.region.refresh()
            trainable = list(map(_trainable, self._leaves))
            here = self.resting().objective.with_grads(masked(self._info.data, trainable))
            values = here.space.unflatten(self.region.proximal(here, here.point, 0.0))
            for data, value, moves in zip(self._info.data, values, trainable, strict=True):
                data.copy_(value if moves else data)

    def stale(self) -> bool:
        """Whether a parameter or a state tensor has been moved, reshaped or replaced."""
        store = self.store
        return self._layout != self._look() or store.changed() or store.holder is not self._holder()

    def evaluate(
        self, closure: Callable[..., Any] | None, begun: Gradients | None = None
    ) -> Gradients:
        """The objective at the present parameters, after one call of the closure if there is one.

        If an earlier engine has already called it in this step, pass that result as `begun`.
        """
        if closure is not None:
            ahead, self._ahead = self._ahead, None
            return ahead or self._call(closure, begun)
        if self._info.needs_loss:
            raise RuntimeError(
                f"{self._info.needs_loss} needs a closure. Call step(closure), with a function "
                "that computes and returns the loss. GradScaler cannot pass one on, so with mixed "
                "precision use bfloat16."
            )
        return Gradients(self._info)

    def look_ahead(self, closure: Callable[..., Any]) -> ClosureObjective:
        """Evaluates the closure for the next step, which will then not do so again."""
        self._ahead = self._ahead or self._call(closure, None)
        return self._ahead

    def _call(self, closure: Callable[..., Any], begun: Gradients | None) -> ClosureObjective:
        info, repeatable = self._info, self._run_info.repeatable
        if info.constraints is not None and (info.probes or repeatable):
            self.region.refresh()
            if begun is None:  # The closure is never called outside the bounds.
                self.region.clamp_(info.data, list(map(_trainable, self._leaves)))
        known = self._trials.take(info.space.flatten(info.data)) if repeatable else None
        trials: Any = weakref.proxy(self._trials) if repeatable else None
        point = ClosureObjective(Evaluator(info, closure), trials)
        if isinstance(begun, ClosureObjective):
            point.take_over(begun)
        else:
            point.begin(known)
        return point

    def step(self, point: Gradients) -> None:
        """Runs the chain, which updates the state and moves the parameters."""
        runtime, store, info = self.runtime, self.store, self._info
        if self._on_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A step cannot be captured in a CUDA graph: every replay would repeat this step's "
                "lr and step count. Capture the forward and backward passes alone, and call "
                "optimizer.step() after each replay."
            )
        self._run_info.stops.clear()
        if store.dither:
            store.dither.seek(runtime.hyperparameters.coming_step)
        if paused := runtime.hyperparameters.paused:
            point.pause([param.groups[0] in paused for param in self.params])
        try:
            for stage in self._owned:
                stage.gather_state()
            if info.constraints is None:
                self._chain(Flow(point))
            else:
                self._step_within(point)
        finally:
            store.watch()
        if not self._run_info.repeatable:  # Under `minimize` the next step reuses a graph.
            self._tell_autograd(point.active)

    def _step_within(self, objective: Objective) -> None:
        """Runs a chain that has constraints or penalties."""
        region = self.region
        region.refresh()
        if self._by_orthants and not region.is_separable:
            raise ConfigError(
                "A group's settings make a constraint that is no bound, which a line search or a "
                "trust region cannot honour. Use FISTA, or a first-order chain."
            )
        if self._by_orthants and region.l1 is not None:
            objective = Orthant.at(objective, region.l1)
        self._chain(Flow(objective))
        if region.given:
            region.clamp_(self._info.data, objective.active)

    def set_mode(self, training: bool) -> None:
        """Moves the parameters to their values for training, or to those for evaluation."""
        for stage in self._owned:
            stage.gather_state()
        self.store.watch()
        offsets = self._chain.to_evaluation()
        for index, offset in enumerate(offsets):
            if offset is not None:
                update = -offset if training else offset
                # Without noise, so that the way back undoes it.
                error = self._info.rounding(index).error
                subtract(self._info.data[index], update, Rounding(error))
        self._tell_autograd([offset is not None for offset in offsets])

    def shard_state(self, state: Saved) -> None:
        """Shards the state that single ranks own, until the next step. All ranks must call this."""
        for stage in self._owned:
            stage.shard_state(state)
        self.store.watch()

    def resting(self) -> Flow:
        """A flow at the present parameters, outside any step."""
        return Flow(Gradients(self._info, read=False))

    def assign(self, params: Sequence[Param], values: Sequence[Tensor]) -> None:
        """Overwrites some parameters, and clears their rounding errors."""
        for param, value in zip(params, values, strict=True):
            local(param.owner).copy_(value)
            if (id(param.owner), ROUNDING) in self.store.reserved:
                self.store.get(param, ROUNDING).zero_()

    def _holder(self) -> Tensor:
        """The holder of shared state: a trainable parameter, as checkpointers drop the rest."""
        return next(filter(_trainable, self._leaves), (self._leaves or [_NO_PARAMETER])[0])

    def _look(self) -> list[Any]:
        """What `stale` compares: the address, strides, shape and dtype of each parameter."""
        # The engine holds on to the old memory, so new values cannot land at an old address.
        leaves = list(map(local, self._leaves)) if self._info.sharded else self._leaves
        return [*map(Tensor.data_ptr, leaves), *map(Tensor.stride, leaves), *map(_form, leaves)]

    def _tell_autograd(self, moved: Sequence[bool]) -> None:
        """Marks parameters as changed, so that a graph of their old values raises, as in torch."""
        increment_version(list(compress(self._leaves, moved)))


def _lazy_tables(chain: Stage) -> set[Param]:
    """The parameters whose sparse gradients can pass through a chain as they are."""
    large = (p for p in chain.params if len(p.shape) > 1 and p.size > sizes_for(p.device).small)
    plain = (p for p in large if not (p.sharding or p.eight_bit or p.owner.is_complex()))
    return {param for param in plain if chain.leaves_absent_rows(param, lazy=False)}


def _refuse_complex(chain: Chain, params: Sequence[Param], stages: Mapping[str, Stage]) -> None:
    """Refuses a node that would take a complex parameter's two parts for an axis, or move it."""
    for path, node in walk(chain, solvers=False):
        probes = any(map(node.has, (Trait.PROBES, Trait.HESSIAN, Trait.ESTIMATES)))
        if not probes and (runs_as(node, Pointwise) or runs_as(node, Container)):
            continue
        for param in params if probes else stages[path].params if path in stages else ():
            if param.owner.is_complex():
                raise TypeError(
                    f"{param.name} is complex, and {label(node)} takes only real parameters. Use "
                    "a pointwise chain, such as `adamw`; or keep a real parameter, and call "
                    "torch.view_as_complex in the model."
                )


def _refuse_whole_vectors(chain: Chain) -> None:
    nodes = [node for _, node in walk(chain, solvers=False) if sees_all_parameters(node)]
    by_sums = [n for n in nodes if isinstance(n, WholeVector | Reshaping) and n.has(Trait.SUMS)]
    if names := [label(node) for node in nodes if node not in by_sums]:
        raise ConfigError(
            f"{', '.join(names)} must see all parameters as one vector, so cannot run on sharded "
            "ones (FSDP). Use DistributedDataParallel, or pointwise and per-tensor nodes."
        )
