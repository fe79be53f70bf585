"""Checks the node in `yogi.py`, and trains with it between built-in nodes, by `optimizer.yaml`.

    python train.py

Importing the node's module registers it, so that configs can name it.
"""

from pathlib import Path

import torch
from torch import nn
from yogi import Yogi

import optzero

optzero.testing.check_node(Yogi)  # It resumes exactly, follows groups, validates its fields, ...

torch.manual_seed(0)
x = torch.linspace(-3, 3, 256).unsqueeze(1)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = optzero.build(model, Path(__file__).with_name("optimizer.yaml"))
print(optimizer.explain())

for step in range(301):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.6f}")
