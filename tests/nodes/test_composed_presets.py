"""Presets against their peers, or against plain NumPy written from their papers."""

from functools import partial

import numpy as np
import pytest
import pytorch_optimizer as peer
import torch
import yaml
from numpy.linalg import norm
from torch import nn

import optzero
from tests.nodes import plain
from tests.nodes.matrices import close, gradients, outputs
from tests.nodes.plain import Average, Nesterov, Sum, assert_follows, followed
from tests.nodes.twins import assert_same_path

GRADS, START = gradients((5, 5), 12), gradients((5, 5), 1, seed=1)[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        # The peer counts the first step in its bound, and the paper does not.
        (
            {"preset": "adopt", "weight_decay": 0},
            partial(peer.ADOPT, clip_lambda=lambda step: (step - 1) ** 0.25),
        ),
        ({"preset": "adabelief"}, partial(peer.AdaBelief, weight_decay=0.01)),
        ({"preset": "lars"}, partial(peer.LARS, lr=0.3, trust_coefficient=0.01)),
    ],
    ids=lambda value: value["preset"] if isinstance(value, dict) else "",
)
def test_pytorch_optimizer(ours, theirs):
    assert_same_path(ours, theirs)


def test_laprop():
    mean, square = Average(0.9, True), Average(0.999, True)

    def rule(g, p, t):
        return 1e-3 * (mean(g / (np.sqrt(square(g**2)) + 1e-15)) + 0.01 * p)

    assert_follows(partial(optzero.build, preset="laprop"), rule, GRADS, START)


def test_madgrad():
    total, squares = Sum(), Sum()

    def rule(g, p, t):
        weight = 0.01 * t**0.5
        z = START - total(weight * g) / (np.cbrt(squares(weight * g**2)) + 1e-6)
        return p - (0.9 * p + 0.1 * z)

    assert_follows(partial(optzero.build, preset="madgrad"), rule, GRADS, START)


DOG_FROM_PARTS = """
lr: 1
chain: [{Prod: [Identity, distance, gradients]}]
nodes:
  distance: {type: MaximumModules, inputs: [[moved, square, Sqrt, {Accumulate: max}], first]}
  moved: {type: Sub, inputs: [Params, InitialParams]}
  first: {type: Mul, inputs: [[InitialParams, square, Sqrt, {Add: 1}], 1.0e-4]}
  gradients: {type: Pow, inputs: [[square, Accumulate, {Add: 1.0e-8}], -0.5]}
  square: {type: Dot, inputs: [Identity]}
"""


@pytest.mark.parametrize(
    "config", [{"preset": "dog"}, yaml.safe_load(DOG_FROM_PARTS)], ids=["preset", "parts"]
)
def test_dog(config):
    squares, distances = Sum(), [1e-4 * (1 + norm(START))]

    def rule(g, p, t):
        distances.append(norm(p - START))
        return max(distances) / np.sqrt(squares(np.sum(g**2)) + 1e-8) * g

    grads = GRADS + np.sign(5.5 - np.arange(12))[:, None, None]  # Away, and then back.
    assert_follows(partial(optzero.build, **config), rule, grads, START)


@pytest.mark.parametrize(
    ("op", "function"), [("sum", np.add), ("max", np.maximum), ("min", np.minimum)]
)
def test_accumulate(op, function):
    close(outputs({"Accumulate": op}, GRADS), function.accumulate(GRADS))


@pytest.mark.parametrize(("tensorwise", "expected"), [(False, [17, 17, 17]), (True, [5, 5, 12])])
def test_dot(tensorwise, expected):
    params = [torch.tensor(values, requires_grad=True) for values in ([1.0, 2.0], [4.0])]
    params[0].grad, params[1].grad = torch.tensor([1.0, 2.0]), torch.tensor([3.0])
    before = torch.cat(params)
    optzero.build(
        params, chain=[{"Dot": {"inputs": "Params", "tensorwise": tensorwise}}], lr=1
    ).step()
    assert (before - torch.cat(params)).tolist() == expected


def adamuon():
    nesterov, square = Nesterov(0.95), Average(0.95)

    def rule(g, p, t):
        u = plain.newton_schulz(np.sign(nesterov(g)))
        u = u / (np.sqrt(square(u**2)) + 1e-8)
        return 0.2 * u / np.sqrt(np.mean(u**2)) + 0.1 * p

    return rule


def muon_hyperball():
    muon = plain.muon(0.9)
    return lambda g, p, t: plain.on_sphere(p, muon(g), 0.01, norm(START)) / 0.01


def scion(oracle):
    mean = Average(0.9)
    return lambda g, p, t: oracle(mean(g)) + 0.01 * p


@pytest.mark.parametrize(
    ("preset", "name", "rule"),
    [
        ("adamuon", "1.weight", adamuon),
        ("muon_hyperball", "1.weight", muon_hyperball),
        ("scion", "1.weight", partial(scion, plain.newton_schulz)),
        ("scion", "0.weight", partial(scion, lambda m: 60 * np.sign(m) / 5)),
        ("scion", "1.bias", partial(scion, lambda m: m / np.sqrt(np.mean(m**2)))),
    ],
)
def test_a_layer_of_a_model(preset, name, rule):
    model = nn.Sequential(nn.Embedding(5, 5), nn.Linear(5, 5), nn.Linear(5, 2)).double()
    param, rule = model.get_parameter(name), rule()
    grads, start = (GRADS, START) if param.ndim == 2 else (GRADS[:, 0], START[0])
    param.data = torch.tensor(start)
    optimizer = optzero.build(model, preset=preset, lr=0.01)
    for grad in torch.tensor(grads):
        param.grad = grad
        optimizer.step()
    close(start - param.detach().numpy(), followed(lambda *a: 0.01 * rule(*a), grads, start).sum(0))
