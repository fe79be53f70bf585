"""Under each wrapper, every node equals one process's run or is refused, as the manual says."""

import copy
import io
import re
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import optzero
from optzero.authoring import Container, PerTensor, Pointwise, Projection, Proximal, Trait, walk
from optzero.core.kinds import sees_all_parameters
from tests.engine.ranks import mesh, spawn, weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wrappers")]

NODES = [n for n in dict.fromkeys(optzero.registry.values()) if n.__module__.startswith("optzero.")]
CONFIGS = {node.__name__: node.example for node in NODES}
CONFIGS |= {name: {"preset": name} for name in ("adamw", "muon", "soap", "lamb", "soap_muon")}
CONFIGS |= {
    when: {"lr": 0.5, "chain": [{"Restart": {"modules": "HeavyBall", "when": when}}]}
    for when in ("uphill", "loss_rises")
}
# Its third derivatives take a collective for each pair of variables, so it gets only a few.
THIRD_ORDER = {"match": {"name": "4.*"}, "then": CONFIGS["NewtonNewton"]["chain"]}
CONFIGS["NewtonNewton"] = {"lr": 0.1, "chain": [{"Split": THIRD_ORDER}]}
# Four ranks are dear. Each kind of stage, and each row of the manual's table, is among these.
ON_A_GRID = ["adamw", "muon", "soap", "lamb", "soap_muon", "GaLore", "PSGDKron", "Prodigy", "SAM"]
ON_A_GRID += ["MulByLoss", "BarzilaiBorwein", "SkipNonFinite", "uphill", "LazyRows", "Hyperball"]
ON_A_GRID += ["Box", "LBFGS", "GaussNewton", "ScheduleFree", "GradientAccumulation"]
PAGE = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
COLUMNS = {"ddp": 0, "fsdp2": 1, "hsdp": 1, "tp": 2, "zero": 3, "fsdp1": 4, "deepspeed": 5}


def network():
    """The last layer has one row, so that a rank is left with nothing."""
    torch.manual_seed(0)
    layers = [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 2), nn.Linear(2, 1)]
    return nn.Sequential(*layers).double()


def residuals(model, step):
    data = torch.randn(8, 5, generator=torch.Generator().manual_seed(step)).double()
    return model(data[:, :4]) - data[:, 4:]


def train(model, optimizer, steps=range(3), weight=1):
    advance(model, optimizer, steps, weight)
    return weights(model)


def advance(model, optimizer, steps, weight=1, fits=False):
    """The ranks' losses have the weights 2 and 0: they differ, and their mean is exact."""
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            if fits:
                return residuals(model, step)
            loss = weight * residuals(model, step).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def ddp(config):
    model = DistributedDataParallel(network())
    return model, optzero.build(model.parameters(), config), 2 * dist.get_rank()


def fsdp2(config):
    model = fully_shard(network(), mesh=mesh(shard=2))
    return model, optzero.build(model, config), 2 * dist.get_rank()


def hsdp(config):
    model = fully_shard(network(), mesh=mesh(copy=2, shard=2))
    return model, optzero.build(model, config), 4 * (dist.get_rank() == 3)


def tp(config):
    """Weights are cut by rows twice, by rows and columns, and by FSDP2 alone on a smaller mesh."""
    grid, plan = mesh(data=2, tensor=2), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = fully_shard(parallelize_module(network(), grid["tensor"], plan), mesh=grid["data"])
    return model, optzero.build(model, config), 2 * grid["data"].get_local_rank()


def fsdp1(config, original=True):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)
    return model, optzero.build(model.parameters(), config), 2 * dist.get_rank()


def zero(config):
    model = DistributedDataParallel(network())
    if "nodes" in config:  # It copies keywords into each group, where they may not hold chains.
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optzero.Spec(**config))
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optzero.Optimizer, **config)
    return model, optimizer, 2 * dist.get_rank()


def nodes_of(name):
    return [node for _, node in walk(optzero.Spec.load(CONFIGS[name])._blueprint.chain, False)]


def fits(name):
    return any(node.has(Trait.RESIDUALS) for node in nodes_of(name))


def outcome(wrap, name):
    """The refusal; or the weights, and that part of the state which is taken to be on all ranks."""
    try:
        model, optimizer, weight = wrap(CONFIGS[name])
    except optzero.ConfigError as refusal:
        return str(refusal)
    if fits(name):  # The optimizer may be built before DDP, so only a step can tell.
        with pytest.raises(RuntimeError, match="DistributedDataParallel spreads") as refusal:
            advance(model, optimizer, [0], fits=True)
        return str(refusal.value)
    if wrap in (ddp, zero, fsdp1):
        return train(model, optimizer, weight=weight), {}
    advance(model, optimizer, range(2), weight)
    saved = optimizer.state_dict()
    entries = {(i, key): v for i, own in saved["state"].items() for key, v in own.items()}
    copies = {key: value.clone() for key, value in entries.items() if type(value) is not DTensor}
    optimizer.load_state_dict(saved)
    return train(model, optimizer, [2], weight), copies


def resumed_under_fsdp1(original):
    model, optimizer, _ = fsdp1(CONFIGS["adamw"], original)
    train(model, optimizer, range(2))
    # On a CPU, torch's offload copies nothing, and so returns one reused buffer for every slot.
    in_place = FullOptimStateDictConfig(offload_to_cpu=False)
    model.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, None, in_place)
    saved = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    fresh = optzero.build(model.parameters(), CONFIGS["adamw"])
    fresh.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, fresh, saved))
    return train(model, fresh, [2])


def swapped_as_by_accelerate():
    model = network()
    optimizer = optzero.build(model.parameters(), CONFIGS["muon"])
    fully_shard(model, mesh=mesh(shard=2))
    optimizer.param_groups[0]["params"] = list(model.parameters())
    optimizer.state_dict()
    train(model, optimizer, range(2))
    file, fresh = io.BytesIO(), optzero.build(model.parameters(), CONFIGS["muon"])
    torch.save(copy.deepcopy(optimizer.state_dict()), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return train(model, fresh, [2])


def refusal_of(wrap, config):
    with pytest.raises(optzero.ConfigError) as refusal:
        wrap(config)
    return str(refusal.value)


@cache
def rows(name):
    """The rows of the manual's table to which a config's nodes belong."""
    engine = optzero.build(network(), CONFIGS[name])._ready()
    measures = [m for stage in engine.stages.values() for m in getattr(stage, "measures", ())]
    found = {"entries"} | {"one tensor" if m.tensorwise else "sums" for m in measures}
    for node in nodes_of(name):
        kind = node.runs_as() if isinstance(node, Pointwise) else type(node)
        shaped = issubclass(kind, PerTensor | Projection | Proximal)
        routes = isinstance(node, Container) and node.divides_parameters()
        tests = {
            "one tensor": routes or (shaped and not getattr(node, "elementwise", False)),
            "rows": node.has(Trait.ROWS),
            "noise": node.has(Trait.RANDOM),
            "sums": any(map(node.has, (Trait.SUMS, Trait.LOSS, Trait.GUARDS))),
            "one vector": sees_all_parameters(node) and not node.has(Trait.SUMS),
            "modes": node.has(Trait.MODES),
            "several calls": hasattr(node, "calls_per_update"),
            "residuals": node.has(Trait.RESIDUALS),
        }
        found |= {row for row, holds in tests.items() if holds}
    return found


def table():
    lines = re.findall(r"^\| \*\*(.+?)\*\*.*?\|(.*)\|$", PAGE, re.MULTILINE)
    return {row: [cell.strip() == "yes" for cell in cells.split("|")] for row, cells in lines}


def on_two(folder):
    wraps = (ddp, fsdp2, zero, fsdp1)
    return {(w.__name__, name): partial(outcome, w, name) for w in wraps for name in CONFIGS} | {
        "flat": partial(refusal_of, partial(fsdp1, original=False), CONFIGS["muon"]),
        "int8": partial(refusal_of, fsdp1, {"preset": "adamw", "state_dtype": "int8"}),
        "resumed": lambda: [resumed_under_fsdp1(original) for original in (True, False)],
        "swapped": swapped_as_by_accelerate,
    }


def on_four(folder):
    return {(w.__name__, name): partial(outcome, w, name) for w in (hsdp, tp) for name in ON_A_GRID}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return spawn(on_two, 2, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return spawn(on_four, 4, tmp_path_factory.mktemp("four"))


@cache
def alone(name):
    model = network()
    return train(model, optzero.build(model, CONFIGS[name]))


def check(wrapper, name, outcomes):
    if not all(table()[row][COLUMNS[wrapper]] for row in rows(name)):
        assert all(re.search("(Use|use|Shard) ", refusal) for refusal in outcomes)
        return
    assert not isinstance(outcomes[0], str), outcomes[0]
    torch.testing.assert_close(outcomes[0][0], alone(name))
    torch.testing.assert_close(outcomes, outcomes[:1] * len(outcomes), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "zero", "fsdp1"])
@pytest.mark.parametrize("name", CONFIGS)
def test_on_two_ranks(two, wrapper, name):
    check(wrapper, name, two[wrapper, name])


@pytest.mark.parametrize("wrapper", ["hsdp", "tp"])
@pytest.mark.parametrize("name", ON_A_GRID)
def test_on_a_grid_of_four(four, wrapper, name):
    check(wrapper, name, four[wrapper, name])


def test_each_row_of_the_table_has_nodes_and_its_examples_belong_to_it():
    assert set().union(*map(rows, CONFIGS)) == set().union(*map(rows, ON_A_GRID)) == set(table())
    for row, text in re.findall(r"^\| \*\*(.+?)\*\*(.*?)\|", PAGE, re.MULTILINE):
        assert all(row in rows(name) for name in re.findall("`(.+?)`", text)), row


def test_fsdp1_resumes_and_refuses_what_it_could_not_save(two):
    torch.testing.assert_close(two["resumed"][1], [alone("adamw")] * 2)
    assert "flat pieces" in two["flat"][0] and "`state_dtype: bfloat16`" in two["int8"][0]


def test_parameters_swapped_for_sharded_ones_are_saved_copied_and_resumed(two):
    torch.testing.assert_close(two["swapped"][1], alone("muon"))
