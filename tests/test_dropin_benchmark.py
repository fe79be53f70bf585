"""The benchmark of the drop-in: its runs are made once, and its search finds the best rate."""

import math

import pytest

from scripts.benchmarks.dropin import runs as module
from scripts.benchmarks.dropin.__main__ import main
from scripts.benchmarks.dropin.rates import best_rate
from scripts.benchmarks.dropin.runs import Result, Runs

SHORT = ["steps=12", "evals=3"]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 50)
    return tmp_path / "runs.jsonl", tmp_path / "text.txt"


def test_a_run_is_made_once_for_all_who_share_the_file(files):
    first, second = Runs(*files), Runs(*files)
    overrides = [*SHORT, "+optzero/keep@model.optimizer=muon"]
    made = first("gpt", 0, overrides)
    assert [step for step, _ in made.curve] == [4, 8, 12]
    assert made.loss == made.curve[-1][1] < math.log(65)
    assert second("gpt", 0, overrides) == made
    assert len(files[0].read_text().splitlines()) == 1
    assert second("gpt", 0, overrides, tag="again").loss == made.loss
    assert len(files[0].read_text().splitlines()) == 2


def test_a_run_that_diverges_ends_at_once(files):
    result = Runs(*files)("lstm", 0, ["host=sgd", "model.optimizer.lr=1e6"])
    assert result.loss == math.inf and result.curve[-1][0] < 5


@pytest.mark.parametrize("start", [2**-9, 2**-5, 4.0])
def test_the_best_rate_is_found_from_either_side(start):
    def runs(task, seed, overrides, tag):
        lr = float(overrides[-1].partition("=")[2])
        return Result(math.inf if lr > 0.1 else 1 + math.log2(lr * 32) ** 2, 0, [])

    assert best_rate(runs, "gpt", [0], [], start, "") == (2**-5, 1)


def test_the_table_has_the_tasks_that_were_kept_out_apart(files, monkeypatch, capsys):
    def run_app(overrides):
        with_preset = {"task=gpt": 1.0, "task=lstm": 4.0, "task=field": 0.5}[overrides[0]]
        return Result(2 * with_preset if "soap" in overrides[-1] else 2.0, 0, [])

    monkeypatch.setattr(module, "run_app", run_app)
    options = "presets --tasks gpt field lstm --hosts sgd --presets soap"
    main([*map(str, files), *options.split()])
    lines = capsys.readouterr().out.strip().splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:3]] for line in lines] == [
        ["gpt", "1.000"],
        ["lstm", "4.000"],
        ["geometric mean, design", "2.000"],
        ["field", "0.500"],
        ["geometric mean, kept out", "0.500"],
    ]
