"""Fits a peak on a flat background to noisy data, within bounds, and gives the standard errors.

    python fit.py

The data are made here, so the fit can be compared with the truth.
"""

import torch
from torch import Tensor

import optzero

NAMES = ("height", "centre", "width", "background")
TRUTH = torch.tensor([3.0, 1.2, 0.4, 0.5], dtype=torch.float64)
LOWER = torch.tensor([0.0, -2.0, 0.05, 0.0], dtype=torch.float64)
UPPER = torch.tensor([10.0, 4.0, 2.0, 10.0], dtype=torch.float64)


def peak(x: Tensor, values: Tensor) -> Tensor:
    height, centre, width, background = values
    return height * torch.exp(-0.5 * ((x - centre) / width) ** 2) + background


torch.manual_seed(0)
x = torch.linspace(-2, 4, 200, dtype=torch.float64)
y = peak(x, TRUTH) + 0.1 * torch.randn_like(x)

values = torch.ones(4, dtype=torch.float64, requires_grad=True)
fit = optzero.minimize(
    lambda: peak(x, values) - y,  # The residuals.
    [values],
    preset="levenberg_marquardt",
    bounds=[(LOWER, UPPER)],
)

print(f"converged: {fit.converged}, after {fit.evaluations} evaluations")
for name, value, error, truth in zip(NAMES, values, fit.stderr, TRUTH, strict=True):
    print(f"{name:>10} = {value:.4f} +/- {error:.4f}   (truly {truth:.1f})")
