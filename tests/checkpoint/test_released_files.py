"""Files that the releases wrote load, and continue as those releases continued them.

Those named `1-` are of commit a27a186, and those named `2-` of c71c82a.
"""

import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import optzero
from optzero import nodes
from tests.model import agent
from tests.model.mixture import CONFIGS, DROP_INS, PASSINGS, SCHEDULED, Mixture, dropped_in, train

KEPT = Path(__file__).with_name("kept")
RUNS = torch.load(KEPT / "1-mixture.pt", weights_only=True)
DROPPED_IN = torch.load(KEPT / "2-drop-in.pt", weights_only=True)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def assert_close(found, expected):
    """Another processor rounds float32 otherwise. Another route or layout is off by 1e-3."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def loaded(config, passing, saved):
    model = Mixture()
    optimizer = optzero.build(PASSINGS[passing](model), CONFIGS[config])
    model.load_state_dict(saved["model"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer, [each.category for each in caught]


@pytest.mark.parametrize("passing", PASSINGS)
@pytest.mark.parametrize("run", RUNS)
def test_its_routes_groups_and_layouts_win_and_outlast_another_save(run, passing):
    config, then = run.split("-")
    model, optimizer, warned = loaded(config, passing, RUNS[run])
    differs = config in ("muon", "soap") or (config == "by_role" and then != "model")
    assert warned == [optzero.StateWarning] * differs
    train(model, optimizer, [3])
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    model, optimizer, _ = loaded(config, passing, saved)
    assert_close(train(model, optimizer, [4, 5]), RUNS[run]["later"])


def test_a_new_run_is_routed_otherwise():
    model = Mixture()
    found = train(model, optzero.build(model.parameters(), CONFIGS["muon"]), range(6))
    assert (found - RUNS["muon-bare"]["later"]).abs().max() > 1e-2


def test_floats_are_saved_as_they_were():
    saved = RUNS["schedule_free-model"]
    again = loaded("schedule_free", "model", saved)[1].state_dict()["state"]
    torch.testing.assert_close(again, saved["optimizer"]["state"], rtol=0, atol=0)


def test_a_distributed_checkpoint_continues():
    model = Mixture()
    optimizer = optzero.build(model.named_parameters(), CONFIGS["schedule_free"])
    weights, state = get_state_dict(model, optimizer)
    dcp.load(
        {"model": weights, "optimizer": state}, checkpoint_id=KEPT / "1-dcp-schedule_free-named"
    )
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_close(train(model, optimizer, range(3, 6)), RUNS["schedule_free-named"]["later"])


def test_a_distributed_checkpoint_with_other_routes_continues_once_converted(tmp_path):
    dcp_to_torch_save(KEPT / "1-dcp-muon-bare", tmp_path / "run.pt")
    saved, model = torch.load(tmp_path / "run.pt"), Mixture()
    optimizer = optzero.build(model.parameters(), CONFIGS["muon"])
    model.load_state_dict(saved["model"])
    with pytest.warns(optzero.StateWarning, match="another group, route or layout"):
        optimizer.load_state_dict(saved["optimizer"])
    assert_close(train(model, optimizer, range(3, 6)), RUNS["muon-bare"]["later"])


def test_a_pickled_spec():
    kept = pickle.loads((KEPT / "1-spec.pickle").read_bytes())
    assert kept["spec"] == optzero.Spec.load(kept["config"])


@pytest.mark.parametrize("kind", ["Modular", "Optimizer"])
def test_a_pickled_optimizer_continues(kind):
    kept = pickle.loads((KEPT / "1-optimizers.pickle").read_bytes())
    ((model, optimizer), later), x = kept[kind], kept["x"]
    assert type(optimizer) is getattr(optzero, kind)
    for _ in range(3):
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(lambda: (model(x) - x[:, :2]).square().mean())
    assert_close(torch.nn.utils.parameters_to_vector(model.parameters()), later)


@pytest.mark.parametrize("module", ["adam", "adam_variants", "sign", "preconditioners.soap"])
def test_a_pickle_finds_a_node_in_the_module_that_held_it(module):
    name = {"adam": "Adam", "adam_variants": "NAdam", "sign": "Rprop"}.get(module, "SOAP")
    assert pickle.loads(f"coptzero.nodes.{module}\n{name}\n.".encode()) is optzero.registry[name]


def test_a_saved_spec_still_loads_with_weights_only():
    config = pickle.loads((KEPT / "1-spec.pickle").read_bytes())["config"]
    assert torch.load(KEPT / "1-spec.pt", weights_only=True) == optzero.Spec.load(config)
    assert torch.load(KEPT / "2-spec.pt", weights_only=True) == optzero.Spec.load(SCHEDULED)


@pytest.fixture
def second(monkeypatch):
    for name in ("tests.factory", "tests.factory.mixture"):  # Where the pickled model's class was.
        monkeypatch.setitem(sys.modules, name, sys.modules[Mixture.__module__])
    return pickle.loads((KEPT / "2-optimizers.pickle").read_bytes())


@pytest.mark.parametrize("kind", ["Modular", "Optimizer"])
def test_a_pickle_of_the_second_release_continues_its_schedule(second, kind):
    (model, optimizer), later = second[kind]
    assert type(optimizer) is getattr(optzero, kind) and optimizer.total_steps == 8
    assert_close(train(model, optimizer, range(3, 6)), later)


def test_its_pickled_nodes_are_found_and_gain_the_fields_that_came_later(second):
    assert second["classes"] == {name: optzero.registry[name] for name in second["classes"]}
    graft = nodes.Graft(direction=[nodes.Sign()], magnitude=[nodes.Adam(beta1=0.5)])
    assert second["chain"] == [graft, nodes.SkipNonFinite()]


def test_its_distributed_checkpoint_continues(second):
    model = Mixture()
    optimizer = optzero.build(model.named_parameters(), SCHEDULED)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=KEPT / "2-dcp-scheduled")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_close(train(model, optimizer, range(3, 6)), second["Modular"][1])


def test_its_depths_hold_where_layer_decay_now_finds_others(second, monkeypatch):
    (trained, old), later = second["Modular"]
    found = optzero.model.params.depths
    monkeypatch.setattr(
        optzero.model.params, "depths", lambda *args: found(*args) | {model.mix.weight: 2}
    )
    model = Mixture()
    optimizer = optzero.build(model.named_parameters(), SCHEDULED)
    model.load_state_dict(trained.state_dict())
    with pytest.warns(optzero.StateWarning, match="another group, route or layout for mix.weight"):
        optimizer.load_state_dict(old.state_dict())
    assert_close(train(model, optimizer, range(3, 6)), later)


@pytest.mark.filterwarnings("ignore::optzero.ChainWarning")
@pytest.mark.parametrize("preset", DROP_INS)
def test_a_job_under_the_released_drop_in_goes_on_as_it_would_have(preset):
    saved = DROPPED_IN[preset]
    for steps in ([3], [4, 5]):  # It also outlasts another save.
        model = Mixture()
        optimizer = dropped_in(preset, model)
        assert ("lr_like" in optimizer.spec.keywords) == (preset not in ("adamw", "sgd", "prodigy"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        found = train(model, optimizer, steps)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert_close(found, DROPPED_IN[preset]["later"])


@pytest.mark.parametrize("release", [1, 2])
def test_its_heads_filters_and_stacks_keep_their_routes(release):
    saved, model = torch.load(KEPT / f"{release}-agent.pt", weights_only=True), agent.agent()
    optimizer = optzero.build(model, agent.CONFIG)
    model.load_state_dict(saved["model"])
    with pytest.warns(optzero.StateWarning, match="A_log"):
        optimizer.load_state_dict(saved["optimizer"])
    assert_close(agent.train(model, optimizer, range(3, 6)), saved["later"])
