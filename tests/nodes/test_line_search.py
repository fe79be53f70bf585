"""Line searches: their conditions, their limits and their reasons."""

import math

import pytest
import torch
from scipy.optimize._dcsrch import DCSRCH

import optzero
from optzero import nodes as n

SEARCHES = ["StrongWolfe", "Backtracking"]


class Run:
    """One variable, and every point at which the closure saw it."""

    def __init__(self, loss, *chain, start=0.0, dtype=torch.float64, **config):
        self.x = torch.tensor(start, dtype=dtype, requires_grad=True)
        self.opt = optzero.Modular([self.x], *chain, **config)
        self.loss, self.seen = loss, []

    def closure(self):
        self.seen.append(self.x.item())
        return self.loss(self.x)

    def step(self):
        self.seen.clear()
        self.opt.step(self.closure)
        (self.reason,) = self.opt.stops.values()
        self.trials, self.end = self.seen[1:], self.x.item()
        return self


def ripples(t, beta=0.01, waves=39):
    kink = (t - 1).abs() if abs(t.item() - 1) >= beta else (t - 1) ** 2 / (2 * beta) + beta / 2
    return kink + 2 * (1 - beta) / (waves * math.pi) * (waves * math.pi * t / 2).sin()


def yanai(a, b):
    left, right = math.hypot(1, a) - a, math.hypot(1, b) - b
    return lambda t: left * ((1 - t) ** 2 + b**2).sqrt() + right * (t**2 + a**2).sqrt()


# The six functions of Moré and Thuente's section 5, with their c1 and c2.
PAPER = [
    (lambda t: -t / (t**2 + 2), 0.001, 0.1),
    (lambda t: (t + 0.004) ** 5 - 2 * (t + 0.004) ** 4, 0.1, 0.1),
    (ripples, 0.1, 0.1),
    (yanai(0.001, 0.001), 0.001, 0.001),
    (yanai(0.01, 0.001), 0.001, 0.001),
    (yanai(0.001, 0.01), 0.001, 0.001),
]


@pytest.mark.parametrize(("phi", "c1", "c2"), PAPER)
@pytest.mark.parametrize("first", [1e-3, 1e-1, 10, 1e3])
def test_strong_wolfe_makes_the_trials_of_minpack(phi, c1, c2, first):
    theirs = []

    def value(t):
        theirs.append(float(t))
        return phi(torch.tensor(t, dtype=torch.float64)).item()

    def slope(t):
        return torch.func.grad(phi)(torch.tensor(t, dtype=torch.float64)).item()

    DCSRCH(value, slope, c1, c2, 1e-14, 0, 1e10)(first, maxiter=30)
    run = Run(phi, n.Sign(), n.StrongWolfe(c1=c1, c2=c2), lr=first).step()
    assert run.reason == "wolfe"
    assert run.trials == pytest.approx(theirs[1:], rel=1e-6)
    assert value(run.end) <= value(0) + c1 * run.end * slope(0)
    assert abs(slope(run.end)) <= c2 * abs(slope(0))


def test_backtracking_takes_the_first_step_that_is_good_enough():
    # From 1, x² falls by c1 of its tangent's promise wherever x >= 2*c1 - 1.
    run = Run(torch.square, n.Backtracking(c1=0.6, shrink=0.25), start=1.0, lr=4.0).step()
    assert (run.trials, run.end, run.reason) == ([-7, -1, 0.5], 0.5, "armijo")


def test_backtracking_asks_for_no_gradients_at_its_trials():
    x, asked = torch.tensor(1.0, requires_grad=True), []

    def closure(backward=True):
        asked.append(backward)
        return x**2

    optzero.Modular([x], "Backtracking").step(closure)
    assert asked == [True, False, False]


@pytest.mark.parametrize("search", SEARCHES)
def test_three_evaluations_are_three_and_later_steps_go_on_from_there(search):
    run = Run(lambda x: 1e6 * x**4, {search: {"max_evals": 3}}, start=1.0).step()
    assert (len(run.trials), run.reason, run.end) == (3, "max_evals", 1.0)
    assert all(len(run.step().trials) <= 3 for _ in range(8))
    assert abs(run.end) < 1


def test_a_search_that_runs_out_takes_its_lowest_trial():
    run = Run(torch.neg, n.StrongWolfe(max_evals=3)).step()
    assert (run.trials, run.end, run.reason) == ([1, 5, 21], 21, "max_evals")


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("beyond", [math.nan, math.inf, -math.inf])
def test_a_trial_that_is_not_finite_is_rejected(search, beyond):
    run = Run(lambda x: (x - 1) ** 2 + (beyond if x > 1.5 else 0), search, lr=10.0).step()
    assert run.trials[0] == 20
    assert 0 < run.end <= 1.5
    assert run.reason in ("wolfe", "armijo")


def test_a_trial_whose_gradient_is_not_finite_is_rejected():
    run = Run(lambda x: x.abs().sqrt(), "StrongWolfe", start=1.0, lr=2.0).step()
    assert run.trials[0] == 0
    assert 0 < abs(run.end) < 1


@pytest.mark.parametrize("search", SEARCHES)
def test_parameters_never_overflow_where_the_loss_levels_off(search):
    run = Run(lambda x: -1e3 * x.tanh(), {search: {"c1": 1e-300}}, dtype=torch.float32, lr=1e36)
    assert 0 < run.step().end < math.inf


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("spoil", "remark"),
    [("Negate", "(direction reversed)"), ({"Div": 1e-320}, "(along the gradient)")],
)
def test_a_direction_that_is_not_downhill_is_replaced_and_reported(search, spoil, remark):
    run = Run(torch.square, spoil, search, start=1.0).step()
    # The first phase of Moré and Thuente aims at where the slope is c1 of the first one.
    assert run.end == pytest.approx(1e-4 if search == "StrongWolfe" else 0)
    assert run.reason.endswith(remark)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("loss", "lr", "reason"),
    [
        (torch.square, 1.0, "stationary"),
        (torch.exp, 0.0, "no_step"),
        (torch.log, 1.0, "non_finite"),
        (torch.sqrt, 1.0, "non_finite"),
    ],
)
def test_some_stops_need_no_trial(search, loss, lr, reason):
    run = Run(loss, search, lr=lr).step()
    assert (run.trials, run.end, run.reason) == ([], 0, reason)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_gradient_of_the_wrong_sign_ends_in_rounding_where_it_began(search):
    run = Run(lambda x: 2 * x.detach() - x - 1, {search: {"max_evals": 99}}, start=1.0).step()
    assert (run.end, run.reason) == (1, "rounding")


def test_steps_too_short_to_move_anything_cost_no_evaluation():
    run = Run(lambda x: 1e-30 * (x - 2) ** 2, n.StrongWolfe(c2=0.1, max_evals=40), start=1.0).step()
    assert 1.0 not in run.trials
    assert run.end == pytest.approx(2, abs=0.1)


def test_slopes_decide_where_the_loss_is_too_flat_to_tell():
    run = Run(lambda x: 1 + x**2, n.StrongWolfe(c2=0.1), start=1e-10).step()
    assert (run.end, run.reason) == (pytest.approx(1e-4 * 1e-10, abs=1e-20), "wolfe")


def test_a_slope_beyond_float32_is_still_searched():
    run = Run(lambda x: 1e20 * x**2, "StrongWolfe", start=1.0, dtype=torch.float32, lr=1e-20)
    assert run.step().end == pytest.approx(1e-4, abs=1e-6)


def test_the_quadratic_first_trial_expects_the_last_decrease_again():
    run = Run(torch.square, n.Backtracking(initial="quadratic"), start=4.0, lr=0.25)
    assert run.step().end == 2
    assert run.step().trials[0] == 2 - 0.25 * 2 * (16 - 4) / 4**2 * 4


def test_conditions_that_may_exclude_each_other_are_refused():
    with pytest.raises(optzero.ConfigError, match="Lower c1"):
        n.StrongWolfe(c1=0.5, c2=0.1)
