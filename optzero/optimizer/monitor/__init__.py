"""Measures a run's health: the sizes of gradients and steps, and the first value that is NaN."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.core.accumulation import calls_per_update
from optzero.core.errors import warn
from optzero.core.node import Trait, any_has, label, walk
from optzero.core.stops import Stop
from optzero.engine.closure.gradients import Gradients
from optzero.engine.engine import Engine
from optzero.engine.watch import ACTED, GRADIENT, STEP, WEIGHT, Watch
from optzero.optimizer.monitor.faults import Faults
from optzero.optimizer.monitor.places import Places
from optzero.optimizer.roster import Roster

_FEWEST_READINGS, _MOST_READINGS, _MOST_FIGURES = 16, 200, 50_000  # That `history` has room for.
_SKIPS = (Stop.NON_FINITE_GRADIENT, Stop.SPIKE)


class Reading(NamedTuple):
    """The figures of a measured step, less the nodes' `norm` and `seconds`.

    `update_rms/NAME` is the root mean square of the entries of a parameter's step.
    """

    step: int
    figures: dict[str, float]


class Monitor:
    """Measures every Nth update, and looks out for values that are not finite at all of them.

    Attributes:
        every: That N, or 0 while the monitor is off.
        step: The update that was last measured, or 0.
        metrics: Its figures: `grad_norm` and `update_norm`; `grad_norm/NAME` and
            `update_ratio/NAME` for each parameter; `LABEL/KEY` for what a node reports of itself;
            and `PATH.LABEL/norm` and `/seconds` for each node's output and time.
        history: Readings from the whole run, thinned out as it grows.
        skipped: How many steps each guard has refused since the monitor began.

    Examples:
        >>> x = torch.tensor([3.0], requires_grad=True)
        >>> optimizer = optzero.build([x], chain=["Sign"], lr=0.5)
        >>> monitor = optimizer.monitor()
        >>> _ = optimizer.step(lambda: x.square().sum())
        >>> monitor.step, monitor.metrics["update_norm"], monitor.first_nan
        (1, 0.5, None)
    """

    def __init__(self, roster: Roster, every: int) -> None:
        self.every = every
        self.step = 0
        self.metrics: dict[str, float] = {}
        self.history: list[Reading] = []
        self.skipped: Counter[str] = Counter()
        self.sees_a_part = False
        self.places = Places(roster)
        self.faults = Faults(self.places)
        self._summary: dict[str, float] = {}
        self._readers: set[Hashable] = set()
        self._calls_per_update = 0  # Known from the first step on.
        self._estimates = False
        self._due = False
        self._calls = self._readings = 0
        self._stride = 1  # `history` has one in so many readings, and the latest.
        self._seen: Counter[str] = Counter()
        self._acted: Counter[str] = Counter()

    @property
    def first_nan(self) -> tuple[str, str] | None:
        """The node (or "gradient") and the parameter where a value first stopped being finite."""
        fault = self.faults.first
        return fault and (fault.source, fault.parameter)

    def take(self, reader: Hashable = None) -> dict[str, float]:
        """The latest figures for a logger, as in `wandb.log(monitor.take())` after each step.

        Args:
            reader: Tells several loggers apart, so that each gets the figures once.

        Returns:
            The figures, with a large model's parameters summed up by block and role. Empty, if
            they have been taken already.

        Examples:
            >>> x = torch.tensor([3.0], requires_grad=True)
            >>> optimizer = optzero.build([x], preset="adamw", monitor=1)
            >>> _ = optimizer.step(lambda: x.square().sum())
            >>> optimizer.monitor().take()["grad_norm"], optimizer.monitor().take()
            (6.0, {})
        """
        if reader in self._readers:
            return {}
        self._readers.add(reader)
        return dict(self._summary)

    def follow(self, engine: Engine, point: Gradients) -> None:
        """Has the engine take a step, and looks at as much of it as is due."""
        if not self._calls:
            self._calls_per_update = calls_per_update(engine.chain)
            self._estimates = any_has(engine.chain, Trait.ESTIMATES, solvers=False)
        call, run_info = engine.runtime.hyperparameters.coming_step, engine.runtime.run_info
        step = -(-call // self._calls_per_update)
        self._calls += 1
        self._due |= call % (self.every * self._calls_per_update) == 0
        grads = () if self._estimates else point.grads
        if not (self.faults.suspects(engine.params, grads, step) or self._due):
            engine.step(point)
            if run_info.stops and Stop.NON_FINITE_GRADIENT in self._count_skips(engine):
                self._look(engine, point, step)  # The guard has kept the evidence.
            return
        watch = run_info.watch = self._look(engine, point, step)
        try:
            engine.step(point)
        finally:
            run_info.watch = None
            self.faults.after(watch, step)
        if Stop.ACCUMULATING not in self._count_skips(engine) and self._due:
            self._due = False
            self._publish(engine, watch, call // self._calls_per_update)

    def _look(self, engine: Engine, point: Gradients, step: int) -> Watch:
        """A watch that has seen what a step starts from."""
        watch = Watch(self._estimates)
        self.places.follow(watch.look(WEIGHT, engine.params, point.params))
        if not self._estimates:
            watch.look(GRADIENT, engine.params, point.grads)
        self.faults.before(engine, watch, step)
        return watch

    def _count_skips(self, engine: Engine) -> list[str]:
        """Counts the guards that have refused this step, and gives all the nodes' reasons."""
        reasons = {name: reason for name, (reason, _) in engine.runtime.run_info.stops.items()}
        self.skipped.update(name for name, reason in reasons.items() if reason in _SKIPS)
        return list(reasons.values())

    def _publish(self, engine: Engine, watch: Watch, step: int) -> None:
        if self.sees_a_part and not self.step:
            warn(
                "Under FSDP1 and ZeRO the monitor's figures cover only the part of the model that "
                "this rank has stepped last. For those of the whole model, use FSDP2 or DDP."
            )
        watch.join_shards()
        weights, steps = watch.squares.pop(WEIGHT), watch.squares.pop(STEP, {})
        grads = watch.accumulated or watch.squares.get(GRADIENT, {})
        totals = {source: sum(own.values()) for source, own in watch.squares.items()}
        common = {"update_norm": math.sqrt(sum(steps.values()))}
        if not self._estimates:
            common["grad_norm"] = math.sqrt(sum(grads.values()))
        common |= self._shares(engine, totals) | dict(_reported(engine))
        rows = [
            (param, grads.get(param, 0.0), steps.get(param, 0.0), weight)
            for param, weight in weights.items()
            if param.owner.requires_grad or param in grads
        ]
        figures = common | self.places.figures(rows, not self._estimates, summed=False)
        self._summary = figures
        if self.places.are_many:
            self._summary = common | self.places.figures(rows, not self._estimates, summed=True)
        self.metrics = figures | {f"{name}/seconds": own for name, own in watch.seconds.items()}
        outputs = (source for source in totals if not source.endswith(ACTED))
        self.metrics |= {f"{source}/norm": math.sqrt(totals[source]) for source in outputs}
        self.step, self._readers = step, set()
        sizes = {
            f"update_rms/{self.places.of[param.owner].name}": math.sqrt(own / param.whole_size)
            for param, own in steps.items()
            if own
        }
        self._remember(Reading(step, figures | sizes))

    def _shares(self, engine: Engine, totals: dict[str, float]) -> dict[str, float]:
        """How often each clip has acted in the measured steps, and each guard in all steps."""
        clips = [source for source in totals if source.endswith(ACTED)]
        self._seen.update(clips)
        self._acted.update(source for source in clips if totals[source] > 0)
        shares = {source: self._acted[source] / seen for source, seen in self._seen.items()}
        for name in (label(node) for _, node in walk(engine.chain) if node.has(Trait.GUARDS)):
            skipped = self.skipped[name]
            shares |= {name + ACTED: skipped / self._calls, f"{name}/skipped": float(skipped)}
        return shares

    def _remember(self, reading: Reading) -> None:
        history = self.history
        if history and (self._readings - 1) % self._stride:
            history.pop()  # It was there only as the latest.
        while history and history[-1].step >= reading.step:
            history.pop()  # The run has gone back to a checkpoint.
        room = min(max(_MOST_FIGURES // len(reading.figures), _FEWEST_READINGS), _MOST_READINGS)
        if len(history) >= room:
            history[:], self._stride = history[::2], 2 * self._stride
        history.append(reading)
        self._readings += 1


def _reported(engine: Engine) -> Iterator[tuple[str, float]]:
    """The slots that nodes have declared `reported`. Of one for each tensor, the median."""
    labels = {path: label(node) for path, node in walk(engine.chain, solvers=False)}
    found: dict[str, list[Tensor]] = {}
    for (_, key), (param, slot) in engine.store.reserved.items():
        if slot.is_reported:
            path, _, name = key.removeprefix(param.prefix).rsplit(".", 2)
            value = engine.store.state[param.owner][key]
            if path in labels and value.numel():  # Else it is a solver's, or another rank has it.
                found.setdefault(f"{labels[path]}/{name}", []).append(value)
    for key, values in found.items():
        stacked = torch.stack([value.to(values[0].device) for value in values])
        yield key, statistics.median(stacked.tolist())
