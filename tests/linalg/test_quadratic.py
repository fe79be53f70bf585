"""Exact steps of a quadratic model, against the conditions that characterise a global minimum."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from optzero.linalg.quadratic import Quadratic, solve_definite


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def models():
    """Definite, indefinite and singular; every third is, up to rounding, the hard case."""
    rng = np.random.default_rng(0)
    for index in range(90):
        size = rng.integers(2, 7)
        basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
        values = np.sort(rng.choice([-3, -0.1, 0, 0.01, 1, 50], size))
        slopes = rng.normal(size=size)
        slopes[0] *= index % 3 != 0
        yield tensor(basis * values @ basis.T), tensor(basis @ slopes), 10 ** rng.uniform(-2, 2)


def assert_stationary(matrix, gradient, step, shift):
    shifted = matrix + shift * torch.eye(len(step), dtype=step.dtype)
    assert_close(shifted @ step, gradient)
    assert torch.linalg.eigvalsh(shifted)[0] > -1e-9


def test_trust_region_step_is_the_global_minimum():
    for matrix, gradient, radius in models():
        step, decrease = Quadratic.of_matrix(matrix, gradient).within(radius)
        shift = float(step @ (gradient - matrix @ step) / (step @ step))
        assert_stationary(matrix, gradient, step, shift)
        assert shift > -1e-9
        assert step.norm() <= radius * (1 + 1e-9)
        assert shift < 1e-9 or step.norm() == pytest.approx(radius)
        assert decrease == pytest.approx(float(gradient @ step - step @ matrix @ step / 2))


def test_cubic_step_is_the_global_minimum():
    for matrix, gradient, sigma in models():
        step, decrease = Quadratic.of_matrix(matrix, gradient).cubic(sigma)
        assert_stationary(matrix, gradient, step, sigma * step.norm())
        expected = gradient @ step - step @ matrix @ step / 2 - sigma * step.norm() ** 3 / 3
        assert decrease == pytest.approx(float(expected))


def test_hard_case_goes_along_the_negative_curvature():
    step, _ = Quadratic.of_matrix(tensor([-1, 2]).diag(), tensor([0, 9])).within(5)
    assert_close(step.abs(), tensor([4, 3]))


def test_factor_keeps_the_digits_that_its_square_would_lose():
    factor, solution = tensor([[1, 1], [1e-9, 0], [0, 1e-9]]), tensor([2, -1])
    residual = factor @ solution
    assert solve_definite(factor.T @ factor, factor.T @ residual) is None
    found = Quadratic.of_factor(factor, factor.T @ residual, residual).newton()
    assert_close(found, solution, rtol=1e-6, atol=0)  # The condition number times epsilon.


def test_small_column_is_kept_and_repeated_column_is_not():
    columns = np.random.default_rng(0).normal(size=(9, 2))
    factor = tensor(columns[:, [0, 1, 1]] * [1e-9, 1, 1]).float()
    residual = tensor(columns @ [3, 4]).float()
    found = Quadratic.of_factor(factor[:, :2], residual @ factor[:, :2], residual).newton()
    assert found.tolist() == pytest.approx([3e9, 4], rel=1e-5)
    factor[:, 0] *= 1e9
    found = Quadratic.of_factor(factor, residual @ factor, residual).newton()
    assert found.tolist() == pytest.approx([3, 2, 2], rel=1e-5)
