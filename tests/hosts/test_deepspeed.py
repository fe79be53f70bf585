"""DeepSpeed itself, on two gloo ranks, takes the steps of a plain loop or refuses the chain."""

import os
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import optzero
from optzero.authoring import Pointwise
from tests.engine.ranks import spawn
from tests.engine.test_wrappers import COLUMNS, CONFIGS, ON_A_GRID, nodes_of, rows, table

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deepspeed")]

STAGES = [1, 2, 3]
ADAMW = {"preset": "adamw", "lr": 0.01, "weight_decay": 0.1}
SCHEDULED = ADAMW | {
    "groups": [{"match": {"max_ndim": 1}, "weight_decay": 0, "lr": 0.02}],
    "schedules": {"lr": {"warmup": 2, "decay": "linear"}},
    "total_steps": "auto",
}
FACTORS = [0.5, 1, 1, 0.75, 0.5, 0.25]
SWITCHED = {"lr": 0.01, "chain": [{"Switch": {"modules": ["Sign", "Adam"], "steps": 4}}]}
REFUSED = {
    "ClipNorm": ({"preset": "adamw", "prepend": [{"ClipNorm": 1}]}, "gradient_clipping"),
    "accumulation": (
        {"preset": "adamw", "prepend": [{"GradientAccumulation": 2}]},
        "gradient_accumulation_steps",
    ),
    "modes": ({"preset": "schedule_free_adamw"}, "weights for evaluation"),
    "muon": ({"preset": "muon"}, "FSDP2"),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 1))


def loss_at(model, step, part=slice(None), dtype=torch.float32):
    data = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))[part].to(dtype)
    return (model(data[:, :4]) - data[:, 4:]).square().mean()


def two_groups(model):
    weights, biases = (list(model.parameters())[first::2] for first in (0, 1))
    return [{"params": weights}, {"params": biases, "lr": 0.02}]


def plain(make, steps=6, factors=None, clip=None):
    """The weights after a loop in one process, and the optimizer."""
    model = network()
    optimizer = make(two_groups(model))
    rates = [group["lr"] for group in optimizer.param_groups]
    for step in range(steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (factors[step] if factors else 1)
        optimizer.zero_grad()
        loss_at(model, step).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return dict(model.state_dict()), optimizer


def torchs(groups, bias_decay=0.1):
    groups[1]["weight_decay"] = bias_decay
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def started(config, stage, zero=(), born_sharded=False, **settings):
    import deepspeed

    # Or it would compile its own collectives for shared memory, for a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    batches = {"train_micro_batch_size_per_gpu": 4}
    with deepspeed.zero.Init(
        config_dict_or_path=batches, dtype=torch.float32, enabled=born_sharded
    ):
        model = network()
    if callable(config):
        optimizer = config(two_groups(model))
    else:
        optimizer = optzero.build(model if "groups" in config else two_groups(model), config)
    # Stage 3 then cuts the weights' group in two. Its default buffers would take gigabytes.
    sizes = {"sub_group_size": 12, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
    settings |= batches | {
        "zero_optimization": {"stage": stage, **sizes, **dict(zero)},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    settings.setdefault("gradient_clipping", 0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0], optimizer


def advance(engine, optimizer, steps):
    import deepspeed

    if isinstance(optimizer, optzero.Modular):  # Between steps, stage 3 leaves the groups empty.
        optimizer.total_steps = 6
    dtype, part = next(engine.parameters()).dtype, slice(dist.get_rank(), None, 2)
    for step in steps:
        engine.backward(loss_at(engine, step, part, dtype))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {name: param.detach().clone() for name, param in engine.module.named_parameters()}


def trained(config, stage, steps=6, **settings):
    try:
        return advance(*started(config, stage, **settings), range(steps))
    except optzero.ConfigError as refusal:
        return str(refusal)


def resumed(first, second, stage, folder):
    """The weights in the file that is saved after three steps, and those after three more."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine, optimizer = started(first, stage)
    advance(engine, optimizer, range(3))
    engine.save_checkpoint(folder)
    saved = get_fp32_state_dict_from_zero_checkpoint(folder)
    engine, optimizer = started(second, stage)
    engine.load_checkpoint(folder)
    return dict(saved), advance(engine, optimizer, range(3, 6))


def swapped_out():
    """Swapping to NVMe needs a compiled extension, so a piece is emptied here as it would be."""
    engine, optimizer = started(ADAMW, 3)
    advance(engine, optimizer, [0])
    engine.optimizer.fp32_partitioned_groups_flat[-1].data = torch.empty(0)
    engine.backward(loss_at(engine, 1))
    with pytest.raises(optzero.ConfigError) as refusal:
        engine.step()
    return str(refusal.value)


def with_a_frozen_group(groups):
    for param in groups[0]["params"]:
        param.requires_grad_(False)
    return optzero.build(groups, ADAMW, lr_scale=0.5)


def rates_between_steps():
    engine, optimizer = started(with_a_frozen_group, 3)
    advance(engine, optimizer, range(2))
    return [values["lr"] for values in optimizer.hyperparameters()]


def example(name):
    """A config on two groups with one rate, as some nodes need."""
    return lambda groups: optzero.build([{"params": g["params"]} for g in groups], CONFIGS[name])


def runs(name):
    return all(table()[row][COLUMNS["deepspeed"]] for row in rows(name))


def tried():
    """Some of each row of the manual, and each allowed node that FSDP1's tests do not settle."""
    simple = {name for name in CONFIGS if all(isinstance(n, Pointwise) for n in nodes_of(name))}
    return [name for name in CONFIGS if name in ON_A_GRID or (name not in simple and runs(name))]


def cases(names, folder):
    warnings.simplefilter("error", optzero.StateWarning)
    warnings.filterwarnings("ignore", "The checkpoint's settings")
    found = {}
    for stage in STAGES:
        for name, configs in {
            "scheduled": (SCHEDULED, SCHEDULED),
            "switched": (SWITCHED, SWITCHED),
            "from_torch": (torchs, ADAMW),
        }.items():
            found[name, stage] = partial(resumed, *configs, stage, str(folder / f"{name}{stage}"))
        found["clipped", stage] = partial(trained, ADAMW, stage, gradient_clipping=0.1)
        for name, (config, _) in REFUSED.items():
            found[name, stage] = partial(trained, config, stage)
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    found["offloaded"] = partial(trained, ADAMW, 2, zero=offload)
    for stage in (0, 2):
        for name, config in {"ours": ADAMW, "torchs": torchs}.items():
            found["bf16", name, stage] = partial(trained, config, stage, bf16={"enabled": True})
    found["born_sharded"] = partial(trained, ADAMW, 3, born_sharded=True)
    found |= {"swapped_out": swapped_out, "rates": rates_between_steps}
    found["lr_like"] = partial(trained, ADAMW | {"lr_like": "adamw"}, 3)
    return found | {("node", name): partial(trained, example(name), 1, 3) for name in names}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return spawn(partial(cases, tried()), 2, tmp_path_factory.mktemp("deepspeed"))


def assert_all_close(outcomes, expected):
    assert not isinstance(outcomes[0], str), outcomes[0]
    torch.testing.assert_close(outcomes, [expected] * 2)


@pytest.mark.parametrize("stage", STAGES)
def test_groups_and_schedules_take_torchs_steps_and_resume(found, stage):
    make = partial(torchs, bias_decay=0)
    assert_all_close(found["scheduled", stage], [plain(make, n, FACTORS)[0] for n in (3, 6)])


@pytest.mark.parametrize("stage", STAGES)
def test_a_node_that_counts_steps_keeps_its_pace(found, stage):
    make = optzero.Spec(**SWITCHED)
    assert_all_close(found["switched", stage], [plain(make, n)[0] for n in (3, 6)])


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_of_torchs_adamw_goes_on(found, stage):
    assert_all_close(found["from_torch", stage], [plain(torchs, n)[0] for n in (3, 6)])


@pytest.mark.parametrize("stage", STAGES)
def test_its_own_clipping_works(found, stage):
    assert_all_close(found["clipped", stage], plain(torchs, clip=0.1)[0])


def test_offloading_leaves_gradients_on_pieces_that_are_not_due(found):
    assert_all_close(found["offloaded"], plain(torchs)[0])


@pytest.mark.parametrize("stage", [0, 2])
def test_in_bfloat16_it_equals_torchs_adamw_under_deepspeed(found, stage):
    assert_all_close(found["bf16", "ours", stage], found["bf16", "torchs", stage][0])


def test_a_model_that_is_made_under_zero_init(found):
    assert_all_close(found["born_sharded"], plain(torchs)[0])


def test_pieces_that_leave_memory_are_refused(found):
    assert all("Offload to the CPU" in refusal for refusal in found["swapped_out"])


def test_the_rates_can_be_read_while_stage_3_hides_the_parameters(found):
    assert found["rates"] == [[0.005, 0.01]] * 2


def test_lr_like_runs_on_the_pieces(found):
    assert_all_close(found["lr_like"], plain(torchs)[0])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_right_is_refused_with_the_remedy(found, name, stage):
    assert all(REFUSED[name][1] in refusal for refusal in found[name, stage])


def test_each_node_runs_or_is_refused_as_the_manual_says(found):
    for name in tried():
        if runs(name):
            assert_all_close(found["node", name], plain(example(name), 3)[0])
        else:
            assert all("Use " in refusal for refusal in found["node", name]), name
