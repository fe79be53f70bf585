import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.streams import G, close, outputs, scalars


def windows(size):
    return [G[max(0, end - size) : end] for end in range(1, len(G) + 1)]


@pytest.mark.parametrize("size", range(1, 10))
def test_mean_and_median(size):
    close(outputs(n.Averaging(size)), [np.mean(window, 0) for window in windows(size)])
    close(outputs(n.MedianAveraging(size)), [np.median(window, 0) for window in windows(size)])


@pytest.mark.parametrize("weights", [[1, 2, 4], [-1, 2], [0, 0.5, 0, 3]])
def test_weighted_mean_divides_by_the_weights_in_use(weights):
    expected = [np.average(window, 0, weights[-len(window) :]) for window in windows(len(weights))]
    close(outputs(n.WeightedAveraging(weights)), expected)


@pytest.mark.parametrize("weights", [[1, 0], [5, -1, 1], [-0.3, 0.1, 0.2]])
def test_weights_that_would_sum_to_zero_are_refused(weights):
    with pytest.raises(optzero.ConfigError, match="which is 0. Change one of those weights"):
        n.WeightedAveraging(weights)


def test_median_ignores_an_infinite_outlier():
    close(scalars(n.MedianAveraging(3), [1, 2, np.inf, -np.inf, 3]), [1, 1.5, 2, 2, 3])


def test_each_parameter_has_its_own_window():
    early, late = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = optzero.Modular([early, late], n.Averaging(2), lr=1)
    early.grad = torch.tensor([2.0])
    optimizer.step()
    early.grad, late.grad = torch.tensor([4.0]), torch.tensor([8.0])
    optimizer.step()
    assert (early.item(), late.item()) == (-2 - 3, -8)


@pytest.mark.parametrize("size", [11, 16, 20, 33])
def test_the_median_of_a_long_window(size):
    grads = torch.randn(size + 1, 5000, generator=torch.Generator().manual_seed(0)).double()
    param = torch.zeros(5000, dtype=torch.float64, requires_grad=True)
    optimizer = optzero.Modular([param], n.MedianAveraging(size), lr=1)
    for param.grad in grads:
        param.data.zero_()
        optimizer.step()
    np.testing.assert_allclose(-param.detach(), np.median(grads[1:], 0))
