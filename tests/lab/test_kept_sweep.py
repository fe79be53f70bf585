"""The files of a sweep from version 0.1, one run marked unfinished. They must always open."""

import csv
import shutil
from pathlib import Path

import pytest

from optzero.lab import report

pytestmark = pytest.mark.slow


def test_a_kept_sweep_resumes_and_is_ranked(run):
    shutil.copytree(Path(__file__).with_name("kept_sweep"), "kept")
    resumed = run("--resume", "kept", to=None)
    assert resumed.code == 0, resumed.err
    assert "#0 Already done" in resumed.out
    assert "Resuming from step 2" in resumed.out
    assert report.main(["kept"]) == 0
    with open("kept/ranking.csv", encoding="utf-8") as file:
        losses = {row["optimizer.lr"]: float(row["loss_mean"]) for row in csv.DictReader(file)}
    # Two steps of torch.optim.Adam on Rosenbrock's function from (-1.2, 1).
    assert losses == pytest.approx({"0.1": 6.2669258737, "0.01": 18.628486281}, rel=1e-9)
