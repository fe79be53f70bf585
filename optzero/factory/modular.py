"""The optimizer."""

import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from optzero.core.engine.ambient import in_special_mode, outside_autograd, shielded
from optzero.core.engine.evaluator import Tally
from optzero.core.engine.monitor import Monitor
from optzero.core.engine.params import LOW_PRECISION, SHARED
from optzero.core.engine.store import Saved
from optzero.core.engine.stretch import ROUNDING
from optzero.core.engine.view import NodeView
from optzero.core.errors import warn
from optzero.core.node import Trait, any_has
from optzero.core.objective import Objective
from optzero.factory import checkpoint
from optzero.factory.binding import Bound
from optzero.factory.explain import explain
from optzero.factory.groups import KEY, announce, defaults_of, divided, note_of
from optzero.factory.hosts import unwrapping, warn_if_lightning_ignores_modes
from optzero.factory.params import batch_norms, read_groups
from optzero.factory.spec import Spec

M = TypeVar("M", bound="Modular")


class Modular(Bound):
    """An optimizer made of a chain of nodes: `Modular(model, Adam(), WeightDecay(0.01), lr=3e-4)`.

    The keywords are a config's top-level keys.
    """

    def __init__(self, params: Any, *chain: Any, **config: Any) -> None:
        entries = chain[0] if len(chain) == 1 and isinstance(chain[0], list | tuple) else chain
        if entries and "chain" in config:
            raise TypeError("Give the chain as arguments or as `chain=`, not as both.")
        self._set_up(params, Spec(**config, **({"chain": list(entries)} if entries else {})))

    @classmethod
    def _from_spec(cls: type[M], params: Any, spec: Spec) -> M:
        optimizer = cls.__new__(cls)
        optimizer._set_up(params, spec)
        return optimizer

    def _set_up(self, params: Any, spec: Spec) -> None:
        groups, self._infos = read_groups(params)
        if not self._infos:
            raise ValueError("optimizer got an empty parameter list")
        self.spec = spec
        self._training = True
        self._live = {}
        probes = any_has(spec._blueprint.chain, Trait.PROBES)
        self._norms = batch_norms(params) if probes else []
        self._start_afresh()
        self._building = True
        super().__init__(groups, defaults_of(spec._blueprint))
        self._building = False
        announce(spec._blueprint, self._infos.values())
        self._rebind()

    def _start_afresh(self) -> None:
        self._engine = None
        self._monitor = None
        self._tally = Tally()
        self._itself = weakref.ref(self)
        self._modes_unused = self._has_modes()
        self._building = False

    def step(self, closure: Callable[..., Any] | None = None) -> Any:
        """Takes one step, and returns the closure's first loss."""
        # torch's wrapper for hooks and the profiler costs a quarter of a small model's step.
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        )
        if torch.compiler.is_compiling() or watched:
            return _watched_step(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[..., Any] | None = None) -> Any:
        if in_special_mode():
            with shielded(closure) as own:
                return self._step(own)
        if not self._training:
            raise RuntimeError("The optimizer is in eval mode. Call its train() before step().")
        if self._modes_unused:
            self._modes_unused = False
            warn_if_lightning_ignores_modes()
        with torch.set_grad_enabled(False):
            engine = self._current()
            point = engine.evaluate(closure)
            groups = engine.context.groups
            groups.read(self.param_groups)
            if groups.reshaped or self._woken():  # The closure may have thawed a parameter.
                engine = self._rebind()
                point = engine.evaluate(closure, begun=point)
            returned = point.returned
            engine.step(point)
        return returned

    @contextmanager
    def _repeating(self, closure: Callable[..., Any]) -> Iterator[Callable[[], Objective]]:
        """A block in which every step has this closure, and the closure never changes.

        It gives a function for the objective at the present parameters. That costs no call of
        the closure beyond those of the steps. `.grad` is cleared here, and restored afterwards.
        """
        params = self._params()
        grads = [param.grad for param in params]

        def objective() -> Objective:
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if grad is None else torch.zeros_like(grad)
            return self._ready().look_ahead(closure)

        self._tally.repeatable = True
        try:
            with torch.no_grad():
                yield objective
        finally:
            self._tally.repeatable = False
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            torch.autograd.graph.increment_version(params)
            self._rebind()  # The old engine holds evaluations of this closure.

    @property
    def training(self) -> bool:
        """False while a schedule-free chain has given the model its evaluation parameters."""
        return self._training

    @unwrapping
    def train(self, mode: bool = True) -> None:
        """Gives the model its training parameters. Only schedule-free chains have others."""
        self._modes_unused = False
        if mode != self._training and self._has_modes():
            with outside_autograd():
                self._ready().set_mode(mode)
            self._training = mode

    def eval(self) -> None:
        """Gives the model the parameters on which it should be evaluated and saved."""
        self.train(False)

    @unwrapping
    def explain(self) -> str:
        """The tree with its resolved values, which parameters go where, and the state's size."""
        return explain(self.spec._blueprint, self._ready(), self.param_groups)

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

    @property
    def stops(self) -> dict[str, str]:
        """Why each search or solver stopped in the last step, by label."""
        return dict(self._engine.context.stops) if self._engine else {}

    @property
    def evaluations(self) -> int:
        """How often this object has called a closure."""
        return self._tally.evaluations

    @unwrapping
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. The config's `groups` divide it, and it may have `nodes` of its own."""
        (group,), infos = read_groups([param_group])
        before, self._infos = list(self.param_groups), infos | self._infos
        try:
            for part in divided(group, self._infos, self.spec._blueprint):
                super().add_param_group(part)
            if not self._building:
                self._rebind()
        except Exception:
            self.param_groups[:] = before
            raise

    @unwrapping
    def state_dict(self) -> dict[str, Any]:
        self._ready()
        saved = super().state_dict()
        first = saved["param_groups"][0]
        first[KEY] = json.dumps(note_of(first) | {"checkpoint": self._header()})
        return saved

    @unwrapping
    def load_state_dict(self, state_dict: dict[str, Any], settings: bool = True) -> None:
        """Continues a saved run. Without `settings`, only its buffers are taken."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict.copy()) or state_dict
        self._ready()
        ours, params = self._header(), self._params()
        theirs = checkpoint.read(state_dict, ours, self.param_groups)
        saved, spec, groups = state_dict["param_groups"], self.spec, self.param_groups
        changed = checkpoint.differences(theirs, ours, saved, groups) if settings else []
        if settings:
            spec = checkpoint.saved_spec(theirs, spec) if changed else spec
            groups = [_restored(old, new) for old, new in zip(saved, groups, strict=True)]
        keys = [key for group in saved for key in group["params"]]
        live = {p: note for p, note in zip(params, theirs["params"], strict=True) if note["live"]}
        with outside_autograd():
            state: Saved = defaultdict(dict)
            for param, key in zip(params, keys, strict=True):
                if entries := state_dict["state"].get(key):
                    state[param] = {name: _copied(value) for name, value in entries.items()}
            # torch.distributed.checkpoint drops the state of frozen parameters.
            dropped = {p for p in live if not p.requires_grad and p not in state}
            dropped = set() if dropped == set(live) else dropped
            engine = self._bind(spec, groups, state, live, None)
        for owner, key, why in engine.store.gaps:
            rounded = getattr(torch, live[owner.home]["dtype"]) in LOW_PRECISION
            excused = owner.home in dropped and not key.startswith(SHARED)
            if not excused and (key != ROUNDING or rounded):
                raise checkpoint.refusal(
                    f"{key} of {owner.name} {why}. Load a whole checkpoint, into an optimizer "
                    "whose settings call for the same buffers as when it was saved."
                )
        self.spec, self.param_groups, self._training = spec, groups, theirs["training"]
        self.defaults.update(defaults_of(spec._blueprint))
        self._adopt(engine, live)
        if changed:
            warn(
                f"The checkpoint's settings replace this optimizer's: {'; '.join(changed)}. "
                "Load with settings=False to take its buffers alone."
            )
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._ready()
        own = {
            name: vars(self)[name] for name in ("spec", "_infos", "_live", "_training", "_norms")
        }
        # Pickle would write the whole of a bucket for each view of it.
        state = {
            p: {k: _copied(v) for k, v in entries.items()} for p, entries in self.state.items()
        }
        return super().__getstate__() | own | {"state": defaultdict(dict, state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)
        self._start_afresh()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({repr(self.spec).removeprefix('Spec(')}"

    def _has_modes(self) -> bool:
        return any_has(self.spec._blueprint.chain, Trait.MODES)

    def _header(self) -> dict[str, Any]:
        infos = [self._infos[param] for param in self._params()]
        return checkpoint.header(self.spec, infos, self._live, self._training)


# A host that compiles its whole training step must not trace the engine.
_watched_step = _disable_dynamo(Modular.profile_hook_step(Modular._step))


class Optimizer(Modular):
    """A `Modular` whose constructor takes a config's keys: the usual `_target_` for Hydra."""

    def __init__(
        self,
        params: Any,
        lr: Any = ...,
        *,
        weight_decay: Any = ...,
        betas: Any = ...,
        eps: Any = ...,
        momentum: Any = ...,
        **config: Any,
    ) -> None:
        words = {"weight_decay": weight_decay, "betas": betas, "eps": eps, "momentum": momentum}
        given = {name: value for name, value in {"lr": lr, **words}.items() if value is not ...}
        self._set_up(params, Spec(**given, **config))


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _restored(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    note = {name: value for name, value in note_of(saved).items() if name != "checkpoint"}
    group = {name: _copied(value) for name, value in saved.items() if name != "params"}
    return {"params": own["params"], **group, KEY: json.dumps(note)}
