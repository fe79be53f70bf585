"""`optzero/keep` changes the method and keeps what the host's settings meant, in any host."""

import functools
import logging
import pickle
import re
import shlex
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class, instantiate
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

import optzero
from optzero.core.node import WORDS, Trait, any_has, walk, word_value
from optzero.hosts.keep import kept
from tests.config.test_torch_optim import CASES, assert_takes_torchs_steps, moved, weights
from tests.hosts.apps.regression import BASE, batches, loss_of, network, train, train_with_closure

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")

HOST = {
    "_target_": "apex.optimizers.FusedAdam",
    "lr": "${training.lr}",
    "weight_decay": 0.07,
    "betas": [0.85, 0.98],
    "eps": 1e-7,
}
ADAMW = {"_target_": "torch.optim.AdamW", "lr": 2e-4}
PRODIGY = {"_target_": "prodigyopt.Prodigy", "lr": 1.0}
SIZE_THEMSELVES = [
    name for name in optzero.presets if optzero.Spec(preset=name).keywords["lr"] == 1
]


def composed(*overrides, text):
    Path("app.yaml").write_text(text)
    with hydra.initialize_config_dir(str(Path.cwd()), **BASE):
        return hydra.compose("app", list(overrides))


def app(host):
    return yaml.safe_dump({"training": {"lr": 2e-4}, "opt": {"_partial_": True, **host}})


def factory(host, preset, *overrides):
    return instantiate(composed(f"+optzero/keep@opt={preset}", *overrides, text=app(host)).opt)


def spec(host, preset, *overrides):
    return factory(host, preset, *overrides)(network()).spec


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_the_preset_of_the_same_method_takes_torchs_steps(name, settings):
    preset = "sparse_adam" if name == "SparseAdam" else name.lower()
    make = factory({"_target_": f"torch.optim.{name}", **settings}, preset)
    assert_takes_torchs_steps(make, name, settings)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Rprop", "Adafactor", "Muon", "ASGD"])
@pytest.mark.parametrize("same", [True, False])
def test_settings_at_their_defaults_change_nothing_and_raise_no_warning(name, same):
    host = {"_target_": f"torch.optim.{name}"}
    defaults = getattr(torch.optim, name)([weights()]).defaults
    defaults.pop("decoupled_weight_decay", None)
    preset = name.lower() if same and name != "ASGD" else "lion"
    written = optzero.Spec(**kept(host | yaml.safe_load(yaml.safe_dump(defaults)), preset))
    assert written == optzero.Spec(**kept(host, preset))


@pytest.mark.parametrize("preset", optzero.presets)
def test_every_preset_takes_the_rate_or_finds_its_own(preset):
    made = optzero.Spec(**kept(HOST | {"lr": 5e-4}, preset))
    if preset in ("adamw", "adamw_8bit"):
        expected = {"lr": 5e-4, "betas": (0.85, 0.98), "eps": 1e-7}
    elif preset in SIZE_THEMSELVES:
        expected = {}
    else:
        expected = {"lr": 5e-4, "lr_like": {"preset": "adamw", "betas": [0.85, 0.98], "eps": 1e-7}}
    assert optzero.Spec.load(made.to_dict()) == made
    if any_has(made._blueprint.chain, Trait.MATRICES) and "lr_like" in expected:
        assert made.keywords["lr_like"].items() > expected["lr_like"].items()
        assert (made.keywords["lr"], made.keywords["weight_decay"]) == (5e-4, 0.07)
    elif preset in ("adadelta", "dog", "rprop"):  # Their decay moves to the end of the chain.
        assert (made.keywords["lr"], made.keywords["weight_decay"]) == (1, 0.07)
    else:
        assert made == optzero.Spec(preset=preset, weight_decay=0.07, **expected)


SGD = {"_target_": "torch.optim.SGD", "lr": 2e-4, "weight_decay": 0.01}
FURTHER = {"preset": "adamw", "lr_scale": 1.5}
HEAD = {"append": [{"Split": {"match": {"role": "head"}, "then": {"StepSize": 2}}}]}


@pytest.mark.parametrize(
    ("host", "preset", "overrides", "expected"),
    [
        (ADAMW, "soap", [], {"lr_like": FURTHER | HEAD, "nodes": {"SOAP": {"beta1": 0.9}}}),
        (ADAMW, "muon", [], {"lr_like": FURTHER, "momentum": 0.9}),
        (SGD, "muon", [], {"lr_like": "sgd", "momentum": 0.9}),
        (SGD, "soap_muon", [], {"lr_like": "sgd", "nodes": {"head": None}}),
        (ADAMW, "muon", ["++opt.momentum=0.97"], {"lr_like": FURTHER, "momentum": 0.97}),
        (ADAMW, "muon", ["++opt.nodes.NAG.momentum=0.97"], {"lr_like": FURTHER, "momentum": 0.97}),
        (
            ADAMW,
            "soap_muon",
            ["opt.nodes.RMSprop.beta=0.5"],
            {
                "lr_like": FURTHER | HEAD | {"lr_scale": 2},
                "nodes": {"head": None, "RMSprop": {"beta": 0.5}},
            },
        ),
    ],
)
def test_a_matrix_method_is_fitted_as_the_manual_says(host, preset, overrides, expected):
    fitted = optzero.Spec(preset=preset, lr=2e-4, weight_decay=0.01, **expected)
    assert spec(host, preset, *overrides) == fitted


@pytest.mark.parametrize(
    ("host", "preset", "expected"),
    [
        ({"_target_": "torch.optim.Adam"}, "adan", {"lr": 1e-3, "lr_like": "adam"}),
        (ADAMW, "lion", {"lr": 2e-4, "lr_like": "adamw", "weight_decay": 0.01}),
        (
            {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9, "nesterov": True},
            "adan",
            {"lr": 0.1, "lr_like": {"chain": ["NAG"], "momentum": 0.9, "lr": 1}},
        ),
        (
            {"_target_": "bitsandbytes.optim.PagedAdamW8bit", "lr": 1e-5},
            "adan",
            {"lr": 1e-5, "lr_like": "adamw", "weight_decay": 0.01},
        ),
        (
            {"_target_": "lion_pytorch.Lion", "lr": 1e-4, "betas": [0.95, 0.98]},
            "adan",
            {"lr": 1e-4, "lr_like": {"preset": "lion", "betas": [0.95, 0.98]}},
        ),
        ({"_target_": "timm.optim.SGDW", "lr": 0.1}, "adan", {"lr": 0.1, "lr_like": "sgd"}),
        (
            {"_target_": "my.Own", "lr": 1e-4},
            "adan",
            {"lr": 1e-4, "lr_like": "adamw", "weight_decay": 0.01},
        ),
        (PRODIGY, "adan", {"lr": 5e-3}),
        (PRODIGY | {"d_coef": 2}, "prodigy", {"nodes": {"Prodigy": {"d_coef": 2}}}),
        ({"_target_": "transformers.Adafactor", "lr": None}, "adamw", {"lr": 1e-3}),
        ({"_target_": "torch.optim.LBFGS", "lr": 1.0, "max_iter": 5}, "adamw", {"lr": 1e-3}),
        (
            {"_target_": "transformers.Adafactor", "lr": 1e-4, "scale_parameter": False}
            | {"eps": [1e-30, 1e-3], "weight_decay": 0},
            "adan",
            {"lr": 1e-4, "lr_like": "adamw"},
        ),
        (SGD, "dog", {"lr": 1, "wd": 0.01}),
        (ADAMW | {"betas": [0.5, 0.9]}, "adamw", {"lr": 2e-4, "betas": [0.5, 0.9], "wd": 0.01}),
        (
            {"_target_": "optzero.Optimizer", "preset": "lion", "lr": 1e-4},
            "adan",
            {"lr": 1e-4, "lr_like": "lion"},
        ),
    ],
)
def test_what_runs_in_the_place_of_each_host(host, preset, expected):
    expected = {"weight_decay": expected.pop("wd", 0), **expected}
    assert spec(host, preset) == optzero.Spec(preset=preset, **expected)


def test_a_sign_takes_the_size_of_the_hosts_steps():
    host = {"_target_": "torch.optim.SGD", "lr": 0.03}
    ours = factory(host, "lion")([weights().requires_grad_()])
    torchs = torch.optim.SGD([weights().requires_grad_()], lr=0.03)
    step, theirs = moved(ours, [0]), moved(torchs, [0])
    torch.testing.assert_close(step, theirs.sign() * theirs.square().mean().sqrt())


LIKE = {"preset": "adamw", "betas": [0.85, 0.98], "eps": 1e-7}
TRUST = {"trust_coefficient": 0.5}


@pytest.mark.parametrize(
    ("preset", "override", "expected"),
    [
        ("lion", "training.lr=0.5", {"lr": 0.5}),
        ("lion", "opt.lr=0.5", {"lr": 0.5}),
        ("lion", "opt.betas=[0.5,0.6]", {"betas": [0.5, 0.6]}),
        ("lion", "~opt.betas", {"lr_like": {"preset": "adamw", "eps": 1e-7}}),
        ("sgd", "++opt.momentum=0.5", {"momentum": 0.5}),
        ("lion", "++opt.nodes.Lion.beta1=0.5", {"nodes": {"Lion": {"beta1": 0.5}}}),
        ("lion", "++opt.lr_like=sgd", {"lr_like": "sgd"}),
        ("lion", "++opt.lr_scale=2", {"lr_scale": 2}),
        ("lars", "opt.nodes.TrustRatio.trust_coefficient=0.5", {"nodes": {"TrustRatio": TRUST}}),
        ("prodigy", "opt.lr=0.5", {"lr": 0.5, "lr_like": None}),
        ("prodigy", "opt.lr=3e-4", {"lr": 1, "lr_like": None}),
    ],
)
def test_overrides_reach_the_preset(preset, override, expected):
    expected = {"lr": 2e-4, "weight_decay": 0.07, "lr_like": LIKE, **expected}
    assert spec(HOST, preset, override) == optzero.Spec(preset=preset, **expected)


def test_overrides_beat_the_settings_of_the_same_method():
    host = {"_target_": "torch.optim.RMSprop", "alpha": 0.5, "centered": True}
    made = spec(host, "rmsprop", "++opt.nodes.RMSprop.beta=0.7", "++opt.prepend=[SkipNonFinite]")
    nodes = {"RMSprop": {"beta": 0.7, "centered": True}}
    assert made == optzero.Spec(preset="rmsprop", nodes=nodes, prepend=["SkipNonFinite"])


@pytest.mark.parametrize("preset", optzero.presets)
def test_without_lr_like_every_number_goes_to_the_preset_as_written(preset):
    warnings.filterwarnings("ignore", ".*no node in the chain takes")
    own = optzero.Spec(preset=preset)._blueprint
    made = optzero.Spec(**kept(HOST | {"lr": 5e-4, "momentum": 0.8}, preset, lr_like=None))
    assert made._blueprint.lr == (1 if preset in SIZE_THEMSELVES else 5e-4)
    chain = made._blueprint.chain
    for (_, node), (_, default) in zip(walk(chain, False), walk(own.chain, False), strict=True):
        assert type(node) is type(default)
        expected = dict(zip(WORDS, [0.07, (0.85, 0.98), 1e-7, 0.8], strict=True))
        if "betas" in node.words:
            betas = word_value(default, "betas")
            first = betas[0] if any_has(chain, Trait.MODES) else 0.85
            expected["betas"] = (first, 0.98, *betas[2:])
        assert {w: word_value(node, w) for w in node.words} == {w: expected[w] for w in node.words}
    if preset == "mars":
        assert chain[0].beta == 0.85


@pytest.mark.parametrize(
    "host",
    [
        "{_target_: torch.optim.SGD, _partial_: true, lr: '${..rate}', momentum: 0.9}",
        "{_target_: torch.optim.SGD, _partial_: true, _convert_: all, lr: 0.1, momentum: '???'}",
        "{_target_: functools.partial, lr: 0.1, momentum: 0.9,"
        " _args_: [{_target_: hydra.utils.get_class, path: torch.optim.SGD}]}",
    ],
)
def test_the_composed_config_is_plain_data_that_needs_no_job(host):
    overrides = ["+optzero/keep@opt=lars", "opt.momentum=0.9"]
    cfg = composed(*overrides, text=f"rate: 0.1\nopt: {host}")
    saved = OmegaConf.to_yaml(cfg)
    assert "note_host" not in saved
    like = {"preset": "sgd", "momentum": 0.9}
    expected = optzero.Spec(preset="lars", lr=0.1, weight_decay=0, lr_like=like)
    make = pickle.loads(pickle.dumps(OmegaConf.create(saved))).opt
    assert instantiate(make)(network()).spec == expected
    Path("config.yaml").write_text(saved)
    assert optzero.Spec.load("config.yaml", key="opt") == expected
    again = composed("+optzero/keep@opt=lars", text=saved)
    assert instantiate(again.opt)(network()).spec == expected


def test_a_config_group_and_two_optimizers_are_each_known():
    Path("disc").mkdir()
    Path("disc/sgd.yaml").write_text("{_target_: torch.optim.SGD, lr: 0.1}")
    text = "defaults: [{disc: sgd}, _self_]\ngen: {_target_: torch.optim.Adam, lr: 0.01}"
    cfg = composed("+optzero/keep@gen=lion", "+optzero/keep@disc=lion", text=text)
    found = [instantiate(cfg[key], network()).spec.keywords["lr_like"] for key in ("gen", "disc")]
    assert found == ["adam", "sgd"]


def by_hand(optimizer, top):
    def write(step):
        optimizer.param_groups[0]["lr"] = top * min((step + 1) / 4, 1, (12 - step) / 4)

    return write


def by_torch(make):
    def start(optimizer, top):
        scheduler = make(optimizer, top)
        return lambda step: step and scheduler.step()

    return start


SCHEDULERS = {
    "one cycle": by_torch(lambda o, top: lr_scheduler.OneCycleLR(o, 3 * top, total_steps=10)),
    "lambda": by_torch(lambda o, top: lr_scheduler.LambdaLR(o, lambda s: min((s + 1) / 4, 1))),
    "by hand": by_hand,
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    ("host", "preset", "level"),
    [(ADAMW, "prodigy", 1), (ADAMW, "adadelta", 1), (PRODIGY, "adamw", 1e-3)],
)
def test_a_scheduler_gives_the_shape_and_the_preset_the_level(host, preset, level, scheduler):
    ours = factory(host, preset)([weights().requires_grad_()])
    torchs = torch.optim.AdamW([weights().requires_grad_()], lr=host["lr"])
    rates = {ours: [], torchs: []}
    for optimizer in rates:
        advance = SCHEDULERS[scheduler](optimizer, host["lr"])
        for step in range(10):
            advance(step)
            moved(optimizer, [step])
            groups = ours.hyperparameters() if optimizer is ours else torchs.param_groups
            rates[optimizer].append(groups[0]["lr"])
    shape = [rate / max(rates[torchs]) for rate in rates[torchs]]
    assert rates[ours] == pytest.approx([level * share for share in shape])


@pytest.mark.parametrize(
    ("host", "preset", "level"),
    [
        ({"_target_": "torch.optim.Adam", "lr": 1.0}, "prodigy", 1),
        ({"_target_": "some.Yogi", "lr": 2.0}, "adamw", 1e-3),
        (ADAMW, "dog", 1),
    ],
)
def test_where_no_warm_up_can_be_followed_the_decay_still_is(host, preset, level):
    """Noam's schedule multiplies an `lr` of 1, which says nothing of its peak. DoG needs none."""
    optimizer = factory(host, preset)([weights().requires_grad_()])
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda s: 0.01 * min(s / 8, max(s, 1) ** -0.5))
    for step in range(10):
        moved(optimizer, [step])
        expected = level * min(1, 2 / step**0.5) if step else 0
        assert optimizer.hyperparameters()[0]["lr"] == pytest.approx(expected)
        scheduler.step()


@pytest.mark.parametrize(
    ("own", "make", "expected"),
    [
        ({}, lambda o: lr_scheduler.CyclicLR(o, 1e-6, 1e-5, 2), [1, 1, 1, 0.55, 0.1, 0.55, 1]),
        ({"lr": 1e-5}, lambda o: lr_scheduler.LinearLR(o, 0.25, 1, 3), [0.25, 0.5, 0.75, 1, 1]),
    ],
)
def test_a_scheduler_that_stays_below_the_apps_lr_reaches_the_level(own, make, expected):
    optimizer = factory(ADAMW, "prodigy")([{"params": [weights().requires_grad_()]} | own])
    scheduler = make(optimizer)
    for step, rate in enumerate(expected):
        moved(optimizer, [step])
        assert optimizer.hyperparameters()[0]["lr"] == pytest.approx(rate)
        scheduler.step()


@pytest.mark.parametrize("preset", ["dog", "adadelta", "rprop"])
def test_a_decoupled_decay_shrinks_the_weights_as_it_did(preset):
    def shrunk(make):
        param = weights().requires_grad_()
        param.grad = torch.zeros_like(param)
        make([{"params": [param], "weight_decay": 0.1}]).step()
        return param

    theirs = shrunk(functools.partial(torch.optim.AdamW, lr=ADAMW["lr"]))
    torch.testing.assert_close(shrunk(factory(ADAMW, preset)), theirs, rtol=1e-12, atol=0)


def test_a_penalty_stays_a_penalty():
    host = {"_target_": "torch.optim.Adam", "lr": 2e-4, "weight_decay": 0.1}
    ours = factory(host, "adadelta")([weights().requires_grad_()])
    theirs = torch.optim.Adadelta([weights().requires_grad_()], weight_decay=0.1)
    torch.testing.assert_close(moved(ours), moved(theirs))


@pytest.mark.parametrize("preset", ["adamw", "adagrad", "rmsprop"])
@pytest.mark.parametrize("source", ["group", "scheduler"])
def test_a_momentum_that_the_apps_code_gives_sizes_the_steps(source, preset):
    def last_step(make):
        param = torch.ones(4, dtype=torch.float64, requires_grad=True)
        optimizer = make([{"params": [param]} | ({"momentum": 0.9} if source == "group" else {})])
        scheduler = source == "scheduler" and lr_scheduler.OneCycleLR(optimizer, 0.1, 2000)
        for _ in range(150):
            before, param.grad = param.detach().clone(), torch.ones_like(param)
            optimizer.step()
            if scheduler:
                scheduler.step()
        return (before - param).mean().item()

    theirs = last_step(functools.partial(torch.optim.SGD, lr=0.1))
    ours = last_step(factory({"_target_": "torch.optim.SGD", "lr": 0.1}, preset))
    assert ours == pytest.approx(theirs, rel=0.05)  # Sizes are smoothed, so they lag a little.


@pytest.mark.parametrize("preset", ["prodigy", "dog", "adadelta"])
def test_a_preset_that_sizes_its_steps_trains_under_one_cycle(preset):
    def final_loss(make, **cycle):
        model, data = network(), batches(1) * 100
        optimizer = make(model.parameters())
        train(model, optimizer, data, lr_scheduler.OneCycleLR(optimizer, total_steps=100, **cycle))
        return loss_of(model, data[0]).item()

    host, cycle = ADAMW | {"weight_decay": 0.0}, {"cycle_momentum": preset == "prodigy"}
    cycle |= {"div_factor": 1, "final_div_factor": 25e4} if preset == "dog" else {}
    right = final_loss(optzero.Spec(preset=preset), max_lr=1, **cycle)
    assert final_loss(factory(host, preset), max_lr=3e-3) == pytest.approx(right, rel=1e-6)
    assert right < 0.9 * loss_of(network(), batches(1)[0]).item()


@pytest.mark.parametrize("source", ["OneCycleLR", "CyclicLR", "loop"])
def test_the_apps_momentum_does_not_act_twice_in_a_schedule_free_chain(source):
    from schedulefree import AdamWScheduleFree

    def ended(make, cycles):
        param = weights().requires_grad_()
        optimizer = make([param])
        optimizer.train()
        scheduler = {
            "OneCycleLR": functools.partial(lr_scheduler.OneCycleLR, total_steps=12),
            "CyclicLR": functools.partial(lr_scheduler.CyclicLR, base_lr=0.01, step_size_up=3),
            "loop": lambda o, **_: lr_scheduler.ConstantLR(o),
        }[source](optimizer, max_lr=0.1, cycle_momentum=cycles)
        for step in range(10):
            if cycles and source == "loop":
                optimizer.param_groups[0]["betas"] = (0.95 - step / 100, 0.999)
            moved(optimizer, [step])
            scheduler.step()
        return param, optimizer

    _, ours = ended(factory(ADAMW, "schedule_free_adamw"), cycles=True)
    assert ours.hyperparameters()[0]["Adam.beta1"] == 0
    if source != "loop":  # Without the drop-in, a value that the loop writes is meant.
        plain, _ = ended(optzero.Spec(preset="schedule_free_adamw"), cycles=True)
        torch.testing.assert_close(plain, ended(AdamWScheduleFree, cycles=False)[0])


def test_a_run_on_a_plateau_resumes_at_its_lowered_rate():
    first, second = (factory(ADAMW, "dog")([weights().requires_grad_()]) for _ in range(2))
    moved(first, [0])
    first.param_groups[0]["lr"] *= 0.1
    assert first.state_dict()["param_groups"][0].keys() == second.param_groups[0].keys()
    second.load_state_dict(first.state_dict())
    moved(second, [1])
    assert second.hyperparameters()[0]["lr"] == pytest.approx(0.1)


def test_a_step_in_the_place_of_torchs_lbfgs_gets_as_far():
    def loss_after_one_step(make):
        model, data = network(), batches(1)
        train_with_closure(model, make(model.parameters()), data)
        return loss_of(model, data[0]).item()

    settings = {"max_iter": 40, "line_search_fn": "strong_wolfe"}
    theirs = loss_after_one_step(functools.partial(torch.optim.LBFGS, **settings))
    ours = loss_after_one_step(factory({"_target_": "torch.optim.LBFGS", **settings}, "lbfgs"))
    assert ours < 1.5 * theirs < 0.1 * loss_after_one_step(optzero.Spec(preset="lbfgs"))


@pytest.mark.parametrize(
    ("host", "preset", "rates", "expected"),
    [
        (PRODIGY, "adamw", [{"lr": 0.1}, {}], [1e-4, 1e-3]),
        (ADAMW, "adadelta", [{"lr": 2e-4}, {"lr": 2e-3}], [0.1, 1]),
    ],
)
def test_a_group_keeps_its_share_of_the_hosts_rate(host, preset, rates, expected):
    optimizer = factory(host, preset)([{"params": [weights().requires_grad_()]} | r for r in rates])
    moved(optimizer, [0])
    assert [group["lr"] for group in optimizer.hyperparameters()] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("host", "preset", "said"),
    [
        (ADAMW, "soap", r"SOAP sized like \[Adam.* lr=0.0002,.*AdamW\(lr=0.0002\).* for AdamW"),
        (SGD | {"momentum": 0.9}, "muon", "for SGD.*keeps its own momentum"),
        (ADAMW, "adamw", "torch.optim.AdamW.*the same method"),
        (ADAMW, "schedule_free_adamw", r"call optimizer\.eval\(\) before you validate"),
        (PRODIGY, "soap", r"lr=0.003,.*Prodigy\(lr=1.0\).*the preset's own"),
        ({"_target_": "my.Own", "lr": 0.01}, "soap", "my.Own.*takes it for AdamW"),
    ],
)
def test_the_log_and_explain_say_what_the_host_had_and_what_lr_means(host, preset, said, caplog):
    with caplog.at_level(logging.INFO, "optzero"):
        optimizer = factory(host, preset)(network())
    assert re.search(said, caplog.messages[-1])
    assert caplog.messages[-1].endswith(optimizer.explain().splitlines()[0])


def test_a_wrapper_is_refused_with_the_override_that_keeps_it_sharded():
    host = {
        "_target_": "torch.distributed.optim.ZeroRedundancyOptimizer",
        "optimizer_class": {"_target_": "hydra.utils.get_class", "path": "torch.optim.AdamW"},
        "lr": 2e-4,
    }
    text = yaml.safe_dump({"optimizer": {"_partial_": True, **host}})
    cfg = composed("+optzero/keep@optimizer=soap_muon", text=text)
    with pytest.raises(optzero.ConfigError, match="wraps another") as caught:
        instantiate(cfg.optimizer)(network())
    [remedy] = re.findall(r"'(\+optzero.*?)'", str(caught.value))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = network()
        sharded = instantiate(composed(remedy, text=text).optimizer)(list(model.parameters()))
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        sharded.step()
    finally:
        torch.distributed.destroy_process_group()
    assert type(sharded).__name__ == "ZeroRedundancyOptimizer"
    assert sharded.optim.spec == spec(ADAMW, "soap_muon")


def test_maximize_is_never_dropped():
    with pytest.raises(optzero.ConfigError, match="maximize"):
        spec(ADAMW | {"maximize": True}, "soap")


LEFT = {"adam_w_mode": True, "ns_steps": 5, "amsgrad": True, "beta3": 0.1, "etas": [1, 2]}
LEFT |= {"momentum_decay": 0.1, "weight_decouple": True, "lr_decay": 0, "cautious": True}


def test_keys_of_no_known_meaning_are_dropped_with_one_warning():
    with pytest.warns(optzero.LintWarning, match=".*".join(LEFT)) as caught:
        made = optzero.Spec(preset="adamw", unknown_keys="warn", **LEFT)
    assert len(caught) == 1 and made == optzero.Spec(preset="adamw")
    with pytest.warns(optzero.LintWarning, match="max_grad_norm=1"):
        spec(HOST | {"max_grad_norm": 1}, "soap")


@pytest.mark.parametrize(
    "key", ["weight_decy", "LR", "learning_rate", "beta", "esp", "chian", "node"]
)
def test_a_slip_stays_an_error(key):
    with pytest.raises(optzero.ConfigError, match=f"^{key}: "):
        optzero.Spec(**kept(ADAMW, "soap", **{key: True}))


@pytest.mark.parametrize("convert", ["none", "all"])
def test_the_override_in_an_error_can_be_pasted(convert):
    text = app(HOST | {"adam_w_mode": True, "_convert_": convert})
    cfg = composed("+optzero@opt=adamw", text=text)
    with pytest.raises(optzero.ConfigError) as caught:
        instantiate(cfg.opt)(network())
    [remedy] = re.findall("'(~.*?)'", str(caught.value))
    cfg = composed("+optzero@opt=adamw", remedy, text=text)
    assert instantiate(cfg.opt)(network()).defaults["lr"] == 1e-3


def manual_overrides(script):
    manual = (Path(__file__).parents[2] / "docs/drop-in.md").read_text(encoding="utf-8")
    return shlex.split(re.search(rf"^python {script} (.*)$", manual, re.MULTILINE)[1])


@dataclass
class AdamConfig:
    _target_: str = "torch.optim.Adam"
    lr: float = 2e-4
    amsgrad: bool = False


@dataclass
class Config:
    optimizer: AdamConfig = field(default_factory=AdamConfig)


ADAM = {"_target_": "torch.optim.Adam", "lr": 2e-4}


def test_the_manuals_way_for_a_dataclass():
    ConfigStore.instance().store("structured_host", Config)
    with hydra.initialize(None, **BASE):
        cfg = hydra.compose("structured_host", manual_overrides("structured.py"))
    assert instantiate(cfg.optimizer, network()).spec == spec(ADAM, "soap")


def test_the_manuals_way_for_a_class_name_and_params():
    text = "optimizer: {class_name: torch.optim.Adam, params: {lr: 2e-4}}"
    cfg = composed(*manual_overrides("by_name.py"), text=text).optimizer
    model = network()
    optimizer = get_class(cfg.class_name)(model.parameters(), **cfg.params)
    assert optimizer.spec == spec(ADAM, "soap")
