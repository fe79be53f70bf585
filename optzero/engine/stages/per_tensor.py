"""The stage for a node that sees one tensor at a time, with its shape."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.fields import Distribution
from optzero.core.flow import Flow
from optzero.core.kinds import PerTensor, Pointwise, Proximal
from optzero.core.node import Node, Trait
from optzero.core.space import Tensors
from optzero.core.state import PerTensorState, ProximalState, Reduction, State, reduce_whole
from optzero.engine.lists import chunked, each_operand, grouped
from optzero.engine.stages.stage import NodeStage, Runtime, asked
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.numbers import Numbers, coefficient_state, coefficients_of
from optzero.engine.state.params import Param
from optzero.linalg import as_matrices

# Stacking saves calls but copies its inputs, which on a CPU pays only for small tensors.
_STACK_ELEMENTS = {"cpu": 2**20}
_ACCELERATOR_STACK_ELEMENTS = 2**26


@dataclass(frozen=True)
class _Stack:
    """Parameters that the node is given in one call, with their slots stacked to match."""

    members: list[int]
    slots: dict[str, Tensor]
    numbers: Numbers


class PerTensorStage(NodeStage):
    """Calls a node on each parameter, or on stacks of equal shape if it takes those.

    A pointwise node that runs here is given stacks of matrices, and its measures are of each row.
    The input of a `Proximal` node is the new parameters.
    """

    def __init__(self, runtime: Runtime, params: Sequence[Param], site: Site) -> None:
        super().__init__(runtime, params, site)
        node = site.node
        self._by_rows = isinstance(node, Pointwise)
        self._stacking = self._by_rows or (isinstance(node, PerTensor) and node.stacks)
        if isinstance(node, PerTensor | Proximal):
            for param in params:
                self.check_shape(node, param)
        self._operands = self.bind_operands()
        self._slots = [runtime.reserve(site, param, not is_pure(node, param)) for param in params]
        self._active: Sequence[bool] = ()
        self._stacks: list[_Stack] = []

    def __call__(self, flow: Flow) -> Flow:
        outputs = list(flow.updates)
        active = [update is not None for update in outputs]
        if active != self._active or any(stack.numbers.changed() for stack in self._stacks):
            self._lay_out(active)
        operands = {
            name: each_operand(operand, lambda stage: self.space.filled(stage(flow).updates))
            for name, operand in self._operands.items()
        }
        self.runtime.replicas.next_rank = 0
        for stack in self._stacks:
            result = self._run(stack, flow, operands)
            for index, part in zip(
                stack.members, result if self._stacking else [result], strict=True
            ):
                outputs[index] = part
        return flow.with_updates(outputs)

    def _run(self, stack: _Stack, flow: Flow, operands: dict[str, Any]) -> Tensor:
        first, objective = self.params[stack.members[0]], flow.objective
        node: Any = self.runtime.hyperparameters.node(self.site, first.groups)
        take = partial(self._take, stack)
        update = take(flow.updates)
        values, store_slots = self.runtime.store.widened(stack.slots, first)
        numbers = stack.numbers.next()
        if isinstance(node, Proximal):
            settings, uses_lr = self.runtime.hyperparameters, node.has(Trait.USES_LR)
            lr = settings.lr(self.site, first.groups) if uses_lr else None
            values |= coefficients_of(node, coefficient_state(node, numbers, first), lr)
            values["dtype"] = first.owner.dtype
        values = numbers | values
        lazy: dict[str, Callable[[], Any]] = {
            **self.common_inputs(node, first, values.get("step", 0)),
            "grad": lambda: take(objective.grads),
            "param": lambda: take(objective.params),
        }
        for name, operand in operands.items():
            empty = getattr(node, name) == ()
            lazy[name] = (lambda: update) if empty else partial(each_operand, operand, take)
        if node.has(Trait.LOSS):
            lazy["loss"] = lambda: objective.loss.to(update)
        if self._stacking:
            values["share"] = self.runtime.replicas.divide
            values["sample"] = partial(self._sample, stack, node, values["step"])
        slots = self._slots[stack.members[0]].keys() - {"step"}
        kind = ProximalState if isinstance(node, Proximal) else PerTensorState
        state = kind(values, slots, lazy, _each_row if self._by_rows else reduce_whole)
        result = self.checked(asked(node, first, node.apply, update, state), update)
        store_slots()
        stack.numbers.commit(values)
        return result.reshape(-1, *first.whole_shape) if self._by_rows else result

    def to_evaluation(self) -> Tensors:
        if not (isinstance(self.site.node, Proximal) and self.site.node.has(Trait.MODES)):
            return super().to_evaluation()
        offsets, store = [], self.runtime.store
        for index, param in enumerate(self.params):
            node: Any = self.runtime.hyperparameters.node(self.site, param.groups)
            own = [name for name, slot in self._slots[index].items() if not slot.host]
            slots = store.widened({n: store.get(param, self.site.key(n)) for n in own}, param)[0]
            offsets.append(node.to_evaluation(ProximalState(slots | self._numbers_of(index))))
        return offsets

    def _numbers_of(self, index: int) -> dict[str, Any]:
        store, param = self.runtime.store, self.params[index]
        names = (name for name, slot in self._slots[index].items() if slot.host)
        return {name: store.number(param, self.site.key(name)) for name in names}

    def _sample(
        self, stack: _Stack, node: Any, step: int, distribution: Distribution, like: Tensor
    ) -> Tensor:
        """Each parameter draws its own noise, so that none depends on how they are stacked."""
        states = (
            State({}, (), self.common_inputs(node, self.params[i], step)) for i in stack.members
        )
        pairs = zip(states, like, strict=True)
        return torch.stack([state.sample(distribution, part) for state, part in pairs])

    def _take(self, stack: _Stack, tensors: Tensors) -> Tensor:
        """A stack's tensors of one input, in the dtype of the computation."""
        parts = []
        for index in stack.members:
            param, part = self.params[index], tensors[index]
            if part is None:
                part = torch.zeros(param.shape, dtype=param.dtype, device=param.device)
            parts.append(part.to(param.dtype).contiguous())
        if not self._stacking:
            return parts[0]
        stacked = parts[0][None] if len(parts) == 1 else torch.stack(parts)
        return as_matrices(stacked) if self._by_rows else stacked

    def _lay_out(self, active: Sequence[bool]) -> None:
        """Divides the parameters that have gradients into stacks."""

        def likeness(index: int) -> Hashable:
            param = self.params[index]
            counts = tuple(self._numbers_of(index).values())
            return param.groups, param.shape, param.dtype, param.device, counts

        self._stacks = []
        for index, was_active in enumerate(self._active):
            if was_active and not active[index]:
                self._stack([index])  # So that it keeps no old stack alive.
        sizes = [param.whole_size for param in self.params]
        members = [index for index, is_active in enumerate(active) if is_active and sizes[index]]
        for alike in grouped(members, likeness):
            device = self.params[alike[0]].device.type
            limit = _STACK_ELEMENTS.get(device, _ACCELERATOR_STACK_ELEMENTS)
            if self.runtime.replicas.divides:
                limit = _ACCELERATOR_STACK_ELEMENTS  # Ranks divide a stack among themselves.
            chunks = chunked(alike, sizes.__getitem__, limit if self._stacking else 0)
            self._stacks += map(self._stack, chunks)
        self._active = active

    def _stack(self, members: list[int]) -> _Stack:
        store, params = self.runtime.store, [self.params[index] for index in members]
        declared, front = self._slots[members[0]], (len(members),) if self._stacking else ()
        slots = {}
        for name, slot in declared.items():
            if not slot.host:
                key = self.site.key(name)
                slots[name] = store.pack(params, key).view(front + store.get(params[0], key).shape)
        return _Stack(members, slots, self.runtime.numbers(self.site, params, declared))


def is_pure(node: Node, param: Param) -> bool:
    """Whether it is a `Proximal` node that keeps nothing, and so may be run on any point."""
    return isinstance(node, Proximal) and not (
        node.has(Trait.RANDOM) or node.declare(param.whole_shape)
    )


def _each_row(kind: Reduction, stacks: Sequence[Tensor], tensorwise: bool) -> list[Tensor]:
    return [getattr(stack, "amax" if kind == "max" else kind)(2, keepdim=True) for stack in stacks]
