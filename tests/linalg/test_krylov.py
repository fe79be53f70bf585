"""The iterative solvers and the sketch, against their definitions in dense algebra."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from optzero.linalg.krylov import conjugate_gradients, length, minres
from optzero.linalg.sketch import deflation, nystrom

SOLVERS = pytest.mark.parametrize("solver", [conjugate_gradients, minres])


def system(values, seed=0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(len(values), len(values))))[0]
    return torch.tensor(basis * values @ basis.T), torch.tensor(rng.normal(size=len(values)))


def krylov_basis(matrix, target, size):
    powers = [matrix.matrix_power(k) @ target for k in range(size)]
    return torch.linalg.qr(torch.stack(powers, dim=1)).Q


@pytest.mark.parametrize("size", [1, 2, 4])
def test_iterates_are_optimal_in_the_krylov_space(size):
    matrix, target = system(np.arange(1.0, 9))
    basis = krylov_basis(matrix, target, size)
    energy = basis @ torch.linalg.solve(basis.T @ matrix @ basis, basis.T @ target)
    residual = basis @ (torch.linalg.pinv(matrix @ basis) @ target)
    for solver, expected in ((conjugate_gradients, energy), (minres, residual)):
        found = solver(matrix.mv, target, 0, size)
        assert found.reason == "max_iterations"
        assert_close(found.x, expected)


@SOLVERS
def test_indefinite_system_is_solved_or_truncated_downhill(solver):
    for seed in range(10):
        matrix, target = system([-2, 1, 3, 4, 5, 9], seed)
        whole = solver(matrix.mv, target, 1e-12, 50, truncate=False)
        assert_close(whole.x, torch.linalg.solve(matrix, target))
        bases = (krylov_basis(matrix, target, size) for size in range(1, 7))
        definite = sum(torch.linalg.eigvalsh(q.T @ matrix @ q)[0] > 0 for q in bases)
        cut = solver(matrix.mv, target, 1e-12, 50)
        assert cut.reason == "negative_curvature"
        assert_close(cut.x, solver(matrix.mv, target, 0, definite, truncate=False).x)
        assert cut.x @ target >= 0


@SOLVERS
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_float32_right_hand_side_of_any_size(solver, scale):
    found = solver(lambda v: v * torch.tensor([1.0, 4]), torch.tensor([scale, scale]), 1e-6, 9)
    assert_close(found.x / scale, torch.tensor([1, 0.25]))
    assert length(torch.tensor([3 * scale, 4 * scale])) / scale == pytest.approx(5)


@SOLVERS
def test_product_that_is_not_finite_is_a_breakdown(solver):
    found = solver(lambda v: v * torch.nan, torch.ones(3), 1e-6, 9)
    assert (found.x.tolist(), found.reason) == ([0, 0, 0], "breakdown")


@pytest.mark.parametrize(
    ("values", "reason"), [([1, 9], "boundary"), ([-1, -9], "negative_curvature")]
)
def test_steihaug_ends_on_the_boundary(values, reason):
    matrix, target = system(values)
    found = conjugate_gradients(matrix.mv, target, 1e-9, 9, radius=0.01)
    assert found.reason == reason
    assert_close(found.x, 0.01 * target / target.norm())


def test_nystrom_recovers_a_low_rank_matrix_and_deflation_levels_it():
    matrix, _ = system([100, 10, 1, 0, 0, 0, 0, 0])
    values, vectors = nystrom(matrix.mv, torch.tensor(np.random.default_rng(1).normal(size=(8, 4))))
    assert_close(vectors * values @ vectors.T, matrix)
    precondition = deflation(values[:3] + 0.5, vectors[:, :3])
    levelled = torch.stack([precondition(row) for row in matrix + 0.5 * torch.eye(8)])
    assert torch.linalg.eigvalsh(levelled).tolist() == pytest.approx([0.5] * 5 + [1.5] * 3)
