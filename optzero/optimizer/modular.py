"""`Spec`, a config, and `Modular`, its optimizer. Each makes the other, so they share a module."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Union

import torch
from torch import nn

from optzero.checkpoint.header import Progress
from optzero.checkpoint.loading import copied, load
from optzero.checkpoint.migrations import upgraded_pickle
from optzero.checkpoint.saving import with_header
from optzero.config.document import Document
from optzero.config.load import sources
from optzero.config.plain import plain
from optzero.config.resolve.export import as_data, as_yaml
from optzero.config.resolve.resolver import Resolved, resolve
from optzero.core.accumulation import calls_per_update
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError, LintWarning, warn
from optzero.engine.engine import Engine
from optzero.engine.node_view import NodeView
from optzero.engine.torch_compat import load_hooks, never_traced, step_is_watched
from optzero.hosts.keep import translated
from optzero.hosts.keep.stepping import group_keys
from optzero.hosts.meeting import meet
from optzero.hosts.wrappers import partition_of
from optzero.model.groups import defaults_of, divided, warn_of_idle_rules
from optzero.model.params import read_params
from optzero.optimizer.attended import attended_step
from optzero.optimizer.binding import Binding
from optzero.optimizer.explain import explain
from optzero.optimizer.log_line import log_build
from optzero.optimizer.monitor import Monitor
from optzero.optimizer.roster import Roster
from optzero.optimizer.step import take_step

Source = Union[str, os.PathLike[str], Mapping[Any, Any], Sequence[Any], "Spec", None]


def resolve_config(source: object, key: str | None = None, /, **overrides: Any) -> Resolved:
    """What `Spec.load` makes of a config. Its warnings are in the result, and are not issued."""
    return resolve(translated(sources.load(source, key, overrides)))


class Spec:
    """A validated config as plain data. Call it with parameters to get an optimizer.

    It stands in for `functools.partial(Optimizer, **config)`, can be pickled, and loads with
    `weights_only=True`. Two are equal if they make the same optimizer, however each was written.

    Args:
        **config: A config's top-level keys.

    Raises:
        ConfigError: With every fault in the config.

    Examples:
        >>> spec = optzero.Spec(preset="adamw", lr=3e-4)
        >>> spec(torch.nn.Linear(4, 2)).param_groups[0]["lr"]
        0.0003
    """

    _resolved: Resolved

    def __init__(self, /, **config: Any) -> None:
        try:
            resolved = resolve(translated(sources.from_keywords(config)))
        except ConfigError:
            resolved = None
        # The same faults again, with the paths that an override in the host's config needs.
        self._adopt(resolved or resolve(translated(sources.placed_in_host(config))))

    @classmethod
    def load(cls, /, source: Source = None, *, key: str | None = None, **overrides: Any) -> "Spec":
        """Reads a config, and applies overrides to it.

        Args:
            source: A YAML or JSON file, a mapping, a `DictConfig`, a list of nodes or a `Spec`.
            key: Where the optimizer is in a larger config, such as "model.optimizer".
            **overrides: Keys, which may be dotted. Mappings merge, and all else replaces.

        Returns:
            The validated config.

        Examples:
            >>> spec = optzero.Spec.load({"preset": "adamw"}, **{"nodes.Adam.beta2": 0.95})
            >>> spec.keywords["nodes"]["Adam"]["beta2"]
            0.95
        """
        if isinstance(source, Spec):
            return source._with(overrides)
        return cls.__new__(cls)._adopt(resolve_config(source, key, **overrides))

    def __call__(
        self,
        /,
        params: Any,
        *,
        model: nn.Module | None = None,
        process_group: Any = None,
        **overrides: Any,
    ) -> "Modular":
        """An optimizer for `params`. The arguments are those of `build`, and overrides win."""
        optimizer = Modular.__new__(Modular)
        optimizer._set_up(params, self._with(overrides), model, process_group)
        return optimizer

    @property
    def _blueprint(self) -> Blueprint:
        return self._resolved.blueprint

    @property
    def keywords(self) -> dict[str, Any]:
        """A copy of the config with its preset expanded. Only unregistered things stay objects."""
        return dict(plain(self._resolved.keywords))

    def to_dict(self) -> dict[str, Any]:
        """The config as data that JSON can hold. Refuses unregistered nodes and functions.

        Returns:
            The top-level keys, with the preset expanded.

        Examples:
            >>> optzero.Spec(lr=0.1, chain=[optzero.nodes.Sign()]).to_dict()
            {'lr': 0.1, 'chain': ['Sign']}
        """
        return dict(as_data(self._resolved.keywords))

    def to_yaml(self) -> str:
        """The config as a file. Refuses unregistered nodes and functions.

        Returns:
            Text that `load` reads back as an equal `Spec`.

        Examples:
            >>> print(optzero.Spec(lr=0.1, chain=["Sign"]).to_yaml())
            lr: 0.1
            chain: [Sign]
        """
        return as_yaml(self._resolved.keywords)

    @classmethod
    def _of(cls, resolved: Resolved) -> "Spec":
        spec = cls.__new__(cls)
        spec._resolved = resolved
        return spec

    def _with(self, overrides: Mapping[str, Any]) -> "Spec":
        if not overrides:
            return self
        own = self._resolved.keywords
        resolved = resolve(Document(own), sources.load(None, None, overrides, beneath=own))
        written = self._resolved.written | {key.partition(".")[0] for key in overrides}
        resolved = replace(resolved, written=written)
        return Spec.__new__(Spec)._adopt(resolved, [old.message for old in self._resolved.warnings])

    def _adopt(self, resolved: Resolved, said: Sequence[str] = ()) -> "Spec":
        self._resolved = resolved
        for warning in resolved.warnings:
            if warning.message not in said:
                warn(str(warning), LintWarning)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.keywords

    def __setstate__(self, keywords: dict[str, Any]) -> None:
        self._resolved = resolve(Document(keywords))

    def __eq__(self, other: object) -> bool:
        return self._blueprint == other._blueprint if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._blueprint.lr, tuple(map(type, self._blueprint.chain))))

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{key}={value!r}' for key, value in self.keywords.items())})"


# Loading one runs nothing that it names, so a checkpoint that holds one stays `weights_only`.
torch.serialization.add_safe_globals([Spec])


class Modular(torch.optim.Optimizer):
    """A torch optimizer made of a chain of nodes.

    Args:
        params: A module, or tensors, named tensors or group dicts.
        *chain: The nodes, in the order in which the gradient meets them.
        model: As for `build`.
        process_group: As for `build`.
        **config: A config's other top-level keys.

    Examples:
        >>> from optzero.nodes import Adam, WeightDecay
        >>> optimizer = optzero.Modular(torch.nn.Linear(4, 2), Adam(), WeightDecay(0.01), lr=3e-4)
        >>> isinstance(optimizer, torch.optim.Optimizer)
        True
    """

    _binding: Binding
    _building = False  # True while torch's constructor adds the groups.

    def __init__(
        self,
        params: Any,
        *chain: Any,
        model: nn.Module | None = None,
        process_group: Any = None,
        **config: Any,
    ) -> None:
        entries = chain[0] if len(chain) == 1 and isinstance(chain[0], list | tuple) else chain
        if entries and "chain" in config:
            raise TypeError("Give the chain as arguments or as `chain=`, not as both.")
        spec = Spec(**config, **({"chain": list(entries)} if entries else {}))
        self._set_up(params, spec, model, process_group)

    def _set_up(self, params: Any, spec: Spec, model: nn.Module | None, group: Any) -> None:
        passed, blueprint = read_params(params), spec._blueprint
        if not passed.infos:
            raise ValueError("optimizer got an empty parameter list")
        roster = Roster.of(passed, model, blueprint)
        self._binding = Binding(self, spec._resolved, roster, partition_of(passed.infos), group)
        self._building = True
        super().__init__(passed.groups, group_keys(blueprint) | defaults_of(blueprint))
        self._building = False
        if len(roster.infos) > 1 or not roster.models:  # Else it is one of many, each for a tensor.
            warn_of_idle_rules(blueprint, roster.infos.values())
        self._start()

    def _rebuild(self, groups: list[dict[str, Any]], **overrides: Any) -> None:
        """Starts again, with other groups of the same parameters and overrides of the config.

        It is for a host that has settings of its own, and only before the first step.
        """
        binding = self._binding
        binding.resolved = self.spec._with(overrides)._resolved
        binding.roster.passed.groups = read_params(groups).groups
        self.defaults.update(defaults_of(binding.blueprint))
        self.param_groups.clear()
        for group in binding.roster.passed.groups:
            self._append(group)
        binding.engine = None
        self.state.clear()
        self._start()

    def _start(self) -> None:
        binding = self._binding
        binding.rebind()
        log_build(binding)
        meet(binding.optimizer)

    def step(self, closure: Callable[..., Any] | None = None) -> Any:
        """Updates the parameters once.

        Args:
            closure: Computes and returns the loss. Chains that read the loss need it.

        Returns:
            What the first call of the closure returned, or None.

        Examples:
            >>> x = torch.tensor([3.0], requires_grad=True)
            >>> loss = optzero.build([x], chain=["Sign"], lr=0.5).step(lambda: x.square().sum())
            >>> loss.item(), x.item()
            (9.0, 2.5)
        """
        if torch.compiler.is_compiling() or step_is_watched(self):
            return _watched_step(self, closure)
        binding = self._binding
        return take_step(binding, closure) if binding.routine else attended_step(binding, closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _any_step(self, closure: Callable[..., Any] | None = None) -> Any:
        return attended_step(self._binding, closure)

    def _ready(self) -> Engine:
        return self._binding.ready()

    @property
    def spec(self) -> Spec:
        """The config in use. After a load, that may be the checkpoint's."""
        return Spec._of(self._binding.resolved)

    @property
    def training(self) -> bool:
        """False while a schedule-free chain has given the model its evaluation parameters."""
        return self._binding.progress.training

    def train(self, mode: bool = True) -> None:
        """Gives the model its training weights. Only chains with evaluation weights have others.

        Args:
            mode: False does the opposite, as `eval` does.

        Examples:
            >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="schedule_free_adamw")
            >>> optimizer.eval()  # Validate, or save the model.
            >>> optimizer.train()
            >>> optimizer.training
            True
        """
        self._binding.set_mode(mode)

    def eval(self) -> None:
        """Gives the model the parameters on which it should be evaluated and saved.

        Examples:
            >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="schedule_free_adamw")
            >>> optimizer.eval()
            >>> optimizer.training
            False
        """
        self.train(False)

    def explain(self) -> str:
        """Describes the optimizer for a reader.

        Returns:
            The chain with its settings, which parameters go where, and the size of the state.

        Examples:
            >>> "Orthogonalize" in optzero.build(torch.nn.Linear(4, 2), preset="muon").explain()
            True
        """
        return explain(self._binding.blueprint, self._ready(), self.param_groups, self.total_steps)

    def node(self, name: str) -> NodeView:
        """A read-only view of the state and the actions of one node.

        Args:
            name: The node's label, or its path such as "1.inner.0".

        Returns:
            An object with a method for each action, and a copy of each slot: a dict by parameter,
            or one value if the node couples the parameters.

        Examples:
            >>> x = torch.tensor([3.0], requires_grad=True)
            >>> optimizer = optzero.build([x], chain=[{"Adam": {"beta1": 0.5}}], lr=0.1)
            >>> _ = optimizer.step(lambda: x.square().sum())
            >>> optimizer.node("Adam").mean[x]  # Half of the gradient.
            tensor([3.])
        """
        return NodeView(self._ready, name)

    def monitor(self, on: bool | int = True) -> Monitor:
        """The monitor, which measures gradients and steps, and names the first NaN.

        Args:
            on: A number N measures every Nth step, and False stops it. True keeps the interval
                that it has or that the config's `monitor` gives, and else measures every step.

        Returns:
            The optimizer's one monitor, with all that it has measured so far.

        Examples:
            >>> x = torch.tensor([3.0], requires_grad=True)
            >>> optimizer = optzero.build([x], preset="adamw", monitor=1)
            >>> _ = optimizer.step(lambda: x.square().sum())
            >>> optimizer.monitor().metrics["grad_norm"]
            6.0
        """
        monitor = self._binding.monitor
        if not isinstance(on, int) or on < 0:
            raise ConfigError(f"monitor takes True, False or a number of steps, not {on!r}.")
        usual = monitor.every or self._binding.blueprint.monitor or 1
        monitor.every = usual if on is True else int(on)
        return monitor

    def hyperparameters(self) -> list[dict[str, Any]]:
        """The values in use in each group, with scales and schedules applied.

        Schedules stand at the last step that was taken, or before that at the first.

        Returns:
            A dict for each group: `lr`, `weight_decay` and the like, and each `Label.field`.

        Examples:
            >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="sgd", lr=0.5, lr_scale=3)
            >>> optimizer.hyperparameters()[0]["lr"]
            1.5
        """
        hyperparameters = self._ready().runtime.hyperparameters
        return list(map(hyperparameters.values, range(len(self.param_groups))))

    @property
    def total_steps(self) -> int | None:
        """The length of the run in updates, for schedules. Set it if the config says `auto`."""
        return self._binding.progress.total_steps(self._binding.blueprint)

    @total_steps.setter
    def total_steps(self, steps: int) -> None:
        if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 1:
            raise ConfigError(f"total_steps must be a whole number from 1, not {steps!r}.")
        progress = self._binding.progress
        before, progress.supplied_total = progress.supplied_total, int(steps)
        try:
            self._binding.rebind()
        except ConfigError:
            progress.supplied_total = before
            raise

    @property
    def calls_per_update(self) -> int:
        """How many calls of `step` make one update: 1, unless the chain accumulates gradients.

        Schedules and `total_steps` count updates.
        """
        return calls_per_update(self._binding.blueprint.chain)

    @property
    def stops(self) -> dict[str, str]:
        """Why each search or solver stopped in the last step, by label."""
        return {
            name: f"{reason} ({remark})" if remark else str(reason)
            for name, (reason, remark) in self._binding.run_info.stops.items()
        }

    @property
    def evaluations(self) -> int:
        """How often this object has called a closure."""
        return self._binding.run_info.evaluations

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, as in torch.

        Args:
            param_group: `params`, and any settings of their own, which may include `nodes`. The
                config's `groups` divide it.

        Examples:
            >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="adamw", lr=0.1)
            >>> optimizer.add_param_group({"params": torch.nn.Linear(2, 1).weight, "lr": 0.5})
            >>> [group["lr"] for group in optimizer.param_groups]
            [0.1, 0.5]
        """
        if self._building:
            self._append(param_group)
            return
        binding, passed = self._binding, read_params([param_group])
        roster, groups = binding.roster, list(self.param_groups)
        known = roster.infos
        try:
            found = roster.identify(binding.blueprint, passed.infos, passed.modules)
            roster.infos = known | found | known
            self._append(passed.groups[0])
            binding.bind_added(self.param_groups[len(groups) :])
        except Exception:
            self.param_groups[:], roster.infos = groups, known
            raise
        roster.passed.groups += passed.groups
        roster.passed.infos |= passed.infos

    def _append(self, group: dict[str, Any]) -> None:
        binding, groups = self._binding, self.param_groups
        if not set(group["params"]).isdisjoint(binding.params()):
            raise ValueError("some parameters appear in more than one parameter group")
        for part in divided(group, binding.roster.infos, binding.blueprint):
            earlier, groups[:] = groups[:], []  # Or torch would refuse named beside unnamed groups.
            try:
                super().add_param_group(part)
            finally:
                groups[:0] = earlier

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint of the optimizer.

        It is a collective if a node needs whole tensors of sharded parameters, as those of `muon`
        do under FSDP2: all ranks must then call it. In any other case one rank may call it alone.

        Returns:
            The state, the groups and a header with the config, as tensors, numbers and strings.

        Examples:
            >>> optimizer = optzero.build(torch.nn.Linear(4, 2), preset="adamw")
            >>> torch.save(optimizer.state_dict(), "optimizer.pt")
            >>> optimizer.load_state_dict(torch.load("optimizer.pt", weights_only=True))
        """
        meet(self._binding.optimizer)
        self._binding.prepare_to_save()
        return with_header(super().state_dict(), self._binding.target(), self._binding.progress)

    def load_state_dict(self, state_dict: dict[str, Any], settings: bool | None = None) -> None:
        """Continues a run of optzero or of `torch.optim`.

        Args:
            state_dict: What that optimizer's `state_dict` returned.
            settings: Whether to take its hyperparameters as well as its buffers. By default the
                config's `on_load` decides.

        Raises:
            ValueError: If the checkpoint does not fit. The optimizer is then unchanged.

        Examples:
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = optzero.build(model, preset="adamw", lr=0.5)
            >>> saved = torch.optim.AdamW(model.parameters()).state_dict()
            >>> optimizer.load_state_dict(saved, settings=False)
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        binding, state_dict = self._binding, copy(state_dict)
        if settings is None:
            settings = binding.blueprint.on_load == "checkpoint"
        for before in load_hooks(self, "pre"):
            replacement = before(binding.optimizer, state_dict)
            state_dict = state_dict if replacement is None else replacement
        binding.ready()
        binding.resume(load(binding.target(), state_dict, settings))
        for after in load_hooks(self, "post"):
            after(binding.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        binding = self._binding
        binding.prepare_to_save()
        group = binding.run_info.replicas.given
        # Pickle would write the whole of a bucket for each view of it.
        state = {p: {k: copied(v) for k, v in entries.items()} for p, entries in self.state.items()}
        return super().__getstate__() | {
            "state": defaultdict(dict, state),
            "spec": self.spec,
            "roster": vars(binding.roster) | {"models": []},
            "live": binding.live,
            "progress": vars(binding.progress),
            "partition": binding.partition,
            "process_group": group if isinstance(group, str) else None,  # No other can be copied.
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = upgraded_pickle(state)
        resolved, roster = own.pop("spec")._resolved, Roster(**own.pop("roster"))
        binding = Binding(self, resolved, roster, own.pop("partition"), own.pop("process_group"))
        binding.live, binding.progress = own.pop("live"), Progress(**own.pop("progress"))
        super().__setstate__(own | {"_binding": binding})
        self.defaults.pop("differentiable", None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({repr(self.spec).removeprefix('Spec(')}"


# A host that compiles its whole training step must not trace the engine.
_watched_step = never_traced(Modular.profile_hook_step(Modular._any_step))
