"""Builds an optimizer's engine, and builds another when the host has changed what it runs on."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from optzero.checkpoint.header import Progress
from optzero.checkpoint.loading import Loaded
from optzero.checkpoint.target import Target
from optzero.config.resolve.resolver import Resolved
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ChainWarning, ConfigError, LintWarning, StateWarning, warn
from optzero.core.node import Trait, any_has
from optzero.engine.autocast import outside_autograd
from optzero.engine.distributed.replicas import Replicas
from optzero.engine.engine import Engine
from optzero.engine.run_info import RunInfo
from optzero.engine.state.hyperparameters import Hyperparameters
from optzero.engine.state.params import SHARED, Param
from optzero.engine.state.store import MISSING, Saved
from optzero.hosts.meeting import meet
from optzero.hosts.turns import Turns
from optzero.hosts.wrappers import (
    Partition,
    check_blueprint,
    check_engine,
    partition_after_swap,
    steps_in_turns,
)
from optzero.model.groups import check_edits, defaults_of, doubts, settings_of, show_rates
from optzero.model.params import refuse_shared_memory
from optzero.model.roles import Infos
from optzero.optimizer.edits import check_new_keys, check_updatable, restart_reshaped
from optzero.optimizer.guard import Guard, takes_part
from optzero.optimizer.monitor import Monitor
from optzero.optimizer.roster import Roster
from optzero.optimizer.skips import Skips


class Binding:
    """Everything of a `Modular` besides torch's `param_groups`, `state` and `defaults`.

    It refers to its optimizer weakly, so a dropped optimizer frees its state at once. Some hosts
    wrap an optimizer in an object of its own class that forwards reads but not writes. A method
    that is called on such a wrapper still reaches this one binding, and through it the optimizer.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        resolved: Resolved,
        roster: Roster,
        partition: Partition | None,
        process_group: Any,
    ) -> None:
        self._optimizer = ref(optimizer)
        self.resolved = resolved
        self.roster = roster
        self.partition = partition
        """How a wrapper has divided the model among the ranks, if one has."""
        self.started = False
        """Whether a step has begun since the build, the copy or the last load."""
        self.routine = False
        """Whether a step can go straight to `take_step`, and not through `attended_step`."""
        self.turns: Turns | None = None
        self.skips: Skips | None = None
        self.progress = Progress()
        self.run_info = RunInfo(replicas=Replicas(process_group))
        self.monitor = Monitor(roster, resolved.blueprint.monitor or 0)
        self.engine: Engine | None = None
        self.guard: Guard | None = None
        """None forces a new engine."""
        self.live: dict[Tensor, None] = {}
        """The parameters that have state."""
        self._groups: list[dict[str, Any]] = []  # Those of the optimizer when the engine was built.
        self._order: Sequence[Tensor] = ()  # Their parameters then.
        self._keys: dict[Tensor, set[str]] = {}  # The keys of their state then.
        self._warned: set[str] = set()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def blueprint(self) -> Blueprint:
        return self.resolved.blueprint

    def params(self) -> list[Tensor]:
        """All parameters, in the order of `param_groups`."""
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def outdated(self) -> bool:
        """Whether the host has changed something that calls for a new engine."""
        return self.guard is None or not self.guard.holds(self.optimizer)

    def current(self) -> Engine:
        """The engine for the present parameters and state."""
        return self.rebind() if self.engine is None or self.outdated() else self.engine

    def ready(self) -> Engine:
        """As `current`, also with the slots that the groups' present settings call for."""
        engine = self.current()
        with suppress(ConfigError):  # A step reports it. The state can still be saved.
            engine.runtime.hyperparameters.read(self.optimizer.param_groups)
        return self.rebind() if engine.runtime.hyperparameters.reshaped else engine

    def prepare_to_save(self) -> None:
        """Puts the state into the form that checkpoints have."""
        engine = self.ready()
        with outside_autograd():
            engine.shard_state(self.optimizer.state)

    def target(self) -> Target:
        """What saving and loading need to know of the optimizer."""
        roster, groups = self.roster, self.optimizer.param_groups
        total = self.progress.supplied_total
        return Target(
            self.resolved, groups, roster.passed, roster.infos, self.live, total, self.bind
        )

    def resume(self, loaded: Loaded) -> None:
        """Becomes the optimizer that loading has worked out from a checkpoint."""
        self.resolved, self.progress = loaded.resolved, loaded.progress
        self.optimizer.param_groups, self.roster.infos = loaded.groups, loaded.infos
        self.optimizer.defaults.update(defaults_of(self.blueprint))
        self.adopt(loaded.engine, loaded.live)
        if self.turns:
            self.turns.restart()
        self.started = self.routine = False
        for message in loaded.warnings:
            warn(message, StateWarning)

    def set_mode(self, training: bool) -> None:
        """Gives the model its weights for training or for evaluation, if the chain has both."""
        if training != self.progress.training and any_has(self.blueprint.chain, Trait.MODES):
            with outside_autograd():
                self.ready().set_mode(training)
            self.progress.training = training

    def notice_turns(self) -> None:
        """Starts to follow a host that steps the model piece by piece, if that is the caller."""
        if self.turns is None and steps_in_turns():
            self.turns, self.routine = Turns(), False
            self.turns.see(self._groups)

    def leave_eval_mode(self) -> None:
        """For a step in eval mode, which is an error unless the host's modes are followed."""
        meet(self.optimizer, stepping=True)
        if not self.progress.training:
            raise RuntimeError("The optimizer is in eval mode. Call its train() before step().")

    def warn_once(self, message: str, category: type[ChainWarning] = ChainWarning) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message, category)

    def rebind(self) -> Engine:
        """Replaces the engine. The new one adopts the state that fits, and allocates the rest."""
        groups, params = self.optimizer.param_groups, self.params()
        if self.engine and self.turns and not params:  # The host hides them until its next step.
            self.guard = None
            return self.engine
        if self.engine:
            with outside_autograd():
                self.engine.shard_state(self.optimizer.state)  # The next may choose other owners.
        self._follow_swaps(params)
        former = self.engine
        self.roster.follow(self.blueprint, params)
        check_edits(groups, self.roster.infos, self.blueprint.chain)
        check_new_keys(self.optimizer.state, self._keys)
        shaped = [param for param in params if not is_lazy(param)]
        live = [param for param in shaped if param in self.live or takes_part(param)]
        if not live and len(shaped) == len(params):
            live = [param for param in params if param.is_floating_point()] or params
        state: Saved = defaultdict(dict, {p: dict(own) for p, own in self.optimizer.state.items()})
        bind = partial(self.bind, self.blueprint, groups, self.roster.infos, state)
        with outside_autograd():
            if former is not None:
                restart_reshaped(state, former, set(params))
            elif self.live:  # A copy must know for whom its state was made.
                former = bind(self.live)
            engine = bind(set(live), former=former)
        for param, key, why in engine.store.gaps:
            if why != MISSING:
                warn(f"{key} of {param.name} {why}, so it starts again.", StateWarning)
        self._warn_of_doubts(groups)
        for gone in state.keys() - set(params):  # The host has taken it out, or swapped it.
            del state[gone]
        return self.adopt(engine, live)

    def bind_added(self, groups: list[dict[str, Any]]) -> None:
        """Checks new groups and makes their state, in a time that does not grow with the others.

        The engine for all groups is built when it is next needed, unless a node sees them all.
        """
        live = {param for group in groups for param in group["params"] if takes_part(param)}
        added = None
        # Binding all groups reports a fault again, with the group's true number.
        with outside_autograd(), suppress(ConfigError):
            check_edits(groups, self.roster.infos, self.blueprint.chain)
            added = self.bind(self.blueprint, groups, self.roster.infos, defaultdict(dict), live)
        if not added or not self.engine or self.engine.store.vectors or added.store.vectors:
            self.rebind()
            return
        self._warn_of_doubts(groups)
        for param, entries in added.store.state.items():
            own = {key: value for key, value in entries.items() if not key.startswith(SHARED)}
            self.optimizer.state[param] = own
        self._show_rates(added, groups)

    def bind(
        self,
        blueprint: Blueprint,
        groups: list[dict[str, Any]],
        infos: Infos,
        state: Saved,
        live: Collection[Tensor],
        total_steps: int | None = None,
        former: Engine | None = None,
    ) -> Engine:
        """A new engine on `state`. The optimizer stays as it was, until `adopt`."""
        check_blueprint(blueprint, self.partition)
        norms = self.roster.norms
        pairs = [(tensor, i) for i, group in enumerate(groups) for tensor in group["params"]]
        params = [
            Param.real(check_updatable(infos[tensor], index), index, group, blueprint.state_dtype)
            for index, (tensor, group) in enumerate(pairs)
            if tensor in live
        ]
        refuse_shared_memory(params)
        own = [settings_of(group, blueprint) for group in groups]
        total_steps = total_steps or self.progress.total_steps(blueprint)
        settings = Hyperparameters(blueprint.chain, own, total_steps)
        settings.read(groups)
        engine = Engine(
            blueprint,
            params,
            state,
            settings,
            self.run_info,
            lambda: [buffer for norm in norms for buffer in norm.buffers(recurse=False)],
            former,
        )
        settings.check_schedules()
        check_engine(engine, self.partition)
        return engine

    def adopt(self, engine: Engine, live: Collection[Tensor]) -> Engine:
        """Makes an engine from `bind` the optimizer's own, and its state the optimizer's state."""
        self.guard = None  # Until the end, so that an interrupted binding is done again.
        optimizer = self.optimizer
        if not isinstance(optimizer.state, defaultdict):
            optimizer.state = defaultdict(dict, optimizer.state)
        state = optimizer.state
        state.update(engine.store.state)
        for param in state.keys() - engine.store.state.keys():
            del state[param]
        engine.store.state = state
        engine.store.watch()
        self.engine, self.live, self._order = engine, dict.fromkeys(live), self.params()
        self._groups = list(optimizer.param_groups)
        if self.turns:
            self.turns.see(self._groups)
        self._keys = {param: set(entries) for param, entries in state.items()}
        self._show_rates(engine, optimizer.param_groups)
        self.guard = Guard(optimizer, engine, self.live)
        return engine

    def _follow_swaps(self, params: Sequence[Tensor]) -> None:
        """Follows a host that has put other tensors in `param_groups`, as when it shards them."""
        infos, present = self.roster.infos, set(params)
        if not (new := [param for param in params if param not in infos and not is_lazy(param)]):
            return
        gone = [param for param in self._order if param not in present]
        replaced = [infos[param].tensor for param in gone]
        self.partition = partition_after_swap(replaced, new) or self.partition
        if self.progress.steps and any(param in self.live for param in gone):
            message = "The host has replaced parameters in param_groups, so their state restarts."
            warn(message, StateWarning)
        elif gone and len(gone) == len(self._order):  # Two sets of state may not fit in memory.
            self.engine = self.guard = None
            self.optimizer.state.clear()
        is_flat = self.partition is not None and not self.partition.whole_tensors
        self.roster.swap(self.blueprint, gone, new, is_flat)
        self.notice_turns()

    def _show_rates(self, engine: Engine, groups: list[dict[str, Any]]) -> None:
        hyperparameters = engine.runtime.hyperparameters
        hyperparameters.seek(max(1, self.progress.steps))
        with suppress(ConfigError):  # A step reports it.
            hyperparameters.read(groups)
        show_rates(hyperparameters, groups)

    def _warn_of_doubts(self, groups: list[dict[str, Any]]) -> None:
        for doubt in doubts(groups, self.blueprint):
            self.warn_once(doubt, LintWarning)
