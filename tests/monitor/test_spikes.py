"""SkipSpikes, on streams of gradients whose norms are known."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import optzero

pytestmark = pytest.mark.filterwarnings("ignore:SkipSpikes has skipped")

DIRECTIONS = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
DIRECTIONS /= DIRECTIONS.norm(dim=1, keepdim=True)


def usual(steps, spread=0.15):
    return np.exp(spread * np.random.default_rng(0).standard_normal(steps))


def guarded():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
    return weight, optzero.build([weight], preset="adamw", prepend=["SkipSpikes"])


def skipped(norms, weight=None, optimizer=None, first=0):
    """The indices of the steps in which the weight stood still."""
    if weight is None:
        weight, optimizer = guarded()
    found = []
    for index, norm in enumerate(norms, first):
        weight.grad, before = norm * DIRECTIONS[index], weight.detach().clone()
        optimizer.step()
        found += [index] * torch.equal(weight, before)
    return found


def test_the_run_is_that_of_torch_on_the_good_batches_alone():
    norms, bad = usual(120), [40, 41, 42, 43, 60, 80, 100]
    norms[bad] = 30, 30, 1e9, 30, np.nan, np.inf, 5
    weight, optimizer = guarded()
    assert skipped(norms, weight, optimizer) == bad
    theirs = nn.Parameter(torch.ones(3, dtype=torch.float64))
    reference = torch.optim.AdamW([theirs])
    for index in sorted(set(range(120)) - set(bad)):
        theirs.grad = norms[index] * DIRECTIONS[index]
        reference.step()
    torch.testing.assert_close(weight, theirs, rtol=1e-12, atol=0)


@pytest.mark.parametrize("spread", [0, 0.15])
@pytest.mark.parametrize(("level", "most"), [(10, 15), (1e4, 30)])
def test_a_lasting_level_is_accepted(level, most, spread):
    found = skipped(usual(150, spread) * np.repeat([1, level], [50, 100]))
    assert found == list(range(50, 50 + len(found))) and 3 < len(found) <= most


@pytest.mark.parametrize(
    "norms",
    [usual(400, 1), usual(400) * np.geomspace(1, 1e4, 400), usual(400) * np.tile([1, 0], 200)],
    ids=["noisy", "growing", "often zero"],
)
def test_noise_and_trends_are_no_spikes(norms):
    assert skipped(norms) == []


def test_a_resumed_run_knows_the_usual_norm_and_says_what_it_skips():
    weight, optimizer = guarded()
    skipped(np.full(20, 2.0), weight, optimizer)
    resumed = optzero.build([weight], preset="adamw", prepend=["SkipSpikes"])
    resumed.load_state_dict(optimizer.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert skipped([3.9, 50, 50], weight, resumed, first=20) == [21, 22]
    # The geometric mean of twenty 2s and 3.9 is 2.06.
    said = "SkipSpikes has skipped step 22, a spike (its norm was 50, and 2.06 is usual)."
    assert [str(each.message) for each in caught] == [said]


def test_a_run_that_has_only_nan_ends():
    with pytest.raises(FloatingPointError, match="SkipSpikes has skipped 10 steps in a row"):
        skipped([np.nan] * 10)
