"""The two public objects, each of which makes the other: a config, and its optimizer."""

import json
import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar, Union

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from optzero.checkpoint import header as checkpoint
from optzero.config.document import Document
from optzero.config.load import sources
from optzero.config.plain import plain
from optzero.config.resolve.export import as_data, as_yaml
from optzero.config.resolve.resolver import Resolved, resolve
from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError, LintWarning, StateWarning, warn
from optzero.engine import torch_compat
from optzero.engine.distributed.replicas import Replicas
from optzero.engine.monitor import Monitor
from optzero.engine.node_view import NodeView
from optzero.engine.run_info import RunInfo
from optzero.engine.state import floats
from optzero.hosts.frames import called_from, unwrapping
from optzero.hosts.wrappers import partition_of
from optzero.model.groups import (
    KEY,
    SCHEDULED_LR,
    defaults_of,
    divided,
    note_of,
    warn_of_idle_rules,
)
from optzero.model.params import Passed, read_params
from optzero.optimizer.explain import explain, summary
from optzero.optimizer.loading import copied, load
from optzero.optimizer.stepping import Stepping

log = logging.getLogger("optzero")

UNSET = "unset"
"""The default of an argument that None would not leave alone: None clears a preset's value.

It is text so that LightningCLI can write it to a config.
"""

_NO_KEYS = ("self", "params", "model", "process_group", "config")

M = TypeVar("M", bound="Modular")


Source = Union[str, os.PathLike[str], Mapping[Any, Any], Sequence[Any], "Spec", None]


class Spec:
    """A validated config as plain data. Call it with parameters to get an optimizer.

    It stands in for `functools.partial(Optimizer, **config)`, and can be pickled. Two are equal
    if they make the same optimizer, however each was written.
    """

    _resolved: Resolved

    def __init__(self, /, **config: Any) -> None:
        try:
            resolved = resolve(sources.from_keywords(config))
        except ConfigError:
            resolved = None
        # The same faults again, with the paths that an override in the host's config needs.
        self._adopt(resolved or resolve(sources.placed_in_host(config)))

    @classmethod
    def load(cls, /, source: Source = None, *, key: str | None = None, **overrides: Any) -> "Spec":
        """Reads a YAML or JSON file, a mapping, a `DictConfig`, a list of entries or a `Spec`.

        `key`, such as "model.optimizer", leads to the optimizer in a larger config. An override's
        name may be dotted. Mappings merge, and everything else replaces.
        """
        if isinstance(source, Spec):
            return source._with(overrides)
        return cls.__new__(cls)._adopt(resolve(sources.load(source, key, overrides)))

    def __call__(
        self,
        /,
        params: Any,
        *,
        model: nn.Module | None = None,
        process_group: Any = None,
        **overrides: Any,
    ) -> "Modular":
        """An optimizer for `params`. Overrides beat this config, wherever it wrote a value."""
        return Modular._from_spec(params, self._with(overrides), model, process_group)

    @property
    def _blueprint(self) -> Blueprint:
        return self._resolved.blueprint

    @property
    def keywords(self) -> dict[str, Any]:
        """A copy of the config with its preset expanded. Only unregistered things stay objects."""
        return dict(plain(self._resolved.keywords))

    def to_dict(self) -> dict[str, Any]:
        """The config as data that JSON can hold. Refuses unregistered nodes and functions."""
        return dict(as_data(self._resolved.keywords))

    def to_yaml(self) -> str:
        """The config as the text of a file. Refuses unregistered nodes and functions."""
        return as_yaml(self._resolved.keywords)

    def _with(self, overrides: Mapping[str, Any]) -> "Spec":
        if not overrides:
            return self
        own = self._resolved.keywords
        resolved = resolve(Document(own), sources.load(None, None, overrides, beneath=own))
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
torch.serialization.add_safe_globals(
    [Spec, (Spec, "optzero.factory.spec.Spec"), (Spec, "optzero.factory.modular.Spec")]
)


class Modular(Stepping):
    """An optimizer made of a chain of nodes: `Modular(model, Adam(), WeightDecay(0.01), lr=3e-4)`.

    The keywords are a config's top-level keys, and `model` and `process_group` as for `build`.
    """

    spec: Spec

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

    @classmethod
    def _from_spec(cls: type[M], params: Any, spec: Spec, model: nn.Module | None, group: Any) -> M:
        optimizer = cls.__new__(cls)
        optimizer._set_up(params, spec, model, group)
        return optimizer

    def _set_up(self, params: Any, spec: Spec, model: nn.Module | None, group: Any) -> None:
        passed = read_params(params)
        if not passed.infos:
            raise ValueError("optimizer got an empty parameter list")
        self.spec = spec
        self._training = True
        self._live, self._infos, self._norms = {}, {}, []
        self._start_afresh()
        self._run_info.replicas = Replicas(group)
        self._passed = Passed(passed.groups, passed.infos)
        if model is not None:
            _check_model(model, passed)
            self._models = [weakref.ref(model)]
        self._partition = partition_of(passed.infos)
        self._infos = self._identify(passed.infos, passed.modules)
        self._building = True
        super().__init__(passed.groups, defaults_of(spec._blueprint))
        self._building = False
        if len(self._infos) > 1 or not self._models:  # Else it is one of many, each for a tensor.
            warn_of_idle_rules(spec._blueprint, self._infos.values())
        self._rebind()
        if log.isEnabledFor(logging.INFO):
            infos = [self._infos[p] for p in self._params() if p in self._live or is_lazy(p)]
            log.info(summary(spec._blueprint, infos, self.param_groups))

    def _start_afresh(self) -> None:
        self._engine = None
        self._monitor = None
        self._run_info = RunInfo()
        self._models, self._doubts, self._keys = [], set(), {}
        self._itself = weakref.ref(self)
        self._first_step = True
        self._step_ends_eval = False
        self._modes_unused = self._has_modes()
        self._building = False

    def step(self, closure: Callable[..., Any] | None = None) -> Any:
        """Takes one step, and returns the closure's first loss."""
        if torch.compiler.is_compiling() or torch_compat.step_is_watched(self):
            return _watched_step(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    @property
    def training(self) -> bool:
        """False while a schedule-free chain has given the model its evaluation parameters."""
        return self._training

    @unwrapping
    def train(self, mode: bool = True) -> None:
        """Gives the model its training parameters. Only schedule-free chains have others."""
        self._set_mode(mode)

    def eval(self) -> None:
        """Gives the model the parameters on which it should be evaluated and saved."""
        self.train(False)

    @unwrapping
    def explain(self) -> str:
        """The tree with its resolved values, which parameters go where, and the state's size."""
        return explain(self.spec._blueprint, self._ready(), self.param_groups, self.total_steps)

    @unwrapping
    def node(self, name: str) -> NodeView:
        """The state and the actions of the node with this label or path."""
        return NodeView(self._ready, name)

    @unwrapping
    def monitor(self, on: bool = True) -> Monitor:
        """Starts or stops watching each node's output. Nothing is fused while it is on."""
        monitor = self._monitor or Monitor()
        self._monitor = monitor if on else None
        self._rebind()
        return monitor

    @unwrapping
    def hyperparameters(self) -> list[dict[str, Any]]:
        """For each group: `lr`, torch's words and each `Label.field`, with scales and schedules.

        Schedules stand at the last step that was taken, or before that at the first.
        """
        hyperparameters = self._ready().runtime.hyperparameters
        return list(map(hyperparameters.values, range(len(self.param_groups))))

    @property
    @unwrapping
    def total_steps(self) -> int | None:
        """The length of the run, for schedules. Set it if the config says `auto`."""
        return self._total_for(self.spec._blueprint)

    @total_steps.setter
    @unwrapping
    def total_steps(self, steps: int) -> None:
        if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 1:
            raise ConfigError(f"total_steps must be a whole number from 1, not {steps!r}.")
        before, self._total_steps = self._total_steps, int(steps)
        try:
            self._rebind()
        except ConfigError:
            self._total_steps = before
            raise

    @property
    def stops(self) -> dict[str, str]:
        """Why each search or solver stopped in the last step, by label."""
        return {
            name: f"{reason} ({remark})" if remark else str(reason)
            for name, (reason, remark) in self._run_info.stops.items()
        }

    @property
    def evaluations(self) -> int:
        """How often this object has called a closure."""
        return self._run_info.evaluations

    @unwrapping
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The config's `groups` divide it, and it may have `nodes` of its own."""
        if self._building:
            self._append(param_group)
            return
        passed = read_params([param_group])
        before = list(self.param_groups), self._infos
        try:
            self._infos = self._infos | self._identify(passed.infos, passed.modules) | self._infos
            self._append(passed.groups[0])
            self._bind_added(self.param_groups[len(before[0]) :])
        except Exception:
            self.param_groups[:], self._infos = before
            raise
        self._passed.groups += passed.groups
        self._passed.infos |= passed.infos

    def _append(self, group: dict[str, Any]) -> None:
        groups = self.param_groups
        if not set(group["params"]).isdisjoint(self._params()):
            raise ValueError("some parameters appear in more than one parameter group")
        try:
            for part in divided(group, self._infos, self.spec._blueprint):
                self.param_groups = []  # Or torch would refuse named beside unnamed groups.
                super().add_param_group(part)
                groups += self.param_groups
        finally:
            self.param_groups = groups

    @unwrapping
    def state_dict(self) -> dict[str, Any]:
        self._ready_to_save()
        saved, params = super().state_dict(), self._params()
        if all(map(floats.has_float64, {param.device for param in params})):
            saved["state"] = {key: floats.as_saved(own) for key, own in saved["state"].items()}
        if called_from("torch.distributed.checkpoint"):
            # It names parameters itself, and would look for this key in checkpoints that lack it.
            for group in saved["param_groups"]:
                group.pop("param_names", None)
        for group in saved["param_groups"]:
            group.pop(SCHEDULED_LR, None)
        progress = checkpoint.Progress(self._training, self._steps, self._total_steps)
        header = checkpoint.header(
            self.spec._resolved, params, self._infos, self._passed, self._live, progress
        )
        if coded := [index for index, is_coded in checkpoint.coded(saved).items() if is_coded]:
            header["coded"] = coded
        first = saved["param_groups"][0]
        first[KEY] = json.dumps(note_of(first) | {"checkpoint": header})
        return saved

    @unwrapping
    def load_state_dict(self, state_dict: dict[str, Any], settings: bool | None = None) -> None:
        """Continues a run of optzero or of `torch.optim`.

        Without `settings`, only its buffers are taken. By default the config's `on_load` decides.
        """
        if settings is None:
            settings = self.spec._blueprint.on_load == "checkpoint"
        state_dict = copy(state_dict)
        for before in torch_compat.load_hooks(self, "pre"):
            replacement = before(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        self._ready()
        loaded = load(self, state_dict, settings)
        if loaded.resolved is not self.spec._resolved:
            self.spec = Spec.__new__(Spec)
            self.spec._resolved = loaded.resolved
        self.param_groups, self._infos = loaded.groups, loaded.infos
        self._training, self._steps, self._total_steps = loaded.progress
        self.defaults.update(defaults_of(self.spec._blueprint))
        self._adopt(loaded.engine, loaded.live)
        for message in loaded.warnings:
            warn(message, StateWarning)
        for after in torch_compat.load_hooks(self, "post"):
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._ready_to_save()
        kept = ("spec", "_passed", "_infos", "_live", "_training", "_norms")
        own = {
            name: getattr(self, name) for name in (*kept, "_steps", "_total_steps", "_partition")
        }
        # Pickle would write the whole of a bucket for each view of it.
        state = {p: {k: copied(v) for k, v in entries.items()} for p, entries in self.state.items()}
        if isinstance(group := self._run_info.replicas.given, str):  # A group cannot be copied.
            own["process_group"] = group
        return super().__getstate__() | own | {"state": defaultdict(dict, state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)
        self._passed = state.get("_passed") or Passed()  # The first release kept none.
        self._start_afresh()
        self._run_info.replicas = Replicas(vars(self).pop("process_group", None))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({repr(self.spec).removeprefix('Spec(')}"


# A host that compiles its whole training step must not trace the engine.
_watched_step = torch_compat.never_traced(Modular.profile_hook_step(Modular._step))


def build(
    params: Any,
    source: Source = None,
    *,
    model: nn.Module | None = None,
    process_group: Any = None,
    **overrides: Any,
) -> "Modular":
    """An optimizer for `params`, from a config and overrides as `Spec.load` takes them.

    `model` is the module that owns bare tensors. Without it, that is searched for if the config
    depends on names, roles or layouts.

    `process_group` names the ranks that hold copies of the parameters and take every step together,
    which then share out matrix factorisations: a `ProcessGroup`, "world", or "self" for no others.
    """
    return Spec.load(source, **overrides)(params, model=model, process_group=process_group)


class Optimizer(Modular):
    """A `Modular` whose constructor takes a config's keys: the usual `_target_` for Hydra."""

    def __init__(
        self,
        params: Any,
        lr: Any = UNSET,
        *,
        weight_decay: Any = UNSET,
        betas: Any = UNSET,
        eps: Any = UNSET,
        momentum: Any = UNSET,
        preset: Any = UNSET,
        chain: Any = UNSET,
        nodes: Any = UNSET,
        groups: Any = UNSET,
        seed: Any = UNSET,
        compile: Any = UNSET,
        state_dtype: Any = UNSET,
        rounding: Any = UNSET,
        buckets: Any = UNSET,
        unknown_keys: Any = UNSET,
        prepend: Any = UNSET,
        append: Any = UNSET,
        lr_like: Any = UNSET,
        lr_scale: Any = UNSET,
        layer_decay: Any = UNSET,
        schedules: Any = UNSET,
        total_steps: Any = UNSET,
        on_load: Any = UNSET,
        model: Any = None,
        process_group: Any = None,
        **config: Any,
    ) -> None:
        # LightningCLI accepts only the arguments that a signature names.
        named = {name: value for name, value in locals().items() if name not in _NO_KEYS}
        given = {name: value for name, value in named.items() if not _is_unset(value)}
        self._set_up(params, Spec(**given, **config), model, process_group)


def _is_unset(value: object) -> bool:
    return value is ... or (isinstance(value, str) and value == UNSET)


def _check_model(model: object, passed: Passed) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is the module that owns the parameters, not {type(model)}.")
    if passed.infos.keys().isdisjoint(model.parameters()):
        raise ValueError(
            f"None of the parameters belongs to `model`, a {type(model).__name__}. Pass the "
            "module that they came from, and not a copy of it."
        )
