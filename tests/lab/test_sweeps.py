import math
from pathlib import Path

import pytest
import yaml

from optzero.lab.report.runs import survey

pytestmark = pytest.mark.slow

BOWL = ["task._target_=tests.lab.own_tasks.Bowl", "optimizer=sgd", "steps=3"]


def records(folder="out"):
    return [run.record for run in survey(Path(folder)).runs]


def ends(name, folder="out"):
    return [record.history[-1][name] for record in records(folder)]


def test_numbers_are_swept(run):
    assert run("-m", *BOWL, "optimizer.lr=0.5,0.25", "lr_scale=1,3").code == 0
    assert ends("nearness") == [-(0.5**3), -(0.5**3), -(0.75**3), -(0.25**3)]


@pytest.mark.parametrize(
    "sweep",
    [
        "optimizer=adamw,rprop,mine.yaml",
        "++optimizer.nodes.Adam.beta1=0.7,0.8,0.9",
        "optimizer.chain=[Adam,WeightDecay],[Lion,WeightDecay],[WeightDecay]",
    ],
)
def test_presets_files_fields_and_chains_are_swept(run, sweep):
    Path("mine.yaml").write_text("preset: sgd")
    assert run("task=beale", "-m", "steps=5", "optimizer.lr=0.01", sweep).code == 0
    assert len(set(ends("loss"))) == 3


def test_a_sweep_file_is_overridden_by_the_command_line(run):
    Path("mine.yaml").write_text("preset: sgd")
    Path("plan.yaml").write_text(
        "defaults: [{override /task: beale}]\nsteps: 2\n"
        "hydra: {sweeper: {params: {optimizer: 'adamw,mine.yaml', optimizer.lr: '1,2,3'}}}"
    )
    done = run("sweep=plan.yaml", "optimizer.lr=0.01")
    found = [(r.task, r.labels["optimizer"], r.optimizer["lr"], r.step) for r in records()]
    assert found == [("beale", "adamw", 0.01, 2), ("beale", "mine", 0.01, 2)], done.err


@pytest.mark.parametrize(
    ("sweep", "messages"),
    [
        ("++optimizer.nodes.Adam.beta1=0.9,1.5,-1", ["2 of the 3", "beta1=1.5", "beta1=-1"]),
        ("optimizer.chain=[Adam,WeightDecay],[Adm]", ["Did you mean Adam?"]),
        ("task.dimensions=2,3", ["task.dimensions=3", "multiple of 2"]),
        ("optimizer=adamw,shampo", ["Did you mean shampoo?"]),
        ("optimizer.lr=0.001,1e-3", ["the same run"]),
        ("optimizer.lr=interval(0,1)", ["hydra/sweeper=optuna"]),
        ("metric=loss,eror", ["metric=eror"]),
    ],
)
def test_an_invalid_point_stops_a_sweep_before_any_training(run, sweep, messages):
    done = run("-m", "task=rosenbrock", sweep)
    assert done.code == 1
    assert all(message in done.err for message in messages), done.err
    assert not Path("out").exists()


def test_a_sweep_goes_on_after_a_trial_diverges(run):
    assert run("-m", *BOWL, "optimizer.lr=1e200,0.5").code == 0
    assert [record.status for record in records()] == ["diverged", "finished"]


def test_a_sweep_goes_on_after_a_trial_fails_but_exits_with_an_error(run):
    Path("trap").touch()
    task = "task._target_=tests.lab.own_tasks.Regression"
    assert run("-m", task, "task.stop=fail", "task.stop_at=1,9", "steps=2").code == 1
    assert [record.status for record in records()] == ["failed", "finished"]


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_launchers_run_own_files_in_other_processes(spawn, launcher):
    Path("mine.yaml").write_text("preset: sgd")
    sweep = [*BOWL, "optimizer=mine.yaml", "optimizer.lr=0.5,1e200", "hydra.sweep.dir=out"]
    done = spawn("-m", "optzero.lab.run", "-m", *sweep, *f"hydra/launcher={launcher}".split())
    assert done.code == 0, done.err
    assert [record.score for record in records()] == [0.5**6 / 2, None]


def test_optuna_searches_past_diverged_trials_and_resumes(run):
    # The best lr is 1, and any above 2 diverges. The score is to be maximised.
    Path("plain.yaml").write_text("{preset: sgd, lr: 1}")
    search = [*BOWL, "sweep=optuna", "search=[lr]", "optimizer=plain.yaml", "metric=nearness"]
    assert run(*search, "maximize=true", "hydra.sweeper.n_trials=4").code == 0
    done = run("--resume", "out", "hydra.sweeper.n_trials=8", to=None)
    assert done.out.count("Already done") == 4
    lrs = [record.optimizer["lr"] for record in records()]
    assert len(set(lrs)) == 8
    assert "diverged" in {record.status for record in records()}
    best = yaml.safe_load(Path("out/optimization_results.yaml").read_text())
    assert best["best_params"] == {"++optimizer.lr": min(lrs, key=lambda lr: abs(1 - lr))}
    assert math.isfinite(best["best_value"])
    assert "holds another search" in run(*search, "maximize=false").err


def test_optuna_takes_own_ranges_and_sqlite_storage(run):
    storage = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.n_trials=2"]
    done = run("-m", *BOWL, "hydra/sweeper=optuna", "optimizer.lr=interval(0.2,0.3)", *storage)
    assert done.code == 0, done.err
    assert [0.2 <= record.optimizer["lr"] <= 0.3 for record in records()] == [True, True]
    assert Path("study.db").stat().st_size > 0


def test_an_invalid_end_of_a_range_stops_a_search(run):
    done = run("sweep=optuna", "task=beale", "optimizer.nodes.Adam.beta1=interval(0.5,1.5)")
    assert "beta1=1.5" in done.err
    assert not Path("out").exists()
