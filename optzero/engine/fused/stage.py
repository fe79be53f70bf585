"""The stage that runs consecutive pointwise nodes, and their pointwise operands, as one."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.flow import Flow
from optzero.core.kinds import Pointwise, Proximal, shares_a_slot
from optzero.core.node import (
    Chain,
    Child,
    Node,
    Role,
    Trait,
    child_fields,
    label,
    map_children,
    walk,
)
from optzero.core.slots import Slot
from optzero.core.space import Tensors, masked
from optzero.core.state import PointwiseState, ProximalState
from optzero.engine.fused import inductor
from optzero.engine.fused.batch import coefficients_of, stored_as
from optzero.engine.fused.blocks import Block
from optzero.engine.fused.jobs import Job
from optzero.engine.fused.launches import Launcher, ManyAtOnce
from optzero.engine.fused.layout import Layout, tensor_slots
from optzero.engine.fused.passes import SHIFT, FusedNode, Measure, Needs, Pause, Tile, try_out
from optzero.engine.fused.reductions import combine, fill_in_scalars, nothing
from optzero.engine.fused.scalars import TensorsAsNumbers
from optzero.engine.stages.sample import Sampler, samples
from optzero.engine.stages.stage import Runtime, Stage, added, grouped, runs_as
from optzero.engine.state import codes
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param, joined
from optzero.engine.state.rounding import ROUNDING
from optzero.engine.state.store import Reserved, buffers


def fusable(chain: Sequence[Node]) -> bool:
    """Whether every node in a chain, at any depth, is pointwise."""
    return all(runs_as(node, Pointwise) and not samples(node) for _, node in walk(chain))


class FusedStage(Stage):
    """Runs some pointwise nodes in one pass over memory, and one more for each measure.

    A `final` one subtracts its result from the parameters instead of passing it on. Only its first
    node may have operands that cannot be fused. Those run as child stages: beforehand, or if
    the node calls them, between two passes.

    Elementwise `Proximal` nodes may end a final stage, and then act between the subtraction and the
    store. In any other they stand alone, and its input is the new parameters.
    """

    def __init__(
        self, runtime: Runtime, params: Sequence[Param], sites: Sequence[Site], final: bool
    ) -> None:
        super().__init__(runtime, params)
        self.final = final
        self.sites: list[Site] = []
        self._outside: dict[str, Stage] = {}
        self._called: set[str] = set()
        self._lands = False
        sampled = sites and samples(sites[0].node)
        self._sampler = Sampler(runtime, params, sites[0]) if sampled else None
        self.fused = [self._fuse(site) for site in sites]
        self._all = joined(params, runtime.store.anchor)
        for site in filter(lambda site: shares_a_slot(site.node), self.sites):
            self._couple(site)
        self._slots = [[self._claim(site, param) for site in self.sites] for param in params]
        self.reads, self._pauses = self._needs()
        self.measures = [pause for pause in self._pauses if isinstance(pause, Measure)]
        self.has_scalars = any(
            slot.shape == () and not slot.host for own in self._slots[0] for slot in own.values()
        )
        self._tensorwise = any(measure.tensorwise for measure in self.measures)
        self._has_empty_shards = any(param.has_empty_shards for param in params)
        self._launcher = Launcher() if runtime.buckets else ManyAtOnce()
        self._layout: Layout | None = None
        self._spreading: dict[Hashable, bool] = {}

    def __call__(self, flow: Flow) -> Flow:
        active = [update is not None for update in flow.updates]
        if not any(active):
            return flow.stopped()
        layout = self._layout = self._layout or self._lay_out()
        sources = self._sources(flow)
        loss = flow.objective.loss if "loss" in self.reads else None
        settings, some = self.runtime.hyperparameters, None if all(active) else active
        begun = [job for batch in layout.batches for job in batch.begin(settings, some)]
        jobs = [job.on_rows(sources["update"]) for job in begun]
        for shared in layout.shared.values():
            shared.before.copy_(shared.stored)
        totals: list[list[Tensor]] = [[] for _ in jobs]
        for pause in self._pauses:
            self._run_to(pause, flow, jobs, totals, sources, loss)

        outputs: list[Tensor | None] = [None] * len(self.params)
        running: list[tuple[Job, dict[str, Tensor]]] = []
        for job, known in zip(jobs, totals, strict=True):
            block = job.block
            streams = self._streams(block, sources, loss, last=True)
            if block.size:
                job.run(streams, known if not self._tensorwise else _spread(block, known), None)
                running.append((job, streams))
            if not self.final:
                for index, output in zip(block.members, block.shaped(streams["out"]), strict=True):
                    outputs[index] = output if active[index] else None
            if block.copied and self.runtime.buckets:
                self._complete(running, flow)
        self._complete(running, flow)
        if self._has_empty_shards:
            fill_in_scalars([job.block for job in jobs])
        for batch in layout.batches:
            batch.end()
        return flow.with_updates(outputs)

    def _run_to(
        self,
        pause: Pause,
        flow: Flow,
        jobs: Sequence[Job],
        totals: Sequence[list[Tensor]],
        sources: dict[str, Tensors],
        loss: Tensor | None,
    ) -> None:
        """Runs a pass that ends early, and adds what it waits for to `totals` or `sources`."""
        results, blocks = [], [job.block for job in jobs]
        for job, block, known in zip(jobs, blocks, totals, strict=True):
            streams = self._streams(block, sources, loss, last=False)
            found = job.run(streams, _spread(block, known), pause) if block.size else []
            if isinstance(pause, str):  # A copy, since it may be a bucket's buffer.
                found = block.shaped(torch.cat(found or [streams["update"].to(block.dtype)]))
            results.append(
                found if block.size or isinstance(pause, str) else [nothing(pause, block)]
            )
            if block.copied and self.runtime.buckets:
                self._launcher.flush()
        self._launcher.flush()
        if isinstance(pause, Measure):
            for known, total in zip(totals, combine(pause, blocks, results), strict=True):
                known.append(total)
            return
        given: list[Tensor | None] = [None] * len(self.params)
        for block, parts in zip(blocks, results, strict=True):
            for index, part in zip(block.members, parts, strict=True):
                given[index] = part
        inner = flow.with_updates(masked(given, flow.active))
        sources[pause] = self.space.filled(self._outside[pause](inner).updates)

    def _complete(self, running: list[tuple[Job, dict[str, Tensor]]], flow: Flow) -> None:
        """Waits for the last pass of some jobs, stores their results, and empties the list."""
        self._launcher.flush()
        for job, streams in running:
            job.finish()
            if self.final:
                job.block.scatter(streams["param"], flow.objective.params)
        running.clear()

    def to_evaluation(self) -> Tensors:
        parts = [stage.to_evaluation() for stage in self._outside.values()]
        for index, site in enumerate(self.sites):
            if site.node.has(Trait.MODES):
                parts.append([self._to_evaluation(index, i) for i in range(len(self.params))])
        return added(parts, len(self.params))

    def _to_evaluation(self, entry: int, member: int) -> Tensor:
        site, param, store = self.sites[entry], self.params[member], self.runtime.store
        values: dict[str, Any] = {}
        for name, slot in buffers(self._slots[member][entry]):
            key = site.key(name)
            holder = self._all if slot.shared else param
            reserved = Reserved(holder, holder.prefix + key, slot)
            values[name] = store.number(param, key) if slot.host else store.opened(reserved)[0]
        node: Any = self.runtime.hyperparameters.node(site, param.groups)
        offset: Tensor = node.to_evaluation(_state_type(node)(values))
        return offset

    def _fuse(self, site: Site) -> FusedNode:
        runtime, index = self.runtime, len(self.sites)
        self.sites.append(site)

        def operand(place: str, marker: Child, chain: Chain) -> str | list[FusedNode]:
            at = f"{site.path}.{place}."
            if marker.role is Role.SOLVER:  # The sampler runs it.
                return []
            measured = not index and self._sampler is not None and not self._sampler.predicts
            if not chain or (fusable(chain) and runtime.monitor is None and not measured):
                sites = [Site(node, f"{at}{i}", site.in_solver) for i, node in enumerate(chain)]
                return [self._fuse(child) for child in sites]
            name = f"operand {len(self._outside)}"
            self._outside[name] = runtime.bind(runtime, chain, self.params, at, site.in_solver)
            self.children.append(self._outside[name])
            self._called |= {name} if marker.called else set()
            return name

        lands = self.final and isinstance(site.node, Proximal) and not self._lands
        self._lands |= lands
        operands = map_children(site.node, operand)
        called = frozenset(n for n, kind in child_fields(type(site.node)).items() if kind.called)
        return FusedNode(index, site, operands, _state_type(site.node), lands, called)

    def _couple(self, site: Site) -> None:
        """Has the groups agree on a node with a shared slot, as on one that sees them as a vector.

        Checkpoints of format 1 hold all the state of such a node in that form.
        """
        settings = self.runtime.hyperparameters
        node = settings.node(site, self._all.groups)
        if node.has(Trait.USES_LR):
            settings.lr(site, self._all.groups)
        own = {name: slot for name, slot in node.declare(()).items() if not slot.shared}
        for name in (*own, "step"):
            self.runtime.store.divide_vector(self.params, site.key(name))

    def _keep(self, param: Param, key: str, slot: Slot) -> None:
        store = self.runtime.store
        if codes.takes(param, slot):
            store.reserve_codes(param, key, slot)
        elif not slot.shared:
            store.reserve(param, key, slot)
        elif param is self.params[0]:
            store.reserve(self._all, key, slot)

    def _claim(self, site: Site, param: Param) -> dict[str, Slot]:
        node: Any = type(site.node)
        counted = node.coefficients not in (Pointwise.coefficients, Proximal.coefficients)
        if isinstance(site.node, Proximal) and not site.node.declare(param.whole_shape):
            counted = False
        slots = self.reserve(site, param, counted)
        if any(slot.shape for slot in slots.values()):
            raise TypeError(
                f"{label(site.node)} is pointwise, so its slots cannot have a shape. For one "
                "number for each tensor, use `scalar`."
            )
        return slots

    def _needs(self) -> Needs:
        """What the nodes read and measure, under the settings of every group."""
        tried: dict[Hashable, Needs] = {}
        for members in grouped(range(len(self.params)), lambda i: self.params[i].groups):
            groups = self.params[members[0]].groups
            nodes = [self.runtime.hyperparameters.node(site, groups) for site in self.sites]
            key = tuple(map(inductor.constants, nodes))
            if key not in tried:
                tried[key] = try_out(self.fused, self._sample(nodes, self._slots[members[0]]))
        pauses = {needs.pauses for needs in tried.values()}
        if len(pauses) > 1:
            names = ", ".join(label(site.node) for site in self.sites)
            raise ConfigError(
                f"The groups make [{names}] measure different things. Give them the same kind of "
                "norm, or route them apart with Split."
            )
        return Needs(frozenset().union(*(needs.reads for needs in tried.values())), pauses.pop())

    def _sample(self, nodes: Sequence[Node], declared: Sequence[dict[str, Slot]]) -> Tile:
        """A tile of dummy values, on which to try the nodes out."""
        sample = torch.ones(2, dtype=self.params[0].dtype, device="cpu")
        coefficients, slots = [], []
        for node, own in zip(nodes, declared, strict=True):
            numbers = {name: slot.fill for name, slot in own.items() if slot.host}
            numbers |= {"step": 1} if numbers else {}
            lr = 1.0 if node.has(Trait.USES_LR) else None
            coefficients.append(coefficients_of(node, numbers, lr, stored_as(node, self.params[0])))
            slots.append(
                tensor_slots(
                    own,
                    lambda _, slot: (sample if slot.shape is None else sample[0]).to(slot.dtype),
                )
            )
        streams = dict.fromkeys(["update", *self._outside.keys() - self._called], sample)
        return Tile(nodes, coefficients, slots, streams, [], sample.dtype, narrow=False)

    def _spreads(self, nodes: Sequence[Node]) -> bool:
        """Whether the nodes can take coefficients that have an entry for each element."""
        key = tuple(map(inductor.constants, nodes))
        if key not in self._spreading:
            tile = self._sample(nodes, self._slots[0])
            like = tile.streams["update"]

            def each(value: Any) -> Any:
                many = isinstance(value, Sequence)
                return tuple(map(each, value)) if many else torch.full_like(like, value)

            try:
                tile.coefficients = [
                    {n: each(v) for n, v in own.items()} for own in tile.coefficients
                ]
                with TensorsAsNumbers(None):
                    try_out(self.fused, tile)
                self._spreading[key] = True
            except (RuntimeError, TypeError, ValueError):  # A node has used one as a Python number.
                self._spreading[key] = False
        return self._spreading[key]

    def _lay_out(self) -> Layout:
        launcher = self._launcher if self.runtime.compiled else None
        me = weakref.proxy(self)
        return Layout(me, self.fused, self._slots, self.final, launcher, lambda n: me._spreads(n))

    def _sources(self, flow: Flow) -> dict[str, Tensors]:
        """The inputs of the passes by name, each with one tensor for each parameter."""
        sources = {"update": flow.updates}
        for name, stage in self._outside.items():
            if name not in self._called:
                sources[name] = self.space.filled(stage(flow).updates)
        if self._sampler is not None:
            self._sampler.update(flow, sources.get("operand 0"))
        if "grad" in self.reads and flow.rewritten is not None:
            sources["grad"] = self.space.filled(flow.objective.grads)
        if self.final or "param" in self.reads:
            sources["param"] = flow.objective.params
        return sources

    def _streams(
        self, block: Block, sources: dict[str, Tensors], loss: Tensor | None, last: bool
    ) -> dict[str, Tensor]:
        """One block's part of each input, flat; and for the last pass, where it writes."""
        streams = {
            name: block.gather(name, tensors)
            for name, tensors in sources.items()
            if last or self._lands or name != "param" or name in self.reads
        }
        if loss is not None:
            streams["loss"] = loss.to(block.device, block.dtype)
        if last and not self.final:
            streams["out"] = torch.empty(block.size, dtype=block.dtype, device=block.device)
        if (last or self._lands) and block.kept.rounding is not None:
            streams[ROUNDING] = block.kept.rounding
        if last and block.kept.starts and (dither := self.runtime.store.dither):
            streams[SHIFT] = dither.shift(block.device)
        return streams


def _spread(block: Block, totals: list[Tensor]) -> list[Tensor]:
    """Expands a bucket's totals for each parameter to one for each element."""
    return [block.spread(total) if total.ndim == 2 else total for total in totals]


def _state_type(node: Node) -> type[PointwiseState | ProximalState]:
    return ProximalState if isinstance(node, Proximal) else PointwiseState
