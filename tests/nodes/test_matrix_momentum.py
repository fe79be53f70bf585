import numpy as np
import pytest
import torch
import torchzero as tz

import optzero
from tests.nodes.twins import Twin, assert_same

HESSIAN = np.array([[3.0, 1.0], [1.0, 2.0]])
START = np.array([1.0, -2.5])


def descend(node, lr, steps):
    x, matrix = torch.tensor(START, requires_grad=True), torch.tensor(HESSIAN)
    opt = optzero.build([x], chain=[node], lr=lr)
    for _ in range(steps):
        opt.step(lambda: x @ matrix @ x / 2)
    return x.detach().numpy(), opt


@pytest.mark.parametrize("hvp_method", ["autograd", "central"])
@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(("hvp_tfm", "function"), [(None, np.positive), ("Sign", np.sign)])
def test_the_recurrence(hvp_method, adaptive, hvp_tfm, function):
    x, output, s = START, np.zeros(2), np.zeros(2)
    for _ in range(6):
        mu = 0.3 * np.linalg.norm(s) / (np.linalg.norm(HESSIAN @ s) + 1e-4) if adaptive else 0.3
        output = HESSIAN @ x + 0.8 * output - mu * function(HESSIAN @ (0.8 * output))
        s = -0.05 * output
        x = x + s
    name, field = ("AdaptiveMatrixMomentum", "mu_mul") if adaptive else ("MatrixMomentum", "mu")
    fields = {field: 0.3, "beta": 0.8, "hvp_tfm": hvp_tfm, "hvp_method": hvp_method}
    assert descend({name: fields}, 0.05, 6)[0] == pytest.approx(x, abs=1e-10)


def test_at_a_fixed_point_it_tends_to_newtons_direction_over_mu():
    _, opt = descend({"MatrixMomentum": 0.4}, lr=0, steps=40)
    assert opt.node("MatrixMomentum").previous.numpy() == pytest.approx(START / 0.4, abs=1e-10)


def test_it_agrees_with_torchzero_once_that_has_taken_a_step_which_it_forgets():
    theirs = Twin(lambda params: tz.Optimizer(params, tz.m.MatrixMomentum(lr=0.01)))
    ours = Twin({"chain": ["MatrixMomentum"], "lr": 0.01})
    torch.nn.utils.vector_to_parameters(theirs.path(1)[0], ours.params)
    ours.steps = 1
    assert_same(ours.path(8), theirs.path(8))
