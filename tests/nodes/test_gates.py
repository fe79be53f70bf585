import copy

import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.streams import G, P, built, close, flat, path, split, step

REST = ["Adam", "Cautious", {"WeightDecay": 0.1}, {"Warmup": 3}]


@pytest.mark.parametrize("mean", [True, False])
def test_accumulating_equals_larger_batches(mean):
    """Cautious reads the gradient, so it must see the accumulated one too."""
    batches = G.reshape(4, 3, -1)
    rest = ["HeavyBall", *REST[1:]]
    expected = path(built(chain=rest, lr=0.1), batches.mean(1) if mean else batches.sum(1))
    found = path(built(chain=[n.GradientAccumulation(3, mean=mean), *rest], lr=0.1))
    close(found, np.repeat(expected, 3, axis=0)[: len(found)])


def test_accumulating_follows_torch_when_gradients_come_and_go():
    def run(accumulates):
        params = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
        chain = [n.GradientAccumulation(2, mean=False)]
        optimizer = (
            optzero.Modular(params, *chain, n.Adam(), n.WeightDecay(0.1), lr=0.1)
            if accumulates
            else torch.optim.AdamW(params, lr=0.1, weight_decay=0.1)
        )
        for count, used in enumerate([(0, 1), (0,), (0,), (0, 2), (1, 2), (0,)], 1):
            sum(params[index].sin().sum() * count for index in used).backward()
            if accumulates or count % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return flat(params)

    close(run(True), run(False))


def test_half_precision_gradients_add_up_in_float32():
    chain = [n.GradientAccumulation(3, mean=False)]
    found = path(built(chain=chain, lr=1), [[256], [1], [-256]], [0], [(1,)], torch.bfloat16)
    assert found[-1] == -1


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "rest", [REST, [{"GradientAccumulation": 2}, *REST], ["CoordinateMomentum"], ["LBFGS"]], ids=str
)
def test_a_refused_step_leaves_no_trace(fault, rest):
    params = [param.requires_grad_() for param in split(P)]
    optimizer = optzero.build(params, chain=["SkipNonFinite", *rest], lr=0.1)
    for row in G[:5]:
        before = copy.deepcopy(optimizer.state_dict()["state"]), flat(params)
        step(optimizer, params, np.where(np.arange(len(row)) == 13, fault, row))
        torch.testing.assert_close(optimizer.state_dict()["state"], before[0], rtol=0, atol=0)
        assert np.array_equal(flat(params), before[1])
        assert optimizer.stops == {"SkipNonFinite": "non-finite gradient"}
        step(optimizer, params, row)
        assert "SkipNonFinite" not in optimizer.stops
    if rest != ["CoordinateMomentum"]:  # Its draws depend on its place in the chain.
        close(flat(params), path(built(chain=rest, lr=0.1), G[:5])[-1])


def test_schedules_count_the_updates_of_an_accumulating_chain():
    param = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    schedules = {"lr": {"warmup": 2, "decay": "linear"}}
    chain = [{"GradientAccumulation": 2}, "Sign"]
    optimizer = optzero.build([param], chain=chain, lr=0.1, schedules=schedules, total_steps=6)
    moves = []
    for _ in range(12):
        before, param.grad = param.item(), torch.ones_like(param)
        optimizer.step()
        moves.append(before - param.item())
    assert moves[1::2] == pytest.approx([0.05, 0.1, 0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize(
    ("chain", "calls"),
    [
        ([{"GradientAccumulation": 2}, {"GradientAccumulation": 3}], 6),
        ([{"Split": {"match": {"min_ndim": 2}, "then": [{"GradientAccumulation": 2}]}}], 1),
        ([{"Restart": {"modules": [{"GradientAccumulation": 2}], "every": 4}}], 2),
    ],
)
def test_an_update_is_a_call_in_which_some_parameter_moves(chain, calls):
    assert optzero.build(torch.nn.Linear(2, 2), chain=chain, lr=0.1).calls_per_update == calls


@pytest.mark.parametrize("ahead", [[], [{"GradientAccumulation": 2}]], ids=["alone", "accumulated"])
@pytest.mark.filterwarnings("ignore::optzero.LintWarning")
def test_skips_are_announced_and_a_run_that_can_only_skip_ends(ahead):
    params, bad = [param.requires_grad_() for param in split(P)], G[0] * np.nan
    optimizer = optzero.build(params, chain=[*ahead, {"SkipNonFinite": {"patience": 3}}], lr=0.1)

    def update(row):
        for _ in range(optimizer.calls_per_update):
            step(optimizer, params, row)

    with pytest.warns(optzero.ChainWarning, match=f"skipped step {1 + len(ahead)}, whose"):
        update(bad)
    for row in (bad, G[0], bad, bad):  # A good step ends a row of skips.
        update(row)
    with pytest.raises(FloatingPointError, match="3 steps in a row.*SkipNonFinite.patience"):
        update(bad)
    close(flat(params), P - 0.1 * G[0])
