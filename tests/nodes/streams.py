"""Feeds a stream of gradients to an optimizer. Row `t` of an array is step `t + 1`, flattened."""

from functools import partial

import numpy as np
import torch

import optzero

SHAPES = ((3, 4), (5,), (2, 2, 2), ())
G = np.random.default_rng(0).normal(size=(12, 26))
P = np.random.default_rng(1).normal(size=26)
T = np.arange(1, len(G) + 1)[:, None]

SHIFT = {"Add": 0.5}
U = G + 0.5
"""What a node after `SHIFT` is given: an update that is not the gradient."""

close = partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12, equal_nan=False)


def split(row, shapes=SHAPES, dtype=torch.float64):
    parts = torch.tensor(row, dtype=dtype).split([int(np.prod(shape)) for shape in shapes])
    return [part.reshape(shape).clone() for part, shape in zip(parts, shapes, strict=True)]


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).double().numpy()


def step(optimizer, params, row):
    grads = split(row, [param.shape for param in params], params[0].dtype)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()


def path(make, grads=G, start=P, shapes=SHAPES, dtype=torch.float64):
    """The parameters before the first step, and after each."""
    params = [param.requires_grad_() for param in split(start, shapes, dtype)]
    optimizer, points = make(params), [flat(params)]
    for row in grads:
        step(optimizer, params, row)
        points.append(flat(params))
    return np.array(points)


def built(**config):
    return partial(optzero.build, **config)


def outputs(*chain, **options):
    return -np.diff(path(built(chain=list(chain), lr=1), **options), axis=0)


def scalars(node, inputs, dtype=torch.float64):
    """The outputs for one weight."""
    grads = np.array(inputs, dtype=float)[:, None]
    return outputs(node, grads=grads, start=[0.0], shapes=[(1,)], dtype=dtype)[:, 0]


def ema(rows, beta):
    """The moving average in closed form: row `k` weighs `(1-beta) * beta^(t-k)` at step `t`."""
    age = np.subtract.outer(range(len(rows)), range(len(rows)))
    return np.tril((1 - beta) * beta ** np.abs(age)) @ rows
