"""The error that each optimizer reaches on the `pinn` task in the same CPU time.

Adam is torch's fused one with a cosine schedule over the budget, at several learning rates.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

import optzero
from optzero.lab.tasks.pinn import Poisson


class OutOfTime(Exception):
    pass


class Timed:
    """The task's closure, which raises once the budget is spent."""

    def __init__(self, seconds: float, seed: int) -> None:
        torch.manual_seed(seed)
        self.task = Poisson()
        self.calls = 0
        self._seconds, self._start = seconds, time.process_time()

    @property
    def spent(self) -> float:
        return (time.process_time() - self._start) / self._seconds

    def __call__(self) -> Tensor:
        if self.spent >= 1:
            raise OutOfTime
        self.calls += 1
        self.task.zero_grad()
        loss = self.task().square().sum()
        loss.backward()
        return loss


def adam(closure: Timed, lr: float) -> None:
    optimizer = torch.optim.Adam(closure.task.parameters(), fused=True)
    while True:
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * closure.spent)) / 2
        optimizer.step(closure)


def torch_lbfgs(closure: Timed) -> None:
    """The schedule of the preset `adam_then_lbfgs`, from torch's optimizers."""
    params = list(closure.task.parameters())
    first = torch.optim.Adam(params, lr=0.01, fused=True)
    for _ in range(500):
        first.step(closure)
    second = torch.optim.LBFGS(
        params, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )
    while closure.spent < 0.99:  # An error in mid-search would leave it at a trial point.
        second.step(closure)


def preset(closure: Timed, name: str) -> None:
    optzero.minimize(closure, closure.task, preset=name, max_steps=sys.maxsize, gtol=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["adam_then_lbfgs", "ssbroyden"])
    parser.add_argument("--seconds", type=float, default=20, help="CPU time of each run")
    parser.add_argument("--lrs", type=float, nargs="*", default=[0.003, 0.01, 0.03, 0.1, 0.3])
    parser.add_argument("--no-torch-lbfgs", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer pays for torch's lazy imports.
    runs: dict[str, Callable[[Timed], None]] = {
        **{f"torch Adam, lr {lr}": partial(adam, lr=lr) for lr in args.lrs},
        **({} if args.no_torch_lbfgs else {"torch Adam, then LBFGS": torch_lbfgs}),
        **{name: partial(preset, name=name) for name in args.presets},
    }
    print(f"{'':24}{'evaluations':>12}{'loss':>10}{'error':>10}")
    for name, run in runs.items():
        closure = Timed(args.seconds, args.seed)
        with suppress(OutOfTime):
            run(closure)
        with torch.no_grad():
            found = closure.task.evaluate()
        print(f"{name:24}{closure.calls:12}{found['loss']:10.1e}{found['error']:10.1e}", flush=True)


if __name__ == "__main__":
    main()
