"""Files that the releases wrote. They must always open.

`kept_sweep` is from the first, with one run marked unfinished. `kept_sweep_2` is from the second:
a sweep that was interrupted and then reported (less the page's figures), and two sweeps of an app
that calls `optzero.record`, between which `steps` was edited in its config.
"""

import csv
import shutil
from pathlib import Path

import pytest
import torch

from optzero.lab import report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]
HERE = Path(__file__).parent


def ranked(key):
    assert report.main(["kept"]) == 0
    with open("kept/ranking.csv", encoding="utf-8") as file:
        return {row[key]: float(row["loss_mean"]) for row in csv.DictReader(file)}


def resume(run, kept):
    shutil.copytree(HERE / kept, "kept")
    resumed = run("--resume", "kept", to=None)
    assert resumed.code == 0, resumed.err
    assert "#0 Already done" in resumed.out
    assert "Resuming from step 2" in resumed.out


def adam_on_rosenbrock(*rates):
    x = torch.tensor([-1.2, 1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([x])
    for optimizer.param_groups[0]["lr"] in rates:
        optimizer.zero_grad()
        torch.autograd.backward(100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)
        optimizer.step()
    return (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2).item()


def test_a_sweep_of_the_first_release_resumes_and_is_ranked(run):
    resume(run, "kept_sweep")
    expected = {str(lr): adam_on_rosenbrock(lr, lr) for lr in (0.1, 0.01)}
    assert ranked("optimizer.lr") == pytest.approx(expected, rel=1e-9)


def test_a_sweep_of_the_second_resumes_on_its_schedule_and_its_report_is_replaced(run):
    resume(run, "kept_sweep_2/run")
    shutil.copy("kept/best.yaml", "kept/best-by-loss.yaml")
    factors = (0.5, 0.75, 0.5, 0.25)  # One step of warm-up, and a linear decay over four.
    expected = {str(lr): adam_on_rosenbrock(*(lr * f for f in factors)) for lr in (0.1, 0.01)}
    assert ranked("optimizer.lr") == pytest.approx(expected, rel=1e-9)
    assert "lr: 0.1\n" in Path("kept/best.yaml").read_text()
    assert "lr: 0.01\n" in Path("kept/best-by-loss.yaml").read_text()


def test_an_apps_old_records_are_pooled_by_the_configs_that_hydra_kept(run):
    shutil.copytree(HERE / "kept_sweep_2/apps", "kept")
    assert ranked("steps") == {"1": 0.5**2 / 2, "2": 0.25**2 / 2}
