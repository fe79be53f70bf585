"""Two gloo ranks on loopback, against one process. Every case runs in one pair of processes."""

import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import optzero
from optzero.core.kinds import PerTensor

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]

SHARDABLE = {
    "adamw": {"preset": "adamw", "lr": 0.01},
    "compiled": {"preset": "adamw", "lr": 0.01, "compile": True},
    "stateless": {"chain": [], "lr": 0.01},
    "norms": {"lr": 0.01, "chain": [{"ClipNorm": 0.1}, "Adam", {"Cautious": {"normalize": True}}]},
    "tensorwise": {"preset": "lamb"},
    "muon": {"preset": "muon"},
    "shampoo": {"lr": 0.01, "chain": [{"Shampoo": {"update_freq": 2, "inner": "EMA"}}]},
    "soap": {"preset": "soap"},
    "psgd_kron": {"preset": "psgd_kron"},
    "blocks": {"preset": "shampoo", "nodes": {"MatrixBlocks": {"block_size": 3}}},
    "galore": {"preset": "galore", "nodes": {"GaLore": {"rank": 2}}},
    "schedule_free": {"preset": "schedule_free_adamw"},
    "switch": {"lr": 0.01, "chain": [{"Switch": {"modules": ["Adam", "Lion"], "steps": 3}}]},
    "guarded": {"lr": 0.01, "chain": ["SkipNonFinite", "Adam"]},
    **{name: {"preset": name} for name in ("soap_muon", "kl_soap", "muon_hyperball", "dion")},
    **{name: {"preset": name} for name in ("dog", "sparse_adam", "scion")},
    "radial": {
        "lr": 0.01,
        "chain": [
            {"Normalize": {"per": "row"}},
            {"UpdateFloor": 2},
            {"RadialBrake": {"pin": True}},
        ],
    },
    "rounds": {"lr": 0.01, "chain": [{"Lookahead": {"modules": "Adam", "k": 2, "outer": "NAG"}}]},
    "restarts": {"lr": 0.5, "chain": [{"Restart": {"modules": "HeavyBall", "when": "uphill"}}]},
    "reshaped": {
        "lr": 0.01,
        "chain": [{"Reshape": {"modules": "Orthogonalize", "transpose": True}}],
    },
    "ahead": {"lr": 0.01, "chain": [{"EMANesterov": "Adam"}, "WeightEMA"]},
    "by_loss": {"lr": 0.01, "chain": ["MulByLoss"]},
}
WHOLE = {
    "lbfgs": {"preset": "lbfgs"},
    "newton_cg": {"preset": "newton_cg"},
    "trust_newton": {"preset": "trust_newton"},
    "sam": {"preset": "sam"},
}


def network():
    """Five rows shard unevenly, and the last layer leaves one rank with nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 1)).double()


def sharded():
    return fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))


def train(model, optimizer, steps, rows=slice(None)):
    for step in steps:
        data = torch.randn(32, 4, generator=torch.Generator().manual_seed(step)).double()[rows]

        def closure(data=data):
            optimizer.zero_grad()
            loss = (model(data[:, :3]) - data[:, 3:]).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([param.detach().flatten() for param in whole])


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


WORK = []


class Counts(PerTensor):
    stacks = True

    def apply(self, update, state):
        return state.share(lambda part: WORK.append(len(part)) or 2 * part, update)


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", optzero.CompileWarning)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    rows, found = slice(rank, None, 2), {}
    for name, config in (SHARDABLE | WHOLE).items():
        model = network()
        optimizer = optzero.build(model, config)  # Before it is wrapped, as many hosts do.
        found["ddp", name] = train(
            nn.parallel.DistributedDataParallel(model), optimizer, range(5), rows
        )
    for name, config in SHARDABLE.items():
        model, twin = sharded(), sharded()
        optimizer, resumed = optzero.build(model, config), optzero.build(twin, config)
        train(model, optimizer, range(2), rows)
        save(model, optimizer, folder / name)
        found["fsdp", name] = train(model, optimizer, range(2, 5), rows)
        load(twin, resumed, folder / name)
        found["resumed", name] = train(twin, resumed, range(2, 5), rows)

    for name, model in (
        ("ddp", nn.parallel.DistributedDataParallel(network())),
        ("fsdp", sharded()),
    ):
        WORK.clear()
        group = dist.group.WORLD if name == "ddp" else None
        train(model, optzero.Modular(model, Counts(), lr=0.1, process_group=group), [0], rows)
        found["work", name] = sum(WORK)

    model = network()  # Unwrapped: the ranks train different models, and must not be mixed.
    found["apart"] = train(model, optzero.build(model, preset="muon"), range(2 + rank))

    with pytest.raises(optzero.ConfigError) as refusal:
        optzero.build(sharded(), preset="lbfgs")
    found["refusal"] = str(refusal.value)

    model = sharded()
    optimizer = optzero.build(model, SHARDABLE["guarded"])
    before = train(model, optimizer, [0], rows)
    if rank == 1:
        model[0].weight.grad.to_local().fill_(torch.nan)
    optimizer.step()
    found["skipped"] = torch.equal(train(model, optimizer, []), before)
    found["after_skip"] = train(model, optimizer, range(1, 5), rows)
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    torch.multiprocessing.spawn(one_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def alone(config, steps=5):
    model = network()
    return train(model, optzero.build(model, config), range(steps))


def close(result, expected):
    # Ranks add up a batch in another order, and matrix roots amplify that rounding.
    torch.testing.assert_close(result, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", SHARDABLE | WHOLE)
def test_ddp_equals_one_process(ranks, name):
    assert torch.equal(ranks[0]["ddp", name], ranks[1]["ddp", name])
    close(ranks[0]["ddp", name], alone((SHARDABLE | WHOLE)[name]))


@pytest.mark.parametrize("name", SHARDABLE)
def test_fsdp_equals_one_process_and_resumes_exactly(ranks, name):
    close(ranks[0]["fsdp", name], alone(SHARDABLE[name]))
    assert torch.equal(ranks[0]["resumed", name], ranks[0]["fsdp", name])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", SHARDABLE)
def test_a_checkpoint_of_two_ranks_loads_into_one_process(ranks, folder, name):
    model = network()
    optimizer = optzero.build(model, SHARDABLE[name])
    load(model, optimizer, folder / name)
    close(train(model, optimizer, range(2, 5)), ranks[0]["fsdp", name])


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_ranks_share_the_work(ranks, mode):
    assert [found["work", mode] for found in ranks] == [4, 4]


def test_ranks_with_their_own_models_stay_apart(ranks):
    for rank, found in enumerate(ranks):
        assert torch.equal(found["apart"], alone({"preset": "muon"}, 2 + rank))


def test_what_cannot_be_sharded_is_refused_by_name(ranks):
    assert all("LBFGS, StrongWolfe must see all" in found["refusal"] for found in ranks)


def test_a_nan_on_one_rank_skips_the_step_on_all(ranks):
    assert all(found["skipped"] for found in ranks)
    close(ranks[0]["after_skip"], alone(SHARDABLE["guarded"]))
