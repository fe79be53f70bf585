"""Shampoo, and Shampoo grafted onto Adam in blocks."""

from functools import partial

import numpy as np
import pytest
import torch
import torchzero as tz

import optzero
from tests.nodes.matrices import close, gradients, moves, outputs, power


def shampoo(grads, axes, reg=1e-6, freq=10, keep=1.0, gain=1.0, root=None, inner=None):
    statistics = {axis: reg * np.eye(grads.shape[axis + 1]) for axis in axes}
    results, roots = [], {}
    for step, grad in enumerate(grads):
        result = grad if inner is None else inner[step]
        for axis in axes:
            others = [other for other in range(grad.ndim) if other != axis]
            statistics[axis] = keep * statistics[axis] + gain * np.tensordot(
                grad, grad, (others,) * 2
            )
            if step % freq == 0:
                roots[axis] = power(statistics[axis], -1 / (root or 2 * len(axes)))
            result = np.moveaxis(np.tensordot(roots[axis], result, (1, axis)), 0, axis)
        results.append(result)
    return np.array(results)


def ours(grads, **fields):
    return outputs({"Shampoo": {"reg": 0.01} | fields}, grads)


def shortened(found, expected, freq):
    """Each refresh gives the expected result, and each step between them at most its length."""
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        share = min(1, np.linalg.norm(ours) / np.linalg.norm(theirs)) if step % freq else 1
        close(ours, share * theirs)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5,), [0]), ((3, 4), [0, 1]), ((2, 3, 4), [0, 1, 2]), ((3, 1), [0]), ((3, 2500), [0])],
)
def test_each_axis_of_a_usable_size_has_a_root(shape, axes):
    grads = gradients(shape)
    shortened(ours(grads, update_freq=3, merge_small=False), shampoo(grads, axes, 0.01, 3), 3)


def test_decay_beta_exponent_and_inner():
    grads = gradients((3, 4))
    found = ours(grads, update_freq=2, decay=0.9, beta=0.8, exp_override=2, inner="Sign")
    shortened(found, shampoo(grads, [0, 1], 0.01, 2, 0.72, 0.2, 2, np.sign(grads)), 2)


def test_the_smallest_axes_merge_and_two_are_left():
    grads = gradients((2, 7, 3))
    merged = shampoo(grads.transpose(0, 2, 1, 3).reshape(-1, 7, 6), [0, 1], 0.01)
    shortened(ours(grads), merged.reshape(-1, 7, 2, 3).transpose(0, 2, 1, 3), 10)
    shortened(ours(grads, max_dim=5), shampoo(grads, [0, 2], 0.01), 10)


@pytest.mark.parametrize("freq", [2, 10, 100])
@pytest.mark.parametrize("node", ["Shampoo", "FullMatrixAdagrad"])
@pytest.mark.parametrize("shape", [(24,), (6, 24), (20, 18)])
def test_stale_roots_give_steps_about_as_long_as_fresh_ones(node, shape, freq):
    """Each gradient has rank one, so the early ones keep bringing new directions."""
    rows, columns = gradients(shape[:-1] or (1,), 20), gradients(shape[-1:], 20, seed=1)
    grads = np.einsum("ti,tj->tij", rows, columns).reshape(20, *shape)
    stale, fresh = (
        np.linalg.norm(outputs({node: {"update_freq": f}}, grads).reshape(20, -1), axis=1)
        for f in (freq, 1)
    )
    assert (stale / fresh).max() < 4 and np.median(stale / fresh) > 0.5


def test_stale_roots_of_settled_statistics_are_left_as_they_are():
    grads = gradients((3, 4), count=40)
    close(ours(grads)[10:], shampoo(grads, [0, 1], 0.01)[10:])


@pytest.mark.parametrize(
    ("shape", "fields"), [((), {}), ((4,), {"precondition_1d": False}), ((3, 4), {"max_dim": 2})]
)
def test_without_an_axis_it_is_adagrad(shape, fields):
    grads = gradients(shape)
    adagrad = moves(partial(torch.optim.Adagrad, lr=1, eps=0.1), grads)
    close(ours(grads, adagrad_eps=0.1, **fields), adagrad)


def test_agrees_with_torchzero_whose_statistics_start_at_the_identity():
    grads = gradients((4, 4))
    peer = tz.m.Shampoo(precond_freq=3, merge_small=False)
    theirs = moves(lambda params: tz.Optimizer(params, peer), grads)
    shortened(ours(grads, reg=1, update_freq=3), theirs, 3)


def break_eigh(monkeypatch, *dtypes):
    eigh = torch.linalg.eigh

    def failing(matrices, **options):
        if matrices.dtype in dtypes:
            raise torch.linalg.LinAlgError("failed to converge")
        return eigh(matrices, **options)

    monkeypatch.setattr(torch.linalg, "eigh", failing)


def test_a_failed_factorisation_is_retried_in_float64(monkeypatch):
    break_eigh(monkeypatch, torch.float32)
    grads = gradients((3, 4))
    found = outputs({"Shampoo": {"reg": 1, "update_freq": 1}}, grads, torch.float32)
    close(found, shampoo(grads, [0, 1], 1, 1), 1e-5)


def test_the_last_root_is_kept_until_the_third_failure_in_a_row(monkeypatch):
    param = torch.zeros(2, 2, requires_grad=True)
    optimizer = optzero.build([param], chain=[{"Shampoo": {"reg": 0, "update_freq": 1}}], lr=1)

    def step(fails):
        param.data.zero_()
        param.grad = torch.eye(2)
        with monkeypatch.context() as patch:
            break_eigh(patch, *([torch.float32, torch.float64] if fails else []))
            optimizer.step()
        return -param[0, 0].item()

    found = [step(fails) for fails in (False, True, True, False, True, True)]
    assert found == pytest.approx([1, 1, 1, 0.5, 0.5, 0.5])
    with pytest.raises(FloatingPointError, match="Shampoo failed 3 times in a row"):
        step(True)


def test_the_preset_gives_each_block_shampoos_direction_and_adams_length():
    grads = gradients((5, 2, 2, 2), count=12)
    nodes = {"MatrixBlocks": {"block_size": 3}, "Shampoo": {"reg": 0.01}}
    found = moves(partial(optzero.build, preset="shampoo", lr=1, nodes=nodes), grads)
    for rows in (slice(0, 3), slice(3, 5)):
        for columns in (slice(0, 3), slice(3, 6), slice(6, 8)):
            block = grads.reshape(-1, 5, 8)[:, rows, columns]
            momentum = moves(partial(torch.optim.SGD, lr=1, momentum=0.9), block)
            direction = shampoo(block, [0, 1], 0.01, 10, 0.99, 0.01, inner=momentum)
            adam = moves(partial(torch.optim.Adam, lr=1), block)
            length = partial(np.linalg.norm, axis=(1, 2), keepdims=True)
            expected = direction * length(adam) / length(direction)
            close(found.reshape(-1, 5, 8)[:, rows, columns], expected)
