"""The problem that every host trains on, and the plainest host of all."""

from pathlib import Path

import hydra
import torch
from torch import nn

CONF = Path(__file__).with_name("conf")
HYDRA_1_3 = hydra.__version__.startswith("1.3")
BASE = {"version_base": "1.3"} if HYDRA_1_3 else {}


def compose(name, *overrides):
    with hydra.initialize_config_dir(str(CONF), **BASE):
        return hydra.compose(name, list(overrides))


def network(dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)]
    return nn.Sequential(*layers).to(dtype)


def batches(count, dtype=torch.float64):
    inputs = torch.randn(count, 16, 3, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [(x, x[:, :2].sin() + x[:, 2:]) for x in inputs]


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def train(model, optimizer, data, scheduler=None):
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights(model)


def train_with_closure(model, optimizer, data):
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure)
    return weights(model)


def averaged(steps, **settings):
    """The weights on which the authors' schedule-free AdamW evaluates after so many steps."""
    from schedulefree import AdamWScheduleFree

    model = network()
    optimizer = AdamWScheduleFree(model.parameters(), **settings)
    optimizer.train()
    train(model, optimizer, (batches(4) * 3)[:steps])
    optimizer.eval()
    return weights(model)


def assert_same(actual, expected):
    """Equal but for the rounding of float64."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
