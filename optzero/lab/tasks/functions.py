"""Classical test functions. Each is a sum of squares whose least value is 0.

All but Rastrigin's are numbered in Moré, Garbow and Hillstrom (1981), and start where they do.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn


class Function(nn.Module):
    """A point `x` in float64, scored by the function's value and its distance from the minimum."""

    minimum: Tensor

    def __init__(self, start: Sequence[float], minimum: Sequence[float]) -> None:
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))
        self.register_buffer("minimum", self.x.new_tensor(minimum), persistent=False)

    def evaluate(self) -> dict[str, Tensor]:
        return {"loss": self().square().sum(), "distance": (self.x - self.minimum).norm()}


class Rosenbrock(Function):
    """A curved valley in each pair of variables."""

    @validate_call
    def __init__(self, *, dimensions: Annotated[int, Field(gt=0, multiple_of=2)] = 2) -> None:
        super().__init__([-1.2, 1] * (dimensions // 2), [1] * dimensions)

    def forward(self) -> Tensor:
        x, y = self.x[0::2], self.x[1::2]
        return torch.cat([10 * (y - x**2), 1 - x])


class Beale(Function):
    """Flat valleys between steep walls."""

    def __init__(self) -> None:
        super().__init__([1, 1], [3, 0.5])

    def forward(self) -> Tensor:
        x, y = self.x
        return torch.stack([1.5 - x * (1 - y), 2.25 - x * (1 - y**2), 2.625 - x * (1 - y**3)])


class Powell(Function):
    """Powell's singular function, whose Hessian is singular at the minimum."""

    def __init__(self) -> None:
        super().__init__([3, -1, 0, 1], [0, 0, 0, 0])

    def forward(self) -> Tensor:
        a, b, c, d = self.x
        return torch.stack(
            [a + 10 * b, math.sqrt(5) * (c - d), (b - 2 * c) ** 2, math.sqrt(10) * (a - d) ** 2]
        )


class Rastrigin(Function):
    """A local minimum near every point with whole coordinates. The start is random."""

    @validate_call
    def __init__(self, *, dimensions: PositiveInt = 2) -> None:
        super().__init__(torch.empty(dimensions).uniform_(-5.12, 5.12).tolist(), [0] * dimensions)

    def forward(self) -> Tensor:
        # 10 - 10 cos(2πx) is 20 sin²(πx).
        return torch.cat([self.x, math.sqrt(20) * (math.pi * self.x).sin()])
