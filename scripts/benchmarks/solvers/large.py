"""The time that `lbfgs` takes with bounds on 20,000 variables, over that of SciPy's L-BFGS-B.

Both sides differentiate the same function by autograd, keep ten pairs, and stop at a projected
gradient of 1e-8 or after 200 steps. They run in turns, and the times are CPU times of one thread,
with the function's own. The exit status is 1 if a median ratio is over 1.5.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from scripts.benchmarks.solvers.bounded import Run, run_ours, run_scipy
from scripts.benchmarks.solvers.boxed import Problem

ROWS, COLUMNS, STEPS, ROUNDS = 125, 160, 200, 5
SIZE = ROWS * COLUMNS


def torsion() -> Problem:
    """The elastic-plastic torsion of a bar, as in MINPACK-2, on a grid."""
    step = 1 / (COLUMNS + 1)
    down, across = (torch.arange(1.0, count + 1).double() for count in (ROWS, COLUMNS))
    to_edge = down.minimum(down.flip(0))[:, None].minimum(across.minimum(across.flip(0)))
    limit = step * to_edge.flatten()

    def energy(x: Tensor) -> Tensor:
        grid = torch.nn.functional.pad(x.view(ROWS, COLUMNS), (1, 1, 1, 1))
        strain = grid.diff(dim=0).square().sum() + grid.diff(dim=1).square().sum()
        return strain / 2 - 10 * step**2 * x.sum()

    return Problem("torsion", energy, torch.zeros_like(limit), -limit, limit)


def problems() -> Iterator[Problem]:
    ones = torch.ones(SIZE, dtype=torch.float64)
    noise = torch.randn(2, SIZE, generator=torch.Generator().manual_seed(0)).double()
    scales = torch.logspace(-4, 0, SIZE).double()

    def bowl(x: Tensor) -> Tensor:
        return (scales * (x - noise[0]).square()).sum()

    def smoothing(x: Tensor) -> Tensor:
        return (x - noise[0]).square().sum() + 100 * x.diff().square().sum()

    def rosenbrock(x: Tensor) -> Tensor:
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    yield torsion()
    yield Problem("bowl", bowl, ones / 2, 0 * ones, ones)
    yield Problem("smoothing", smoothing, ones, 0 * ones, torch.inf * ones)
    yield Problem("rosenbrock", rosenbrock, 2 * ones, -2 * ones, 0.9 + noise[1].abs() / 2)


def timed(solve: Callable[[], Run]) -> tuple[float, Run]:
    start, run = time.process_time(), solve()
    return time.process_time() - start, run


def compare(problem: Problem) -> float:
    """Prints one row, and returns the median ratio of the times."""
    sides = (
        lambda: run_ours(problem, "lbfgs", STEPS),
        lambda: run_scipy(
            problem.loss, problem.start, problem.lower, problem.upper, max_steps=STEPS
        ),
    )
    rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
    ratio = statistics.median(ours[0] / theirs[0] for ours, theirs in rounds)
    cells = [f"{seconds:6.2f} s{run.evaluations:5}{run.loss:17.9e}" for seconds, run in rounds[-1]]
    print(f"{problem.name:11}{cells[0]} | SciPy{cells[1]} | ratio {ratio:.2f}", flush=True)
    return ratio


def main() -> int:
    torch.set_num_threads(1)
    print("problem, then seconds, evaluations and loss for each side")
    with threadpool_limits(1):
        return int(max(map(compare, problems())) > 1.5)


if __name__ == "__main__":
    sys.exit(main())
