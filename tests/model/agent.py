"""A tiny agent, to which the releases gave other roles, layouts and depths than it now has."""

import torch
from torch import nn


def holding(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def bare(*shape):
    return nn.Parameter(torch.randn(shape) / 3)


def agent():
    torch.manual_seed(0)
    return holding(
        stem=nn.Linear(3, 8),
        mixer=holding(A_log=bare(8, 2), conv1d=nn.Conv1d(8, 8, 3, groups=8)),
        moe=holding(w1=bare(2, 8, 6), w2=bare(2, 6, 8), gate=nn.Linear(8, 2)),
        actor=nn.Linear(8, 3),
        critic=nn.Linear(8, 2),
    )


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        sum((3 * param + step).sin().sum() for param in model.parameters()).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


CONFIG = {"preset": "muon", "lr": 0.02, "nodes": {"Orthogonalize": {"precision": "full"}}}
CONFIG["groups"] = [{"match": {"role": "vector"}, "weight_decay": 0.5}]
