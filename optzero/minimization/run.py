"""`minimize`, and its loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.node import Chain, walk
from optzero.core.objective import Objective
from optzero.engine.autocast import shielded
from optzero.engine.closure.call import takes_backward
from optzero.minimization.arguments import check, read_bounds
from optzero.minimization.budget import Budget, Spent
from optzero.minimization.fit import Fit
from optzero.minimization.result import Reason, Result
from optzero.minimization.robust import NEEDS_RESIDUALS, Robust
from optzero.minimization.tolerances import Convergence, Reading, penalties_of
from optzero.minimization.walls import step_inside, stop_short
from optzero.nodes.control.routing import Switch
from optzero.optimizer.constructors import build
from optzero.optimizer.modular import Modular, Source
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
    """Minimises a function of some parameters, which it changes in place.

    Args:
        closure: Returns the loss, or a tensor of residuals whose squares add up to it.
        params: A module or some tensors, as for `build`.
        source: A config, as for `build`. With no chain or preset, the preset is `lbfgs`.
        max_steps: By default 500, counted from the last turn of a `Switch`.
        gtol: Stops when no entry of the projected gradient is larger. By default that is 1e-8,
            and the test also allows for the problem's units.
        ftol: Stops when a step changes the loss by less than this share of it.
        xtol: Stops when a step changes each variable `x` by less than `xtol * (xtol + abs(x))`.
        bounds: A list with one `(lower, upper)` for each parameter tensor. Each side is a number,
            a tensor or None.
        loss: For residuals: `linear`, or a robust loss of SciPy's `least_squares`.
        f_scale: The size from which a robust loss treats a residual as an outlier.
        callback: Is given the result so far after each step. It ends the run by returning true
            or raising `StopIteration`.
        max_evals: The most calls of the closure.
        max_seconds: The time after which the closure is called no more.
        progress: Whether to show a bar on standard error.
        **config: Keys of the config, as for `build`.

    Returns:
        The final loss, the counts, and the `reason` for stopping. That is the name of one of the
        limits above, `stalled` if the searches get no further, or `non_finite`. A step that leads
        to a loss or a gradient that is not finite is undone.

    Examples:
        >>> x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        >>> result = optzero.minimize(lambda: (x - 3).square().sum(), [x], bounds=[(None, 2)])
        >>> result.converged, x.tolist()
        (True, [2.0, 2.0])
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
        run = _Run(optimizer, own, robust, Budget(optimizer._ready(), max_evals, max_seconds))
        given = read_bounds(bounds, run.names, chain)
        optimizer._ready().confine(given)
        with repeating(optimizer._binding, run.closure) as objective:
            watchers = [watcher for watcher in (show, callback) if watcher is not None]
            result = run.result(run.descend(objective, steps, gtol, ftol, xtol, watchers))
            optimizer._ready().confine(given)  # The run may have moved a bound by a rounding error.
            return result


class _Run:
    """One call of `minimize`. `here` is the last point at which a step has ended."""

    here: Reading

    def __init__(
        self, optimizer: Modular, closure: Callable[..., Any], robust: Robust | None, budget: Budget
    ) -> None:
        self._optimizer, self._own, self._robust, self._budget = optimizer, closure, robust, budget
        self.closure = budget.counted(robust.around(closure) if robust else closure)
        self.names = _names(optimizer)
        self.steps = 0
        self._stops: dict[str, str] = {}

    def descend(
        self,
        objective: Callable[[], Objective],
        max_steps: int,
        gtol: float | None,
        ftol: float,
        xtol: float,
        watchers: list[Callable[[Result], object]],
    ) -> Reason:
        """Takes steps until there is a reason to stop."""
        optimizer = self._optimizer
        penalties = penalties_of(optimizer._ready())
        optimizer._ready().move_inside()

        def read() -> Reading:
            return Reading(optimizer._ready(), objective(), penalties)

        self.here = read()
        if not self.here.finite and step_inside(optimizer._ready(), self.here):
            try:
                self.here = read()
            except Spent as spent:
                return self._gone_back(spent.reason)
        if self._robust and not self.here.is_residual:
            raise RuntimeError(f"The loss {self._robust.name} {NEEDS_RESIDUALS}")
        if not self.here.finite:
            return "non_finite"
        start, test = self.here, Convergence(gtol, ftol, xtol, self.here, optimizer._ready())
        reason: Reason | None = "gtol" if test.is_flat(start) else None
        while reason is None and self.steps < max_steps:
            try:
                optimizer.step(self.closure)
                after = read()
                self.steps, self._stops = self.steps + 1, optimizer.stops
                if not after.finite:
                    return self._gone_back("non_finite")
                before, self.here = self.here, after
                stops = [why for why, _ in optimizer._binding.run_info.stops.values()]
                reason = test.verdict(before, after, stops)
                is_due = reason == "stalled" or not (reason or self.steps % 10)
                if is_due and stop_short(optimizer._ready(), start, before, after):
                    self.here = read()
                    reason = test.resume(self.here)
            except Spent as spent:
                return self._gone_back(spent.reason)
            if watchers and _objects(watchers, self.result(reason or "running")):
                reason = reason or "callback"
        return reason or "max_steps"

    def result(self, reason: Reason) -> Result:
        here, calls = self.here, self._budget.calls
        result = Result(
            here.loss, here.gradient_norm, self.steps, calls, reason, self._stops, self._optimizer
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
