"""Presets under `minimize` against SciPy's methods, on the Moré-Garbow-Hillstrom problems.

Both sides differentiate the same function by autograd, stop at a gradient of 1e-8 or after 1,000
steps, and have every other tolerance switched off. A run has solved its problem if it ends at a
published minimum. Evaluations are calls of the loss: Hessians and their products are not counted.
"""

import argparse
import math
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

import optzero
from scripts.benchmarks.solvers.mgh import PROBLEMS, Problem

GTOL, MAX_STEPS = 1e-8, 1000
PEERS = {
    "lbfgs": "L-BFGS-B",
    "bfgs": "BFGS",
    "ssbroyden": "BFGS",
    "nonlinear_cg": "CG",
    "trust_newton": "trust-exact",
    "newton_cg": "trust-ncg",
}


@dataclass
class Run:
    problem: Problem
    losses: list[float] = field(default_factory=list)
    final: float = math.nan
    reason: str = ""

    def loss(self, x: Tensor) -> Tensor:
        loss = self.problem.loss(x)
        self.losses.append(loss.item())
        return loss

    @property
    def solved(self) -> bool:
        return self.problem.solved_by(self.final)

    @property
    def evaluations(self) -> int:
        return len(self.losses)

    @property
    def first_solved(self) -> int:
        """The evaluation that first met a minimum. No stopping rule affects this count."""
        return 1 + next(i for i, loss in enumerate(self.losses) if self.problem.solved_by(loss))

    def __str__(self) -> str:
        return f"{'ok' if self.solved else 'NO':>3}{self.evaluations:6}{self.final:13.5e}"


def run_ours(problem: Problem, preset: str) -> Run:
    run, x = Run(problem), problem.start.clone().requires_grad_()
    result = optzero.minimize(
        lambda: run.loss(x), [x], preset=preset, max_steps=MAX_STEPS, gtol=GTOL
    )
    run.final, run.reason = problem.loss(x).item(), result.reason
    return run


def run_scipy(problem: Problem, method: str) -> Run:
    run = Run(problem)

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(point, requires_grad=True)
        loss = run.loss(x)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    def hessian(point: np.ndarray) -> np.ndarray:
        x = torch.tensor(point)
        return np.asarray(torch.autograd.functional.hessian(problem.loss, x, vectorize=True))

    options = {"gtol": GTOL, "maxiter": MAX_STEPS} | ({"ftol": 0} if method == "L-BFGS-B" else {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Overflow at its trial points.
        try:
            run.final = scipy.optimize.minimize(
                value_and_gradient,
                problem.start.numpy().copy(),
                method=method,
                jac=True,
                hess=hessian if method.startswith("trust") else None,
                options=options,
            ).fun
        except ValueError as error:  # Its trust regions refuse a Hessian that is not finite.
            run.reason = str(error)
    return run


def compare(preset: str, problems: list[Problem], verbose: bool) -> None:
    pairs = [(run_ours(p, preset), run_scipy(p, PEERS[preset])) for p in problems]
    for ours, theirs in pairs:
        if verbose or not (ours.solved and theirs.solved):
            print(
                f"  {ours.problem.name:22}{ours} {ours.reason:10} | SciPy{theirs} {theirs.reason}"
            )
    both = [(ours, theirs) for ours, theirs in pairs if ours.solved and theirs.solved]

    def ratio(cost: Callable[[Run], int]) -> float:
        ratios = [cost(ours) / cost(theirs) for ours, theirs in both]
        return statistics.geometric_mean(ratios) if ratios else math.nan

    solved = [sum(run.solved for run in side) for side in zip(*pairs, strict=True)]
    print(
        f"{preset} solves {solved[0]} of {len(pairs)}, {PEERS[preset]} {solved[1]}. Where both do, "
        f"its evaluations are {ratio(lambda run: run.evaluations):.2f} of SciPy's in all, and "
        f"{ratio(lambda run: run.first_solved):.2f} up to the minimum (geometric means).",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--factor", type=float, default=1, help="multiplies the starting points")
    parser.add_argument("--verbose", action="store_true", help="lists solved problems too")
    args = parser.parse_args()
    if unknown := set(args.presets) - set(PEERS):
        parser.error(f"{min(unknown)} has no peer here. Choose from {', '.join(PEERS)}.")
    torch.set_num_threads(1)
    problems = [replace(problem, start=problem.start * args.factor) for problem in PROBLEMS]
    for preset in args.presets:
        compare(preset, problems, args.verbose)


if __name__ == "__main__":
    main()
