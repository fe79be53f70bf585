"""Keeps an optimizer's engine in step with whatever the host does to parameters and state."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optzero.config.resolve.resolver import Resolved
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError, LintWarning, StateWarning, warn
from optzero.core.node import Trait, any_has
from optzero.core.selector import ParamInfo
from optzero.engine.autocast import outside_autograd
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.monitor import Monitor
from optzero.engine.run_info import RunInfo
from optzero.engine.state.hyperparameters import Hyperparameters
from optzero.engine.state.params import SHARED, Param
from optzero.engine.state.store import MISSING, Saved
from optzero.hosts.wrappers import (
    FLAT_SHARDS,
    Partition,
    are_flat_shards,
    check_blueprint,
    check_engine,
)
from optzero.model.groups import KEY, doubts, rules_of, settings_of, show_rates
from optzero.model.params import (
    Passed,
    batch_norms,
    identified,
    models_of,
    read_params,
    refuse_shared_memory,
    warn_of_guesses,
)
from optzero.model.roles import Infos
from optzero.optimizer.edits import check_new_keys, restart_reshaped


class Config(Protocol):
    """What an optimizer's inner parts need of its `Spec`."""

    _resolved: Resolved

    @property
    def _blueprint(self) -> Blueprint: ...


class Bound(torch.optim.Optimizer):
    """The part of `Modular` that makes its engine, and knows when to make another."""

    spec: Config
    _passed: Passed  # The host's own groups, which a checkpoint may divide otherwise.
    _infos: Infos
    _live: dict[Tensor, None]  # The parameters that have state.
    _models: Sequence[ref[nn.Module]]
    _norms: Sequence[nn.Module]  # Whose running statistics a further evaluation must not change.
    _engine: Engine | None
    _monitor: Monitor | None
    _run_info: RunInfo
    _order: Sequence[Tensor] = ()  # The parameters of `param_groups` at the last binding.
    _steps: int = 0  # How many steps have been taken. This drives all schedules.
    _total_steps: int | None = None  # The length of the run, if the host has supplied it.
    _partition: Partition | None = None  # How a wrapper has divided the model among the ranks.
    _doubts: set[str]  # The warnings about groups that have been given.
    _seen: list[Any] | None  # What `_look` gave at the last binding. None forces another.
    _keys: dict[Tensor, set[str]]  # Those of the state then.

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _look(self) -> list[Any]:
        return [id(self.spec)] + [
            (list(map(id, group["params"])), len(group), group.get(KEY), str(group.get("nodes")))
            for group in self.param_groups
        ]

    def _woken(self) -> bool:
        return bool(self._dormant) and any(map(_takes_part, self._dormant))

    def _outdated(self, engine: Engine) -> bool:
        """Whether the host has moved, reshaped, replaced or added anything."""
        return (
            self._seen != self._look()
            or engine.store.state is not self.state
            or engine.stale()
            or self._woken()
        )

    def _ready(self) -> Engine:
        """The engine, with the state that the groups' present words call for."""
        engine = self._current()
        with suppress(ConfigError):  # A step reports it. The state can still be saved.
            engine.runtime.hyperparameters.read(self.param_groups)
        return self._rebind() if engine.runtime.hyperparameters.reshaped else engine

    def _ready_to_save(self) -> None:
        engine = self._ready()
        with outside_autograd():
            engine.spread(self.state)

    def _current(self) -> Engine:
        engine = self._engine
        return self._rebind() if engine is None or self._outdated(engine) else engine

    def _identify(self, passed: Infos, modules: Sequence[nn.Module] = ()) -> Infos:
        """What the model says of some tensors that are new to this optimizer."""
        blueprint = self.spec._blueprint
        known = [model for weak in self._models if (model := weak()) is not None]
        held = {tensor for model in known for tensor in model.parameters()}
        known += [] if held >= passed.keys() else modules
        earlier = {t: info for t, info in self._infos.items() if not info.guessed}
        models = models_of(earlier | passed, blueprint, known)
        self._models = list(map(ref, models))
        if any_has(blueprint.chain, Trait.PROBES):
            self._norms = list(dict.fromkeys([*self._norms, *batch_norms(models)]))
        infos = identified(passed, models, blueprint)
        warn_of_guesses(blueprint, infos)
        return infos

    def _identify_changed(self, params: Sequence[Tensor]) -> None:
        """Learns of tensors that the host has swapped in, and of lazy ones that now have shapes."""
        infos, blueprint = self._infos, self.spec._blueprint
        changed = [p for p in params if p not in infos or infos[p].tensor is not p]
        if not (changed := [param for param in changed if not is_lazy(param)]):
            return
        if swapped := dict.fromkeys(param for param in changed if param not in infos):
            self._follow_swap(params, list(swapped))
            infos = self._infos
        passed = read_params(changed).infos
        for param, info in self._identify(passed).items():
            if param not in swapped and rules_of(blueprint, infos[param]) != rules_of(
                blueprint, info
            ):
                raise ConfigError(
                    f"{_name(info)} was put in a group while it was lazy, and its shape now "
                    "matches another. Run the model once before you build the optimizer."
                )
            infos[param] = info

    def _follow_swap(self, params: Sequence[Tensor], swapped: Sequence[Tensor]) -> None:
        """Puts each new tensor in the place of the one that it replaces, as Accelerate's do."""
        present = set(params)
        gone = [param for param in self._order if param not in present]
        if are_flat_shards(swapped, [self._infos[param].tensor for param in gone]):
            self._partition = FLAT_SHARDS
        new = dict(zip(gone, swapped, strict=True)) if len(gone) == len(swapped) else {}
        if self._steps and any(param in self._live for param in gone):
            message = "The host has replaced parameters in param_groups, so their state restarts."
            warn(message, StateWarning)
        self._infos = {new.get(param, param): info for param, info in self._infos.items()}
        self._passed.infos = {new.get(p, p): info for p, info in self._passed.infos.items()}
        for group in self._passed.groups:
            group["params"] = [new.get(param, param) for param in group["params"]]

    def _rebind(self) -> Engine:
        if self._engine is not None:
            with outside_autograd():
                self._engine.spread(self.state)  # The next engine may choose other owners.
        params = self._params()
        self._identify_changed(params)
        if len(self._infos) > len(params):  # The host has taken some out.
            present = set(params)
            self._infos = {param: info for param, info in self._infos.items() if param in present}
        check_new_keys(self.state, self._keys)
        shaped = [param for param in params if not is_lazy(param)]
        live = [param for param in shaped if param in self._live or _takes_part(param)]
        if not live and len(shaped) == len(params):
            live = [param for param in params if param.is_floating_point()] or params
        state: Saved = defaultdict(dict, {p: dict(entries) for p, entries in self.state.items()})
        bind = partial(self._bind, self.spec._blueprint, self.param_groups, self._infos, state)
        with outside_autograd():
            former = self._engine
            if former is not None:
                restart_reshaped(state, former)
            elif self._live:  # A copy must know for whom its state was made.
                former = bind(self._live, None)
            engine = bind(set(live), former)
        for param, key, why in engine.store.gaps:
            if why != MISSING:
                warn(f"{key} of {param.name} {why}, so it starts again.", StateWarning)
        self._warn_of_doubts(self.param_groups)
        for gone in state.keys() - set(params):  # The host has taken it out, or swapped it.
            del state[gone]
        return self._adopt(engine, live)

    def _bind_added(self, groups: list[dict[str, Any]]) -> None:
        """Checks new groups and makes their state, in a time that does not grow with the others.

        The engine for all groups is made when it is next needed, unless a node sees them all.
        """
        live = {param for group in groups for param in group["params"] if _takes_part(param)}
        added = None
        # Binding all groups reports a fault again, with the group's true number.
        with outside_autograd(), suppress(ConfigError):
            added = self._bind(
                self.spec._blueprint, groups, self._infos, defaultdict(dict), live, None
            )
        if not added or not self._engine or self._engine.store.vectors or added.store.vectors:
            self._rebind()
            return
        self._warn_of_doubts(groups)
        for param, entries in added.store.state.items():
            self.state[param] = {k: v for k, v in entries.items() if not k.startswith(SHARED)}
        settings = added.runtime.hyperparameters
        settings.seek(max(1, self._steps))
        settings.read(groups)
        show_rates(settings, groups)

    def _warn_of_doubts(self, groups: list[dict[str, Any]]) -> None:
        for doubt in doubts(groups, self.spec._blueprint):
            if doubt not in self._doubts:
                self._doubts.add(doubt)
                warn(doubt, LintWarning)

    def _bind(
        self,
        blueprint: Blueprint,
        groups: list[dict[str, Any]],
        infos: Infos,
        state: Saved,
        live: Collection[Tensor],
        former: Engine | None,
        total_steps: int | None = None,
    ) -> Engine:
        """A new engine on `state`. If that raises, this optimizer is as it was."""
        check_blueprint(blueprint, self._partition)
        norms = self._norms
        pairs = [(tensor, i) for i, group in enumerate(groups) for tensor in group["params"]]
        params = [
            Param.real(_checked(infos[tensor], index), index, group, blueprint.state_dtype)
            for index, (tensor, group) in enumerate(pairs)
            if tensor in live
        ]
        refuse_shared_memory(params)
        own = [settings_of(group, blueprint) for group in groups]
        settings = Hyperparameters(blueprint.chain, own, total_steps or self._total_for(blueprint))
        settings.read(groups)
        engine = Engine(
            blueprint,
            params,
            state,
            settings,
            self._run_info,
            lambda: [buffer for norm in norms for buffer in norm.buffers(recurse=False)],
            self._monitor,
            former,
        )
        settings.check_schedules()
        check_engine(engine, self._partition)
        return engine

    def _total_for(self, blueprint: Blueprint) -> int | None:
        configured = blueprint.total_steps
        return self._total_steps or (configured if isinstance(configured, int) else None)

    def _adopt(self, engine: Engine, live: Collection[Tensor]) -> Engine:
        self._seen = None  # Until the end, so that an interrupted binding is done again.
        if not isinstance(self.state, defaultdict):
            self.state = defaultdict(dict, self.state)
        self.state.update(engine.store.state)
        for param in self.state.keys() - engine.store.state.keys():
            del self.state[param]
        engine.store.state = self.state
        engine.store.watch()
        self._engine, self._live = engine, dict.fromkeys(live)
        self._order = self._params()
        self._dormant: list[Tensor] = [p for p in self._order if p not in self._live]
        self._keys = {param: set(entries) for param, entries in self.state.items()}
        hyperparameters = engine.runtime.hyperparameters
        hyperparameters.seek(max(1, self._steps))
        with suppress(ConfigError):  # A step reports it.
            hyperparameters.read(self.param_groups)
        show_rates(hyperparameters, self.param_groups)
        self._seen = self._look()
        return engine


def _takes_part(param: Tensor) -> bool:
    return (param.requires_grad or param.grad is not None) and not is_lazy(param)


def _name(info: ParamInfo, index: int | None = None) -> str:
    return info.names[0] if info.names else "A parameter" if index is None else f"Parameter {index}"


def _checked(info: ParamInfo, index: int) -> ParamInfo:
    tensor, shard = info.tensor, local(info.tensor)
    whole_complex = tensor.dtype in (torch.complex64, torch.complex128) and shard is tensor
    if not (tensor.is_floating_point() or whole_complex) or shard.layout is not torch.strided:
        kind = "complex, and sharded or narrow" if tensor.is_complex() else "sparse or integer"
        raise TypeError(
            f"{_name(info, index)} is {kind} ({tensor.dtype}), which optzero cannot update. Keep a "
            "dense, real parameter, and convert it in the model, as by torch.view_as_complex."
        )
    freed = type(shard) in (Tensor, nn.Parameter) and not shard.untyped_storage().nbytes()
    if freed and shard.numel() and tensor.grad is not None:
        raise RuntimeError(
            f"{_name(info, index)} has a gradient, but its memory has been freed. Restore it "
            "before the step, or set its grad to None."
        )
    return info
