import numpy as np
import pytest
import torch

from optzero import nodes as n
from tests.nodes.streams import G, P, close, outputs


def penalty_gradient(ord):
    param = torch.tensor(P, requires_grad=True)
    return torch.autograd.grad(0.1 * param.abs().pow(ord).sum() / ord, param)[0].numpy()


@pytest.mark.parametrize("ord", [1, 2, 3])
def test_decay_is_the_gradient_of_its_penalty(ord):
    close(outputs(n.WeightDecay(0.1, ord=ord))[0], G[0] + penalty_gradient(ord))


@pytest.mark.parametrize("ord", [1, 2])
def test_cautious_decay_never_opposes_the_update(ord):
    update = np.where(np.arange(len(P)) % 5, G[0], 0)
    found = outputs(n.CautiousWeightDecay(0.1, ord=ord), grads=[update])[0]
    close(found, update + penalty_gradient(ord) * (update * P >= 0))
