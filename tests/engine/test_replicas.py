"""DDP does not promise equal gradients or equal steps, and a rank may hold more than it wraps."""

import copy
import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import optzero
from optzero.authoring import PerTensor
from scripts.benchmarks.ledger import Ledger
from tests.engine.ranks import spawn, weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("replicas")]

FREE = ["adamw", "muon", "soap", "prodigy"]
JOINT = ["mezo", "lbfgs", "newton_cg"]
ODD_WRAPPINGS = ["two wrappers", "outside", "frozen"]


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]
    return nn.Sequential(*layers, nn.Linear(4, 1)).double()


def loss_at(model, step, rank=None):
    data = torch.randn(32, 4, generator=torch.Generator().manual_seed(step)).double()
    data = data if rank is None else data[rank::2]
    return (model(data[:, :3]) - data[:, 3:]).square().mean()


def train(model, optimizer, steps, rank=None):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_at(model, step, rank)
            loss.backward()
            return loss

        optimizer.step(closure)
    return weights(model)


def alone(preset, steps=range(3), rank=None):
    model = network()
    return train(model, optzero.build(model, preset=preset), steps, rank)


def with_own_gradients(preset, why):
    """The weights, and those of an optimizer outside DDP that was given the same gradients."""
    model, twin = network(), network()
    if why == "ignored":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight"])
    wrapper = DistributedDataParallel(model)
    optimizers = [optzero.build(own, preset=preset) for own in (model, twin)]
    for step in range(3):
        model.zero_grad()
        with wrapper.no_sync() if why == "no_sync" else nullcontext():
            loss_at(wrapper, step, dist.get_rank()).backward()
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = None if why == "no gradients" and dist.get_rank() else param.grad
            other.grad = copy.deepcopy(param.grad)
        for optimizer in optimizers:
            optimizer.step()
    return weights(model), weights(twin)


def joined(preset):
    """Rank 1 runs out of batches after the first."""
    model, rank = DistributedDataParallel(network()), dist.get_rank()
    optimizer = optzero.build(model, preset=preset)
    with Join([model], divide_by_initial_world_size=False):
        train(model, optimizer, range(1 if rank else 3), rank)
    return weights(model)


def collectives(preset):
    """With a monitor, and a new engine, on one rank alone."""
    model = DistributedDataParallel(network())
    loss_at(model, 0, dist.get_rank()).backward()
    with Ledger() as ledger:
        optimizer = optzero.build(model, preset=preset)
        optimizer.step()
        if not dist.get_rank():
            optimizer.monitor()
            optimizer.total_steps = 10
            optimizer.state_dict()
        optimizer.step()
    return [collective.name for collective in ledger.collectives]


def monitored_search():
    model = DistributedDataParallel(network())
    optimizer = optzero.build(model, preset="lbfgs")
    train(model, optimizer, [0], dist.get_rank())
    if not dist.get_rank():
        optimizer.monitor()
        optimizer.total_steps = 10  # A new engine must not look for the ranks again.
    return train(model, optimizer, [1, 2], dist.get_rank())


def oddly_wrapped(preset, how, group):
    model = network()
    if how == "two wrappers":
        model = nn.Sequential(*map(DistributedDataParallel, (model[:2], model[2:])))
    elif how == "outside":
        model = nn.Sequential(DistributedDataParallel(model[:-1]), model[-1])
    else:
        model = DistributedDataParallel(model)
        gc.freeze()
    optimizer = optzero.build(model, preset=preset, process_group=group)
    try:
        return train(model, optimizer, range(3), dist.get_rank())
    except RuntimeError as error:
        return str(error)


def unwrapped(preset, group):
    model = network()
    optimizer = optzero.build(model, preset=preset, process_group=group)
    model, optimizer = copy.deepcopy((model, optimizer))
    return train(model, optimizer, range(3), dist.get_rank())


def shares_of_work(group):
    done = []

    class Counts(PerTensor):
        stacks = True

        def apply(self, update, state):
            return state.share(lambda part: done.append(len(part)) or 2 * part, update)

    model = DistributedDataParallel(network())
    optimizer = optzero.Modular(model, Counts(), lr=0.05, process_group=group)
    return train(model, optimizer, [0], dist.get_rank()), sum(done)


def cases(folder):
    found = {"monitored search": monitored_search}
    for preset in FREE:
        found["joined", preset] = partial(joined, preset)
        found["collectives", preset] = partial(collectives, preset)
        for why in ("ignored", "no_sync", "no gradients"):
            found[why, preset] = partial(with_own_gradients, preset, why)
    for group in (None, "world"):
        for preset, how in ((preset, how) for preset in JOINT for how in ODD_WRAPPINGS):
            found[preset, how, group] = partial(oddly_wrapped, preset, how, group)
    for group in (None, "self", "world"):
        found["unwrapped", group] = partial(unwrapped, "lbfgs", group)
    found["work"] = lambda: [shares_of_work(group) for group in (None, dist.new_group([0, 1]))]
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return spawn(cases, 2, tmp_path_factory.mktemp("replicas"))


@pytest.mark.parametrize("preset", FREE)
@pytest.mark.parametrize("why", ["ignored", "no_sync", "no gradients"])
def test_each_rank_applies_its_own_update(ranks, why, preset):
    (first, first_twin), (second, second_twin) = ranks[why, preset]
    assert torch.equal(first, first_twin) and torch.equal(second, second_twin)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("preset", FREE)
def test_a_rank_may_run_out_of_batches(ranks, preset):
    model = network()
    optimizer = optzero.build(model, preset=preset)
    train(model, optimizer, [0])
    torch.testing.assert_close(ranks["joined", preset], [train(model, optimizer, [1, 2], 0)] * 2)


@pytest.mark.parametrize("preset", FREE)
def test_a_chain_that_needs_no_collective_makes_none(ranks, preset):
    assert ranks["collectives", preset] == [[], []]


def test_one_rank_may_monitor_a_search(ranks):
    torch.testing.assert_close(ranks["monitored search"], [alone("lbfgs")] * 2)


@pytest.mark.parametrize("preset", JOINT)
@pytest.mark.parametrize("how", ODD_WRAPPINGS)
def test_ranks_agree_or_ask_for_a_process_group(ranks, preset, how):
    told, untold = (ranks[preset, how, group] for group in ("world", None))
    torch.testing.assert_close(told, [alone(preset)] * 2)
    assert torch.equal(*told)
    if how == "two wrappers":
        torch.testing.assert_close(untold, told)
    else:
        assert all("Build the optimizer with `process_group=`" in error for error in untold)


def test_without_a_wrapper_only_a_process_group_joins_ranks_and_a_copy_keeps_it(ranks):
    apart = [alone("lbfgs", rank=rank) for rank in range(2)]
    torch.testing.assert_close([ranks["unwrapped", None], ranks["unwrapped", "self"]], [apart] * 2)
    torch.testing.assert_close(ranks["unwrapped", "world"], [alone("lbfgs")] * 2)


def test_only_a_process_group_shares_out_the_work(ranks):
    model = network()
    expected = train(model, torch.optim.SGD(model.parameters(), lr=0.1), [0])
    for found in ranks["work"]:
        torch.testing.assert_close(found, [(expected, 8), (expected, 4)])


def test_a_process_group_that_is_none_is_refused():
    with pytest.raises(optzero.ConfigError, match='"world" or "self", not \'all\''):
        optzero.build(network(), preset="muon", process_group="all")
