"""A physics-informed network (Raissi et al., 2019) for Poisson's equation."""

import math
from itertools import pairwise
from typing import cast

import torch
from pydantic import PositiveInt, validate_call
from torch import Tensor, nn


def solution(points: Tensor) -> Tensor:
    x, y = (math.pi * points).unbind(-1)
    return x.sin() * (2 * y).sin()


class Poisson(nn.Module):
    """Solves `-Δu = 5π² sin(πx) sin(2πy)` on the unit square, with `u = 0` on its edge.

    The network is a float64 tanh MLP, trained on all its points at once. Its `loss` is the mean
    squared residual inside plus that on the edge. Its `error` is the relative L2 distance from
    the solution, `sin(πx) sin(2πy)`, on a grid.
    """

    inside: Tensor
    edge: Tensor
    grid: Tensor

    @validate_call
    def __init__(
        self,
        *,
        width: PositiveInt = 20,
        hidden_layers: PositiveInt = 2,
        points: PositiveInt = 512,
        points_per_edge: PositiveInt = 32,
    ) -> None:
        super().__init__()
        sobol = torch.quasirandom.SobolEngine(2, scramble=True, seed=0)
        along = (torch.arange(points_per_edge, dtype=torch.float64) + 0.5) / points_per_edge
        ends = torch.tensor([0, 1], dtype=torch.float64)
        edge = torch.cat([torch.cartesian_prod(along, ends), torch.cartesian_prod(ends, along)])
        ticks = torch.linspace(0, 1, 64, dtype=torch.float64)
        self.register_buffer("inside", sobol.draw(points, dtype=torch.float64), persistent=False)
        self.register_buffer("edge", edge, persistent=False)
        self.register_buffer("grid", torch.cartesian_prod(ticks, ticks), persistent=False)

        sizes = [2, *[width] * hidden_layers]
        self.hidden = nn.ModuleList(nn.Linear(*pair).double() for pair in pairwise(sizes))
        self.head = nn.Linear(width, 1).double()

    def field(self, points: Tensor) -> Tensor:
        """The network's `u`."""
        value = 2 * points - 1
        for layer in self.hidden:
            value = layer(value).tanh()
        return self.head(value).squeeze(-1)  # type: ignore[no-any-return]

    def laplacian(self, points: Tensor) -> Tensor:
        """The network's `Δu`.

        The derivatives are carried forward by the chain rule. That is faster than nested autograd,
        and also works where an optimizer has switched gradients off.
        """
        value = 2 * points - 1
        slopes = 2 * torch.eye(2, dtype=value.dtype, device=value.device).unsqueeze(1)
        curvature = torch.zeros_like(value)
        for layer in self.hidden:
            value = layer(value).tanh()
            weight = cast(Tensor, layer.weight)
            slopes, curvature = slopes @ weight.T, curvature @ weight.T
            gain = 1 - value**2
            curvature = gain * (curvature - 2 * value * slopes.square().sum(dim=0))
            slopes = gain * slopes
        return (curvature @ self.head.weight.T).squeeze(-1)

    def forward(self) -> Tensor:
        # Dividing the equation by 5π² puts both kinds of residual on the scale of `u`.
        equation = self.laplacian(self.inside) / (5 * math.pi**2) + solution(self.inside)
        boundary = self.field(self.edge)
        return torch.cat([part / math.sqrt(len(part)) for part in (equation, boundary)])

    def evaluate(self) -> dict[str, Tensor]:
        exact = solution(self.grid)
        return {
            "loss": self().square().sum(),
            "error": (self.field(self.grid) - exact).norm() / exact.norm(),
        }
