import numpy as np
import pytest
import torch

from optzero import ConfigError
from optzero import nodes as n
from tests.nodes.streams import SHIFT, G, P, U, built, close, outputs, path, scalars


def test_rprop_undoes_a_flip_and_then_pauses():
    close(scalars(n.Rprop(), [3, 2, -1, -1, -1, 0, 4]), [1, 1.2, -1.2, -0.6, -0.72, 0, 0.72])


@pytest.mark.parametrize(("alpha", "lb", "ub"), [(0.01, 1e-6, 50), (0.1, 0.04, 0.13), (9, 0.1, 1)])
def test_rprop_without_backtracking_is_torchs(alpha, lb, ub):
    node = n.Rprop(alpha=alpha, lb=lb, ub=ub, nplus=1.3, nminus=0.6, backtrack=False)
    expected = path(lambda p: torch.optim.Rprop(p, alpha, etas=(0.6, 1.3), step_sizes=(lb, ub)))
    close(path(built(chain=[node], lr=1)), expected)


@pytest.mark.parametrize("bounds", [{"ub": None}, {"lb": None, "ub": None}])
def test_null_upper_bound_is_none(bounds):
    close(scalars(n.Rprop(nplus=10, **bounds), [1] * 4), [1, 10, 100, 1000])


def test_null_lower_bound_is_none():
    sizes = scalars(n.SignConsistencyLRs(alpha=1e-6, lb=None), [1, -1, 1])
    np.testing.assert_allclose(sizes, [1e-6, 5e-7, 2.5e-7], rtol=1e-10)


def test_signs_survive_a_product_that_underflows():
    inputs = [1e-30, 1e-30, -1e-30]
    close(scalars(n.Rprop(nplus=2), inputs, torch.float32), [1, 2, -2])
    close(scalars(n.SignConsistencyMask(), inputs, torch.float32), [0, 1, 0])


def test_crossed_bounds_are_refused():
    with pytest.raises(ConfigError, match=r"lb \(2.0\) is above ub \(1.0\)"):
        n.Rprop(lb=2, ub=1)


def sizes(signed):
    factors = np.where(signed[1:] * signed[:-1] > 0, 1.2, 0.5)
    return np.cumprod([np.ones(signed.shape[1]), *factors], axis=0)


def test_sizes_do_not_pause():
    close(outputs(n.SignConsistencyLRs()), sizes(G))


@pytest.mark.parametrize("use_grad", [False, True])
def test_scale_lr_by_sign_change(use_grad):
    found = outputs(SHIFT, n.ScaleLRBySignChange(use_grad=use_grad))
    close(found, U * sizes(G if use_grad else U))


def test_backtracking_tests_inputs_and_undoes_outputs():
    close(scalars(n.BacktrackOnSignChange(), [2, -3, -4]), [2, -2, -4])
    close(scalars(n.BacktrackOnSignChange(), [2, -3, 4]), [2, -2, 2])
    close(scalars(n.BacktrackOnSignChange(backtrack=False), [2, -3, -4]), [2, 0, -4])


def test_backtracking_by_the_gradient():
    found = outputs(SHIFT, n.BacktrackOnSignChange(use_grad=True, backtrack=False))
    close(found, [U[0], *(U[1:] * (G[1:] * G[:-1] > 0))])


def test_sign_consistency_mask():
    close(scalars(n.SignConsistencyMask(), [2, 3, -1, -5, 0, 0, 1]), [0, 1, 0, 1, 0, 0, 0])


@pytest.mark.parametrize("use_grad", [False, True])
@pytest.mark.parametrize("invert", [False, True])
def test_reduce_outward_lr(use_grad, invert):
    node = n.ReduceOutwardLR(mul=0.3, use_grad=use_grad, invert=invert)
    outward = P * (G if use_grad else U)[0] < 0
    close(outputs(SHIFT, node)[0], U[0] * np.where(outward != invert, 0.3, 1))
