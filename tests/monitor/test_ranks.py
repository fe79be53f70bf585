"""The monitor on two gloo ranks, each with half of the batch."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import optzero
from tests.engine.ranks import mesh, spawn, weights, whole
from tests.monitor.runs import figures, loss_at, network

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("monitor")]

CONFIGS = {
    "adamw": {"preset": "adamw", "prepend": [{"ClipNorm": 0.1}]},
    "soap_muon": {"preset": "soap_muon", "lr_like": "adamw"},
    "muon": {"preset": "muon", "append": [{"Box": {"lower": -0.3, "upper": 0.3}}]},
    "prodigy": {"preset": "prodigy"},
}


def wrapped(how):
    """Five rows shard unevenly, and the last layer leaves a rank with nothing."""
    model = network(width=5)
    if how == "ddp":
        return DistributedDataParallel(model), model
    return fully_shard(model, mesh=mesh(shard=2)), model


def backward(model, optimizer, step):
    optimizer.zero_grad()
    loss_at(model, 2 * step + dist.get_rank()).backward()


def measured(how, config, every):
    model, inner = wrapped(how)
    named = dict(inner.named_parameters())
    optimizer = optzero.build(model.parameters(), config, model=model, monitor=every)
    for step in range(1, 5):
        backward(model, optimizer, step)
        before = {name: whole(param.detach()).clone() for name, param in named.items()}
        grads = {name: whole(param.grad).clone() for name, param in named.items()}
        optimizer.step()
    expected = figures(
        before, {name: whole(param.detach()) for name, param in named.items()}, grads
    )
    return weights(model), optimizer.monitor().take(), expected


def with_a_nan_in_one_shard():
    model, _ = wrapped("fsdp")
    optimizer = optzero.build(model, preset="adamw", monitor=4)
    for step in range(1, 5):
        backward(model, optimizer, step)
        if step == 2 and dist.get_rank():
            model[2].weight.grad.to_local()[0, 0] = torch.nan
        optimizer.step()
    return optimizer.monitor().faults.first.message


def with_a_spike_on_one_rank(how):
    """The steps that this rank skips. Under DDP, the spike comes after the ranks have averaged."""
    model, inner = wrapped(how)
    optimizer, skipped = optzero.build(model, chain=["SkipSpikes", "Adam"], lr=1e-3), []
    for step in range(1, 23):
        backward(model, optimizer, step)
        if step == 20 and dist.get_rank():
            grad = inner[2].weight.grad
            (grad if how == "ddp" else grad.to_local()).fill_(1e3)
        optimizer.step()
        skipped += [step] * bool(optimizer.stops)
    return skipped


def warnings_under_zero():
    model, _ = wrapped("ddp")
    settings = {"preset": "adamw", "monitor": 1}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optzero.Optimizer, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in (1, 2):
            backward(model, optimizer, step)
            optimizer.step()
    return [str(each.message) for each in caught if each.category is optzero.ChainWarning]


def cases(folder):
    found = {("spike", how): partial(with_a_spike_on_one_rank, how) for how in ("ddp", "fsdp")}
    return (
        found
        | {"nan": with_a_nan_in_one_shard, "zero": warnings_under_zero}
        | {
            (how, name, every): partial(measured, how, config, every)
            for how in ("ddp", "fsdp")
            for name, config in CONFIGS.items()
            for every in (None, 2)
        }
    )


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return spawn(cases, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_every_rank_has_the_whole_models_figures_and_takes_the_same_steps(ranks, how, name):
    for (after, logged, expected), (unwatched, *_) in zip(
        ranks[how, name, 2], ranks[how, name, None], strict=True
    ):
        assert torch.equal(after, unwatched)
        assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-6)


def test_all_ranks_log_the_same_of_their_nodes(ranks):
    assert [own[1]["ClipNorm/acted"] for own in ranks["fsdp", "adamw", 2]] == [1, 1]
    first, second = (own[1]["lr_like/factor"] for own in ranks["fsdp", "soap_muon", 2])
    assert first == second == pytest.approx(ranks["ddp", "soap_muon", 2][0][1]["lr_like/factor"])


def test_the_rank_that_holds_a_bad_entry_names_it(ranks):
    assert "at step 2 from the gradient, in 2.weight. This is a bad gradient" in ranks["nan"][1]


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_all_ranks_skip_a_spike_that_one_has(ranks, how):
    assert ranks["spike", how] == [[20], [20]]


def test_under_zero_it_says_once_that_it_sees_a_part(ranks):
    [said] = ranks["zero"][0]
    assert "cover only the part" in said
