"""`optzero.record` in an app that is not being tuned."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import optzero
from optzero.lab import report

pytestmark = pytest.mark.slow


def recording(*values, **options):
    def main(_):
        for step, value in enumerate(values):
            optzero.record(step, value, **options)

    return main


def test_a_grid_goes_on_past_a_diverging_run_and_is_ranked(app, metrics, capsys):
    done = app("-m", "model.optimizer.lr=0.1,5,0.5", "steps=6")
    assert (done.code, done.err) == (0, "")
    assert [p["value"] for p in metrics("out/0")["history"]] == pytest.approx(
        [0.81**step / 2 for step in range(7)]
    )
    # The loss goes 0.5, 8, 128.
    assert [metrics("out/1")[key] for key in ("status", "step")] == ["diverged", 2]
    assert report.main(["out"]) == 0
    assert "The best setting ran in out/2." in capsys.readouterr().out
    assert "lr: 0.5" in Path("out/best.yaml").read_text()


@pytest.mark.parametrize(
    ("values", "options", "status", "step"),
    [
        ((4.5, 229, 1), {}, "diverged", 1),
        ((4.5, float("nan"), 1), {}, "diverged", 1),
        ((4.5, 46, 1), {"metric": "loss"}, "diverged", 1),
        ((4.5, 44, torch.tensor([1.0])), {"metric": "loss"}, "finished", 2),
        ((1, 50, 99), {}, "finished", 2),  # It may be an accuracy.
        ((1, 500, 999), {"maximize": True}, "finished", 2),
        ((-1, 20, -3), {"metric": "loss"}, "finished", 2),
    ],
)
def test_what_ends_a_run(app, metrics, values, options, status, step):
    assert app(main=recording(*values, **options)).code == 0
    assert (metrics()["status"], metrics()["step"]) == (status, step)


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

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(start, range(2)))
    for done in ranks:
        assert done.code == 0, done.err
        passed = re.findall(r"passed (\w+ \d)", done.out)
        assert passed == ["True 0", "True 1", "False 0", "False 1", "False 2", "False 3"]
    assert (metrics("out/0")["status"], metrics("out/0")["step"]) == ("diverged", 2)
    assert (metrics("out/1")["status"], metrics("out/1")["step"]) == ("finished", 3)
    assert "with all_ranks=True" in ranks[0].err
