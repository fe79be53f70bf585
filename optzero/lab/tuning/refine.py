"""The second stage: changes a leader's best settings a little, and keeps what helps.

Each field and each edit is first tried alone, which shows what it is worth. The decays that
suit the run's length least come first. After that, a few change at once. Optuna's TPE sampler
chooses the values, near those of the best run so far, but for the first of a decay, where it would
leap to the far end for want of anything to go by.
"""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from optzero.core.errors import optional_import
from optzero.core.fields import SearchRange
from optzero.lab.training.ledger import Facts, Trial
from optzero.lab.tuning.bracket import Bracket
from optzero.lab.tuning.edits import EDITS

Settings = dict[str, float]

_WINDOW = 0.3
"""How far from the best value the sampler may go, as a share of the range."""

_LEAST_MOVE = 0.05
"""A change by less than this share of the range would be lost in the noise of one seed."""

_HORIZON = 0.05
"""A decay is first moved towards a horizon of this share of the run."""


@dataclass(frozen=True)
class Axis:
    """One searched number, seen on a scale from 0 to 1."""

    span: SearchRange
    default: float | None
    whole: bool = False

    def to_unit(self, value: float) -> float:
        low, high = self._warp(self.span.low), self._warp(self.span.high)
        return (self._place(value) - low) / (high - low)

    def from_unit(self, unit: float) -> float:
        low, high = self._warp(self.span.low), self._warp(self.span.high)
        value = low + unit * (high - low)
        if self._is_decay:
            return 1 - float(f"{math.exp(value):.2g}")
        value = math.exp(value) if self.span.log else value
        return round(value) if self.whole else float(f"{value:.3g}")

    def first_decay(self, steps: int) -> float | None:
        """The default with its horizon longer or shorter by √10, as suits a run of `steps`."""
        if not (self._is_decay and steps and self.default is not None):
            return None
        factors = (10**-0.5, 10**0.5)
        if (1 - self.default) * _HORIZON * steps < 1:
            factors = factors[::-1]
        moved = (self.from_unit(self.to_unit(1 - (1 - self.default) * f)) for f in factors)
        return next((round(v, 15) for v in moved if not math.isclose(v, self.default)), None)

    def misfit(self, steps: int) -> float:
        """How far a decay's horizon could move towards the one that suits a run of `steps`."""
        if not (self._is_decay and steps and self.default is not None):
            return 0
        suited = 1 - 1 / (_HORIZON * steps)
        return abs(self._place(suited) - self._place(self.default))

    @property
    def _is_decay(self) -> bool:
        """A beta acts through its horizon, `1 / (1 - beta)`."""
        return 0.5 <= self.span.low < self.span.high < 1

    def _place(self, value: float) -> float:
        return self._warp(min(max(value, self.span.low), self.span.high))

    def _warp(self, value: float) -> float:
        if self._is_decay:
            return math.log(1 - value)
        return math.log(value) if self.span.log else value


class Refiner:
    """Proposes settings for one contestant, from those of its `trials` that are done."""

    def __init__(
        self,
        bracket: Bracket,
        trials: Sequence[Trial],
        badness: Callable[[Trial], float],
        patterns: Sequence[str],
        facts: Facts,
    ) -> None:
        self._bracket, self._badness, self._steps = bracket, badness, facts.steps
        self._trials = [t for t in trials if t.contestant == bracket.contestant.name]
        self._best = min(self._trials, key=badness).settings
        self._axes = {
            each.name: Axis(each.span, _number(each.value), each.whole)
            for pattern in patterns
            for each in bracket.contestant.dimensions
            if each.matches(pattern)
        }
        if "lr" in self._axes:
            low, high = (bracket.lr(bracket.best_rung + side) for side in (-1, 1))
            self._axes["lr"] = Axis(SearchRange(low, high, log=True), None)
        fields = (name for name in self._axes if name != "lr")
        self._fields = sorted(fields, key=lambda name: -self._axes[name].misfit(self._steps))
        self._edits = {}
        for name, edit in EDITS.items():
            if (start := edit.start(facts)) is not None:
                self._edits[name], span = start
                if span is not None and name in self._best:
                    self._axes[name] = Axis(span, None, edit.whole)

    def proposals(self, draw: random.Random) -> Iterator[Settings]:
        """Settings to try next, in order. The caller passes over repeats and invalid ones."""
        tried = {name for trial in self._trials for name in trial.settings}
        if "lr" in self._axes and not any(trial.stage == "refine" for trial in self._trials):
            yield self._best | {"lr": self._between_rungs()}
        for name in chain.from_iterable(zip_longest(self._edits, self._fields)):
            if name in self._edits and name not in tried:
                yield self._best | {name: self._edits[name]}
            elif name is not None and name not in tried:
                first = self._axes[name].first_decay(self._steps)
                yield self._best | ({name: first} if first else self._sample([name], draw))
        for _ in range(30 * bool(self._axes)):
            count = min(len(self._axes), draw.randint(1, 3))
            change = self._sample(draw.sample(list(self._axes), count), draw)
            if any(self._is_moved(name, change) for name in change):
                yield self._best | change

    def _is_moved(self, name: str, change: Settings) -> bool:
        old, new = self._unit(name, self._best), self._unit(name, change)
        return old is None or new is None or abs(new - old) >= _LEAST_MOVE

    def _between_rungs(self) -> float:
        """The rate half-way from the best rung to the better of its neighbours."""
        rung, scores = self._bracket.best_rung, self._bracket.scores
        side = min((1, -1), key=lambda side: scores.get(rung + side, math.inf))
        return self._bracket.lr(rung + side / 2)

    def _sample(self, names: list[str], draw: random.Random) -> Settings:
        optuna = optional_import("optuna", extra="tune")
        kinds = optuna.distributions
        interval = getattr(kinds, "FloatDistribution", None) or kinds.UniformDistribution
        space = {name: interval(*self._window(name)) for name in names}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=draw.getrandbits(31))
            study = optuna.create_study(sampler=sampler)
            optuna.logging.set_verbosity(verbosity)
            # Places stand in for scores, since a stopped or diverged run has none.
            for place, trial in enumerate(sorted(self._trials, key=self._badness)):
                units = {name: self._unit(name, trial.settings) for name in names}
                if all(
                    u is not None and space[n].low <= u <= space[n].high for n, u in units.items()
                ):
                    done = optuna.trial.create_trial(params=units, distributions=space, value=place)
                    study.add_trial(done)
            chosen = study.ask(space).params
        return {name: round(self._axes[name].from_unit(chosen[name]), 15) for name in names}

    def _unit(self, name: str, settings: Settings) -> float | None:
        value = settings.get(name, self._axes[name].default)
        return None if value is None else self._axes[name].to_unit(value)

    def _window(self, name: str) -> tuple[float, float]:
        centre = self._unit(name, self._best)
        if centre is None:
            return 0, 1
        reach = _WINDOW if 0 < centre < 1 else 2 * _WINDOW
        return max(0, centre - reach), min(1, centre + reach)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) else None
