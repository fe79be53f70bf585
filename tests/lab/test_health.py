"""What a monitored run records, and what `optzero report` says of it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import optzero
from optzero.lab import report
from optzero.lab.report.remarks import remarks
from optzero.lab.training.health import HEALTH, Health, HealthFile

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::optzero.ChainWarning")]


class Adapted(nn.Module):
    """A frozen layer with LoRA's two factors."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def remarks_on(folder, middle=lambda: nn.Linear(16, 16), edit=lambda *_: None, **config):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 16), nn.Tanh(), middle(), nn.Tanh(), middle(), nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(16, 1))
    optimizer = optzero.build(model.parameters(), **{"preset": "adamw", "monitor": 5} | config)
    for step in range(1, 44):
        inputs = torch.randn(32, 4)
        optimizer.zero_grad()
        (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()
        edit(model, step)
        optimizer.step()
    HealthFile(folder, resuming=False).update(optimizer)
    return remarks(Health.found_in(folder))


def scaled(factor, name="2.*"):
    return {"groups": [{"match": {"name": name}, "lr_scale": factor}]}


def spikes(model, step):
    model[0].bias.grad *= 1e4 if step in (22, 23, 42) else 1


def steep(layer):
    return lambda model, _: model[layer].weight.grad.mul_(200)


def nan(model, step):
    model[2].weight.grad[0, 0] *= torch.nan if step == 42 else 1


@pytest.mark.parametrize(
    ("planted", "said"),
    [
        (scaled(0), "The layer 2 does not move"),
        (scaled(0, "2.weight"), "The layer 2 does not move"),
        (scaled(1e-3), "The layer 2 does not move"),
        ({"edit": lambda m, _: m[4].zero_grad()}, "The layer 4 does not learn: it gets no grad"),
        ({"edit": lambda m, _: m[4].zero_grad(False)}, "The layer 4 does not learn"),
        ({"lr": 1e-4, **scaled(100)}, "The layer 2 moves about "),
        ({"lr": 1e-4, **scaled(1000)}, "The layer 2 moves about "),
        ({"lr": 1e-4, **scaled(200, "6.*")}, "The layer 6 moves about "),
        ({"preset": "sgd", "lr": 1e-4, "edit": steep(2)}, "The layer 2 moves about "),
        ({"prepend": [{"ClipNorm": 0.01}]}, "ClipNorm acted on every measured step"),
        ({"prepend": ["SkipSpikes"], "edit": spikes}, "SkipSpikes skipped 3 steps."),
        ({"edit": nan}, "The first value that is not finite came at step 42 from the gradient"),
    ],
)
def test_a_planted_fault_draws_its_remark_and_no_other(tmp_path, planted, said):
    [remark] = remarks_on(tmp_path, **planted)
    assert remark.startswith(said)


@pytest.mark.parametrize("preset", ["adamw", "sgd", "muon", "soap"])
@pytest.mark.parametrize("lr", [1e-5, 1e-2])
def test_the_zero_factor_of_lora_draws_no_remark(tmp_path, preset, lr):
    guards = ["SkipSpikes", {"ClipNorm": 100}]
    assert remarks_on(tmp_path, Adapted, preset=preset, lr=lr, prepend=guards) == []


def test_a_head_may_move_far_more_under_sgd_if_its_gradient_is_as_much_larger(tmp_path):
    assert remarks_on(tmp_path, preset="sgd", lr=1e-5, edit=steep(6)) == []


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    "task", ["digits", "pinn", "rosenbrock", "text task.width=16 task.context=8"]
)
def test_a_healthy_run_of_a_task_draws_no_remark(run, task):
    assert run(*f"task={task} steps=20 +optimizer.monitor=4".split()).code == 0
    health = Health.found_in(Path("out"))
    assert [reading.step for reading in health.readings] == [4, 8, 12, 16, 20]
    assert report.main(["out"]) == 0
    assert "Nothing stands out in the monitored run." in Path("out/report.html").read_text()


def test_the_report_says_it_and_draws_it_and_pools_the_run_with_an_unmonitored_one(run, capsys):
    stuck = "+optimizer.groups=[{match: {name: body.2.*}, lr_scale: 0}]"
    common = "task=digits", "steps=12", stuck
    assert run(*common, "+optimizer.monitor=3", to="out/a").code == 0
    assert run(*common, "seed=1", to="out/b").code == 0
    assert not Path("out/b", HEALTH).exists() and report.main(["out"]) == 0
    assert "seed 0: The layer body.2 does not move" in capsys.readouterr().out
    page = Path("out/report.html").read_text()
    assert "The layer body.2 does not move" in page and "step over weight" in page
    assert len(Path("out/ranking.csv").read_text().splitlines()) == 2


def test_a_resumed_run_keeps_its_earlier_readings(run):
    common = "task=digits", "steps=12", "eval_every=2", "checkpoint_seconds=0"
    assert run(*common, "+optimizer.monitor=2", to="whole").code == 0

    def interrupt(optimizer, *_):
        if optimizer.monitor().step == 8:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt):
        assert run(*common, "+optimizer.monitor=2").code != 0
    assert run(*common, "+optimizer.monitor=4").code == 0
    whole = {own.step: own for own in Health.found_in(Path("whole")).readings}
    assert Health.found_in(Path("out")).readings == [whole[step] for step in (2, 4, 6, 8, 12)]


def test_a_run_does_not_inherit_the_figures_of_an_earlier_one_in_its_folder(app):
    keep = "+optzero/keep@model.optimizer=sgd"
    assert app(keep, "steps=6", "+model.optimizer.monitor=2").code == 0
    assert Health.found_in(Path("out"))
    assert app(keep, "steps=6").code == 0
    assert Health.found_in(Path("out")) is None


def test_an_app_that_calls_record_keeps_them_and_has_the_same_identity(app):
    keep = "+optzero/keep@model.optimizer=sgd"
    assert app(keep, "steps=6", "+model.optimizer.monitor=2", to="a").code == 0
    assert app(keep, "steps=6", to="b").code == 0
    assert [reading.step for reading in Health.found_in(Path("a")).readings] == [2, 4, 6]
    first, second = (json.loads(Path(own, "metrics.json").read_text()) for own in "ab")
    assert (first["identity"], first["labels"]) == (second["identity"], second["labels"])
