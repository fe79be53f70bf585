"""Test problems of Moré, Garbow and Hillstrom, "Testing unconstrained optimization software", 1981.

Each is a sum of squared residuals, with the paper's starting point and its published minima.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, cat, stack

Residuals = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Problem:
    name: str
    residuals: Residuals
    start: Tensor
    minima: Sequence[float]  # The global one, then any other that the paper lists.

    def loss(self, x: Tensor) -> Tensor:
        return self.residuals(x).square().sum()

    def solved_by(self, loss: float) -> bool:
        """The paper gives six digits. At a quartic zero, a gradient of 1e-8 leaves about 1e-11."""
        return any(abs(loss - minimum) <= (1e-5 * minimum or 1e-10) for minimum in self.minima)


PROBLEMS: list[Problem] = []


def problem(start: Sequence[float] | Tensor, *minima: float) -> Callable[[Residuals], Residuals]:
    def add(residuals: Residuals) -> Residuals:
        point = torch.as_tensor(start, dtype=torch.float64)
        PROBLEMS.append(Problem(residuals.__name__, residuals, point, minima or (0.0,)))
        return residuals

    return add


def count(n: int) -> Tensor:
    """1 to `n`."""
    return torch.arange(1, n + 1, dtype=torch.float64)


def neighbours(x: Tensor) -> tuple[Tensor, Tensor]:
    padded = torch.nn.functional.pad(x, (1, 1))
    return padded[:-2], padded[2:]


@problem([-1.2, 1])
def rosenbrock(x: Tensor) -> Tensor:
    return cat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


@problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x: Tensor) -> Tensor:
    a, b = x
    return stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@problem([0, 1])
def powell_badly_scaled(x: Tensor) -> Tensor:
    return stack([1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001])


@problem([1, 1])
def brown_badly_scaled(x: Tensor) -> Tensor:
    return stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@problem([1, 1])
def beale(x: Tensor) -> Tensor:
    powers = stack([x[1], x[1] ** 2, x[1] ** 3])
    return x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - powers)


@problem([0.3, 0.4], 124.362)
def jennrich_sampson(x: Tensor) -> Tensor:
    i = count(10)
    return 2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp()


@problem([-1, 0, 0])
def helical_valley(x: Tensor) -> Tensor:
    turns = (x[1] / x[0]).atan() / (2 * math.pi) + 0.5 * (x[0] < 0)
    return stack([10 * (x[2] - 10 * turns), 10 * (x[:2].norm() - 1), x[2]])


@problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x: Tensor) -> Tensor:
    y = x.new_tensor([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = count(15)
    return y - x[0] - u / ((16 - u) * x[1] + u.minimum(16 - u) * x[2])


@problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x: Tensor) -> Tensor:
    rising = x.new_tensor([9, 44, 175, 540, 1295, 2420, 3521, 3989]) / 1e4
    t = (8 - count(15)) / 2
    return x[0] * (-x[1] * (t - x[2]) ** 2 / 2).exp() - cat([rising, rising[:-1].flip(0)])


@problem([5, 2.5, 0.15])
def gulf(x: Tensor) -> Tensor:
    t = count(99) / 100
    y = 25 + (-50 * t.log()) ** (2 / 3)
    return (-((y - x[1]).abs() ** x[2]) / x[0]).exp() - t


@problem([0, 10, 20])
def box(x: Tensor) -> Tensor:
    t = count(10) / 10
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


@problem([3, -1, 0, 1])
def powell_singular(x: Tensor) -> Tensor:
    a, b, c, d = x.view(-1, 4).T
    return cat([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@problem([-3, -1, -3, -1])
def wood(x: Tensor) -> Tensor:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x: Tensor) -> Tensor:
    y = x.new_tensor([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = x.new_tensor([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x: Tensor) -> Tensor:
    t = count(20) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x: Tensor) -> Tensor:
    t = count(13) / 10
    y = (-t).exp() - 5 * (-10 * t).exp() + 3 * (-4 * t).exp()
    return x[2] * (-t * x[0]).exp() - x[3] * (-t * x[1]).exp() + x[5] * (-t * x[4]).exp() - y


@problem([0] * 6, 2.28767e-3)
def watson(x: Tensor) -> Tensor:
    powers = (count(29) / 29)[:, None] ** (count(len(x)) - 1)
    fit = powers[:, :-1] @ (count(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return cat([fit, stack([x[0], x[1] - x[0] ** 2 - 1])])


@problem([-1.2, 1] * 10)
def extended_rosenbrock(x: Tensor) -> Tensor:
    return rosenbrock(x)


@problem([3, -1, 0, 1] * 5)
def extended_powell(x: Tensor) -> Tensor:
    return powell_singular(x)


@problem(count(10), 7.08765e-5)
def penalty_1(x: Tensor) -> Tensor:
    return cat([1e-5**0.5 * (x - 1), (x @ x - 0.25)[None]])


@problem([0.5] * 4, 9.37629e-6)
def penalty_2(x: Tensor) -> Tensor:
    grown, y = (x / 10).exp(), (count(len(x)) / 10).exp()
    small = cat([grown[1:] + grown[:-1] - y[1:] - y[:-1], grown[1:] - math.exp(-0.1)])
    return cat([1e-5**0.5 * small, stack([x[0] - 0.2, count(len(x)).flip(0) @ x**2 - 1])])


@problem(1 - count(10) / 10)
def variably_dimensioned(x: Tensor) -> Tensor:
    total = count(len(x)) @ (x - 1)
    return cat([x - 1, stack([total, total**2])])


@problem([0.1] * 10, 0, 2.79506e-5)  # The second is not in the paper, but in later comparisons.
def trigonometric(x: Tensor) -> Tensor:
    return len(x) - x.cos().sum() + count(len(x)) * (1 - x.cos()) - x.sin()


@problem([0.5] * 10, 0, 1)
def brown_almost_linear(x: Tensor) -> Tensor:
    return cat([x[:-1] + x.sum() - (len(x) + 1), (x.prod() - 1)[None]])


@problem(count(10) / 11 * (count(10) / 11 - 1))
def boundary_value(x: Tensor) -> Tensor:
    h = 1 / (len(x) + 1)
    before, after = neighbours(x)
    return 2 * x - before - after + h**2 * (x + count(len(x)) * h + 1) ** 3 / 2


@problem(count(10) / 11 * (count(10) / 11 - 1))
def integral_equation(x: Tensor) -> Tensor:
    h = 1 / (len(x) + 1)
    t = count(len(x)) * h
    kernel = t.minimum(t[:, None]) * (1 - t.maximum(t[:, None]))
    return x + h / 2 * kernel @ (x + t + 1) ** 3


@problem([-1] * 10)
def broyden_tridiagonal(x: Tensor) -> Tensor:
    before, after = neighbours(x)
    return (3 - 2 * x) * x - before - 2 * after + 1


@problem([-1] * 10)
def broyden_banded(x: Tensor) -> Tensor:
    band = x.new_ones(len(x), len(x)).tril(1).triu(-5).fill_diagonal_(0)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


@problem([1] * 10, 10)
def linear_full_rank(x: Tensor) -> Tensor:
    return cat([x, torch.zeros_like(x)]) - x.mean() - 1  # Twice as many residuals as variables.


@problem(count(8) / 9, 3.51687e-3)
def chebyquad(x: Tensor) -> Tensor:
    z = 2 * x - 1
    chebyshev = [torch.ones_like(z), z]
    while len(chebyshev) <= len(x):
        chebyshev.append(2 * z * chebyshev[-1] - chebyshev[-2])
    integrals = [0 if i % 2 else 1 / (1 - i**2) for i in range(1, len(x) + 1)]
    return stack(chebyshev[1:]).mean(dim=1) - x.new_tensor(integrals)
