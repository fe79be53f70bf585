import io
from functools import partial

import pytest
import pytorch_optimizer as peer
import schedulefree
import torch

import optzero
from tests.nodes.twins import Twin, assert_same, assert_same_path, network_loss, vector


def assert_same_in_both_modes(ours, theirs):
    ours, theirs = Twin(ours), Twin(theirs)
    for _ in range(2):
        ours.opt.train(), theirs.opt.train()
        assert_same(ours.path(15), theirs.path(15))
        ours.opt.eval(), theirs.opt.eval()
        assert_same(ours.point, theirs.point)


def test_the_preset_is_the_authors_adamw():
    assert_same_in_both_modes({"preset": "schedule_free_adamw"}, schedulefree.AdamWScheduleFree)


def test_warmup_weights_and_decay():
    fields = {"warmup_steps": 8, "r": 0.5, "weight_lr_power": 1}
    words = {"lr": 0.05, "weight_decay": 0.1}
    assert_same_in_both_modes(
        {"preset": "schedule_free_adamw", "momentum": 0.8, "nodes": {"ScheduleFree": fields}}
        | words,
        partial(schedulefree.AdamWScheduleFree, betas=(0.8, 0.999), **fields, **words),
    )


@pytest.mark.parametrize("chain", ["ScheduleFree", {"VectorProjection": ["ScheduleFree"]}])
def test_with_no_inner_chain_it_is_the_authors_sgd_also_in_a_projection(chain):
    assert_same_in_both_modes(
        {"chain": [chain], "lr": 0.1}, partial(schedulefree.SGDScheduleFree, lr=0.1)
    )


def test_a_schedule_may_start_from_zero_and_fall():
    twins = Twin({"preset": "schedule_free_adamw"}), Twin(schedulefree.AdamWScheduleFree)
    paths = []
    for twin in twins:
        twin.opt.train()
        schedule = torch.optim.lr_scheduler.LambdaLR(twin.opt, lambda t: t * (12 - t) / 4)
        paths.append(twin.path(12, schedule.step))
    assert_same(*paths)


def test_the_mode_reaches_into_a_container_and_is_saved():
    split = {"match": {"min_ndim": 2}, "then": "ScheduleFree", "otherwise": "ScheduleFree"}
    config = {"chain": [{"Split": split}], "lr": 0.1}
    first, oracle = Twin(config), Twin(partial(schedulefree.SGDScheduleFree, lr=0.1))
    oracle.opt.train()
    first.path(3), oracle.path(3)
    first.opt.eval(), first.opt.eval(), oracle.opt.eval()
    assert_same(first.point, oracle.point)

    file = io.BytesIO()
    torch.save(first.opt.state_dict(), file)
    file.seek(0)
    second = Twin(config)
    second.steps = first.steps
    torch.nn.utils.vector_to_parameters(first.point, second.params)
    second.opt.load_state_dict(torch.load(file, weights_only=True))
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        second.path(1)
    assert torch.equal(second.point, first.point)

    second.opt.train(), second.opt.train(), oracle.opt.train(), first.opt.train()
    resumed = second.path(3)
    assert_same(resumed, oracle.path(3))
    assert torch.equal(resumed, first.path(3))


SCHEDULE_FREE_MUON = """
lr: 0.05
weight_decay: 0.1
chain: [ScheduleFree]
nodes:
  ScheduleFree: {inner: [Split, WeightDecay]}
  Split: {match: {min_ndim: 2}, then: [Orthogonalize], otherwise: [Adam]}
  Orthogonalize: {method: svd, scale: none}
  Adam: {beta1: 0}
"""


def test_schedule_free_muon_follows_the_three_sequences_of_the_paper(tmp_path):
    (file := tmp_path / "muon.yaml").write_text(SCHEDULE_FREE_MUON)
    twin = Twin(lambda params: optzero.build(params, file))
    z = x = [param.detach().clone() for param in twin.params]
    square = 0
    for t in range(1, 11):
        y = [(0.1 * a + 0.9 * b).requires_grad_() for a, b in zip(z, x, strict=True)]
        first, bias, second = torch.autograd.grad(network_loss(y, t - 1), y)
        square = 0.999 * square + 0.001 * bias**2
        directions = [polar(first), bias / ((square / (1 - 0.999**t)).sqrt() + 1e-8), polar(second)]
        z = [a - 0.05 * (d + 0.1 * b.detach()) for a, d, b in zip(z, directions, y, strict=True)]
        x = [b + (a - b) / t for a, b in zip(z, x, strict=True)]
    twin.path(10)
    twin.opt.eval()
    assert_same(twin.point, vector(x))


def polar(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


@pytest.mark.parametrize("fields", [{}, {"k": 3, "alpha": 0.8}])
def test_lookahead(fields):
    words = {"lr": 0.05, "weight_decay": 0.1}
    assert_same_path(
        {"chain": [{"Lookahead": {"modules": ["Adam", "WeightDecay"], **fields}}], **words},
        lambda params: peer.Lookahead(torch.optim.AdamW(params, **words), **fields),
    )
