"""Keeps an optimizer's engine in step with whatever the host does to parameters and state."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optzero.core.engine.ambient import outside_autograd
from optzero.core.engine.engine import Engine
from optzero.core.engine.evaluator import Tally
from optzero.core.engine.groups import Groups
from optzero.core.engine.monitor import Monitor
from optzero.core.engine.params import Param
from optzero.core.engine.ranks import local
from optzero.core.engine.store import Saved
from optzero.core.errors import ConfigError, warn
from optzero.core.selector import ParamInfo
from optzero.factory.groups import KEY, overrides_of
from optzero.factory.params import read_groups, refuse_shared_memory
from optzero.factory.spec import Spec


class Bound(torch.optim.Optimizer):
    """The part of `Modular` that makes its engine, and knows when to make another."""

    spec: Spec
    _infos: dict[Tensor, ParamInfo]
    _live: dict[Tensor, None]  # The parameters that have state.
    _norms: Sequence[nn.Module]  # Whose running statistics a further evaluation must not change.
    _engine: Engine | None
    _monitor: Monitor | None
    _tally: Tally

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _look(self) -> list[Any]:
        return [(list(map(id, group["params"])), group.get(KEY)) for group in self.param_groups]

    def _woken(self) -> bool:
        dormant = self._dormant
        return bool(dormant) and any(p.requires_grad or p.grad is not None for p in dormant)

    def _ready(self) -> Engine:
        """The engine, with the state that the groups' present words call for."""
        engine = self._current()
        with suppress(ConfigError):  # A step reports it. The state can still be saved.
            engine.context.groups.read(self.param_groups)
        return self._rebind() if engine.context.groups.reshaped else engine

    def _current(self) -> Engine:
        """The engine, made anew if the host has moved, replaced or added anything."""
        engine = self._engine
        if (
            engine is None
            or self._seen != self._look()
            or engine.store.state is not self.state
            or engine.stale()
            or self._woken()
        ):
            return self._rebind()
        return engine

    def _rebind(self) -> Engine:
        params = self._params()
        live = [p for p in params if p in self._live or p.requires_grad or p.grad is not None]
        live = live or [param for param in params if param.is_floating_point()] or params
        state: Saved = defaultdict(dict, {p: dict(entries) for p, entries in self.state.items()})
        bind = partial(self._bind, self.spec, self.param_groups, state)
        with outside_autograd():
            former = self._engine
            if former is None and self._live:  # A copy must know for whom its state was made.
                former = bind(self._live, None)
            engine = bind(set(live), former)
        for owner, key, why in engine.store.gaps:
            if why != "is missing":
                warn(f"{key} of {owner.name} {why}, so it starts again.")
        return self._adopt(engine, live)

    def _bind(
        self,
        spec: Spec,
        groups: list[dict[str, Any]],
        state: Saved,
        live: Collection[Tensor],
        former: Engine | None,
    ) -> Engine:
        """A new engine on `state`. If that raises, this optimizer is as it was."""
        blueprint, norms = spec._blueprint, self._norms
        pairs = [(tensor, i) for i, group in enumerate(groups) for tensor in group["params"]]
        if any(tensor not in self._infos for tensor, _ in pairs):  # The host has swapped some.
            self._infos = read_groups([tensor for tensor, _ in pairs])[1] | self._infos
        params = [
            Param.real(self._checked(tensor, index), index, group, blueprint.state_dtype)
            for index, (tensor, group) in enumerate(pairs)
            if tensor in live
        ]
        refuse_shared_memory(params)
        settings = Groups(blueprint.chain, [overrides_of(group) for group in groups])
        settings.read(groups)
        return Engine(
            blueprint,
            params,
            state,
            settings,
            self._tally,
            lambda: [buffer for norm in norms for buffer in norm.buffers(recurse=False)],
            self._monitor,
            former.context.members if former else {},
        )

    def _checked(self, tensor: Tensor, index: int) -> ParamInfo:
        info = self._infos[tensor]
        if not tensor.is_floating_point() or local(tensor).layout is not torch.strided:
            kind = "complex" if tensor.is_complex() else "sparse or integer"
            raise TypeError(
                f"{info.names[0] if info.names else f'Parameter {index}'} is {kind} "
                f"({tensor.dtype}), and optzero takes only dense, real parameters. For a complex "
                "one, keep a real one and use torch.view_as_complex in the model."
            )
        return info

    def _adopt(self, engine: Engine, live: Collection[Tensor]) -> Engine:
        self.state = self.state if isinstance(self.state, defaultdict) else defaultdict(dict)
        self.state.clear()
        self.state.update(engine.store.state)
        engine.store.state = self.state
        engine.store.watch()
        self._engine, self._live, self._seen = engine, dict.fromkeys(live), self._look()
        self._dormant: list[Tensor] = [p for p in self._params() if p not in self._live]
        return engine
