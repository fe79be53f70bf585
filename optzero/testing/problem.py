"""A small least-squares problem that every kind of node can work on."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from optzero.optimizer.modular import Modular, Spec

SHAPES: tuple[tuple[int, ...], ...] = ((3, 4), (4,), (3, 4), (2, 2, 2))


def start(
    shapes: Sequence[tuple[int, ...]] = SHAPES, dtype: torch.dtype = torch.float64
) -> list[Tensor]:
    """New parameters with seeded values in [-1, 1]."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    draws = [torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    return [(2 * draw - 1).to(dtype).requires_grad_() for draw in draws]


@dataclass
class Run:
    """An optimizer at work. The targets move from step to step, so that gradients change sign."""

    params: list[Tensor]
    optimizer: Modular
    scale: float = 0.3
    unused: Sequence[int] = ()  # Parameters on which the loss does not depend.
    steps: int = 0
    calls: int = 0
    losses: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, spec: Spec, params: list[Tensor] | None = None, **options: Any) -> "Run":
        params = start() if params is None else params
        return cls(params, spec(params), **options)

    def residual(self) -> Tensor:
        self.calls += 1
        used = [param for index, param in enumerate(self.params) if index not in self.unused]
        x = torch.cat([param.reshape(-1).double() for param in used])
        index = torch.arange(len(x), dtype=x.dtype, device=x.device)
        target = 0.7 * torch.sin(index * (1 + self.steps % 3) + 2 * self.steps)
        weights = 1 + 0.8 * torch.cos(index)
        residual = self.scale * weights * (x + 0.1 * x**3 + 0.2 * x.roll(1).sin() - target)
        self.losses.append(float(residual.detach().square().sum()))
        return residual

    def ordinary(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.residual().square().sum()
        loss.backward()
        return loss

    def advance(self, steps: int, closure: Callable[..., Any] | None = None) -> "Run":
        for _ in range(steps):
            self.optimizer.step(closure or self.residual)
            self.steps += 1
        return self

    @property
    def point(self) -> Tensor:
        return torch.cat([param.detach().reshape(-1).double() for param in self.params])

    def state(self, params: Iterable[Tensor] | None = None) -> dict[tuple[int, str], Tensor]:
        return {
            (index, key): tensor
            for index, param in enumerate(self.params if params is None else params)
            for key, tensor in self.optimizer.state[param].items()
        }


def require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def same(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Whether any two of the tensors share memory."""
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if math.prod(t.shape))
    return any(end > begin for (_, end), (begin, _) in pairwise(spans))
