"""A step is the same whatever mode of torch's the host calls it in."""

import pytest
import torch
from torch import nn

import optzero


def problem():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(16, 4)


def trained(preset, around_steps, around_loss):
    model, data = problem()
    optimizer = optzero.build(model, preset=preset)

    def closure():
        with around_loss():
            return (model(data) - data).float().square().mean()

    with around_steps():
        for _ in range(3):
            optimizer.step(closure)
    optimizer.step(lambda: model(data).square().mean())
    return list(model.parameters())


def autocast():
    return torch.autocast("cpu")


def nothing():
    return torch.enable_grad()


@pytest.mark.parametrize("preset", ["adamw", "soap", "sam", "lbfgs", "newton_cg"])
@pytest.mark.parametrize(
    ("around_steps", "around_loss", "expected_around_loss"),
    [
        (autocast, nothing, autocast),
        (lambda: torch.autocast("cpu", enabled=False), autocast, autocast),
        (torch.inference_mode, nothing, nothing),
    ],
    ids=["autocast", "autocast switched off", "inference mode"],
)
def test_a_mode_around_the_steps(preset, around_steps, around_loss, expected_around_loss):
    expected = trained(preset, nothing, expected_around_loss)
    torch.testing.assert_close(trained(preset, around_steps, around_loss), expected, rtol=0, atol=0)


def test_autocast_stays_on_and_sees_the_new_weights():
    model, data = problem()
    optimizer = optzero.build(model, preset="sgd", lr=1.0)
    with autocast():
        model(data).square().mean().backward()
        optimizer.step()
        inside = model(data)
    with autocast():
        assert torch.equal(inside, model(data)) and inside.dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [autocast, torch.inference_mode])
def test_minimize_in_a_mode(mode):
    x = torch.zeros(3, requires_grad=True)
    target, calls = torch.tensor([0.3, 1.7, -2.1]), []

    def closure(backward):
        calls.append(torch.is_autocast_enabled("cpu"))
        return (x - target).square().sum()

    with mode():
        optzero.minimize(closure, [x])
    torch.testing.assert_close(x, target)
    assert set(calls) == {mode is autocast}
