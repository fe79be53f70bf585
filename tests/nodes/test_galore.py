"""GaLore."""

from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import torch

import optzero
from tests.nodes.matrices import close, gradients, moves, outputs

SHAPES = [(5, 5), (4, 7), (7, 4)]


@pytest.mark.parametrize("shape", SHAPES)
def test_around_nothing_it_is_the_best_approximation_of_its_rank(shape):
    grads = gradients(shape, count=3)
    left, values, right = np.linalg.svd(grads)
    found = outputs({"GaLore": {"modules": "Identity", "rank": 2, "update_freq": 1}}, grads)
    close(found, (left[:, :, :2] * values[:, None, :2]) @ right[:, :2])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("gap", [1, 100])
def test_around_adam_it_is_pytorch_optimizers(gap, shape):
    """Between these gaps they differ: it refreshes at steps 1, gap, 2 gap, one before the paper."""
    run = partial(moves, grads=gradients(shape), dtype=torch.float32)
    node = {"GaLore": {"modules": {"Adam": {"eps": 1e-12}}, "rank": 2, "update_freq": gap}}
    settings = {"rank": 2, "update_proj_gap": gap, "scale": 0.25, "projection_type": "std"}
    theirs = run(partial(pytorch_optimizer.GaLore, lr=1, eps=1e-12, **settings))
    close(run(partial(optzero.build, chain=[node, {"StepSize": 0.25}], lr=1)), theirs, 1e-5)


def test_around_lion_from_yaml(tmp_path):
    (tmp_path / "lion.yaml").write_text(
        "lr: 1\nchain: [GaLore]\nnodes:\n  GaLore: {rank: 2, modules: [Lion]}\n"
    )
    grads = gradients((7, 4))
    basis = np.linalg.svd(grads[0])[2][:2]
    lion = moves(partial(pytorch_optimizer.Lion, lr=1), grads @ basis.T)
    close(moves(lambda params: optzero.build(params, tmp_path / "lion.yaml"), grads), lion @ basis)


def test_a_zero_gradient_does_not_choose_the_subspace():
    grads = gradients((7, 4))
    node = {"GaLore": {"modules": "Identity", "rank": 2}}
    close(outputs(node, np.concatenate([0 * grads[:2], grads]))[2:], outputs(node, grads))
