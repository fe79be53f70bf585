"""The tuner on an app that trains: descent on x²/2, whose every loss has a closed form."""

import csv
import math
import re
import shlex
import shutil
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.config_store import ConfigStore

import optzero
from optzero.lab import report
from optzero.lab.training.lock import locked
from optzero.lab.tuning.sources import digests, edited
from tests.lab.tuned.app import start, train

pytestmark = pytest.mark.slow

KEPT = Path(__file__).with_name("kept")


class Halving(torch.optim.Optimizer):
    """A paper's own code: SGD at half the rate."""

    def __init__(self, params, lr=0.5, factor=0.5):
        super().__init__(params, {"lr": lr, "factor": factor})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for x in group["params"]:
                x -= group["lr"] * group["factor"] * x.grad


HALVING = f"{__name__}.Halving"


def loss(lr, seed=0, steps=20):
    return (start(seed) * (1 - lr) ** steps) ** 2 / 2


def rates(trials):
    return [trial.settings["lr"] for trial in trials]


def override(done):
    return shlex.split(done.out.split("to the app's command:\n")[1].splitlines()[0])


def test_a_search_ends_in_an_answer_that_can_be_pasted(tune, app, trials, metrics, capsys):
    done = tune(11, "hydra.sweeper.search=[]", "steps=8", "model.optimizer.lr=0.0125")
    assert done.code == 0, done.err
    made = trials()
    assert len(made) == len(Path("log").read_text().splitlines()) == 11
    assert rates(made[:5]) == [0.0125, 0.05, 0.2, 0.8, 3.2]
    assert [t.score for t in made[:4]] == pytest.approx([loss(r, 0, 8) for r in rates(made[:4])])
    assert (made[4].status, made[4].record.step) == ("diverged", 2)  # 2.2⁴ is over 10.

    fresh = [t for t in made if t.stage == "final"]
    best = next(t for t in fresh if not t.is_own).settings["lr"]
    gains = [loss(0.0125, seed, 8) - loss(best, seed, 8) for seed in (1, 2)]
    margin = 12.706 * statistics.stdev(gains) / math.sqrt(2)  # Student's t, one degree of freedom.
    assert f"the gain is {statistics.fmean(gains):.3g} ± {margin:.2g} (95% interval)." in done.out
    assert re.search(r"last value in 1 steps and \S+ s of training, against 8 steps", done.out)
    assert "The best is app&#39;s own, lr" in Path("out/report.html").read_text()

    assert app(*override(done), "steps=8", to="again").code == 0
    assert metrics("again")["history"][-1]["value"] == pytest.approx(
        loss(best, 0, 8), rel=1e-9, abs=0
    )
    assert yaml.safe_load(Path("out/best.yaml").read_text())["lr"] == best

    assert report.main(["out", "--best", "--out", "elsewhere"]) == 0
    assert "by best value" in capsys.readouterr().out


def test_if_nothing_beats_the_apps_own_it_says_so(tune):
    done = tune(3, "model.optimizer.lr=1", "records=false")
    assert "Nothing beat the app's own optimizer" in done.out
    assert "add this to the app's command" not in done.out
    assert yaml.safe_load(Path("out/best.yaml").read_text())["_target_"] == "torch.optim.SGD"


def test_a_result_that_is_not_finite_is_a_limit_of_the_rate(tune, trials):
    tune(3, "fault=returns_nan", "records=false")
    assert [(t.status, t.crashes) for t in trials()][1] == ("diverged", 0)
    assert rates(trials()) == [0.01, 0.04, 0.0025]


def test_optimizers_of_other_packages_are_tuned_like_any_other(tune, app, trials, metrics):
    """The app's own has no `lr` in its config, and the contestant takes none of the app's keys."""
    Path("paper.yaml").write_text(f"_target_: {HALVING}\nlr: 2e-1\nfactor: 1.2\n")
    own = ["~model.optimizer.lr", "~model.optimizer.momentum", "~model.optimizer.nesterov"]
    own += [f"model.optimizer._target_={HALVING}", "steps=2", "hydra.sweeper.stop_early=false"]
    done = tune(9, *own, presets="[paper.yaml]")
    assert done.code == 0, done.err
    for name, factor, first in (("app's own", 0.5, [0.5, 2]), ("paper", 1.2, [0.2, 0.8])):
        made = [trial for trial in trials() if trial.contestant == name]
        assert rates(made)[:2] == first
        assert [t.score for t in made] == pytest.approx(
            [loss(r * factor, 0, 2) for r in rates(made)]
        )
    tune(3, presets="[paper.yaml]", to="over_sgd")
    paper = next(trial for trial in trials("over_sgd") if trial.contestant == "paper")
    assert paper.score == pytest.approx(loss(0.2 * 1.2))


def test_the_apps_own_chains_can_enter(tune, trials):
    Path("mine.yaml").write_text("lr: 0.05\nchain: [Sign]\n")
    tune(8, "model.optimizer.lr=0.5", "steps=4", presets="[heavy,mine.yaml]")
    first = {trial.contestant: trial for trial in reversed(trials())}
    assert (first["heavy"].name, first["mine"].name) == ("heavy, lr 0.5", "mine, lr 0.05")
    assert first["mine"].curve[2] == pytest.approx((2, 0.9**2 / 2))


def test_an_app_that_overwrites_lr_is_searched_by_lr_scale(tune, trials):
    done = tune(3, "fault=overwrites_lr")
    assert [t.score for t in trials()] == pytest.approx([loss(0.01), loss(0.04), loss(0.16)])
    assert override(done) == [
        "+optzero/keep@model.optimizer=sgd",
        "++model.optimizer.lr_scale=16.0",
    ]


def test_a_warm_up_at_a_rate_of_its_own_is_not_taken_for_an_overwritten_lr(tune, trials):
    done = tune(3, "fault=warms_up")
    losses = [((1 - 1e-6) ** 6 * (1 - lr) ** 14) ** 2 / 2 for lr in (0.01, 0.04, 0.16)]
    assert [t.score for t in trials()] == pytest.approx(losses)
    assert override(done) == ["model.optimizer.lr=0.16"]


def test_the_sheets_leave_out_a_search_that_was_abandoned(tune):
    assert tune(3, "fault=always_raises").code == 1
    assert tune(3).code == 0
    with Path("out/runs.csv").open() as sheet:
        assert [row["status"] for row in csv.DictReader(sheet)] == ["finished"] * 3


def test_a_chain_with_a_rate_of_its_own_gets_it_in_an_app_that_overwrites_lr(tune, trials):
    Path("mine.yaml").write_text("lr: 0.03\nchain: [Sign]\n")
    assert tune(3, "fault=overwrites_lr", "steps=4", presets="[mine.yaml]").code == 0
    mine = next(trial for trial in trials() if trial.contestant == "mine")
    assert mine.score == pytest.approx((1 - 4 * 0.03) ** 2 / 2)


def accuracy(cfg, best):
    """A share of 450 examples, which is highest at the rate `best` and at chance far from it."""
    distance = math.log2(cfg.model.optimizer.lr / best)
    return torch.tensor(round(45 + 380 * math.exp(-(distance**2) / 6)) / 450)


@pytest.mark.parametrize("best", [0.0025, 0.01, 0.08])
def test_an_accuracy_is_not_minimized_and_its_runs_are_kept(tune, trials, best):
    done = tune(10, main=lambda cfg: accuracy(cfg, best))
    assert (done.code, "the run that learnt least wins" in done.err) == (1, True)
    assert len(before := trials()) <= 4
    done = tune(7, "hydra.sweeper.direction=maximize", main=lambda cfg: accuracy(cfg, best))
    assert trials()[: len(before)] == before
    assert "with score 0.9444" in done.out


@pytest.mark.parametrize("best", [0.0025, 0.08])
def test_an_error_rate_is_minimized(tune, best):
    done = tune(8, main=lambda cfg: 1 - accuracy(cfg, best))
    assert (done.code, "with score 0.05556" in done.out) == (0, True)


@pytest.mark.parametrize("metric", ["accuracy", None])
def test_a_recorded_accuracy_tells_the_direction_with_no_more_runs(tune, trials, metric):
    def main(cfg):
        optzero.record(0, 0.5, metric=metric)
        optzero.record(cfg.steps, reached := 1 - train(cfg), metric=metric)
        return reached

    done = tune(6, "records=false", main=main)
    assert (done.code, len(trials())) == (1, 2)
    assert "hydra.sweeper.direction=maximize" in done.err


def test_a_larger_budget_continues_and_other_settings_are_refused(tune, trials):
    tune(3)
    before = trials()
    refused = tune(3, "steps=5")
    assert (refused.code, trials()) == (1, before)
    assert "steps was 20 and is now 5" in refused.err
    with locked(Path("out")):
        assert "Another run is writing" in tune(3).err
    assert "The best is app's own, lr 0.64," in tune(4).out
    assert trials()[:3] == before


def test_another_value_of_a_variable_that_the_config_reads_begins_a_new_search(
    tune, trials, monkeypatch
):
    steps = "steps='${oc.decode:${oc.env:STEPS,20}}'"
    tune(3, steps)
    before = trials()
    assert "Going on after 3 run(s)" in tune(3, steps).out
    monkeypatch.setenv("STEPS", "5")
    assert "$STEPS has changed, so this is a new search" in tune(3, steps).out
    assert trials()[0].score > before[0].score


def test_an_edit_is_seen_from_another_working_folder(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text("loss = 1")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    before = digests(["app.py"])
    monkeypatch.chdir("elsewhere")
    assert edited(before) == []
    (tmp_path / "app.py").write_text("loss = 2")
    assert edited(before) == [str(Path("../app.py"))]


def test_a_time_is_kept_to_within_a_run_and_goes_to_the_search_first(tune, trials, monkeypatch):
    """Each run takes five minutes, so that fourteen fit."""
    waited, clock = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + waited[0])

    def main(cfg):
        waited[0] += 300
        return 1 + math.log2(cfg.model.optimizer.lr / 0.64) ** 2 + ("preset" in cfg.model.optimizer)

    done = tune(None, "hydra.sweeper.budget=1h10m", main=main, presets="[lion,adamw]")
    assert 13 <= len(trials()) <= 14
    assert {0.32, 0.64, 1.28} <= set(rates(trials())) and "budget ran out" not in done.out
    assert sum(trial.stage == "final" for trial in trials()) <= 4


@pytest.mark.parametrize(
    "proxy", ["{steps:2,records:false}", "['steps=2','records=false']", "'steps=2 records=false'"]
)
def test_a_proxy_can_be_typed_in_each_form_that_hydra_reads(tune, trials, proxy):
    assert tune(3, f"hydra.sweeper.proxy={proxy}").code == 0
    first, *_, last = trials()
    assert (first.score, first.curve) == (pytest.approx(loss(0.01, steps=2)), [])
    assert last.score == pytest.approx(loss(last.settings["lr"]))


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_several_processes_do_not_each_start_a_search(tune, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    assert "Start the tuner once" in tune(3).err


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("n_trials=null", "needs a budget"),
        ("n_trials=2", "n_trials"),
        ("budget=60", "a time with its unit"),
        ("key=model.optimiser", "has one at model.optimizer"),
        ("key=model", "no optimizer at model,"),
        ("+other={_target_:torch.optim.Adam}", "several optimizers"),
        ("presets=[adamww]", "Did you mean adamw?"),
        ("presets=[gone.yaml]", "gone.yaml"),
        ("presets=[lost.yaml]", "nowhere.Adam, the _target_ of lost, cannot be imported"),
        ("search=[Adam.beta1]", "nothing matches Adam.beta1"),
        ("seed_key=sede", "Did you mean seed?"),
        ("direction=max", "maximize"),
        ("proxy={stepz:5}", "stepz"),
        ("proxy={model.optimizer.lr:0.5}", "changes model.optimizer.lr"),
        ("proxy=[steps]", "hydra.sweeper.proxy"),
        ("devices=[0,1]", "is for runs on this machine"),
        ("+steps=5,10", "give this key one value"),
    ],
)
def test_bad_settings_are_refused_before_any_run(tune, word, message):
    Path("lost.yaml").write_text("_target_: nowhere.Adam\n")
    done = tune(9, f"+{word}" if word.startswith("+") else f"hydra.sweeper.{word}")
    assert (done.code, Path("out").exists()) == (1, False)
    assert message in done.err and "Traceback" not in done.err


@pytest.mark.parametrize(
    ("fault", "message", "runs"),
    [
        ("returns_nothing", "must return the number to tune, and it returned nothing", 1),
        ("ignores_config", "does not instantiate model.optimizer", 2),
        ("always_raises", "Every run has failed", 2),
    ],
)
def test_an_app_that_cannot_be_tuned_is_told_at_once(tune, trials, fault, message, runs):
    done = tune(30, f"fault={fault}")
    assert (done.code, len(list(Path("out").glob("abandoned-*/*/trial.json")))) == (1, runs)
    assert message in done.err
    assert tune(3).code == 0  # Mended, it starts afresh in the same folder.
    assert trials()[0].score == pytest.approx(loss(0.01))


def test_a_dataclass_config_is_tuned(tune, trials):
    @dataclass
    class SGD:
        _target_: str = "torch.optim.SGD"
        _partial_: bool = True
        lr: float = 0.01
        dampening: float = 0.5

    ConfigStore.instance().store("rigid", SGD, group="optimizer_kind", package="optimizer")

    def main(cfg):
        cfg.model.optimizer = cfg.optimizer
        return train(cfg)

    words = ["+optimizer_kind=rigid", "hydra.sweeper.key=optimizer"]
    assert tune(3, *words, presets="[lion]", main=main).code == 0
    lion = next(trial for trial in trials() if trial.contestant == "lion")
    # Its steps are as long as those of SGD, to within their smoothing.
    assert lion.score == pytest.approx(loss(lion.settings["lr"]), rel=0.25)


def test_optzero_run_is_tuned_and_its_winner_runs_again(run, trials, metrics, no_figures):
    words = ["task=beale", "steps=20", "eval_every=2"]
    tuned = ["sweep=tune", "hydra.sweeper.n_trials=3", "hydra.sweeper.presets=[adamw,lion]"]
    done = run(*words, *tuned, "optimizer.lr=0.03")
    assert done.code == 0, done.err
    assert {trial.contestant for trial in trials()} == {"app's own", "lion"}
    assert run(*words, "optimizer=out/best.yaml", to="again").code == 0
    assert metrics("again")["history"][-1]["loss"] == min(t.score or math.inf for t in trials())
    assert "Going on after 3 run(s)" in run("--resume", "out", to=None).out
    assert "holds a search of the tuner" in run("-m", *words, "seed=0,1").err


def test_a_finished_search_of_format_1_is_reported(run, capsys, no_figures):
    shutil.copytree(KEPT / "finished", "out")
    assert report.main(["out"]) == 0
    said = capsys.readouterr().out
    assert "The best is sgd, lr 1, with value 0 on 2 fresh seeds." in said
    assert "has 0.4566, so the gain is 0.457 ± 0.057 (95% interval)." in said
    assert "16 runs: 12 finished, 3 stopped, 1 diverged" in said
    assert "'++model.optimizer.chain=[WeightDecay,HeavyBall]'" in said
    written, released = (
        yaml.safe_load((f / "best.yaml").read_text()) for f in (Path("out"), KEPT / "finished")
    )
    assert written == released


def test_an_unfinished_search_of_format_1_goes_on(tune, trials):
    shutil.copytree(KEPT / "unfinished", "out")
    before = trials()
    words = ["steps=6", "model.optimizer.lr=0.1", "fault=interrupted"]
    done = tune(14, *words, presets=None)
    assert done.code == 0, done.err
    assert "Going on after 3 run(s)" in done.out
    assert trials()[:3] == before[:3] and len(trials()) == 14
    assert (trials()[3].name, trials()[3].curve[1][1]) == (
        "adamw, lr 0.316",
        pytest.approx((1 - 0.316 * 1.01) ** 2 / 2),
    )
    assert not any("lr_like" in trial.optimizer for trial in trials())
    assert len(Path("log").read_text().splitlines()) == 11
