"""What is saved comes back whole, and what does not fit is refused with nothing changed."""

import copy
import io
import json
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

import optzero
from optzero import nodes as n
from optzero.checkpoint.header import FORMAT
from optzero.testing.problem import Run, start

KEPT = sorted((Path(__file__).parent / "checkpoints").glob("*.pt"))


def run(config, params=None, **overrides):
    return Run.of(optzero.Spec.load(config, **overrides), params)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(source, config, settings=True, **overrides):
    twin = run(config, copy.deepcopy(source.params), **overrides)
    twin.optimizer.load_state_dict(through_a_file(source.optimizer.state_dict()), settings=settings)
    twin.steps = source.steps
    return twin


ADAM = {"chain": ["Adam"], "lr": 0.1}


def test_every_kind_of_node_has_a_kept_checkpoint():
    kinds = {"pointwise", "per_tensor", "search", "solver", "container", "projection", "modes"}
    assert kinds <= {path.stem.partition("-")[2] for path in KEPT}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_a_kept_checkpoint_continues(path, monkeypatch):
    # The releases that wrote these did not yet bound Shampoo's steps between refreshes.
    monkeypatch.setattr("optzero.nodes.preconditioners.refresh._SLACK", float("inf"))
    kept = torch.load(path, weights_only=True)
    again = run(kept["config"], [param.requires_grad_() for param in kept["params"]])
    again.optimizer.load_state_dict(kept["optimizer"])
    again.optimizer.train()
    again.steps = kept["steps"]
    # Another processor rounds otherwise; a lost buffer would be off by 1e-3 or more.
    torch.testing.assert_close(again.advance(3).point, kept["later"], rtol=1e-7, atol=1e-7)


def test_a_branch_of_a_large_config_leaves_no_omegaconf_object():
    config = OmegaConf.create({"b": 0.8, "opt": ADAM | {"betas": ["${b}", 0.9]}})
    saved = through_a_file(run(config.opt).advance(1).optimizer.state_dict())
    assert saved["param_groups"][0]["betas"] == (0.8, 0.9)


def test_bfloat16_weights_resume_with_their_bits():
    unbroken = run(ADAM, start(dtype=torch.bfloat16)).advance(3)
    twin = resumed(unbroken, ADAM)
    for key, tensor in unbroken.state().items():
        assert twin.state()[key].dtype == tensor.dtype and torch.equal(twin.state()[key], tensor)
    assert torch.equal(twin.advance(2).point, unbroken.advance(2).point)


def test_a_load_with_no_file_between_aliases_nothing():
    first, second = run(ADAM).advance(2), run(ADAM)
    point, state, origin = first.point, copy.deepcopy(first.state()), second.point
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert not torch.equal(second.advance(1).point, origin)
    assert torch.equal(first.point, point)
    assert all(torch.equal(tensor, state[key]) for key, tensor in first.state().items())


@pytest.mark.parametrize(
    "config", [{"preset": "soap"}, {"lr": 0.1, "chain": [{"VectorProjection": ["Adam"]}]}]
)
def test_state_of_a_conv_weight_is_keyed_by_the_real_parameter(config):
    unbroken = run(config, start([(4, 3, 2, 2)])).advance(1)
    assert list(unbroken.optimizer.state_dict()["state"]) == [0]
    assert torch.equal(resumed(unbroken, config).advance(2).point, unbroken.advance(2).point)


def test_a_switch_resumes_before_it_switches():
    config = {"lr": 0.1, "chain": [{"Switch": {"modules": ["Adam", "Lion"], "steps": 3}}]}
    unbroken = run(config).advance(2)
    assert torch.equal(resumed(unbroken, config).advance(4).point, unbroken.advance(4).point)


@pytest.mark.parametrize("unregistered", [False, True])
def test_the_checkpoints_settings_win_with_a_warning(unregistered):
    extra = [n.UnaryParameterwiseLambda(fn=lambda u: 2 * u)] * unregistered
    saved = {"lr": 0.1, "chain": [{"Averaging": 3}, {"Sum": [["Identity"], 0.5]}, *extra]}
    other = {"lr": 0.01, "chain": [{"Averaging": 2}, {"Sum": [["Identity"], 0.7]}, *extra]}
    unbroken = run(saved).advance(2)
    with pytest.warns(optzero.ChainWarning, match="lr is 0.1, not 0.01.*history_size is 3, not 2"):
        twin = resumed(unbroken, other)
    assert twin.optimizer.spec._blueprint.lr == 0.1
    assert torch.equal(twin.advance(3).point, unbroken.advance(3).point)


@pytest.mark.filterwarnings("error")
def test_without_settings_only_buffers_are_taken():
    unbroken = run(ADAM).advance(2)
    twin = resumed(unbroken, ADAM, settings=False, lr=0.01)
    unbroken.optimizer.param_groups[0]["lr"] = 0.01
    assert torch.equal(twin.advance(2).point, unbroken.advance(2).point)


@pytest.mark.filterwarnings("error")
def test_a_scheduled_lr_is_restored_without_a_warning():
    unbroken = run(ADAM)
    unbroken.optimizer.param_groups[0]["lr"] = 0.003
    assert resumed(unbroken, ADAM).optimizer.param_groups[0]["lr"] == 0.003


def newer(saved):
    note = json.loads(saved["param_groups"][0]["optzero"])
    note["checkpoint"]["format"] += 1
    saved["param_groups"][0]["optzero"] = json.dumps(note)


def of(*arguments):
    return lambda saved: saved.update(run(*arguments).optimizer.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (newer, f"format {FORMAT + 1}.*Upgrade optzero"),
        (
            lambda saved: saved["state"][1].pop("0.Adam.mean"),
            "0.Adam.mean of parameter 1 is missing",
        ),
        (lambda saved: saved["state"].pop(2), "of parameter 2 is missing"),
        (
            lambda saved: saved["state"][1].update({"0.Adam.mean": torch.ones(5)}),
            r"\(4,\), not \(5,\)",
        ),
        (lambda saved: saved["param_groups"][0].pop("betas"), "group 0 lacks betas"),
        (lambda saved: saved.pop("state"), "lacks `state`"),
        (lambda saved: saved.update(torch.optim.ASGD(start()).state_dict()), "did not write it"),
        (of(ADAM | {"chain": ["Lion"]}), "Lion at 0 where this chain has Adam at 0"),
        (of(ADAM, start([(3, 4)])), r"hold \[1\] parameters"),
        (of(ADAM, start([(4, 3), (4,), (3, 4), (2, 2, 2)])), r"\(4, 3\) there and \(3, 4\) here"),
    ],
)
def test_a_misfit_is_refused_and_changes_nothing(damage, message):
    saved = through_a_file(run(ADAM, lr=0.5).advance(3).optimizer.state_dict())
    damage(saved)
    refusing, untouched = run(ADAM).advance(1), run(ADAM).advance(1)
    with pytest.raises(ValueError, match=message):
        refusing.optimizer.load_state_dict(saved)
    assert torch.equal(refusing.advance(2).point, untouched.advance(2).point)


def test_shared_state_leaves_a_parameter_that_is_frozen():
    lbfgs = run({"preset": "lbfgs"}).advance(2)
    lbfgs.params[0].requires_grad_(False)
    saved = lbfgs.optimizer.state_dict()["state"]
    assert [i for i in saved if any(key.startswith("shared.") for key in saved[i])] == [1]


def test_the_same_parameters_in_other_groups_are_refused():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    first, second = (
        optzero.build(model, preset="adam", groups=[{"match": {"name": name}, "lr": 0.1}])
        for name in ("0.*", "1.*")
    )
    with pytest.raises(ValueError, match=r"1\.weight there and 0\.weight here"):
        second.load_state_dict(first.state_dict())
