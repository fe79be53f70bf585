"""Feeds the gradients of one tensor to an optimizer. The first axis of an array counts steps."""

import warnings

import numpy as np
import torch

import optzero


def gradients(shape, count=8, seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape))


def moves(make, grads, dtype=torch.float64, start=0.0):
    """What each step subtracts from the parameter."""
    param = (
        torch.zeros(grads.shape[1:], dtype=dtype) + torch.tensor(start, dtype=dtype)
    ).requires_grad_()
    optimizer, found = make([param]), []
    for grad in grads:
        before = param.detach().clone()
        param.grad = torch.tensor(grad, dtype=dtype)
        optimizer.step()
        found.append((before - param.detach()).double().numpy())
    return np.array(found)


def outputs(chain, grads, dtype=torch.float64):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optzero.ChainWarning)
        return moves(lambda params: optzero.build(params, chain=[chain], lr=1), grads, dtype)


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)
