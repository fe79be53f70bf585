"""A tiny model with every awkward weight, and the runs of it that the releases have saved."""

import hydra
import torch
from hydra.core.config_store import ConfigStore
from torch import nn


class Conv1D(nn.Module):
    """A linear layer stored as inputs by outputs, under the name that transformers gives it."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 3)

    def forward(self, x):
        return x @ self.weight


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 4, 6) / 3)

    def forward(self, x):
        return torch.einsum("eoi,bi->beo", self.up, x).tanh().mean(1)


class Mixture(nn.Module):
    """Nothing in its shapes says that the first matrix is an embedding."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.tokens = nn.Embedding(7, 4)
            self.widen = Conv1D(4, 6)
            self.experts = Experts()
            self.mix = nn.Linear(4, 4, bias=False)
            self.out = nn.Linear(4, 5, bias=False)

    def forward(self, tokens):
        return self.out(self.mix(self.experts(self.widen(self.tokens(tokens)).tanh())).tanh())


def train(model, optimizer, steps):
    for step in steps:
        tokens = torch.arange(14) % 7
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), (tokens + step % 2) % 5).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


PASSINGS = {
    "bare": lambda model: model.parameters(),
    "named": lambda model: model.named_parameters(),
    "model": lambda model: model,
}
CONFIGS = {
    "muon": {"preset": "muon", "lr": 0.02},
    "soap": {"preset": "soap", "eps": 1e-3},
    "by_role": {"preset": "adamw", "groups": [{"match": {"role": "hidden"}, "lr": 0.03}]},
    "schedule_free": {"preset": "schedule_free_adamw"},
}

ADAM = {"_target_": "torch.optim.Adam", "lr": 0.01, "betas": [0.8, 0.95]}
NESTEROV = {"_target_": "torch.optim.SGD", "lr": 0.05, "momentum": 0.8, "nesterov": True}
DROP_INS = {
    "soap": ADAM,
    "soap_muon": ADAM,
    "lion": ADAM,
    "adamw": ADAM,
    "muon": NESTEROV,
    "sgd": NESTEROV,
    "prodigy": ADAM,
}
"""For each preset, the app's optimizer that `optzero/keep` has replaced by it."""
SCHEDULED = {
    "preset": "muon",
    "lr": 0.02,
    "layer_decay": {"factor": 0.8, "blocks": ["widen", "experts"]},
    "groups": [{"match": {"role": "embedding"}, "lr_scale": 2}],
    "schedules": {"lr": {"warmup": 2, "decay": "cosine"}},
    "total_steps": "auto",
}


def dropped_in(preset, model):
    """The optimizer of an app that is run with `+optzero/keep@optimizer=preset`."""
    ConfigStore.instance().store("mixture", {"optimizer": DROP_INS[preset]})
    with hydra.initialize(version_base="1.3"):
        config = hydra.compose("mixture", [f"+optzero/keep@optimizer={preset}"])
    return hydra.utils.instantiate(config.optimizer, model.parameters())
