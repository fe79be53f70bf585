"""`optzero.record` in an app that is not being tuned."""

import csv
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import pytest
import torch

import optzero
from optzero.lab import report
from optzero.lab.report.runs import survey
from optzero.lab.training.stopping import Limits

pytestmark = pytest.mark.slow


def recording(*values, **options):
    def main(_):
        for step, value in enumerate(values):
            optzero.record(step, value, **options)

    return main


@pytest.mark.usefixtures("no_figures")
def test_a_grid_goes_on_past_a_diverging_run_and_is_ranked(app, metrics, capsys):
    done = app("-m", "model.optimizer.lr=0.1,5,0.5", "steps=6")
    assert (done.code, done.err) == (0, "")
    assert [p["value"] for p in metrics("out/0")["history"]] == pytest.approx(
        [0.81**step / 2 for step in range(7)]
    )
    assert [p["value"] for p in metrics("out/1")["history"]] == [16**step / 2 for step in range(7)]
    assert report.main(["out"]) == 0
    assert "The best setting ran in out/2." in capsys.readouterr().out
    assert "lr: 0.5" in Path("out/best.yaml").read_text()


NAN = float("nan")


@pytest.mark.parametrize(
    ("values", "status", "kept"),
    [
        ((0.02, 0.015, 0.25, 0.01), "finished", [0, 1, 2, 3]),
        ((4.5, NAN, 229, torch.tensor([1.0])), "finished", [0, 2, 3]),
        ((4.5, 1, 1, NAN), "diverged", [0, 1, 2]),
    ],
)
def test_outside_a_search_it_only_records(app, metrics, values, status, kept):
    def main(cfg):
        recording(*values, metric="val_loss")(cfg)
        Path("model.pt").touch()

    assert app(main=main).code == 0
    assert Path("model.pt").exists()
    assert (metrics()["status"], metrics()["step"]) == (status, 3)
    assert [point["step"] for point in metrics()["history"]] == kept


@pytest.mark.parametrize(
    ("limits", "values", "status", "step"),
    [
        (Limits(), (1, 500, NAN, 1), "diverged", 2),
        (Limits(ceiling=40), (4, 39, 41, 1), "diverged", 2),
        (Limits(bounds=[(1, 2)]), (4, 3, 1), "stopped", 1),
        (Limits(bounds=[(1, 2)]), (4, 2, 3), "finished", 2),
    ],
)
def test_a_search_ends_a_run_at_its_limits(app, metrics, limits, values, status, step):
    limits.save(Path("out"))
    assert app(main=recording(*values)).code == 0
    assert (metrics()["status"], metrics()["step"]) == (status, step)


def test_the_steps_before_the_first_point_count_at_the_pace_of_the_next(app, metrics, monkeypatch):
    def main(_):
        optimizer = torch.optim.SGD([torch.zeros(1)])
        for step in range(1, 10):
            clock[0] += 2
            optimizer.step()
            if step % 3 == 0:
                clock[0] += 100  # Validation.
                optzero.record(step, 1)

    clock = [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    app(main=main)
    assert [point["seconds"] for point in metrics()["history"]] == [6, 12, 18]


def test_of_several_optimizers_the_preset_is_described(app, metrics):
    def main(cfg):
        x = torch.nn.Parameter(torch.ones(1))
        optimizers = [torch.optim.SGD([x]), hydra.utils.instantiate(cfg.model.optimizer)([x])]
        for step, optimizer in enumerate([*optimizers, *optimizers]):
            optzero.record(step, 1)
            optimizer.step()

    assert app("+optzero/keep@model.optimizer=lion", main=main).code == 0
    assert metrics()["labels"] == {"optimizer": "lion"}
    assert metrics()["optimizer"]["_target_"] == "optzero.Optimizer"


def ranked(*titles):
    assert report.main(["all"]) == 0
    with open("all/ranking.csv", encoding="utf-8") as file:
        return [tuple(row[title] for title in titles) for row in csv.DictReader(file)]


@pytest.mark.usefixtures("no_figures")
def test_runs_are_pooled_only_if_their_whole_configs_agree(app, monkeypatch):
    def sweep(to, config, seeds):
        Path("conf/app.yaml").write_text(f"{{name: 'run ${{seed}}', seed: 0, {config}}}")
        app("--config-path=" + str(Path("conf").resolve()), "-m", seeds, to=f"all/{to}", main=main)

    def main(cfg):
        optzero.record(1, 1 / int(cfg.steps) + cfg.seed / 1000)

    Path("conf").mkdir()
    sweep("a", "steps: 4", "seed=0,1")
    sweep("b", "steps: 64", "seed=2")
    sweep("c", "steps: 4", "seed=3")
    assert ranked("steps", "finished_seeds") == [("64", "1"), ("4", "3")]
    for seed, steps in enumerate(["2", "1"]):
        monkeypatch.setenv("STEPS", steps)
        sweep(f"d{seed}", "steps: '${oc.env:STEPS}'", f"seed={seed}")
    assert ranked("$STEPS", "finished_seeds")[2:] == [("2", "1"), ("1", "1")]


@pytest.mark.usefixtures("no_figures")
def test_without_a_saved_config_only_one_sweeps_seeds_are_pooled(app):
    for to, seeds in (("all/a", "seed=0,1"), ("all/b", "seed=2")):
        app("-m", seeds, "steps=1", "hydra.output_subdir=null", to=to)
    assert ranked("finished_seeds") == [("2",), ("1",)]


@pytest.mark.usefixtures("no_figures")
def test_the_apps_own_optimizer_and_a_preset_share_their_columns(app):
    app("model.optimizer.lr=0.5", "steps=2", to="all/own")
    app("+optzero/keep@model.optimizer=sgd", "model.optimizer.lr=0.25", "steps=2", to="all/kept")
    assert ranked("optimizer", "optimizer.lr") == [("SGD", "0.5"), ("sgd", "0.25")]
    assert "model.optimizer" not in Path("all/ranking.csv").read_text()
    assert "also differ" not in Path("all/report.html").read_text()


@pytest.mark.usefixtures("no_figures")
def test_a_further_metric_can_rank_the_runs_and_ends_none(app, metrics, capsys):
    def main(cfg):
        for step in range(3):
            optzero.record(step, cfg.seed + 1 / (step + 1), metric="loss")
            optzero.record(step, cfg.steps * 100**step, metric="distance")

    assert app("-m", "steps=2,1", main=main).code == 0
    assert [(p["loss"], p["distance"]) for p in metrics("out/1")["history"][1:]] == [
        (1 / 2, 100),
        (1 / 3, 10_000),
    ]
    assert report.main(["out", "--metric", "distance"]) == 0
    assert "The best setting ran in out/1." in capsys.readouterr().out


def test_a_crash_is_recorded_and_not_hidden(app, metrics):
    def main(_):
        optzero.record(0, 1)
        raise RuntimeError("out of coffee")

    assert app(main=main).code == 1
    assert (metrics()["status"], metrics()["reason"]) == ("failed", "RuntimeError('out of coffee')")


def test_bad_arguments_are_named(app):
    assert "value must be one number" in app(main=recording(torch.ones(2))).err

    def by_epoch(_):
        for step in (0, 10, 0):
            optzero.record(step, 1)

    assert "step 0 after step 10" in app(main=by_epoch).err
    assert "keeps seconds itself" in app(main=recording(1, metric="seconds"), to="clock").err

    def apart(_):
        optzero.record(0, 1, metric="train_loss")
        optzero.record(5, 1, metric="loss")

    assert "loss at step 5, where it has no train_loss" in app(main=apart, to="apart").err


def test_no_file_is_overwritten(app, metrics):
    app()
    before = metrics()
    assert "holds a run with other settings" in app("steps=3").err
    assert metrics() == before

    def writes_its_own(_):
        optzero.record(0, 1)
        Path("own/metrics.json").write_text(json.dumps({"mine": 1}))

    with pytest.warns(UserWarning, match="is not a record"):
        app(main=writes_its_own, to="own")
    assert metrics("own") == {"mine": 1}
    assert [run.record.score for run in survey(Path("own")).runs] == [1]


def test_without_hydra_it_says_that_it_does_nothing(run):
    with pytest.warns(optzero.ChainWarning, match="outside a function marked @hydra.main"):
        optzero.record(0, float("nan"))
    assert list(Path().iterdir()) == []


def test_neither_it_nor_the_sweeper_makes_an_import_heavy(spawn):
    probe = "import sys, {}; print([m for m in {} if m in sys.modules])"
    plugin = probe.format("hydra_plugins.optzero_sweeper", ("torch", "optuna", "optzero"))
    assert spawn("-c", plugin).out == "[]\n"
    assert spawn("-c", probe.format("optzero", ("hydra", "optuna", "rich"))).out == "[]\n"


def test_several_processes_end_together_if_all_record(spawn, metrics):
    def start(rank):
        words = ["+all_ranks=true,false", "hydra.sweep.dir=out", "-m"]
        return spawn("-m", "tests.lab.tuned.two_ranks", *words, RANK=str(rank))

    for folder in ("out/0", "out/1"):
        Limits(ceiling=10).save(Path(folder))
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(start, range(2)))
    for done in ranks:
        assert done.code == 0, done.err
        passed = re.findall(r"passed (\w+ \d)", done.out)
        assert passed == ["True 0", "True 1", "False 0", "False 1", "False 2", "False 3"]
    assert (metrics("out/0")["status"], metrics("out/0")["step"]) == ("diverged", 2)
    assert (metrics("out/1")["status"], metrics("out/1")["step"]) == ("finished", 3)
    assert "with all_ranks=True" in ranks[0].err
