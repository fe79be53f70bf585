"""A running job can move from torch.optim to optzero, or from one chain to another."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import optzero
from optzero.model.params import Passed
from tests.model.mixture import Conv1D, Mixture, train
from tests.nodes.twins import Twin

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")

DECAY = {"weight_decay": 0.1}
TWINS = [
    ("adamw", optim.AdamW, {"lr": 0.02, "betas": (0.8, 0.9), "amsgrad": True}),
    ("adamw", optim.Adam, {"lr": 0.02}),
    ("adam", optim.Adam, DECAY),
    ("sgd", optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, **DECAY}),
    ("adagrad", optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1, **DECAY}),
    ("rmsprop", optim.RMSprop, {"alpha": 0.9, "centered": True, "momentum": 0.5, **DECAY}),
    ("adadelta", optim.Adadelta, {"rho": 0.5, **DECAY}),
    ("adamax", optim.Adamax, DECAY),
    ("nadam", optim.NAdam, {"momentum_decay": 0.1, **DECAY}),
    ("radam", optim.RAdam, DECAY),
    ("rprop", optim.Rprop, {"lr": 0.02, "etas": (0.4, 1.3)}),
    ("adafactor", optim.Adafactor, {"d": 2, **DECAY}),
]
DEFAULTS = [
    (name.lower(), getattr(optim, name), {}) for name in {kind.__name__ for _, kind, _ in TWINS}
]


def advance(twin, steps):
    for step in steps:
        twin.opt.zero_grad()
        twin.loss(twin.params, step).backward()
        twin.opt.step()
    return twin.point


def moved(theirs, config, **options):
    ours = Twin(config)
    for param, value in zip(ours.params, theirs.params, strict=True):
        param.data.copy_(value)
    ours.opt.load_state_dict(copy.deepcopy(theirs.opt.state_dict()), **options)
    return ours


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(("preset", "kind", "settings"), TWINS + sorted(DEFAULTS), ids=str)
def test_a_run_of_torch_continues_as_it_would_have(preset, kind, settings, steps, recwarn):
    theirs = Twin(partial(kind, **settings))
    advance(theirs, range(steps))
    ours = moved(theirs, {"preset": preset})
    assert [w.category for w in recwarn] == [optzero.StateWarning] * bool(settings)
    advance(ours, [4])
    again = moved(ours, {"preset": preset})  # What it took from torch outlasts its own save.
    # NAdam keeps its product of momenta in float32.
    torch.testing.assert_close(
        advance(again, range(5, 9)), advance(theirs, range(4, 9)), rtol=0, atol=1e-8
    )


def test_nesterov_is_refused_with_the_chain_that_takes_it():
    theirs = Twin(partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, **DECAY))
    advance(theirs, range(3))
    with pytest.raises(ValueError, match=r"the chain \[WeightDecay, NAG\]"):
        moved(theirs, {"preset": "sgd"})
    ours = moved(theirs, {"chain": ["WeightDecay", "NAG"], "lr": 0.05, **DECAY})
    torch.testing.assert_close(advance(ours, range(3)), advance(theirs, range(3)))


def test_torchs_muon_continues():
    def start(make):
        return Twin(lambda params: make(params[::2]))

    theirs = start(partial(optim.Muon, lr=0.02, momentum=0.95))
    advance(theirs, range(3))
    config = {"chain": ["NAG", "Orthogonalize", "WeightDecay"], "lr": 0.02, "momentum": 0.95}
    before = theirs.point
    ours = moved(theirs, lambda params: optzero.build(params[::2], config, **DECAY))
    found, expected = advance(ours, [3]) - before, advance(theirs, [3]) - before
    assert (found - expected).norm() < 0.05 * expected.norm()  # torch iterates in bfloat16.


@pytest.mark.parametrize(
    ("make", "config", "message"),
    [
        (partial(optim.Adam, **DECAY), {"preset": "adamw"}, r"chain \[WeightDecay, Adam\]"),
        (optim.AdamW, {"preset": "lion"}, "on_load: config"),
        (optim.AdamW, {"preset": "lion", "on_load": "config"}, "no parameter here meets Adam"),
        (partial(optim.AdamW, maximize=True), {"preset": "adamw"}, r"chain \[Negate, Adam"),
        (optim.ASGD, {"preset": "sgd"}, "did not write it"),
        (lambda params: optim.AdamW(params[:2]), {"preset": "adamw"}, r"hold \[2\] param"),
        (lambda params: optim.AdamW(params[::-1]), {"preset": "adamw"}, "should have shape"),
    ],
)
def test_a_misfit_of_torchs_is_refused_and_changes_nothing(make, config, message):
    theirs, ours, untouched = Twin(make), Twin(config), Twin(config)
    for twin in (theirs, ours, untouched):
        advance(twin, range(2))
    with pytest.raises(ValueError, match=message):
        ours.opt.load_state_dict(theirs.opt.state_dict())
    assert torch.equal(advance(ours, range(2)), advance(untouched, range(2)))


@pytest.mark.parametrize("make", [optim.AdamW, optzero.Spec(preset="adamw")], ids=["torch", "ours"])
def test_adamw_goes_on_as_muon_and_keeps_the_moments_of_what_stays_with_adam(make):
    model = Mixture()
    first = make(model.parameters())
    train(model, first, range(3))
    twin = copy.deepcopy(model)
    config = {"preset": "muon", "on_load": "config", "betas": [0.9, 0.999], "weight_decay": 0.01}
    second = optzero.build(twin.parameters(), config)
    message = r"NAG \(3 tensors\).* starts afresh, and the state of AdamW? \(3 tensors\) is dropped"
    with pytest.warns(optzero.StateWarning, match=message) as caught:
        second.load_state_dict(first.state_dict())
    assert len(caught) == 1
    train(model, first, [3]), train(twin, second, [3])
    torch.testing.assert_close(twin.out.weight, model.out.weight)
    assert (twin.mix.weight - model.mix.weight).abs().max() > 1e-4


@pytest.mark.parametrize("on_load", ["checkpoint", "config"])
@pytest.mark.parametrize(
    "preset", ["adamw", "soap", "shampoo", "prodigy", "newton_solver", "lbfgs"]
)
def test_a_node_can_be_added_in_front(preset, on_load):
    def steps(twin):
        for step in range(3):
            twin.opt.step(lambda step=step: twin.loss(twin.params, step))
        return twin.point

    first = Twin({"preset": preset})
    steps(first)
    added = {"prepend": [{"LambdaHomotopy": "abs"}], "on_load": on_load}
    with pytest.warns(optzero.StateWarning, match="LambdaHomotopy .* starts afresh"):
        second = moved(first, {"preset": preset, **added})
    assert second.opt.spec.keywords["chain"][0] == "LambdaHomotopy"
    torch.testing.assert_close(steps(second), steps(first), rtol=0, atol=1e-9)


def test_with_a_node_added_the_checkpoints_settings_still_win():
    first = Twin({"preset": "adamw", "lr": 0.03, "betas": [0.5, 0.6]})
    advance(first, range(3))
    with pytest.warns(optzero.StateWarning, match="lr is 0.03"):
        second = moved(first, {"preset": "adamw", "prepend": {"ClipNorm": 1e9}})
    assert torch.equal(advance(second, range(3)), advance(first, range(3)))


def test_buffers_follow_their_labels():
    nodes = {"fast": {"type": "EMA", "momentum": 0.5}, "slow": {"type": "EMA", "momentum": 0.9}}
    config = {"lr": 0.1, "nodes": nodes, "on_load": "config"}
    first = Twin(config | {"chain": [{"Sum": ["fast", "slow"]}]})
    advance(first, range(3))
    second = moved(first, config | {"chain": [{"Sum": ["slow", "fast"]}]})
    torch.testing.assert_close(advance(second, range(3)), advance(first, range(3)))


LINEAR = {"preset": "adamw", "schedules": {"lr": {"decay": "linear"}}}


@pytest.mark.parametrize("on_load", ["checkpoint", "config"])
@pytest.mark.parametrize("saved", [4, "auto"])
def test_a_finished_run_takes_the_length_of_the_config(saved, on_load):
    first = Twin(LINEAR | {"total_steps": saved})
    first.opt.total_steps = 4
    advance(first, range(4))
    longer = moved(first, LINEAR | {"total_steps": 8, "on_load": on_load})
    advance(longer, [4])
    assert longer.opt.param_groups[0]["scheduled_lr"] == pytest.approx(0.5e-3)


def test_under_auto_the_saved_length_holds_until_the_host_gives_another():
    first = Twin(LINEAR | {"total_steps": 4})
    advance(first, range(4))
    second = moved(first, LINEAR | {"total_steps": "auto"})
    with pytest.warns(optzero.ChainWarning, match="ended at zero"):
        advance(second, [4])
    second.opt.total_steps = 10
    advance(second, [5])
    assert second.opt.param_groups[0]["scheduled_lr"] == pytest.approx(0.5e-3)


def test_the_length_of_the_config_holds_among_the_checkpoints_other_settings():
    first = Twin(LINEAR | {"total_steps": 4, "lr": 0.2})
    advance(first, range(4))
    with pytest.warns(optzero.StateWarning, match="lr is 0.2"):
        longer = moved(first, LINEAR | {"total_steps": 8})
    advance(longer, [4])
    assert longer.opt.param_groups[0]["scheduled_lr"] == pytest.approx(0.1)


@pytest.mark.parametrize("on_load", ["checkpoint", "config"])
@pytest.mark.parametrize("first", [optim.AdamW, {"preset": "adamw"}], ids=["torch", "optzero"])
def test_a_run_that_began_without_lr_like_goes_on_without_it(first, on_load):
    theirs = Twin(first)
    advance(theirs, range(3))
    with pytest.warns(optzero.StateWarning, match="made without `lr_like`"):
        ours = moved(theirs, {"preset": "adamw", "lr_like": "sgd", "on_load": on_load})
    torch.testing.assert_close(advance(ours, range(3, 6)), advance(theirs, range(3, 6)))


@pytest.mark.parametrize("like", [None, "sgd"])
def test_a_run_that_began_with_lr_like_keeps_it(like):
    theirs = Twin({"preset": "lion", "lr_like": "adamw"})
    advance(theirs, range(3))
    with pytest.warns(optzero.StateWarning, match=f"lr_like is adamw, not {like}"):
        ours = moved(theirs, {"preset": "lion", "lr_like": like})
    torch.testing.assert_close(advance(ours, range(3, 6)), advance(theirs, range(3, 6)))


def test_buffers_can_move_to_other_groups():
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    first = optzero.build(model, preset="adamw", groups=[{"match": {"name": "1.*"}, "lr_scale": 1}])
    train(model, first, range(3))
    twin = copy.deepcopy(model)
    second = optzero.build(
        twin,
        preset="adamw",
        groups=[{"match": {"name": "*.bias"}, "lr": 1e-3}, {"match": {"name": "0.*"}}],
    )
    with pytest.raises(ValueError, match="To regroup them, set `on_load: config`"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), settings=False)
    torch.testing.assert_close(train(twin, second, range(3)), train(model, first, range(3)))


def test_buffers_do_not_move_between_unlike_groups_of_the_host():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    first = optzero.build([{"params": layer.parameters()} for layer in model], preset="adamw")
    groups = [{"params": model[1].weight}, {"params": [model[1].bias, *model[0].parameters()]}]
    with pytest.raises(ValueError, match=r"hold \[2, 2\].*\[1, 3\]"):
        optzero.build(groups, preset="adamw").load_state_dict(first.state_dict(), settings=False)


@pytest.mark.parametrize("edit", ["swap", "remove", "forget"])
def test_buffers_find_their_parameters_after_the_host_has_edited_its_groups(edit):
    def built():
        return optzero.build([{"params": own.parameters()} for own in model], preset="adamw")

    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    first = built()
    if edit == "swap":
        model[1].weight = first.param_groups[1]["params"][0] = nn.Parameter(torch.eye(5))
    elif edit == "remove":
        model[1].bias = None
        first.param_groups[1]["params"].pop()
    else:  # As in a pickle of a27a186, which has no record of the host's order.
        state = first.__getstate__()
        roster = {"passed": Passed(), "infos": dict(reversed(state["roster"]["infos"].items()))}
        first.__setstate__(state | {"roster": roster})
    train(model, first, range(3))
    second = built()
    second.load_state_dict(first.state_dict(), settings=False)
    for param in model.parameters():
        torch.testing.assert_close(second.state[param], first.state[param])


def decayed_twice(make):
    """An optimizer that has taken two steps under a scheduler, and that scheduler."""
    twin = Twin(make)
    scheduler = optim.lr_scheduler.StepLR(twin.opt, 1, 0.1)
    for step in range(2):
        advance(twin, [step]), scheduler.step()
    return twin.opt, scheduler


@pytest.mark.parametrize("source", [partial(optim.AdamW, lr=0.1), {"preset": "adamw", "lr": 0.1}])
@pytest.mark.parametrize("lr", [0.1, 0.3])
def test_the_hosts_scheduler_goes_on_from_where_it_was(source, lr, recwarn):
    saved, _ = decayed_twice(source)
    optimizer = Twin({"preset": "adamw", "lr": lr, "on_load": "config"}).opt
    optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(lr / 100)
    assert ["base rate 0.1" in str(w.message) for w in recwarn] == [True] * (lr != 0.1)


def test_more_groups_than_the_hosts_scheduler_was_saved_with():
    saved, _ = decayed_twice(optim.AdamW)
    optimizer = Twin({"preset": "adamw", "groups": [{"match": {"min_ndim": 2}, "lr_scale": 2}]}).opt
    optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    with pytest.warns(optzero.StateWarning, match="has 1 parameter groups.*make 2"):
        optimizer.load_state_dict(saved.state_dict())


def test_a_schedule_takes_over_from_the_hosts_scheduler():
    saved, _ = decayed_twice(partial(optim.AdamW, lr=0.1))
    schedules = {"lr": {"decay": "linear"}}
    ours = Twin({"preset": "adamw", "lr": 0.1, "total_steps": 4, "schedules": schedules})
    ours.opt.load_state_dict(saved.state_dict())
    advance(ours, [2])
    assert ours.opt.hyperparameters()[0]["lr"] == pytest.approx(0.05)


def test_torchs_layout_holds():
    layer = Conv1D(4, 16)
    twin = copy.deepcopy(layer)
    theirs = optim.Muon(twin.parameters(), weight_decay=0)
    ours = optzero.build(layer, chain=["NAG", "Orthogonalize", "WeightDecay"], lr=1e-3)
    with pytest.warns(optzero.StateWarning) as said:
        ours.load_state_dict(theirs.state_dict())
    assert any("layout for weight" in str(warning.message) for warning in said)
    layer.weight.grad = twin.weight.grad = torch.eye(4, 16)
    ours.step(), theirs.step()
    # torch iterates in bfloat16. The step is near 1e-3, and with our layout twice that.
    torch.testing.assert_close(layer.weight, twin.weight, atol=1e-4, rtol=0)


def test_what_a_checkpoint_of_torch_leaves_open_or_contradicts():
    named = [(name, nn.Parameter(torch.ones(2))) for name in "ab"]
    saved = optim.AdamW(named).state_dict()
    with pytest.raises(ValueError, match="parameter 0 is a there and b here"):
        optzero.build(named[::-1], preset="adamw").load_state_dict(saved)
    del saved["param_groups"][0]["decoupled_weight_decay"]
    with pytest.warns(optzero.StateWarning, match="of Adam or of AdamW"):
        optzero.build(named, preset="adamw").load_state_dict(saved)
