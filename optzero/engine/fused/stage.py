"""One step of fused pointwise nodes, from top to bottom."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.node import Trait
from optzero.core.space import Tensors, masked
from optzero.core.state import Measure
from optzero.engine.fused.launches import Group, Launch
from optzero.engine.fused.nodes import FusedNodes
from optzero.engine.fused.passes import Pause
from optzero.engine.fused.plan import Plan, lay_out, make_plan
from optzero.engine.fused.reductions import combine, fill_in_scalars
from optzero.engine.fused.rehearsal import rehearse
from optzero.engine.lists import added
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param
from optzero.engine.torch_compat import copy_all


class FusedStage(Stage):
    """Runs some pointwise nodes in one pass over memory, and one more for each measure.

    A `final` one subtracts its result from the parameters instead of passing it on.
    """

    def __init__(
        self, runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], final: bool
    ) -> None:
        super().__init__(runtime, params)
        self._nodes = nodes = FusedNodes(runtime, params, sites, final)
        self.sites, self.reads = nodes.sites, nodes.reads
        self.measures = [pause for pause in nodes.pauses if isinstance(pause, Measure)]
        self.children = [*nodes.operands.values(), *nodes.called.values()]
        self._has_empty_shards = any(param.has_empty_shards for param in params)
        self._groups: list[Group] = []
        self._plan: Plan | None = None
        self._version = -1  # That of the settings which the groups have.

    def __call__(self, flow: Flow) -> Flow:
        nodes, settings = self._nodes, self.runtime.hyperparameters
        updates = flow.updates
        active = [update is not None for update in updates]
        if True not in active:
            return flow.stopped()
        plan = self._plan
        if plan is None or settings.version != self._version or not plan.holds(active):
            plan = self._replan(flow, active)

        inputs = {"update": updates}
        for name, operand in nodes.operands.items():
            inputs[name] = self.space.filled(operand(flow).updates)
        if nodes.sampler is not None:
            nodes.sampler.update(flow, inputs.get("operand 0"))
        if "grad" in self.reads and flow.rewritten is not None:
            inputs["grad"] = self.space.filled(flow.objective.grads)
        if "param" in self.reads and not nodes.final:
            inputs["param"] = flow.objective.params
        loss = flow.objective.loss if "loss" in self.reads else None

        for coefficients in plan.coefficients:
            coefficients.advance(settings)
        launches = plan.launches
        if self.runtime.sparse:
            launches = [own for launch in launches for own in launch.on_rows(updates)]

        # A pass for each measure, and for each operand that a node calls.
        totals: list[list[Tensor]] = [[]] * len(launches)
        for pause in nodes.pauses:
            results = self._run_pass(launches, inputs, loss, totals, pause)
            if isinstance(pause, Measure):
                found = combine(pause, [launch.block for launch in launches], results, plan.entries)
                totals = [[*own, total] for own, total in zip(totals, found, strict=True)]
            else:
                given = flow.with_updates(self._by_parameter(launches, results, active))
                inputs[pause] = self.space.filled(nodes.called[pause](given).updates)

        if watch := self.runtime.watch:
            run_pass = partial(self._run_pass, launches, inputs, loss)
            rehearse(watch, nodes, active, [own.block for own in launches], totals, run_pass)

        # The last pass, which changes the state.
        idle = plan.idle_state and list(map(Tensor.clone, plan.idle_state))
        results = self._run_pass(launches, inputs, loss, totals, None)
        if idle:
            copy_all(plan.idle_state, idle)
        if nodes.shared or self._has_empty_shards:
            self._settle_scalars(launches)
        for coefficients in plan.coefficients:
            coefficients.commit()
        if nodes.final:
            return flow
        return flow.with_updates(self._by_parameter(launches, results, active))

    def _replan(self, flow: Flow, active: Sequence[bool]) -> Plan:
        """Takes in new settings. The plan stays if only floats have changed, as in a schedule."""
        nodes, settings = self._nodes, self.runtime.hyperparameters
        if not self._groups:
            self._groups = lay_out(nodes, flow.objective.params if nodes.final else [])
        if settings.version != self._version:
            if True in [group.configure(settings) for group in self._groups]:
                self._plan = None
            self._version = settings.version
        if self._plan is None or not self._plan.holds(active):
            self._plan = make_plan(nodes, self._groups, active)
        return self._plan

    def _run_pass(
        self,
        launches: Sequence[Launch],
        inputs: dict[str, Tensors],
        loss: Tensor | None,
        totals: Sequence[Sequence[Tensor]],
        pause: Pause | None,
    ) -> list[list[Tensor]]:
        """Runs every launch up to a pause, or to the end, and gives each one's results.

        Those that need no copies run back to back: each empties a CPU's caches, which slows any
        Python after it.
        """
        nodes = self._nodes
        weights = nodes.final and (pause is None or nodes.lands or "param" in self.reads)
        results: list[list[Tensor]] = []
        for count, launch in enumerate(launches, 1):
            launch.load(inputs, loss, pause is None, weights)
            if launch.block.copied or count == len(launches):
                for index in range(len(results), count):
                    results.append(launches[index].run(totals[index], pause))
        return results

    def _by_parameter(
        self, launches: Sequence[Launch], results: Sequence[list[Tensor]], active: Sequence[bool]
    ) -> Tensors:
        """From each launch's flat pieces to one tensor for each parameter."""
        tensors: list[Tensor | None] = [None] * len(active)
        for launch, pieces in zip(launches, results, strict=True):
            block = launch.block
            pieces = pieces or [torch.empty(0, dtype=block.dtype, device=block.device)]
            flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            for index, tensor in zip(block.members, block.shaped(flat), strict=True):
                tensors[index] = tensor
        return masked(tensors, active)

    def _settle_scalars(self, launches: Sequence[Launch]) -> None:
        """Stores the slots that all blocks share, and those of ranks on which no node has run."""
        nodes = self._nodes
        if last := next((own for own in reversed(launches) if own.block.size), None):
            for key, stored in nodes.shared.items():
                stored.copy_(last.scalars[key])
        if self._has_empty_shards:
            sampled = None if nodes.sampler is None else 0  # Every rank has found that factor.
            fill_in_scalars([launch.block for launch in launches], nodes.shared, sampled)

    def to_evaluation(self) -> Tensors:
        parts = [stage.to_evaluation() for stage in self.children]
        for index, site in enumerate(self.sites):
            if site.node.has(Trait.MODES):
                parts.append([self._nodes.to_evaluation(index, i) for i in range(len(self.params))])
        return added(parts, len(self.params))

    def leaves_absent_rows(self, param: Param, lazy: bool) -> bool:
        nodes, slots = self._nodes, self._nodes.slots[0]
        has_scalars = any(s.shape == () and not s.host for own in slots for s in own.values())
        scales = len(self.sites) == len(nodes.fused) and all(
            site.node.has(Trait.SCALES) or site.node.has(Trait.HOLDS_LR) for site in self.sites
        )
        return (lazy or scales) and not (self.measures or self.children or has_scalars)
