"""Schedules, scales and layer decay give the values of other libraries, and resume exactly."""

import copy
import pickle

import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.optim import lr_scheduler

import optzero
from optzero.core.schedule import check_field
from optzero.testing import check_config
from optzero.testing.problem import Run
from tests.nodes.streams import G, built, close, path

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")
TOTAL = 12


def rates(schedule, steps=TOTAL, lr=0.5, **config):
    """What each step takes from a weight whose gradient is 1."""
    make = built(chain=[], lr=lr, total_steps=TOTAL, schedules={"lr": schedule}, **config)
    return -np.diff(path(make, np.ones((steps, 1)), [0.0], [(1,)])[:, 0])


def rates_of(make, steps=TOTAL):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    scheduler, found = make(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    return np.array(found)


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ({"decay": "cosine", "end": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, TOTAL, 0.1)),
        ({"decay": "linear", "end_factor": 0.2}, lambda o: lr_scheduler.LinearLR(o, 1, 0.2, TOTAL)),
        ({"decay": "power", "power": 1.5}, lambda o: lr_scheduler.PolynomialLR(o, TOTAL, 1.5)),
        (
            {"decay": "exponential", "end_factor": 0.9**TOTAL},
            lambda o: lr_scheduler.ExponentialLR(o, 0.9),
        ),
        ({"warmup": 4}, lambda o: lr_scheduler.LinearLR(o, 1 / 4, 1, 3)),
        ({"warmup": 0.25, "start": 0.2}, lambda o: lr_scheduler.LinearLR(o, 0.6, 1, 2)),
        ({"points": [[3, 1], [4, 0.1]]}, lambda o: lr_scheduler.MultiStepLR(o, [3], 0.1)),
    ],
)
def test_equal_to_torchs(schedule, make):
    close(rates(schedule), rates_of(make))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ({"decay": "linear"}, "linear", {}),
        ({"decay": "cosine"}, "cosine", {}),
        ({"decay": "power", "power": 2, "end": 0.01}, "polynomial", {"power": 2, "lr_end": 0.01}),
        ({"decay": "inverse_sqrt"}, "inverse_sqrt", {}),
        ({"decay": "cosine", "decay_steps": 5}, "warmup_stable_decay", {"num_decay_steps": 5}),
    ],
)
def test_equal_to_transformers_whose_rise_starts_a_step_later(schedule, name, options):
    from transformers import get_scheduler

    theirs = rates_of(lambda optimizer: get_scheduler(name, optimizer, 3, TOTAL, options))
    close(rates({"warmup": 3, **schedule}), [*theirs[1:4], *theirs[3:]])


def test_equal_to_the_schedule_node():
    node = {"Schedule": {"total_steps": TOTAL, "warmup_steps": 2, "kind": "wsd", "final": 0.1}}
    schedule = {"warmup": 2, "decay": "linear", "decay_steps": 2, "end_factor": 0.1}
    ours = built(chain=["Adam"], lr=1, total_steps=TOTAL, schedules={"lr": schedule})
    close(path(ours), path(built(chain=["Adam", node], lr=1)))


RECIPE = {
    "lr": 0.1,
    "weight_decay": 0.2,
    "chain": ["WeightDecay", {"NAG": {"momentum": 0.9}}],
    "total_steps": TOTAL,
    "schedules": {
        "lr": {"warmup": 3},
        "weight_decay": {"decay": "linear", "end": 0.5},
        "NAG": {"momentum": {"start": 0.5, "warmup": 4}},
    },
    "groups": [{"match": {"max_ndim": 1}, "weight_decay": 0, "lr_scale": 2}],
}


class ByHand(torch.optim.SGD):
    def __init__(self, params):
        groups = [{"params": [p for p in params if (p.ndim > 1) == kind]} for kind in (1, 0)]
        super().__init__(groups, momentum=0.9, nesterov=True)
        self.t = 0

    def step(self):
        self.t += 1
        for group, scale in zip(self.param_groups, (1, 2), strict=True):
            group["lr"] = 0.1 * scale * min(1, self.t / 3)
            group["momentum"] = 0.5 + 0.4 * min(1, self.t / 4)
        self.param_groups[0]["weight_decay"] = 0.2 + 0.3 * (self.t - 1) / TOTAL
        super().step()


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fields_follow_and_a_group_without_decay_gets_none(compile, monkeypatch):
    from optzero.engine.fused import kernels

    monkeypatch.setattr(kernels, "compiled", {})
    close(path(built(source=RECIPE, compile=compile)), path(ByHand))
    assert len(kernels.compiled) == compile


def test_a_scheduled_chain_keeps_every_promise():
    check_config(RECIPE)


def test_the_values_in_use_can_be_read():
    run = Run.of(optzero.Spec.load(RECIPE)).advance(2)
    matrices, vectors = run.optimizer.hyperparameters()
    assert matrices["lr"] == pytest.approx(0.1 * 2 / 3) == vectors["lr"] / 2
    assert matrices["momentum"] == matrices["NAG.momentum"] == pytest.approx(0.7)
    assert (matrices["weight_decay"], vectors["weight_decay"]) == (pytest.approx(0.225), 0)
    groups = run.optimizer.param_groups
    assert [(g["lr"], g["scheduled_lr"]) for g in groups] == [
        (0.1, matrices["lr"]),
        (0.1, vectors["lr"]),
    ]
    assert not any("lr_scale" in group for group in groups)
    assert "NAG.momentum: 0.6 ▁▁▃" in run.optimizer.explain()


def schedulable(node):
    for field in type(node).model_fields:
        try:
            check_field(node, field)
        except ValueError:
            continue
        if getattr(node, field):
            yield field


@pytest.mark.slow
@pytest.mark.usefixtures("recwarn")  # Of guessed roles, and of fields that the preset leaves idle.
@pytest.mark.parametrize("preset", optzero.presets)
def test_every_float_field_of_every_preset_follows_or_is_refused(preset):
    from optzero.core.node import label, walk

    spec = optzero.Spec(preset=preset)
    for _, node in walk(spec._blueprint.chain):
        for field in schedulable(node):
            lower = {label(node): {field: getattr(node, field) * 0.96875}}
            try:
                flat = {label(node): {field: {"points": [[1, 0.96875]]}}}
                scheduled = optzero.Spec.load(spec, schedules=flat)
            except optzero.ConfigError as error:
                assert "other state" in str(error) or "would refuse" in str(error)
                continue
            found = Run.of(scheduled).advance(3).point
            assert torch.equal(found, Run.of(optzero.Spec.load(spec, nodes=lower)).advance(3).point)


def test_a_schedule_multiplies_what_the_host_sets():
    param = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = optzero.build([param], chain=[], lr=1, lr_scale=3, schedules={"lr": {"warmup": 4}})
    param.grad = torch.ones_like(param)
    for lr in (0.5, 0.25):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert param.item() == -3 * (0.5 / 4 + 0.25 / 2)


def test_stepping_on_at_zero_draws_one_warning():
    assert rates({"decay": "linear"}).all()
    with pytest.warns(optzero.ChainWarning, match="ended at zero") as caught:
        assert not rates({"decay": "linear"}, TOTAL + 2)[TOTAL:].any()
    assert len(caught) == 1


def test_the_host_may_supply_the_length():
    config = {"chain": [], "lr": 1, "schedules": {"lr": {"warmup": 2, "decay": "linear"}}}
    run = Run.of(optzero.Spec(total_steps="auto", **config))
    with pytest.raises(RuntimeError, match="optimizer.total_steps = N"):
        run.advance(1)
    with pytest.raises(optzero.ConfigError, match="leaving no fall"):
        run.optimizer.total_steps = 2
    run.optimizer.total_steps = 6
    resumed = Run.of(
        optzero.Spec(total_steps="auto", **config), copy.deepcopy(run.advance(2).params), steps=2
    )
    resumed.optimizer.load_state_dict(run.optimizer.state_dict())
    expected = Run.of(optzero.Spec(total_steps=6, **config)).advance(5).point
    for each in (pickle.loads(pickle.dumps(run)), resumed):
        assert torch.equal(each.advance(3).point, expected)


@pytest.mark.parametrize(
    ("schedules", "message"),
    [
        ("lr: {warmpu: 3}", "schedules.lr.warmpu: .*Did you mean warmup"),
        ("lr: {decay: cosin}", "Did you mean cosine"),
        ("lr: {warmup: 2.5}", "neither a whole number"),
        ("lr: {warmup: 20, decay: linear}", "takes 20 steps.*total_steps is 12"),
        ("lr: {warmup: 2, end: 0.1}", "end does nothing without `decay`"),
        ("lr: {decay: exponential}", "never reaches 0"),
        ("lr: {decay: linear, end: -1}", "cannot be negative"),
        ("lr: {points: [[3, 1], [2, 0]]}", "must rise"),
        ("lr: cosine", "expected a schedule such as"),
        ("warmup: 3", "say what it moves"),
        ("Adm: {beta1: {warmup: 3}}", "Did you mean Adam"),
        ("beta1: {warmup: 3}", "schedules.Adam.beta1"),
        ("momentum: {warmup: 3}", "no node in the chain takes momentum"),
        ("Adam: {beta2: {decay: linear, end: 1}}", r"at step 13.*beta2: 1.0 is not in \[0, 1\)"),
        ("Adam: {amsgrad: {warmup: 3}}", "not a float"),
        ("WeightDecay: {ord: {warmup: 3}}", "compiled into kernels"),
        ("Rprop: {alpha: {warmup: 3}}", "other state"),
    ],
)
def test_a_fault_has_its_line_and_its_remedy(schedules, message, tmp_path):
    file = tmp_path / "c.yaml"
    head = "lr: 1\ntotal_steps: 12\nchain: [Adam, Rprop, WeightDecay]\nschedules:"
    file.write_text(f"{head}\n  {schedules}\n")
    with pytest.raises(optzero.ConfigError, match=message) as caught:
        optzero.Spec.load(file)
    assert [fault.line for fault in caught.value.faults] == [5]


@pytest.mark.parametrize("total", [None, -1])
def test_a_fall_needs_the_length_of_the_run(total):
    with pytest.raises(optzero.ConfigError, match="total_steps: auto"):
        optzero.Spec(preset="adamw", total_steps=total, schedules={"lr": {"decay": "cosine"}})


def test_a_groups_value_is_checked_too():
    config = {"preset": "adam", "schedules": {"Adam": {"beta1": {"points": [[1, 1.1]]}}}}
    with pytest.raises(optzero.ConfigError, match="would refuse beta1"):
        optzero.Spec(groups=[{"match": {}, "betas": [0.95, 0.99]}], **config)
    with pytest.raises(optzero.ConfigError, match="would refuse beta1"):
        optzero.build([{"params": nn.Linear(2, 2), "betas": (0.95, 0.99)}], config)


def test_overrides_merge_and_the_config_survives_yaml():
    spec = optzero.Spec.load(RECIPE, layer_decay=0.5, prepend={"ClipNorm": 1.0}, append=["Sign"])
    longer = optzero.Spec.load(spec, **{"schedules.lr.decay": "cosine", "schedules.NAG": None})
    assert longer.keywords["schedules"]["lr"] == {"warmup": 3, "decay": "cosine"}
    assert "NAG" not in longer.keywords["schedules"]
    assert spec.keywords["chain"] == ["ClipNorm", "WeightDecay", "NAG", "Sign"]
    assert optzero.Spec.load(yaml.safe_load(spec.to_yaml())) == spec


def test_fallthrough_multiplies_scales_and_otherwise_the_first_value_stands():
    groups = [
        {"match": {"max_ndim": 1}, "lr_scale": 2, "momentum": 0.5, "fallthrough": True},
        {"match": {"min_ndim": 1}, "lr_scale": 3, "nodes": {"NAG": {"momentum": 0.7}}},
        {"match": {"max_ndim": 0}, "lr": 0.3, "schedules": {"lr": None}},
    ]
    config = {
        "chain": ["NAG"],
        "lr": 0.1,
        "groups": groups,
        "schedules": {"lr": {"points": [[1, 0.5]]}},
    }

    def by_hand(params):
        settings = [(0.15, 0.7), (0.3, 0.5), (0.15, 0.7), (0.6, 0.5)]
        pairs = zip(params, settings, strict=True)
        own = [{"params": [p], "lr": lr, "momentum": momentum} for p, (lr, momentum) in pairs]
        return torch.optim.SGD(own, momentum=0.9, nesterov=True)

    close(path(built(source=config), G), path(by_hand, G))


def vision_transformer():
    model = nn.Module()
    model.cls_token = nn.Parameter(torch.zeros(1, 1, 4))
    model.patch_embed = nn.Conv2d(3, 4, 2)
    model.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(3)))
    model.fc_norm, model.head = nn.LayerNorm(4), nn.Linear(4, 2)
    return model.double()


def scales(model, passed, **config):
    """Each parameter's step for a gradient of 1, under a loop that overwrites `lr`."""
    optimizer = optzero.build(passed, chain=[], lr=0.01, **config)
    before = copy.deepcopy(model.state_dict())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    optimizer.step()
    return {name: (before[name] - p).max().item() for name, p in model.named_parameters()}


@pytest.mark.parametrize("decay", [0.5, {"factor": 0.5, "blocks": "blocks.*"}])
def test_layer_decay_gives_the_rates_of_beit(decay):
    model = vision_transformer()
    by_start = {"cls": 1 / 16, "patch": 1 / 16, "blocks.0": 1 / 8, "blocks.1": 1 / 4}
    by_start |= {"blocks.2": 1 / 2, "fc_norm": 1, "head": 1}
    for name, scale in scales(model, list(model.parameters())[::-1], layer_decay=decay).items():
        assert [pytest.approx(scale)] == [v for k, v in by_start.items() if name.startswith(k)]
    lone = optzero.build([model.blocks[1].linear1.bias], chain=[], lr=1, layer_decay=decay)
    assert lone.hyperparameters()[0]["lr"] == 1 / 4


def test_blocks_that_cannot_be_found_can_be_named():
    mlp = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Linear(2, 2)).double()
    towers = nn.ModuleDict({"text": vision_transformer(), "image": vision_transformer()})
    for model, message in [(mlp, "no list of blocks"), (towers, "text.blocks, image.blocks")]:
        with pytest.raises(optzero.ConfigError, match=f"{message}.*blocks: "):
            optzero.build(model, preset="adamw", layer_decay=0.5)
    with pytest.raises(optzero.ConfigError, match="no module is called layers"):
        scales(mlp, mlp, layer_decay={"factor": 0.5, "blocks": "layers.*"})
    found = scales(mlp, mlp, layer_decay={"factor": 0.5, "blocks": "[02]"})
    assert [found[f"{i}.bias"] for i in (0, 2, 3)] == pytest.approx([0.25, 0.5, 1])


def test_a_stem_that_is_made_last_still_comes_first():
    model = vision_transformer()
    model.patch_embed = model._modules.pop("patch_embed")
    assert scales(model, model, layer_decay=0.5)["patch_embed.weight"] == pytest.approx(1 / 16)


@pytest.mark.parametrize("key", ["weight_decay", "WeightDecay.weight_decay"])
@pytest.mark.parametrize("own", [{"weight_decay": 0}, {"schedules": {"weight_decay": None}}])
def test_a_groups_own_word_beats_a_schedule_above_it(key, own):
    label, _, field = key.rpartition(".")
    schedule = {field: {"decay": "linear", "end": 0.4}}
    optimizer = optzero.build(
        nn.Linear(2, 2),
        preset="adamw",
        weight_decay=0,
        total_steps=2,
        schedules={label: schedule} if label else schedule,
        groups=[{"match": {"role": "vector"}, **own}],
    )
    optimizer.step(), optimizer.step()
    assert [group["weight_decay"] for group in optimizer.hyperparameters()] == [0.2, 0]


@pytest.mark.parametrize(
    ("group", "message"),
    [({"lr": 1e-5}, "would rise.*end_factor"), ({"layer_decay": 0.5}, "in the config alone")],
)
def test_a_group_of_the_host_that_a_schedule_would_surprise(group, message):
    config = {"total_steps": 9, "schedules": {"lr": {"decay": "linear", "end": 1e-4}}}
    with pytest.warns(optzero.LintWarning, match=message):
        optzero.build([{"params": nn.Linear(2, 2), **group}], config, preset="adamw")
