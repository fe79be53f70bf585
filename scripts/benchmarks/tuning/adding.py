"""A recurrent task that had no part in the search's design."""

import torch
from torch import nn


class Adding(nn.Module):
    """The adding problem (Hochreiter and Schmidhuber, 1997): sum a row's two marked entries."""

    def __init__(self, width, length, batch_size):
        super().__init__()
        self.length, self.batch_size = length, batch_size
        self.cell, self.head = nn.GRU(2, width, batch_first=True), nn.Linear(width, 1)
        self.held = self.draw(256, torch.Generator().manual_seed(0))

    def draw(self, count, generator=None):
        values, order = torch.rand(2, count, self.length, generator=generator)
        marks = (order.argsort(dim=1) < 2).float()
        return torch.stack([values, marks], dim=2), (values * marks).sum(dim=1)

    def batch(self, step):
        return self.draw(self.batch_size)

    def forward(self, rows, sums):
        return (self.head(self.cell(rows)[1][0]).squeeze(1) - sums).square().mean()

    def evaluate(self):
        return {"loss": self(*self.held)}
