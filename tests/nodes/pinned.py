"""Reads a chain's steps for chosen gradients, with the parameters and the loss held fixed."""

import numpy as np
import torch

import optzero
from tests.nodes.streams import flat, split

SHAPES = [(2, 3), (4,), ()]
CUTS = [6, 10]

_random = np.random.default_rng(0)
G = _random.normal(size=(6, 11))
"""Six steps of gradients for the tensors of SHAPES, flattened."""
P = _random.normal(size=11)
LOSS = -2.5


def steps_of(make, grads=G, start=P, loss=LOSS, shapes=SHAPES):
    """One row per step. Each begins at `start`, so one step's fault does not reach the next."""
    params = [tensor.requires_grad_() for tensor in split(start, shapes)]
    optimizer, rows = make(params), []
    for row in grads:

        def closure(backward=True, row=row):
            for param, grad in zip(params, split(row, shapes), strict=True):
                param.grad = grad
            return torch.tensor(loss, dtype=torch.float64)

        optimizer.step(closure)
        rows.append(np.asarray(start) - flat(params))
        for param, value in zip(params, split(start, shapes), strict=True):
            param.data.copy_(value)
    return np.array(rows)


def steps(*chain, grads=G, start=P, loss=LOSS, shapes=SHAPES, lr=1, **config):
    def make(params):
        return optzero.build(params, chain=list(chain), lr=lr, **config)

    return steps_of(make, grads, start, loss, shapes)


def on_vector(*chain, grads, start=None, **options):
    """The steps for one vector, which starts at zero."""
    size = len(grads[0])
    start = np.zeros(size) if start is None else start
    return steps(*chain, grads=grads, start=start, shapes=[(size,)], **options)


def each_tensor(function, *rows):
    """`function` of each tensor's part of the rows, joined again."""
    parts = zip(*(np.split(row, CUTS, axis=-1) for row in rows), strict=True)
    return np.concatenate([function(*part) for part in parts], axis=-1)


def norm(rows, ord=2):
    return np.linalg.norm(rows, ord, axis=-1, keepdims=True)


def close(found, expected):
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), 1e-11, 1e-13)
