"""Bounded and robust curve fits by `levenberg_marquardt`, against SciPy's `least_squares`.

Each model is fitted to noisy data with outliers, under each loss, with loose bounds and with bounds
that cut off the true parameters. SciPy gets exact Jacobians and tolerances of 1e-15. The exit
status is 1 if optzero's loss is ever above SciPy's in the fourth digit.
"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy.optimize import OptimizeResult, least_squares
from torch import Tensor, exp

import optzero
from optzero.minimization import Result

LOSSES = ("linear", "soft_l1", "huber", "cauchy", "arctan")
F_SCALE = 0.2

# Each model of `t` in [0, 4], its true parameters, and a start. All are positive.
MODELS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Sequence[float], Sequence[float]]] = {
    "decay": (lambda b, t: b[0] * exp(-b[1] * t) + b[2], [2.5, 1.3, 0.5], [1, 0.5, 1]),
    "peak": (
        lambda b, t: b[0] * exp(-(((t - b[1]) / b[2]) ** 2)) + b[3],
        [3, 2, 0.6, 0.3],
        [2, 1.6, 1, 0.1],
    ),
    "saturation": (lambda b, t: b[0] * t / (b[1] + t), [3, 0.7], [1, 2]),
    "logistic": (lambda b, t: b[0] * torch.sigmoid(b[1] * (t - b[2])), [4, 3, 2], [2, 1, 1]),
    "ringing": (
        lambda b, t: b[0] * exp(-b[1] * t) * torch.sin(b[2] * t + b[3]),
        [3, 0.4, 3, 0.8],
        [2, 0.7, 2.7, 0.5],
    ),
    "two_decays": (
        lambda b, t: b[0] * exp(-b[1] * t) + b[2] * exp(-b[3] * t),
        [4, 5, 2, 0.4],
        [2, 3, 1, 0.8],
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    residual: Callable[[Tensor], Tensor]
    start: Tensor
    lower: Tensor
    upper: Tensor
    loss: str

    def ours(self) -> tuple[Tensor, Result]:
        b = self.start.clone().requires_grad_()
        return b, optzero.minimize(
            lambda: self.residual(b),
            [b],
            preset="levenberg_marquardt",
            bounds=[(self.lower, self.upper)],
            loss=self.loss,
            f_scale=F_SCALE,
        )

    def scipy(self) -> OptimizeResult:
        return least_squares(
            lambda b: self.residual(torch.tensor(b)).numpy(),
            self.start.numpy().copy(),
            lambda b: torch.func.jacfwd(self.residual)(torch.tensor(b)).numpy(),
            bounds=(self.lower.numpy(), self.upper.numpy()),
            loss=self.loss,
            f_scale=F_SCALE,
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
        )


def cases(name: str, seed: int = 0) -> Iterator[Case]:
    model, truth, start = MODELS[name]
    true, first = (torch.tensor(values, dtype=torch.float64) for values in (truth, start))
    rng, t = np.random.default_rng(seed), torch.linspace(0, 4, 60, dtype=torch.float64)
    noise = rng.normal(0, 0.1, 60) + (rng.random(60) < 0.1) * rng.normal(0, 2, 60)
    data = model(true, t) + torch.tensor(noise)
    wall, lower, upper = true + (first - true) / 4, 0 * true, true + math.inf
    walled = (torch.arange(len(true)) + seed) % 2 == 0
    cut = wall.where(walled & (first > true), lower), wall.where(walled & (first < true), upper)
    for (kind, bounds), loss in product({"loose": (lower, upper), "cut": cut}.items(), LOSSES):
        yield Case(
            f"{name} {seed} {kind} {loss}", lambda b: model(b, t) - data, first, *bounds, loss
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="data sets for each model")
    torch.set_num_threads(1)
    ratios, errors, costs = [], [], []
    for name, seed in product(MODELS, range(parser.parse_args().seeds)):
        for case in cases(name, seed):
            (b, ours), theirs = case.ours(), case.scipy()
            ratios.append(ours.loss / (2 * theirs.cost))
            errors.append(np.abs(b.detach().numpy() - theirs.x).max() / np.abs(theirs.x).max())
            costs.append(ours.evaluations / theirs.nfev)
            if abs(ratios[-1] - 1) > 1e-4 or errors[-1] > 1e-4 or not ours.converged:
                cell = f"{ours.loss:12.6g} {ours.reason:10}"
                print(f"  {case.name:32}{cell} | SciPy {2 * theirs.cost:.6g}", flush=True)
    gaps = np.array(ratios) - 1
    print(
        f"Of {len(gaps)} fits, {(abs(gaps) <= 1e-4).sum()} have SciPy's loss to 4 digits, "
        f"{(gaps < -1e-4).sum()} a lower one and {(gaps > 1e-4).sum()} a higher one. "
        f"{(np.array(errors) <= 1e-4).sum()} have its parameters to 4 digits. Evaluations are "
        f"{np.exp(np.log(costs).mean()):.2f} of SciPy's (geometric mean)."
    )
    return int((gaps > 1e-4).any())


if __name__ == "__main__":
    sys.exit(main())
