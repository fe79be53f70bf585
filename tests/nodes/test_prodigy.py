from functools import partial

import prodigyopt
import pytest
import torch

import optzero
from tests.nodes.twins import Twin, assert_same, assert_same_path

# `p0 - p` starts near d0, so a last-bit difference in `p` becomes one of 1e-16 / d0 in `d`.
START = {"d0": 1e-3}


def test_the_preset_has_the_authors_defaults():
    # With d0 at 1e-6, that is 1e-10 at each step.
    assert_same_path({"preset": "prodigy"}, prodigyopt.Prodigy, steps=30, tolerance=30 * 1e-10)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"use_bias_correction": True, "beta3": 0.9, "d_coef": 2},
        {"safeguard_warmup": True},
        {"growth_rate": 1.2},
    ],
)
def test_the_authors_trajectory_under_a_warmup(fields):
    fields = fields | START
    ours = Twin({"preset": "prodigy", "weight_decay": 0.1, "nodes": {"Prodigy": fields}})
    theirs = Twin(partial(prodigyopt.Prodigy, weight_decay=0.1, **fields))
    paths = [
        twin.path(50, torch.optim.lr_scheduler.LinearLR(twin.opt).step) for twin in (ours, theirs)
    ]
    assert_same(*paths)
    estimate = theirs.opt.param_groups[0]["d"]
    assert estimate > 0.01
    assert ours.opt.node("Prodigy").d == pytest.approx(estimate, rel=1e-10)


def test_groups_may_differ_in_weight_decay():
    def groups(params):
        return [{"params": params[::2]}, {"params": [params[1]], "weight_decay": 0}]

    config = {"preset": "prodigy", "weight_decay": 0.5, "nodes": {"Prodigy": START}}
    ours = Twin(lambda params: optzero.build(groups(params), config))
    theirs = Twin(lambda params: prodigyopt.Prodigy(groups(params), weight_decay=0.5, **START))
    assert_same(ours.path(50), theirs.path(50))
