"""Stages that run another stage on a view of their parameters: a subset, or another layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from optzero.core.flow import Flow
from optzero.core.space import Tensors
from optzero.engine.stages.stage import Runtime, Stage
from optzero.engine.stages.subspace import Map, Subspace
from optzero.engine.state.params import Param


class ViewStage(Stage):
    """Maps each input with `_down`, runs its one child, and maps the result back with `_up`."""

    @property
    def stage(self) -> Stage:
        return self.children[0]

    def __call__(self, flow: Flow) -> Flow:
        active = self._per_member(flow.active)
        if not any(active):
            return flow.stopped()
        objective = Subspace(flow.objective, Map(self.stage.space, active, self._down, self._up))
        updates = None if flow.rewritten is None else self._down(flow.rewritten)
        return flow.with_updates(self._up(self.stage(Flow(objective, updates)).updates))

    def to_evaluation(self) -> Tensors:
        return self._up(self.stage.to_evaluation())

    def _per_member(self, items: Sequence[Any]) -> Sequence[Any]:
        """From one item for each parameter of this stage to one for each of its child's."""
        return items

    def _down(self, tensors: Tensors) -> Tensors:
        return self._per_member(tensors)

    def _up(self, tensors: Tensors) -> Tensors:
        raise NotImplementedError


class Subset(ViewStage):
    """Runs a stage on some of the parameters. The others have no update in its result."""

    def __init__(self, params: Sequence[Param], stage: Stage, members: list[int]) -> None:
        super().__init__(stage.runtime, params)
        self.children = [stage]
        self._members = members

    def leaves_absent_rows(self, param: Param, lazy: bool) -> bool:
        return self.children_leave_absent_rows(param, lazy)

    def _per_member(self, items: Sequence[Any]) -> Sequence[Any]:
        return [items[index] for index in self._members]

    def _up(self, tensors: Tensors) -> Tensors:
        by_index = dict(zip(self._members, tensors, strict=True))
        return [by_index.get(index) for index in range(len(self.params))]


def whole(param: Param) -> Param:
    """The record of a sharded parameter on a rank that has been sent all of it."""
    return replace(param, shape=param.whole_shape, sharding=None)


def is_rearranged(param: Param) -> bool:
    """Whether a weight is stored otherwise than as one matrix of outputs by inputs."""
    info = param.info
    return (info.stacked or info.transposed) and len(param.shape) == 2 + info.stacked


class AsMatrices(ViewStage):
    """Runs a stage on weights as matrices of outputs by inputs, however they are stored.

    Each matrix of a stack is a parameter of its own there, whose keys start with its index. If
    the stacks are shards, `firsts` has the index at which each begins.
    """

    def __init__(
        self,
        runtime: Runtime,
        params: Sequence[Param],
        bind: Callable[[Sequence[Param]], Stage],
        firsts: Sequence[int] = (),
    ) -> None:
        super().__init__(runtime, params)
        self._matrices = list(map(self._matrices_of, params, firsts or [0] * len(params)))
        self.children = [bind([matrix for own in self._matrices for matrix in own])]

    @staticmethod
    def _matrices_of(param: Param, first: int) -> list[Param]:
        if not is_rearranged(param):
            return [param]
        shape = param.shape[-2:][:: -1 if param.info.transposed else 1]
        prefixes = [f"{first + i}/" for i in range(param.shape[0])] if param.info.stacked else [""]
        return [param.derived(shape, prefix) for prefix in prefixes]

    def _per_member(self, items: Sequence[Any]) -> Sequence[Any]:
        return [item for item, own in zip(items, self._matrices, strict=True) for _ in own]

    def _down(self, tensors: Tensors) -> Tensors:
        matrices: list[Tensor | None] = []
        for param, tensor, own in zip(self.params, tensors, self._matrices, strict=True):
            if tensor is None or not is_rearranged(param):
                matrices += [tensor] * len(own)
            else:
                upright = tensor.mT if param.info.transposed else tensor
                matrices += upright.unbind() if param.info.stacked else [upright]
        return matrices

    def _up(self, tensors: Tensors) -> Tensors:
        remaining = iter(tensors)
        results: list[Tensor | None] = []
        for param, own in zip(self.params, self._matrices, strict=True):
            parts = [part for part in islice(remaining, len(own)) if part is not None]
            if not parts or not is_rearranged(param):
                results.append(parts[0] if parts else None)
            else:
                upright = torch.stack(parts) if param.info.stacked else parts[0]
                results.append(upright.mT if param.info.transposed else upright)
        return results
