"""Roots, polar factors and symmetric products, against SciPy and plain products."""

import numpy as np
import pytest
import scipy.linalg
import torch

from optzero.linalg import factors, polar, roots
from optzero.linalg.symmetric import add_gram_, mirror_, symmetric_product


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.mark.parametrize("size", [5, 256, 401])
def test_symmetric_products_equal_the_full_ones(size):
    rows = normal(2, size, 512)
    gram = rows @ rows.mT
    torch.testing.assert_close(symmetric_product(rows, rows.mT), gram)
    total = gram.clone()
    add_gram_(total, rows.flip(0), 0.5, 2)
    torch.testing.assert_close(mirror_(total), 0.5 * gram + 2 * gram.flip(0))


@pytest.mark.parametrize("root", [1, 2, 2.5, 4])
def test_inverse_root_is_scipys(root):
    rows = normal(1, 5, 9)
    gram = rows @ rows.mT
    expected = scipy.linalg.fractional_matrix_power(gram[0].numpy(), -1 / root)
    np.testing.assert_allclose(roots.inverse_root(gram, root)[0], expected, atol=1e-12)


def test_one_bad_matrix_does_not_spoil_its_stack():
    stack = torch.eye(3) * torch.tensor([4, torch.nan, 0, torch.inf])[:, None, None]
    found = roots.inverse_root(stack, 2)
    torch.testing.assert_close(found[0], torch.eye(3) / 2)
    torch.testing.assert_close(found[2], torch.eye(3))
    assert found[[1, 3]].isnan().all()


@pytest.mark.parametrize("steps", [polar.newton_schulz(5), polar.polar_express(8)])
@pytest.mark.parametrize("shape", [(6, 6), (6, 40), (40, 6), (256, 512)])
def test_iteration_applies_its_polynomials_to_the_singular_values(steps, shape):
    matrix = normal(1, *shape)
    left, values, right = np.linalg.svd(matrix[0].numpy(), full_matrices=False)
    values /= np.linalg.norm(values)
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    found = polar.polar_by_iteration(matrix, steps, torch.float64)[0]
    np.testing.assert_allclose(found, (left * values) @ right, atol=1e-10)


def test_polar_express_converges_from_the_whole_of_its_range():
    values = np.geomspace(1e-3, 1, 2000)
    for a, b, c in polar.polar_express(9):
        values = a * values + b * values**3 + c * values**5
    np.testing.assert_allclose(values, 1, atol=1e-9)


@pytest.mark.parametrize("steps", [polar.newton_schulz, polar.polar_express])
@pytest.mark.parametrize("count", [5, 10])
@pytest.mark.parametrize("rank", [1, 8, 48])
def test_gram_form_is_stable_in_float32(steps, count, rank):
    """Rounding gives the Gram matrix negative eigenvalues, which the steps would blow up."""
    noise = normal(200, 96)
    matrix = (
        (noise[:48, 48 : 48 + rank] * torch.logspace(0, -4, rank)) @ noise[:, :rank].T
    ).float()
    exact = polar.polar_by_iteration(matrix[None].double(), steps(count), torch.float64)
    found = polar.polar_by_iteration(matrix[None], steps(count), torch.float32)
    assert torch.linalg.matrix_norm(found - exact, 2) < 0.05


@pytest.mark.parametrize("steps", [polar.newton_schulz, polar.polar_express])
@pytest.mark.parametrize("count", [5, 10])
@pytest.mark.parametrize("decay", [0, 0.5, 1, 2, 4])
def test_gram_form_in_bfloat16_errs_about_as_single_steps_do(steps, count, decay):
    left, _, right = torch.linalg.svd(normal(1, 64, 256), full_matrices=False)
    matrix = (left * torch.arange(1, 65) ** -float(decay)) @ right
    exact = polar.polar_by_iteration(matrix, steps(count), torch.float64)
    single = (matrix / matrix.norm()).bfloat16()
    for a, b, c in steps(count):
        gram = single @ single.mT
        single = single.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), single, beta=a)
    found = polar.polar_by_iteration(matrix, steps(count), torch.bfloat16)
    assert torch.linalg.matrix_norm(found, 2) < 1.25
    if count == 5:  # Muon's steps never settle, and further ones magnify any difference.
        assert (found - exact).norm() < 1.25 * (single - exact).norm() + 0.03 * exact.norm()


class OnAGpu(torch.Tensor):
    """A tensor whose factorisations do what `failure` does, until it is moved to the CPU."""

    is_cpu = False

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        solves = func in (torch.linalg.eigh, torch.linalg.svd, torch.linalg.qr)
        return cls.failure(result) if solves else result


def with_a_status(factors):
    raise RuntimeError("cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED")


def without_converging(factors):
    raise torch.linalg.LinAlgError("The algorithm failed to converge")


def with_nan_values(factors):
    """Eigenvalues or singular values are NaN, and the vectors look sound."""
    return [own * torch.nan if own.ndim == 2 else own.flip(-1) for own in factors]


@pytest.mark.parametrize("failure", [with_a_status, without_converging, with_nan_values])
def test_a_failure_of_a_gpus_solver_leaves_the_right_result(failure, monkeypatch):
    monkeypatch.setattr(OnAGpu, "failure", staticmethod(failure), raising=False)
    rows = normal(2, 4, 6)
    gram = rows @ rows.mT
    root = roots.inverse_root(gram.as_subclass(OnAGpu), 2)
    np.testing.assert_allclose(root[1], scipy.linalg.fractional_matrix_power(gram[1], -0.5))
    factor = polar.polar_by_svd(rows.as_subclass(OnAGpu))
    np.testing.assert_allclose(factor[1], scipy.linalg.polar(rows[1])[0])


def test_a_gpu_that_is_out_of_memory_says_so(monkeypatch):
    def failure(factors):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(OnAGpu, "failure", staticmethod(failure), raising=False)
    with pytest.raises(torch.OutOfMemoryError):
        factors.svd(normal(3, 3).as_subclass(OnAGpu))
