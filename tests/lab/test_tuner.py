"""The sweeper `optzero`, driven from the command line of an app that it does not know."""

import json
import math
import shlex
import signal
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hydra.core.config_store import ConfigStore

import optzero
from optzero.lab import report
from optzero.lab.training.ledger import Tuning, trials_in
from optzero.lab.training.lock import locked
from tests.lab.tuned.app import start, train

pytestmark = pytest.mark.slow

TUNE = ["-m", "hydra/sweeper=optzero", "hydra.sweeper.presets=[sgd]"]
APP = ["-m", "tests.lab.tuned.app"]


def trials(folder="out"):
    return trials_in(Path(folder))


def budget(count):
    return f"hydra.sweeper.n_trials={count}"


def loss(lr, seed, steps=20):
    return (start(seed) * (1 - lr) ** steps) ** 2 / 2


def test_a_search_ends_in_an_answer_that_can_be_pasted(app, metrics, capsys):
    done = app(*TUNE, budget(12), "hydra.sweeper.search=[]", "steps=8")
    assert done.code == 0, done.err
    made = trials()
    assert len(made) == len(Path("log").read_text().splitlines()) == 12
    # From the app's own rate up to the first that is worse: at 1, x is 0 after one step.
    assert [t.settings["lr"] for t in made[:6]] == [0.01, 0.0316, 0.1, 0.316, 1, 3.16]
    assert [t.score for t in made[:4]] == pytest.approx(
        [loss(lr, 0, 8) for lr in (0.01, 0.0316, 0.1, 0.316)]
    )
    assert (made[5].status, made[5].record.step) == ("diverged", 2)  # 2.16⁴ is over 10.
    assert [(t.repeats, t.seed) for t in made[8:]] == [(0, 1), (4, 1), (0, 2), (4, 2)]
    assert "left. Leader: sgd, lr 1 (0)" in done.out

    gains = [loss(0.01, seed, 8) for seed in (1, 2)]
    margin = 12.706 * statistics.stdev(gains) / math.sqrt(2)  # Student's t, one degree of freedom.
    assert f"the gain is {statistics.fmean(gains):.3g} ± {margin:.2g} (95% interval)." in done.out
    assert "in 1 ± 0 steps, against 8 ± 0" in done.out
    assert yaml.safe_load(Path("out/best.yaml").read_text())["lr"] == 1
    page = Path("out/report.html").read_text()
    assert "The best is sgd, lr 1," in page and "diverged at step 2" in page

    override = done.out.split("to the app's command:\n")[1].splitlines()[0]
    assert app(*shlex.split(override), to="again").code == 0
    assert (metrics("again")["history"][-1]["value"], metrics("again")["optimizer"]["lr"]) == (0, 1)

    assert report.main(["out", "--best", "--out", "elsewhere"]) == 0
    said = capsys.readouterr().out
    assert "by best validation value" in said and "Most of the tuner's runs had one seed" in said


def test_if_nothing_beats_the_apps_own_it_says_so(app):
    done = app(*TUNE, budget(7), "model.optimizer.lr=1", "records=false")
    assert "Nothing beat the app's own optimizer" in done.out
    assert "add this to the app's command" not in done.out
    assert yaml.safe_load(Path("out/best.yaml").read_text())["_target_"] == "torch.optim.SGD"


def test_it_maximizes_and_needs_neither_a_curve_nor_a_seed(app):
    words = ["hydra.sweeper.direction=maximize", "records=false", "~seed"]
    done = app(*TUNE, budget(7), *words)
    assert [t.settings["lr"] for t in trials()[:3]] == [0.01, 0.0316, 0.00316]
    assert "The best is sgd, lr 0.00316" in done.out
    assert "uncertainty is unknown" in done.out and "add optzero.record" in done.out


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("raises", "failed", "out of coffee"),
        ("exits", "failed", "SystemExit: 3"),
        ("returns_nan", "diverged", "returned nan"),
    ],
)
def test_a_bad_trial_is_recorded_and_passed_over(app, fault, status, reason):
    done = app(*TUNE, budget(7), "model.optimizer.lr=0.1", f"fault={fault}")
    bad = trials()[1]
    assert (done.code, bad.status, bad.score, trials()[-1].stage) == (0, status, None, "final")
    assert reason in bad.reason


def test_the_same_command_goes_on_after_an_interruption(app):
    """With Hydra's own folders, which are named by the time."""
    words = [*TUNE, budget(8), "model.optimizer.lr=0.1", "fault=interrupted"]
    Path("trap").touch()
    with pytest.raises(KeyboardInterrupt):
        app(*words, to=None)
    Path("trap").unlink()
    [first] = Path("multirun").glob("*/*")
    first = first.rename(first.with_name("00-00-00"))
    assert "Going on after 1 run(s)" in app(*words, to=None).out
    assert list(Path("multirun").glob("*/*")) == [first]
    assert len(trials(first)) == len(Path("log").read_text().splitlines()) == 8


def test_a_larger_budget_continues_and_other_settings_are_refused(app):
    app(*TUNE, budget(6))
    before = trials()
    refused = app(*TUNE, budget(6), "steps=5")
    assert (refused.code, trials()) == (1, before)
    assert "steps was 20 and is now 5" in refused.err
    with locked(Path("out")):
        assert "Another run is writing" in app(*TUNE, budget(6)).err
    assert "The best is sgd, lr 0.1," in app(*TUNE, budget(11)).out
    assert trials()[:6] == before


def test_an_app_that_overwrites_lr_is_searched_by_lr_scale(app):
    done = app(*TUNE, budget(7), "fault=overwrites_lr")
    assert [t.score for t in trials()[1:3]] == pytest.approx([loss(0.0316, 0), loss(0.1, 0)])
    assert "++model.optimizer.lr_scale=10" in done.out


def test_runs_that_wait_in_a_batch_do_not_begin_after_the_budget(app, monkeypatch):
    """The default launcher makes a batch's runs one by one. Here each preset takes 40 minutes."""
    waited = [0]
    for name in ("time", "monotonic", "perf_counter"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: clock() + waited[0])

    def main(cfg):
        waited[0] += 2400 if "chain" in cfg.model.optimizer else 60
        return train(cfg)

    presets = "hydra.sweeper.presets=[sgd,adamw,lion,adam,rmsprop,adagrad]"
    done = app(*TUNE, presets, "hydra.sweeper.budget=1h", "hydra.sweeper.n_jobs=6", main=main)
    assert done.code == 0, done.err
    assert (waited, len(trials())) == ([60 + 2 * 2400], 3)
    assert sorted(path.name for path in Path("out").glob("[0-9]*")) == ["0", "1", "2"]
    assert "4 waiting run(s) were not made" in done.out and "ran out before any run of" in done.out


def test_a_finalist_that_was_dropped_is_shown(app):
    presets = "hydra.sweeper.presets=[sgd,lion]"
    done = app(*TUNE, presets, budget(30), "hydra.sweeper.search=[]", "steps=2")
    for text in (done.out, Path("out/report.html").read_text()):
        assert text.count("Dropped after 1 seed: ") == 1


def test_the_apps_own_chains_can_enter(app):
    Path("mine.yaml").write_text("lr: 0.05\nchain: [Sign]\n")
    app(*TUNE, budget(7), "hydra.sweeper.presets=[heavy,mine.yaml]")
    assert [t.name for t in trials()[:3]] == ["app's own", "heavy, lr 0.01", "mine, lr 0.05"]
    assert trials()[2].curve[2] == pytest.approx((2, 0.9**2 / 2))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a budget"),
        (["hydra.sweeper.budget=60"], "a time with its unit"),
        ([budget(3)], "Give at least 5"),
        ([budget(9), "hydra.sweeper.key=model.optimiser"], "has one at model.optimizer"),
        ([budget(9), "hydra.sweeper.key=model"], "no optimizer at model,"),
        ([budget(9), "+other={_target_:torch.optim.Adam}"], "several optimizers"),
        ([budget(9), "hydra.sweeper.presets=[adamww]"], "Did you mean adamw?"),
        ([budget(9), "hydra.sweeper.presets=[gone.yaml]"], "gone.yaml"),
        ([budget(9), "hydra.sweeper.search=[Adam.beta1]"], "nothing matches Adam.beta1"),
        ([budget(9), "hydra.sweeper.seed_key=sede"], "Did you mean seed?"),
        ([budget(9), "hydra.sweeper.direction=max"], "'minimize' or 'maximize'"),
        ([budget(9), "hydra.sweep.dir=/dev/null/out"], "cannot be written: Not a directory"),
        ([budget(9), "steps=5,10"], "give this key one value"),
    ],
)
def test_bad_settings_are_refused_before_any_run(app, words, message):
    done = app(*TUNE, *words)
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
def test_an_app_that_cannot_be_tuned_is_told_at_once(app, fault, message, runs):
    done = app(*TUNE, budget(30), f"fault={fault}")
    assert (done.code, len(list(Path("out").glob("abandoned-*/*")))) == (1, runs)
    assert message in done.err
    assert app(*TUNE, budget(5)).code == 0  # Mended, it starts afresh in the same folder.
    assert trials()[0].score == pytest.approx(loss(0.01, 0))


@pytest.mark.parametrize(("returned", "code"), [(lambda a: a, 1), (lambda a: 1 - a, 0)])
def test_an_accuracy_is_not_minimized(app, returned, code):
    def main(cfg):
        accuracy = 1 - train(cfg)
        optzero.record(cfg.steps, accuracy, metric="accuracy")
        return returned(accuracy)

    done = app(*TUNE, budget(6), "records=false", main=main)
    assert (done.code, "Set hydra.sweeper.direction=maximize" in done.err) == (code, bool(code))


def test_what_mattered_is_measured_among_the_contestants_and_beside_the_winners_noise(app):
    words = ["hydra.sweeper.presets=[sgd,adamw]", "+model.optimizer.maximize=true", "steps=2"]
    done = app(*TUNE, budget(8), *words, "records=false")
    own, *searched = (trial for trial in trials() if trial.stage != "final")
    assert not own.settings  # It climbs, so no preset stands for it.
    bests = [min(t.score for t in searched if t.contestant == name) for name in ("sgd", "adamw")]
    row = next(line.split() for line in done.out.splitlines() if "of them" in line)
    assert (row[2], float(row[-1])) == ("2", pytest.approx(abs(bests[0] - bests[1]), rel=0.05))
    noise = statistics.stdev(trial.score for trial in trials() if trial.repeats)
    assert f"moves the winner's by about {noise:.2g}." in done.out


def test_optzero_run_is_tuned_and_its_winner_runs_again(run, metrics):
    words = ["task=beale", "steps=20", "eval_every=2"]
    presets = "hydra.sweeper.presets=[adamw,lion]"
    done = run(*words, "sweep=tune", budget(10), presets, "optimizer.lr=0.03")
    assert done.code == 0, done.err
    best = min((t for t in trials() if t.stage == "final"), key=lambda trial: trial.score)
    assert run(*words, "optimizer=out/best.yaml", to="again").code == 0
    assert metrics("again")["history"][-1]["loss"] == best.score
    assert "Going on after 10 run(s)" in run("--resume", "out", to=None).out
    assert "holds a search of the tuner" in run("-m", *words, "seed=0,1").err


def test_a_trial_that_kills_its_process_is_passed_over_in_the_end(app, spawn):
    words = [*TUNE, budget(7), "model.optimizer.lr=0.1", "fault=killed"]
    assert spawn(*APP, *words[1:], "hydra.sweep.dir=out", "-m").code == -signal.SIGKILL
    assert [(t.status, t.starts) for t in trials()] == [("finished", 1), ("unfinished", 1)]
    path = Path("out/1/trial.json")  # As after two more such commands.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"starts": 3}))
    assert app(*words).code == 0
    assert "died 3 times" in trials()[1].reason
    assert Tuning.load(Path("out")).done


def test_it_runs_under_joblib(spawn):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=out"]
    done = spawn(*APP, *TUNE[1:], budget(8), *launcher, "-m")
    assert done.code == 0, done.err
    assert "is launching 2 jobs" in done.out
    own, higher, lower = trials()[:3]
    assert [own.score, higher.score] == pytest.approx([loss(0.01, 0), loss(0.0316, 0)])
    assert (lower.settings, lower.status, len(trials())) == ({"lr": 0.00316}, "stopped", 8)


def test_a_dataclass_config_is_tuned(app):
    @dataclass
    class Adam:
        _target_: str = "torch.optim.Adam"
        _partial_: bool = True
        lr: float = 0.01
        eps: float = 1e-7
        amsgrad: bool = True

    ConfigStore.instance().store("rigid", Adam, group="optimizer_kind", package="optimizer")

    def main(cfg):
        cfg.model.optimizer = cfg.optimizer
        return train(cfg)

    words = ["+optimizer_kind=rigid", "hydra.sweeper.key=optimizer", budget(7)]
    with pytest.warns(optzero.LintWarning):
        assert app(*TUNE, *words, main=main).code == 0
    assert trials()[1].score == pytest.approx(loss(0.01, 0))
    assert yaml.safe_load(Path("out/best.yaml").read_text())["unknown_keys"] == "warn"
