"""Presets under `minimize` with `bounds`, against SciPy's L-BFGS-B.

Both sides differentiate the same function by autograd, and stop at a projected gradient of 1e-8 or
after 1,000 steps. A run has solved its problem if it ends within 1e-6 of the published minimum, or
where there is none, of the lower of the two sides' losses. The exit status is 1 if `lbfgs` solves
fewer than L-BFGS-B, or needs over 1.1 times its evaluations.
"""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import optzero
from scripts.benchmarks.solvers import mgh
from scripts.benchmarks.solvers.boxed import CLASSICS, Problem, cut_off

GTOL, MAX_STEPS = 1e-8, 1000


class Run(NamedTuple):
    loss: float
    evaluations: int
    point: Tensor


def run_ours(problem: Problem, preset: str, max_steps: int = MAX_STEPS) -> Run:
    x = problem.start.clone().requires_grad_()

    def closure() -> Tensor:
        assert ((problem.lower <= x) & (x <= problem.upper)).all(), "called outside the bounds"
        return problem.loss(x)

    bounds = [(problem.lower, problem.upper)]
    result = optzero.minimize(
        closure, [x], preset=preset, bounds=bounds, max_steps=max_steps, gtol=GTOL
    )
    return Run(result.loss, result.evaluations, x.detach())


def run_scipy(
    loss: Callable[[Tensor], Tensor], start: Tensor, *bounds: Tensor, max_steps: int = MAX_STEPS
) -> Run:
    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(point, requires_grad=True)
        value = loss(x)
        return value.item(), torch.autograd.grad(value, x)[0].numpy()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Overflow at its trial points.
        result = scipy.optimize.minimize(
            value_and_gradient,
            start.numpy().copy(),
            method="L-BFGS-B",
            jac=True,
            bounds=scipy.optimize.Bounds(*(side.numpy() for side in bounds)) if bounds else None,
            options={"gtol": GTOL, "ftol": 0, "maxiter": max_steps},
        )
    return Run(result.fun, result.nfev, torch.tensor(result.x))


def problems() -> list[Problem]:
    free = [(source, run_scipy(source.loss, source.start).point) for source in mgh.PROBLEMS]
    return CLASSICS + [cut_off(*pair, shift) for shift in (0, 1) for pair in free]


def compare(preset: str, chosen: list[Problem], verbose: bool = False) -> bool:
    """Prints the counts, and says whether the preset is level with L-BFGS-B."""
    solved, costs = np.zeros(2, int), []
    for problem in chosen:
        peer = run_scipy(problem.loss, problem.start, problem.lower, problem.upper)
        runs = run_ours(problem, preset), peer
        lowest = (
            np.nanmin([run.loss for run in runs]) if problem.minimum is None else problem.minimum
        )
        good = [abs(run.loss - lowest) <= 1e-6 * abs(lowest) + 1e-10 for run in runs]
        solved += good
        costs += [[run.evaluations for run in runs]] * all(good)
        if verbose or not all(good):
            cells = [f"{run.evaluations:6}{run.loss:15.7e}" for run in runs]
            print(f"  {problem.name:26}{cells[0]} | SciPy{cells[1]}", flush=True)
    ratio = statistics.geometric_mean(ours / theirs for ours, theirs in costs)
    ours, theirs = np.sum(costs, axis=0)
    print(
        f"{preset} solves {solved[0]} of {len(chosen)}, L-BFGS-B {solved[1]}. Where both do, its "
        f"evaluations are {ratio:.2f} of SciPy's (geometric mean), and {ours / theirs:.2f} in sum."
    )
    return bool(solved[0] >= solved[1] and ratio <= 1.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["lbfgs", "trust_newton", "newton_cg"])
    parser.add_argument("--verbose", action="store_true", help="lists solved problems too")
    args = parser.parse_args()
    torch.set_num_threads(1)
    chosen = problems()
    level = {preset: compare(preset, chosen, args.verbose) for preset in args.presets}
    return int(not level.get("lbfgs", True))


if __name__ == "__main__":
    sys.exit(main())
