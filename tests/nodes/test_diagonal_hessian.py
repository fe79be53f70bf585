import pytest
import pytorch_optimizer as peer
import torch

import optzero
from tests.nodes.twins import Twin, assert_same, separable_loss


def peer_path(make, steps):
    """The peer differentiates `.grad`, so that must carry a graph."""
    twin, points = Twin(make), []
    for step in range(steps):
        loss = separable_loss(twin.params, step)
        grads = torch.autograd.grad(loss, twin.params, create_graph=True)
        for param, grad in zip(twin.params, grads, strict=True):
            param.grad = grad
        twin.opt.step()
        points.append(twin.point)
    return torch.stack(points)


@pytest.mark.parametrize("power", [1.0, 0.5])
def test_adahessian(power):
    ours = Twin({"chain": [{"AdaHessian": {"hessian_power": power}}], "lr": 0.1}, separable_loss)
    theirs = peer_path(lambda params: peer.AdaHessian(params, hessian_power=power, eps=1e-4), 20)
    assert_same(ours.path(20), theirs)


def test_sophia():
    # The peer clips m / D at p, which is the paper's step with gamma = p and lr times p.
    fields = {"gamma": 2, "update_freq": 1, "distribution": "rademacher"}
    ours = Twin({"chain": [{"SophiaH": fields}], "lr": 0.02}, separable_loss)
    options = {"lr": 0.01, "p": 2, "update_period": 1, "hessian_distribution": "rademacher"}
    assert_same(ours.path(30), peer_path(lambda params: peer.SophiaH(params, **options), 30))


def test_sophia_estimates_at_the_first_step_and_every_tenth_after_it():
    curvature = torch.tensor([4.0, -1.0], dtype=torch.float64)
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    opt = optzero.build([x], preset="sophia", nodes={"SophiaH": {"distribution": "rademacher"}})
    for step in range(21):
        opt.step(lambda: (curvature * x**2).sum() / 2)
        estimates = step // 10 + 1
        assert_same(opt.node("SophiaH").diagonal, curvature * (1 - 0.99**estimates))
    assert opt.evaluations == 21 + 3


def test_sophias_normal_probes_average_to_the_diagonal():
    matrix = torch.tensor([[3.0, 1.0], [1.0, 2.0]])
    x = torch.ones(2, requires_grad=True)
    opt = optzero.build([x], chain=[{"SophiaH": {"beta2": 0, "n_samples": 1000}}], lr=0.1)
    opt.step(lambda: x @ matrix @ x / 2)
    # The larger variance of one sample is 2 * 3² + 1²: allow four standard errors.
    assert_same(opt.node("SophiaH").diagonal, matrix.diagonal(), 4 * (19 / 1000) ** 0.5)
