"""A small network and its training, for the tests of the monitor."""

import torch
from torch import nn


def network(dtype=torch.float64, width=6):
    torch.manual_seed(0)
    layers = [nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 1)).to(dtype)


def loss_at(model, step):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    inputs = inputs.to(next(model.parameters()).dtype)
    return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()


def train(model, optimizer, steps, edit=lambda step: None):
    """`steps` count from 1. `edit` is called between the backward pass and the step."""
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        edit(step)
        optimizer.step()


def copies(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def figures(before, after, grads):
    """What the monitor should report of a step, from the weights before and after it."""
    steps = {name: (after[name].double() - own).norm().item() for name, own in before.items()}
    norms = {
        name: 0 if grad is None else grad.double().norm().item() for name, grad in grads.items()
    }
    found = {
        "grad_norm": sum(norm**2 for norm in norms.values()) ** 0.5,
        "update_norm": sum(norm**2 for norm in steps.values()) ** 0.5,
    }
    for name, weight in before.items():
        found[f"grad_norm/{name}"] = norms[name]
        found[f"update_ratio/{name}"] = steps[name] / weight.double().norm().item()
    return found
