"""L2Penalty, against the closed form of ridge regression."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import optzero
from optzero import nodes as n

RNG = np.random.default_rng(0)
A, B, DECAY = RNG.normal(size=(8, 3)), RNG.normal(size=8), 3.0
RIDGE = np.linalg.solve(A.T @ A + DECAY / 2 * np.eye(3), A.T @ B)


def fit(**config):
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    unused = torch.ones(2, dtype=torch.float64, requires_grad=True)
    result = optzero.minimize(
        lambda: torch.tensor(A) @ x - torch.tensor(B), [x, unused], weight_decay=DECAY, **config
    )
    assert unused.tolist() == [1, 1]
    return x.detach().numpy(), result


@pytest.mark.parametrize("preset", ["lbfgs", "bfgs", "ssbroyden", "nonlinear_cg", "newton_cg"])
def test_presets_converge_to_the_penalised_minimum(preset):
    found, result = fit(preset=preset)
    assert_allclose(found, RIDGE, atol=1e-8)
    assert result.reason == "gtol"
    assert result.loss == pytest.approx(np.square(A @ RIDGE - B).sum())


@pytest.mark.parametrize(
    "solver", ["Newton", "GaussNewton", n.VectorProjection("Newton", project_params=True)]
)
def test_the_curvature_holds_the_penalty_so_one_newton_step_is_enough(solver):
    found, _ = fit(chain=["L2Penalty", solver], lr=1.0, max_steps=1)
    assert_allclose(found, RIDGE, atol=1e-7)
