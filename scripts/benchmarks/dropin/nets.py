"""The networks that are trained from scratch."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


def mlp(features: int, width: int, layers: int, outputs: int) -> nn.Sequential:
    net = nn.Sequential()
    for before, after in pairwise([features, *[width] * layers]):
        net.extend([nn.Linear(before, after), nn.GELU()])
    return net.append(nn.Linear(width, outputs))


def cnn(width: int, classes: int) -> nn.Sequential:
    """For images with sides of 9 to 12 pixels."""
    net = nn.Sequential()
    for before, after, stride in ((1, width, 1), (width, 2 * width, 2), (2 * width, width, 2)):
        convolution = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        net.extend([convolution, nn.BatchNorm2d(after), nn.ReLU()])
    return net.extend([nn.Flatten(), nn.Linear(3 * 3 * width, classes)])


def window_mlp(symbols: int, context: int, embedding: int, width: int) -> nn.Sequential:
    """Predicts the symbol that follows a window (Bengio et al., 2003)."""
    body = mlp(context * embedding, width, 1, symbols)
    return nn.Sequential(nn.Embedding(symbols, embedding), nn.Flatten(), *body)


class Field(nn.Module):
    """An MLP on random Fourier features of a place (Tancik et al., 2020)."""

    def __init__(self, width: int, frequency: float) -> None:
        super().__init__()
        draws = torch.Generator().manual_seed(0)
        self.register_buffer("waves", frequency * torch.randn(2, width // 2, generator=draws))
        self.body = mlp(width, width, 3, 3)

    def forward(self, places: Tensor) -> Tensor:
        phases = places @ self.waves
        return self.body(torch.cat([phases.sin(), phases.cos()], dim=1))


class Recurrent(nn.Module):
    def __init__(self, symbols: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, width // 2)
        self.lstm = nn.LSTM(width // 2, width, batch_first=True)
        self.head = nn.Linear(width, symbols)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class GPT(nn.Module):
    """GPT-2's architecture, with no biases and a head of its own."""

    def __init__(self, symbols: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(symbols, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, symbols, False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.3)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight)))


class _Block(nn.Module):
    HEAD_WIDTH = 16

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, -1, self.HEAD_WIDTH))
        attended = scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))
