"""The loop of `minimize`, with its budgets."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from optzero.core.node import Chain, walk
from optzero.core.objective import Objective
from optzero.engine.autocast import shielded
from optzero.engine.closure.call import takes_backward
from optzero.minimization.arguments import check, read_bounds
from optzero.minimization.fit import Fit
from optzero.minimization.result import Reason, Result
from optzero.minimization.robust import NEEDS_RESIDUALS, Robust
from optzero.minimization.tolerances import GradientTest, Reading, Stall, penalties_of
from optzero.nodes.control.routing import Switch
from optzero.optimizer.modular import Modular, Source, build
from optzero.optimizer.repeating import repeating

MAX_STEPS = 500


def minimize(
    closure: Callable[..., Any],
    params: Any,
    source: Source = None,
    *,
    max_steps: int | None = None,
    gtol: float | None = None,
    ftol: float = 0.0,
    xtol: float = 0.0,
    bounds: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    callback: Callable[[Result], object] | None = None,
    max_evals: int | None = None,
    max_seconds: float | None = None,
    progress: bool = False,
    **config: Any,
) -> Result:
    """Changes `params` in place to minimise `closure`, which must be the same function throughout.

    `source` and `config` are as for `build`. With no chain or preset, the preset is `lbfgs`.
    `bounds` has one `(lower, upper)` for each parameter tensor, each a number, a tensor or None.
    For residuals, `loss` and `f_scale` are those of SciPy's `least_squares`. The result's `reason`
    is the first of these that holds:

    - `non_finite`: the loss or the gradient is not finite. A step that led there is undone.
    - `gtol`: no entry of the projected gradient is larger than this. By default that is 1e-8, and
      the test also allows for the problem's units.
    - `ftol`: a step changed the loss by less than this share of it.
    - `xtol`: a step changed each variable `x` by less than `xtol * (xtol + abs(x))`.
    - `stalled`: the searches make no more progress, as happens at the limit of precision.
    - `callback`: given the result so far, it has returned true or raised `StopIteration`.
    - `max_steps`: by default 500, counted from the last turn of a `Switch`.
    - `max_evals`, `max_seconds`: a further call of the closure would exceed the budget.
    """
    budgets = {"max_steps": max_steps, "max_evals": max_evals, "max_seconds": max_seconds}
    options = {"loss": loss, "f_scale": f_scale, "callback": callback, "progress": progress}
    check(closure, gtol=gtol, ftol=ftol, xtol=xtol, **budgets, **options)
    if source is None and not {"chain", "preset"} & config.keys():
        config["preset"] = "lbfgs"
    optimizer = build(params, source, **config)
    chain = optimizer.spec._blueprint.chain
    steps = _default_steps(chain) if max_steps is None else max_steps
    robust = None if loss == "linear" else Robust(loss, float(f_scale))
    with shielded(closure) as own, _progress_bar(progress, steps) as show:
        run = _Run(optimizer, own, robust, max_evals, max_seconds)
        optimizer._ready().confine(read_bounds(bounds, run.names, chain))
        with repeating(optimizer._binding, run.closure) as objective:
            watchers = [watcher for watcher in (show, callback) if watcher is not None]
            return run.result(run.descend(objective, steps, gtol, ftol, xtol, watchers))


class _Spent(BaseException):
    """Leaves a step, through whatever nodes are running, when a budget has run out."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class _Run:
    """One call of `minimize`. `here` is the last point at which a step has ended."""

    here: Reading

    def __init__(
        self,
        optimizer: Modular,
        closure: Callable[..., Any],
        robust: Robust | None,
        max_evals: int | None,
        max_seconds: float | None,
    ) -> None:
        self._optimizer, self._own, self._robust = optimizer, closure, robust
        self.names = _names(optimizer)
        self.steps = self._calls = 0
        self._stops: dict[str, str] = {}
        deadline = None if max_seconds is None else time.monotonic() + max_seconds

        @wraps(closure)  # So that an argument `backward` still shows.
        def counted(**flag: bool) -> Any:
            if self._calls == max_evals:
                raise _Spent("max_evals")
            if self._calls and deadline is not None and self._is_past(deadline):
                raise _Spent("max_seconds")
            self._calls += 1
            return closure(**flag) if robust is None else robust.softened(closure(**flag))

        self.closure = counted

    def descend(
        self,
        objective: Callable[[], Objective],
        max_steps: int,
        gtol: float | None,
        ftol: float,
        xtol: float,
        watchers: list[Callable[[Result], object]],
    ) -> Reason:
        optimizer = self._optimizer
        penalties = penalties_of(optimizer._ready())
        optimizer._ready().move_inside()

        def read() -> Reading:
            return Reading(optimizer._ready(), objective(), penalties)

        self.here = read()
        if self._robust and not self.here.is_residual:
            raise RuntimeError(f"The loss {self._robust.name} {NEEDS_RESIDUALS}")
        if not self.here.finite:
            return "non_finite"
        test, stall = GradientTest(gtol, self.here, optimizer._ready()), Stall(self.here)

        def verdict(before: Reading, here: Reading) -> Reason | None:
            change, step = abs(here.value - before.value), (here.point - before.point).abs()
            if test.met(here):
                return "gtol"
            if step.any():  # A step that was rejected says nothing about convergence.
                if change < ftol * abs(before.value):
                    return "ftol"
                if xtol and (step < xtol * (xtol + here.point.abs())).all():
                    return "xtol"
            if stall.reached(
                before, here, [why for why, _ in optimizer._binding.run_info.stops.values()]
            ):
                return "gtol" if test.met_at_stall(here) else "stalled"
            return None

        reason: Reason | None = "gtol" if test.met(self.here) else None
        while reason is None and self.steps < max_steps:
            try:
                optimizer.step(self.closure)
                after = read()
            except _Spent as spent:
                return self._gone_back(spent.reason)
            self.steps, self._stops = self.steps + 1, optimizer.stops
            if not after.finite:
                return self._gone_back("non_finite")
            before, self.here = self.here, after
            reason = verdict(before, after)
            if watchers and _objects(watchers, self.result(reason or "running")):
                reason = reason or "callback"
        return reason or "max_steps"

    def result(self, reason: Reason) -> Result:
        here, optimizer = self.here, self._optimizer
        result = Result(
            here.loss, here.gradient_norm, self.steps, self._calls, reason, self._stops, optimizer
        )
        vars(result)["_fit"] = self._fit()
        return result

    def _fit(self) -> Fit | str:
        if not self.here.is_residual:
            return f"A Jacobian, a covariance or a standard error {NEEDS_RESIDUALS}"
        if not self.here.is_fit:
            return "DistributedDataParallel spreads the residuals over its ranks. Use one process."
        engine = self._optimizer._ready()
        owners = [param.owner for param in engine.params]
        pairs = zip(owners, self.here.params, strict=True)
        values = {owner: value for owner, value in pairs if owner.requires_grad}
        bounds = {owners[index]: ends for index, ends in engine.region.intervals.items()}
        call = partial(self._own, backward=True) if takes_backward(self._own) else self._own
        return Fit(call, self._robust, self.names, values, bounds)

    def _gone_back(self, reason: Reason) -> Reason:
        engine = self._optimizer._ready()
        engine.assign(engine.params, self.here.params)
        return reason

    def _is_past(self, deadline: float) -> bool:
        """By the clock of any rank, since all must leave a step together."""
        engine = self._optimizer._binding.engine
        assert engine is not None
        votes = torch.tensor(float(time.monotonic() > deadline), device=engine.params[0].device)
        return bool(engine.runtime.replicas.sum_(votes))


def _objects(watchers: list[Callable[[Result], object]], result: Result) -> bool:
    """Shows the result so far to each watcher, and says whether one wants the run to end."""
    try:
        with torch.enable_grad():
            answers = [watcher(result) for watcher in watchers]
        return any(answers)
    except StopIteration:
        return True


def _names(optimizer: Modular) -> dict[Tensor, str]:
    """The parameters in the order in which they were given, which `groups` may have changed."""
    given = [
        param for group in optimizer._binding.roster.passed.groups for param in group["params"]
    ]
    infos = optimizer._binding.roster.infos
    return {p: next(iter(infos[p].names), f"parameter {i}") for i, p in enumerate(given)}


def _default_steps(chain: Chain) -> int:
    turns = [sum(node.ends()[-1:]) for _, node in walk(chain, False) if isinstance(node, Switch)]
    return MAX_STEPS + sum(turns)


@contextmanager
def _progress_bar(wanted: bool, steps: int) -> Iterator[Callable[[Result], None] | None]:
    """If wanted, a function that shows a result on a bar on standard error."""
    if not wanted:
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=steps)
        yield lambda r: bar.update(task, completed=r.steps, description=f"loss {r.loss:.6g}")
