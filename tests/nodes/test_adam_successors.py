from functools import partial

import pytest
import pytorch_optimizer as peer
import torch

import optzero
from tests.nodes.twins import Twin, assert_same, assert_same_path


def test_ademamix():
    assert_same_path(
        {"preset": "ademamix"}, partial(peer.AdEMAMix, weight_decay=0.01, weight_decouple=True)
    )


def test_ademamix_warms_up_alpha_and_the_slow_decay():
    words = {"lr": 0.02, "betas": (0.8, 0.95, 0.99), "eps": 1e-3}
    assert_same_path(
        {"chain": [{"AdEMAMix": {"alpha": 3, "warmup_steps": 20}}], **words},
        partial(peer.AdEMAMix, alpha=3, t_alpha_beta3=20, **words),
    )


@pytest.mark.parametrize("words", [{}, {"betas": (0.8, 0.7, 0.9), "eps": 1e-2}])
def test_adan(words):
    assert_same_path(
        {"preset": "adan", **words},
        partial(peer.Adan, lr=5e-3, weight_decay=0.02, weight_decouple=True, **words),
    )


@pytest.mark.parametrize("gamma", [0.025, 0.2])
def test_mars(gamma):
    # The peer adds eps before debiasing, and the paper after.
    assert_same_path(
        {"preset": "mars", "eps": 0, "nodes": {"MARSCorrection": {"scaling": gamma}}},
        partial(peer.MARS, gamma=gamma, weight_decay=0.01, optimize_1d=True, eps=0),
    )


def test_mars_without_clipping():
    x = torch.zeros(1, requires_grad=True)
    fields = {"beta": 0.5, "scaling": 2, "max_norm": None}
    opt = optzero.build([x], chain=[{"MARSCorrection": fields}], lr=1)
    for gradient, expected in [(1.0, -3), (4.0, -3 - 10)]:
        x.grad = torch.tensor([gradient])
        opt.step()
        assert x.item() == expected


def test_lamb_but_for_the_peers_longer_first_steps():
    # The peer debiases after the trust ratio, which makes its first step ten times the paper's.
    theirs = Twin(partial(peer.Lamb, lr=0.01, max_grad_norm=0, eps=1e-30))
    undo = torch.optim.lr_scheduler.LambdaLR(theirs.opt, lambda done: 1 - 0.9 ** (done + 1))
    ours = Twin({"preset": "lamb", "weight_decay": 0, "eps": 1e-30})
    assert_same(ours.path(30), theirs.path(30, undo.step))


def test_lamb_decays_inside_the_trust_ratio_as_in_the_paper():
    # Adam gives (1, 1) and the decay (2, 3). Their sum has norm 5, and the weights √52.
    x = torch.tensor([4.0, 6.0], dtype=torch.float64, requires_grad=True)
    optzero.build([x], preset="lamb", lr=0.1, weight_decay=0.5, eps=0).step(x.sum)
    assert x.tolist() == pytest.approx([4 - 0.06 * 52**0.5, 6 - 0.08 * 52**0.5], rel=1e-12)
