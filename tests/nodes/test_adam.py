"""Adam and RMSprop, and the presets that follow an optimizer of torch's."""

import numpy as np
import pytest
import torch
from torch import optim

from optzero import nodes as n
from tests.nodes.streams import built, close, path, scalars

# Long enough for a drift to show, and from gradients of 1 down to some far below `eps`.
GRADS = np.random.default_rng(2).normal(0.3, size=(60, 26)) * np.logspace(0, -10, 26)
ADAM = {"lr": 0.05, "betas": (0.7, 0.9), "eps": 1e-5, "weight_decay": 0.1}
SGD = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}
AMSGRAD = {"nodes": {"Adam": {"amsgrad": True}}}


@pytest.mark.parametrize(
    ("preset", "kind", "words", "ours", "theirs"),
    [
        ("adam", optim.Adam, {}, {}, {}),
        ("adam", optim.Adam, ADAM, {}, {}),
        ("adam", optim.Adam, ADAM, AMSGRAD, {"amsgrad": True}),
        ("adamw", optim.AdamW, {}, {}, {}),
        ("adamw", optim.AdamW, ADAM, {}, {}),
        ("adamw", optim.AdamW, ADAM, AMSGRAD, {"amsgrad": True}),
        ("sgd", optim.SGD, {}, {}, {}),
        ("sgd", optim.SGD, SGD, {}, {}),
        ("sgd", optim.SGD, SGD, {"nodes": {"HeavyBall": {"dampening": 0.3}}}, {"dampening": 0.3}),
        ("sgd", optim.SGD, SGD, {"chain": ["WeightDecay", "NAG"]}, {"nesterov": True}),
        ("rmsprop", optim.RMSprop, {}, {}, {}),
        ("rmsprop", optim.RMSprop, SGD | {"eps": 1e-5}, {}, {}),
        (
            "rmsprop",
            optim.RMSprop,
            SGD,
            {"nodes": {"RMSprop": {"beta": 0.9, "centered": True}}},
            {"alpha": 0.9, "centered": True},
        ),
        ("rprop", optim.Rprop, {}, {}, {}),
    ],
)
def test_preset_follows_torch(preset, kind, words, ours, theirs):
    expected = path(lambda params: kind(params, **words, **theirs), GRADS)
    found = path(built(preset=preset, **words, **ours), GRADS)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def test_a_gradient_as_small_as_eps_takes_half_a_step():
    close(scalars(n.Adam(), [1e-8]), [0.5])


def test_a_zero_gradient_in_half_precision_takes_no_step():
    close(scalars(n.Adam(), [0], torch.float16), [0])


def test_centered_rmsprop_survives_a_constant_gradient():
    """The variance then rounds to either side of 0."""
    for gradient in (0.1, 0.3, 0.7):
        found = scalars(n.RMSprop(beta=0.6, centered=True), [gradient] * 50, torch.float32)
        assert np.isfinite(found).all()
