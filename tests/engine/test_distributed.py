"""Whole runs on gloo ranks that each have a part of the batch, against one process."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import optzero
from optzero.authoring import PerTensor
from scripts.benchmarks.ledger import Ledger
from tests.engine.ranks import mesh, spawn, weights, whole
from tests.model import mixture

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("distributed"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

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
    **{name: {"preset": name} for name in ("prodigy", "sam", "kl_shampoo")},
    "polyak": {"lr": 1, "chain": ["L2Penalty", {"PolyakStepSize": {"max_size": 0.5}}]},
    "hyperball": {"lr": 0.01, "chain": ["Adam", "Hyperball"]},
    "constrained": {"preset": "muon", "append": [{"Box": {"lower": -0.3, "upper": 0.3}}]},
    "sharp_box": {"lr": 0.1, "chain": ["SAM", {"Box": {"lower": -0.3, "upper": 0.3}}]},
    "tied_inside": {"lr": 0.01, "chain": [{"Eigenbasis": [{"ClipNorm": 0.1}, "EMA"]}]},
    "restarted_owners": {"lr": 0.01, "chain": [{"Restart": {"modules": "SOAP", "every": 3}}]},
    "averaged_on_owners": {
        "lr": 0.01,
        "chain": [{"MatrixBlocks": {"modules": "ScheduleFree", "block_size": 3}}],
    },
    "by_loss": {"lr": 0.01, "chain": ["MulByLoss"]},
}
REPLICATED = {name: {"preset": name} for name in ("lbfgs", "newton_cg", "trust_newton", "sam")}
REPLICATED |= {n: SHARDABLE[n] for n in ("muon", "shampoo", "soap", "blocks", "guarded", "by_loss")}
ON_FOUR = ["muon", "soap", "galore", "psgd_kron", "soap_muon", "prodigy", "hyperball"]
JOINED = {name: optzero.registry[name].example for name in ("BarzilaiBorwein", "SaveBest")}
NARROW = {
    "stochastic": {"preset": "adamw", "rounding": "stochastic", "state_dtype": "bfloat16"},
    "stochastic_muon": {"preset": "muon", "rounding": "stochastic", "state_dtype": "bfloat16"},
    "int8": {"preset": "adamw", "state_dtype": "int8"},
    "int8_on_owners": {"preset": "soap_muon", "state_dtype": "int8"},
}
KEPT = Path(__file__).parents[1] / "checkpoint/kept"
RELEASED = torch.load(KEPT / "1-mixture.pt")


def network():
    """Five rows shard unevenly, and the last layer leaves ranks with nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 1)).double()


def wide(name):
    """Some rows fill blocks of 8-bit codes, and some do not.

    No two shapes are equal: a stack's state is rounded with one run of noise, and owners stack
    otherwise than one process does.
    """
    torch.manual_seed(0)
    layers = [nn.Linear(3, 64), nn.Linear(64, 5), nn.Linear(5, 128), nn.Linear(128, 1)]
    return nn.Sequential(*layers).to(torch.bfloat16 if "stochastic" in name else torch.float32)


def sharded(model=None, **options):
    return fully_shard(model or network(), mesh=mesh(shard=dist.get_world_size()), **options)


def train(model, optimizer, steps):
    """In few bits each rank has the whole batch, or its sum would round otherwise."""
    dtype = next(model.parameters()).dtype
    for step in steps:
        data = torch.randn(32, 4, generator=torch.Generator().manual_seed(step)).to(dtype)
        if dist.is_initialized() and dtype is torch.float64:
            data = data[dist.get_rank() :: dist.get_world_size()]

        def closure(data=data):
            optimizer.zero_grad()
            loss = (model(data[:, :3]) - data[:, 3:]).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    return weights(model)


def run(model, config, steps=range(5), **options):
    return train(model, optzero.build(model, config, **options), steps)


def save(model, optimizer, folder):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def resumed(model, config, folder):
    optimizer = optzero.build(model, config)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return train(model, optimizer, range(2, 5))


def resumed_once_converted(model, config, folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    state, optimizer = torch.load(folder / "whole.pt"), optzero.build(model, config)
    model.load_state_dict(state["m"])
    optimizer.load_state_dict(state["o"])
    return train(model, optimizer, range(2, 5))


def saved_and_resumed(make, config, folder):
    """The weights after five steps, of a run that saves after two and of one that goes on there."""
    model = make()
    optimizer = optzero.build(model, config)
    train(model, optimizer, range(2))
    save(model, optimizer, folder)
    return train(model, optimizer, range(2, 5)), resumed(make(), config, folder)


def replicated(config):
    model = network()
    optimizer = optzero.build(model, config, process_group="world")  # Before it is wrapped.
    return train(DistributedDataParallel(model), optimizer, range(5))


def int8_under_zero():
    found = []
    for resumes in (False, True):
        model = DistributedDataParallel(wide("int8"))
        make = partial(ZeroRedundancyOptimizer, optimizer_class=optzero.Optimizer, **NARROW["int8"])
        optimizer = make(model.parameters())
        train(model, optimizer, range(2))
        if resumes:
            optimizer.consolidate_state_dict()
            saved = [None if dist.get_rank() else optimizer.state_dict()]
            dist.broadcast_object_list(saved)
            optimizer = make(model.parameters())
            optimizer.load_state_dict(saved[0])
        found.append(train(model, optimizer, range(2, 5)))
    return found


def with_another_state_dtype(model, first, then):
    optimizer = optzero.build(model, preset="soap_muon", state_dtype=first)
    train(model, optimizer, range(3))
    other = optzero.build(model, preset="soap_muon", state_dtype=then)
    get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    other.load_state_dict(optimizer.state_dict(), settings=False)
    return train(model, other, range(3, 5))


def with_codes_taken_off_their_owners(model):
    """Away from their owners, the shards cut the blocks of codes."""
    optimizer = optzero.build(model, NARROW["int8_on_owners"])
    train(model, optimizer, range(2))
    floats = optzero.build(model, preset="soap_muon")
    floats.load_state_dict(optimizer.state_dict(), settings=False)
    return whole(floats.state[model[2].weight]["0.then.0.NAG.velocity"])


def with_a_nan_on_one_rank():
    model = sharded()
    optimizer = optzero.build(model, SHARDABLE["guarded"])
    before = train(model, optimizer, [0])
    if dist.get_rank():
        model[0].weight.grad.to_local().fill_(torch.nan)
    optimizer.step()
    return torch.equal(weights(model), before), train(model, optimizer, range(1, 5))


def saved_by_one_rank():
    """A collective in `state_dict` would wait for the other rank, or put the two out of step."""
    model = sharded()
    optimizer = optzero.build(model, SHARDABLE["norms"])
    train(model, optimizer, [0, 1])
    if dist.get_rank():
        optimizer.state_dict()
    return train(model, optimizer, range(2, 5))


def handled_by_a_host(model, name, folder=None):
    """All that a host may do between two steps."""
    model[0].requires_grad_(False)
    optimizer = optzero.build(model[:4].parameters(), SHARDABLE[name], model=model)
    train(model, optimizer, [0])
    optimizer.add_param_group({"params": list(model[4:].parameters())})
    optimizer.monitor()
    train(model, optimizer, [1])
    optimizer.monitor(False)
    model[0].requires_grad_(True)
    train(model, optimizer, [2])
    if not (folder and dist.get_rank()):
        optimizer.explain(), optimizer.hyperparameters()
    optimizer.zero_grad()  # FSDP2's gradients cannot be copied.
    optimizer.load_state_dict(copy.deepcopy(optimizer).state_dict())
    train(model, optimizer, [3])
    if folder:
        dcp.async_save(optimizer.state_dict(), checkpoint_id=folder / f"async {name}").result()
        full = StateDictOptions(full_state_dict=True)
        state = get_optimizer_state_dict(model, optimizer, options=full)
        set_optimizer_state_dict(model, optimizer, state, options=full)
    optimizer.eval()
    evaluated = weights(model)
    optimizer.train()
    return evaluated, train(model, optimizer, [4])


def with_few_gradients(model):
    """A bucket is run whole or tensor by tensor, by its size. That differs from rank to rank."""
    optimizer = optzero.build(model, preset="lamb")
    for index, param in enumerate(model.parameters()):
        param.grad = param.detach().cos() if index < 2 else None
    optimizer.step()
    return weights(model)


def uneven_bucket():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4000, 3, bias=False) for _ in range(3))).double()


def with_a_fault_on_one_owner():
    class Picky(PerTensor):
        def apply(self, update, state):
            if update.shape == (5, 3):
                raise ValueError("not this one")
            return update

    with pytest.raises(ValueError) as error:
        run(sharded(), {"lr": 0.1, "chain": [Picky()]})
    return str(error.value)


def tensors_seen():
    seen = []

    class Looks(PerTensor):
        def apply(self, update, state):
            return seen.append(tuple(update.shape)) or update

    run(sharded(), {"lr": 0.1, "chain": [Looks()]}, [0])
    return seen


def rows_cut_into_columns():
    model = sharded(nn.Embedding(4, 4), shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(optzero.ConfigError) as error:
        optzero.build(model, preset="sparse_adam")
    return str(error.value)


def train_mixture(model, optimizer, steps):
    for step in steps:
        tokens = torch.arange(14) % 7
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), (tokens + step % 2) % 5).backward()
        optimizer.step()
    return weights(model)


def with_experts(model, name):
    optimizer = optzero.build(model, SHARDABLE[name])
    train_mixture(model, optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    return train_mixture(model, optimizer, range(2, 4))


def traffic_for_experts():
    model = sharded(mixture.Mixture())
    optimizer = optzero.build([model.experts.up], preset="soap", model=model)
    train_mixture(model, optimizer, [0])
    with Ledger() as ledger:
        optimizer.step()
    return len(ledger.collectives)


def from_the_release(name):
    model = mixture.Mixture()
    model.load_state_dict(RELEASED[name]["model"])
    optimizer = optzero.build(sharded(model), mixture.CONFIGS[name.split("-")[0]])
    optimizer.load_state_dict(RELEASED[name]["optimizer"])
    return train_mixture(model, optimizer, range(3, 6))


def on_two(folder):
    found = {("ddp", name): partial(replicated, config) for name, config in REPLICATED.items()}
    for name, config in (SHARDABLE | JOINED).items():
        found["fsdp", name] = partial(saved_and_resumed, sharded, config, folder / name)
    for name, config in NARROW.items():
        for wrapper, wrap in {"ddp": DistributedDataParallel, "fsdp": sharded}.items():
            make, path = lambda wrap=wrap, name=name: wrap(wide(name)), folder / wrapper / name
            found[wrapper, name] = partial(saved_and_resumed, make, config, path)
    for name in ("soap_muon", "galore", "averaged_on_owners"):
        found["host", name] = lambda name=name: handled_by_a_host(sharded(), name, folder)
    for pair in (("float32", "int8"), ("int8", "float32")):
        found[pair] = lambda pair=pair: with_another_state_dtype(sharded(wide("int8")), *pair)
    found |= {("released", name): partial(from_the_release, name) for name in RELEASED}
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    return found | {
        "offloaded": lambda: run(sharded(**offload), SHARDABLE["soap_muon"]),
        "off owners": lambda: with_codes_taken_off_their_owners(sharded(wide("int8"))),
        "zero": int8_under_zero,
        "nan": with_a_nan_on_one_rank,
        "saved alone": saved_by_one_rank,
        "few": lambda: with_few_gradients(sharded(uneven_bucket())),
        "fault": with_a_fault_on_one_owner,
        "seen": tensors_seen,
        "columns": rows_cut_into_columns,
        "traffic": traffic_for_experts,
    }


def on_four(saved, folder):
    found = {
        name: lambda name=name: resumed(sharded(), SHARDABLE[name], saved / name)
        for name in ON_FOUR
    }
    for name in ("muon", "soap", "soap_muon"):
        found["experts", name] = lambda n=name: with_experts(sharded(mixture.Mixture().double()), n)
    config, path = NARROW["int8_on_owners"], saved / "fsdp/int8_on_owners"
    found["int8"] = lambda: resumed(sharded(wide("int8")), config, path)
    for name in ("stochastic_muon", "int8"):
        hybrid = partial(fully_shard, mesh=mesh(copy=2, shard=2))
        found["hsdp", name] = lambda name=name: run(hybrid(wide(name)), NARROW[name])  # noqa: B023
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def two(folder):
    return spawn(on_two, 2, folder)


@pytest.fixture(scope="module")
def four(two, folder, tmp_path_factory):
    return spawn(partial(on_four, folder), 4, tmp_path_factory.mktemp("four"))


def close(result, expected):
    # Ranks add up a batch in another order, and matrix roots amplify that rounding.
    torch.testing.assert_close(result, expected, rtol=1e-7, atol=1e-7)


def moves_alike(result, expected, start, share):
    assert (result - expected).float().norm() < share * (expected - start).float().norm()


@pytest.mark.parametrize("name", REPLICATED)
def test_ddp_equals_one_process(two, name):
    assert torch.equal(*two["ddp", name])
    close(two["ddp", name][0], run(network(), REPLICATED[name]))


@pytest.mark.parametrize("name", SHARDABLE | JOINED)
def test_fsdp_equals_one_process_and_resumes_exactly(two, name):
    unbroken, again = two["fsdp", name][0]
    close(unbroken, run(network(), (SHARDABLE | JOINED)[name]))
    assert torch.equal(again, unbroken)


@pytest.mark.parametrize("name", SHARDABLE)
def test_a_checkpoint_of_two_ranks_loads_into_one_process(two, folder, name):
    close(resumed(network(), SHARDABLE[name], folder / name), two["fsdp", name][0][0])


@pytest.mark.parametrize("name", JOINED)
def test_a_vector_that_was_sharded_is_joined_once_converted(two, folder, name):
    close(resumed_once_converted(network(), JOINED[name], folder / name), two["fsdp", name][0][0])


@pytest.mark.parametrize("name", ON_FOUR)
def test_a_checkpoint_of_two_ranks_loads_into_four(two, four, name):
    close(four[name][3], two["fsdp", name][0][0])


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_checkpoint_loads_into_shards(two, name):
    torch.testing.assert_close(two["released", name][1], RELEASED[name]["later"], rtol=0, atol=2e-5)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", NARROW)
def test_in_few_bits_ranks_agree_and_resume_exactly(two, wrapper, name):
    (first, first_again), (second, second_again) = two[wrapper, name]
    assert all(torch.equal(first, other) for other in (first_again, second, second_again))
    expected = run(wide(name), NARROW[name])
    if (wrapper, name) == ("fsdp", "int8"):  # Shards of vectors keep 16 bits.
        moves_alike(first, expected, weights(wide(name)), 0.05)
    else:
        assert torch.equal(first, expected)


@pytest.mark.parametrize("name", ["stochastic_muon", "int8"])
def test_in_few_bits_the_replicas_of_a_shard_agree(four, name):
    assert torch.equal(four["hsdp", name][0], four["hsdp", name][3])


def test_int8_resumes_under_zero(two):
    (unbroken, again), (other, _) = two["zero"]
    assert torch.equal(unbroken, other)
    moves_alike(again, unbroken, weights(wide("int8")), 0.05)  # Its noise starts again.


def test_int8_reshards_and_loads_into_one_process_once_converted(two, four, folder):
    name, start = "int8_on_owners", weights(wide("int8"))
    converted = resumed_once_converted(wide(name), NARROW[name], folder / "fsdp" / name)
    for result in (converted, four["int8"][0]):
        moves_alike(result, two["fsdp", name][0][0], start, 0.05)


def test_codes_that_were_read_as_floats_are_refused(two, folder):
    with pytest.raises(ValueError, match="saved in 8 bits.*dcp_to_torch_save"):
        resumed(wide("int8"), {"preset": "adamw"}, folder / "fsdp/int8")


@pytest.mark.parametrize("pair", [("float32", "int8"), ("int8", "float32")], ids="-".join)
def test_state_on_its_owners_changes_dtype(two, pair):
    assert torch.equal(two[pair][0], with_another_state_dtype(wide("int8"), *pair))


def test_codes_whose_blocks_span_ranks_are_decoded_whole(two):
    assert torch.equal(two["off owners"][1], with_codes_taken_off_their_owners(wide("int8")))


@pytest.mark.parametrize("name", ["soap_muon", "galore", "averaged_on_owners"])
def test_a_host_may_regroup_monitor_copy_and_save_between_steps(two, name):
    close(two["host", name][1], handled_by_a_host(network(), name))


@pytest.mark.parametrize("name", ["muon", "soap", "soap_muon"])
def test_three_experts_on_four_ranks(four, name):
    close(four["experts", name][3], with_experts(mixture.Mixture().double(), name))


def test_experts_stay_where_they_are(two):
    assert two["traffic"] == [0, 0]


def test_each_tensor_is_worked_on_whole_by_one_rank(two):
    first, second = two["seen"]
    assert sorted(first + second) == sorted(tuple(p.shape) for p in network().parameters())
    assert first.count((5, 5)) == second.count((5, 5))


def test_a_fault_on_one_owner_is_raised_on_all(two):
    assert all("Picky.apply failed on 0.weight" in error for error in two["fault"])


def test_cpu_offload(two):
    close(two["offloaded"][0], two["fsdp", "soap_muon"][0][0])


def test_uneven_shards_of_which_few_have_gradients(two):
    close(two["few"][1], with_few_gradients(uneven_bucket()))


def test_rows_that_are_cut_are_refused_by_name(two):
    assert "LazyRows must see whole rows, and those of weight" in two["columns"][0]


def test_one_rank_may_save_alone_unless_a_node_needs_whole_tensors(two):
    for later in two["saved alone"]:
        close(later, run(network(), SHARDABLE["norms"]))


def test_a_nan_on_one_rank_skips_the_step_on_all(two):
    for skipped, later in two["nan"]:
        assert skipped
        close(later, run(network(), SHARDABLE["guarded"]))
