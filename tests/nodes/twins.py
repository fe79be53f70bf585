"""Two optimizers on copies of one small float64 problem, for comparing their trajectories."""

import torch

import optzero


def vector(params):
    return torch.cat([param.detach().reshape(-1) for param in params])


def network_loss(params, step):
    """A two-layer regression, on a new batch at each step."""
    first, bias, second = params
    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    return (torch.tanh(x @ first.T + bias) @ second.T - 3 * x[:, :2].sin()).square().mean()


def separable_loss(params, step):
    """Its Hessian is diagonal, with entries of both signs, so ±1 probes measure it exactly."""
    x = torch.cat([param.reshape(-1) for param in params])
    return (0.1 * x**4 + torch.sin(2 * x + 0.1 * step)).sum()


class Twin:
    """`make` is a function of the parameters, or the keys of a config."""

    def __init__(self, make, loss=network_loss):
        generator = torch.Generator().manual_seed(0)
        self.params = [
            torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
            for shape in [(4, 3), (4,), (2, 4)]
        ]
        self.opt = make(self.params) if callable(make) else optzero.build(self.params, **make)
        self.loss = loss
        self.steps = 0

    @property
    def point(self):
        return vector(self.params)

    def closure(self, backward=True):
        loss = self.loss(self.params, self.steps)
        if backward:
            self.opt.zero_grad()
            loss.backward()
        return loss

    def path(self, steps, after=lambda: None):
        points = []
        for _ in range(steps):
            self.opt.step(self.closure)
            after()
            self.steps += 1
            points.append(self.point)
        return torch.stack(points)


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_same_path(ours, theirs, steps=30, loss=network_loss, tolerance=1e-10):
    assert_same(Twin(ours, loss).path(steps), Twin(theirs, loss).path(steps), tolerance)
