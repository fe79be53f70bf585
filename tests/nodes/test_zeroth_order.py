import numpy as np
import pytest
import torch
import torchzero as tz

import optzero
from tests.nodes.twins import assert_same, assert_same_path


def estimate(node, function, start):
    """The node's gradient at `start`, from a closure that cannot be differentiated."""
    x = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    opt = optzero.build([x], chain=[node], lr=1)
    opt.step(lambda: float(function(x.detach().numpy())))
    return np.array(start) - x.detach().numpy(), opt.evaluations


@pytest.mark.parametrize(
    ("formula", "slope", "calls"),
    [
        ("forward", 12 + 3 + 0.25, 1),
        ("backward", 12 - 3 + 0.25, 1),
        ("central", 12.25, 2),
        ("central4", 12, 4),
    ],
)
def test_each_formula_has_its_known_error_on_a_cubic(formula, slope, calls):
    node = {"FDM": {"h": 0.5, "formula": formula}}
    gradient, evaluations = estimate(node, lambda x: x[0] ** 3 - 5 * x[1], [2.0, 1.0])
    assert gradient == pytest.approx([slope, -5], abs=1e-12)
    assert evaluations == 1 + 2 * calls


def test_fdm_agrees_with_torchzero():
    assert_same_path(
        {"chain": ["FDM"], "lr": 0.1},
        lambda params: tz.Optimizer(params, tz.m.FDM(), tz.m.LR(0.1)),
        steps=3,
    )


def test_fdm_spends_nothing_on_frozen_weights():
    frozen, x = torch.ones(50), torch.ones(1, requires_grad=True)
    opt = optzero.build([frozen, x], chain=[{"FDM": 0.5}], lr=1)
    opt.step(lambda: 3 * x.sum() + frozen.sum())
    assert (x.item(), frozen.sum().item(), opt.evaluations) == (-2, 50, 3)


def test_a_line_search_gets_estimates_at_its_trial_points():
    x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    opt = optzero.build([x], chain=[{"FDM": 1e-6}, "LBFGS", "StrongWolfe"])
    for _ in range(50):
        opt.step(lambda: (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2).item())
    assert x.tolist() == pytest.approx([1, 1], abs=1e-6)


@pytest.mark.parametrize("distribution", ["normal", "uniform", "sphere", "rademacher"])
def test_spsa_is_unbiased(distribution):
    node = {"SPSA": {"n_samples": 600, "distribution": distribution, "formula": "forward"}}
    gradient, _ = estimate(node, lambda x: x @ [2, -2, 1], [0.0, 0.0, 0.0])
    # No entry of one sample has a variance over ‖g‖² + g_i² = 13: allow four standard errors.
    assert gradient == pytest.approx([2, -2, 1], abs=4 * (13 / 600) ** 0.5)


@pytest.mark.parametrize("name", ["SPSA", "MeZO"])
def test_the_step_is_the_probes_direction_times_the_slope_along_it(name):
    seen = []

    def function(x):
        seen.append((x.copy(), np.sin(x).sum()))
        return seen[-1][1]

    gradient, _ = estimate(name, function, [0.1, 0.2, 0.3])
    _, (behind, low), (ahead, high) = seen
    direction = (ahead - behind) / 2e-3
    assert (ahead + behind) / 2 == pytest.approx([0.1, 0.2, 0.3])
    assert gradient == pytest.approx(direction * (high - low) / 2e-3, rel=1e-9)
    assert np.allclose(abs(direction), 1) == (name == "SPSA")


def test_directions_hold_within_a_step_so_that_differences_of_estimates_mean_something():
    # On a linear loss, SAM's second estimate equals its first only along the same direction.
    ends = []
    for chain in (["MeZO"], ["MeZO", "SAM"]):
        x = torch.zeros(5, dtype=torch.float64, requires_grad=True)
        optzero.build([x], chain=chain, lr=1).step(x.sum)
        ends.append(x.detach())
    assert_same(*ends)


def test_the_mezo_preset_descends_with_no_backward_pass():
    x = torch.ones(10, requires_grad=True)
    opt = optzero.build([x], preset="mezo", lr=0.04)
    for _ in range(200):  # Each multiplies the expected loss by 1 - 4 lr + 4 lr² * 12 = 0.917.
        opt.step(torch.no_grad()(lambda: x.square().sum()))
    assert x.square().sum() < 1e-3
    assert x.grad is None


def test_a_step_that_the_dtype_rounds_away_is_reported():
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    with pytest.warns(optzero.ChainWarning, match=r"bfloat16 rounds away.*nodes\.FDM\.h"):
        optzero.build([x], chain=["FDM"], lr=0.1).step(lambda: x.float().sum())
