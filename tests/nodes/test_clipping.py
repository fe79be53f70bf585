import numpy as np
import pytest
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from optzero import nodes as n
from tests.nodes.streams import G, P, close, flat, outputs, split

MIXED = G * np.logspace(-2, 1, len(G))[:, None]  # Some steps are clipped, and some are not.


def by_torch(clip):
    rows = []
    for row in MIXED:
        params = split(P)
        for param, grad in zip(params, split(row), strict=True):
            param.grad = grad
        clip(params)
        rows.append(flat(param.grad for param in params))
    return rows


@pytest.mark.parametrize("ord", [1, 2, 3.5, np.inf])
def test_clip_norm_is_torchs(ord):
    together = by_torch(lambda params: clip_grad_norm_(params, 1.5, ord))
    close(outputs(n.ClipNorm(1.5, ord=ord), grads=MIXED), together)
    apart = by_torch(lambda params: [clip_grad_norm_(param, 1.5, ord) for param in params])
    close(outputs(n.ClipNorm(1.5, ord=ord, tensorwise=True), grads=MIXED), apart)


def test_clip_value_is_torchs():
    close(outputs(n.ClipValue(0.4), grads=MIXED), by_torch(lambda p: clip_grad_value_(p, 0.4)))


@pytest.mark.parametrize(
    ("ord", "size"),
    [
        (2, np.linalg.norm),
        ("mad", lambda u: abs(u).mean()),
        ("std", lambda u: u.std(ddof=1)),
        ("var", lambda u: u.var(ddof=1)),
        ("sum", lambda u: abs(u.sum())),
    ],
)
def test_results_have_the_asked_size_and_the_same_direction(ord, size):
    normalized = outputs(n.Normalize(3, ord=ord))
    close([size(row) for row in normalized], 3)
    clipped = outputs(n.ClipNorm(0.01, ord=ord))
    close([size(row) for row in clipped], [0.01 * size(g) / (size(g) + 1e-6) for g in G])
    for found in (normalized, clipped):
        close(found, G * abs(found[:, :1] / G[:, :1]))


def test_normalize_floors_the_norm():
    close(outputs(n.Normalize(eps=100)), G / 100)


@pytest.mark.parametrize("cap", [None, 1.5])
def test_trust_ratio(cap):
    pairs = zip(split(G[0]), split(P), strict=True)
    expected = flat(0.1 * u * min(p.norm(), cap or np.inf) / u.norm() for u, p in pairs)
    close(outputs(n.TrustRatio(0.1, max_param_norm=cap))[0], expected)


def test_trust_ratio_is_one_where_a_norm_is_zero():
    close(outputs(n.TrustRatio(0.1), start=0 * P)[0], G[0])
    close(outputs(n.TrustRatio(0.1), grads=0 * G), 0 * G)


def test_adaptive_clipping_works_unit_by_unit():
    shapes = [(3, 2), (2,), ()]
    start = [3, 4, 3, 4, 0, 0, 6, 8, -2]
    grads = [[0.3, 0.1, 0, 7, -5, 0, 3, 4, 9]]
    found = outputs(n.AdaptiveGradientClipping(0.1), grads=grads, start=start, shapes=shapes)
    close(found[0], [0.3, 0.1, 0, 0.5, -1e-4, 0, 0.6, 0.8, 0.2])


def test_centralize_leaves_vectors_and_single_entries_alone():
    shapes = [(2, 2, 2), (2, 2, 2), (5,), (4, 1), ()]
    tensors = split(G[0], shapes)
    expected = [u - u.mean((1, 2), keepdim=True) for u in tensors[:2]] + tensors[2:]
    close(outputs(n.Centralize(), shapes=shapes)[0], flat(expected))
