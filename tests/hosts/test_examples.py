"""Each program in examples/ runs, and gives the result that it should."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit

import optzero

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
APP = EXAMPLES / "language_model/train.py"
OVERRIDE = re.search(r"\+optzero/keep\S+", (ROOT / "scripts/demo").read_text())[0]

pytestmark = pytest.mark.slow


def test_the_demos_override_gives_a_better_model(python):
    """Beside it runs `adamw`, which takes the steps of the app's own optimizer."""
    python(APP, "-m", f"{OVERRIDE},adamw", "steps=150", "hydra.sweep.dir=out")
    ours, own = (json.loads(Path(f"out/{job}/metrics.json").read_text()) for job in range(2))
    assert ours["history"][-1]["loss"] < 0.97 * own["history"][-1]["loss"]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_job_in_another_process_knows_what_it_replaces(python, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.removesuffix('_local')}_launcher")
    python(APP, "-m", OVERRIDE, "steps=2", f"hydra/launcher={launcher}", "hydra.sweep.dir=out")
    log = Path("out/0/train.log").read_text()
    assert "sized like [Adam" in log and "It replaces torch.optim.AdamW(lr=0.01," in log


def test_the_lightning_app_trains_better_with_the_override(python):
    sweep = "-m", "+optzero/keep@model.optimizer=adam,soap", "hydra.sweep.dir=race"
    python(EXAMPLES / "lightning_app/src/train.py", *sweep)
    own, ours = (
        json.loads(Path(f"race/{job}/metrics.json").read_text())["history"][-1] for job in range(2)
    )
    assert ours["val/loss"] < own["val/loss"] and ours["val/accuracy"] > 0.95
    assert len(list(Path("race").rglob("*.ckpt"))) == 2


def test_lora_tells_the_manuals_apart(python):
    accuracy = re.search(r"validation accuracy (\S+)", python(EXAMPLES / "lora/train.py"))[1]
    assert float(accuracy) > 0.85  # Guessing gives 0.5 ± 0.025.


def test_the_curve_fit_is_scipys():
    def peak(x, height, centre, width, background):
        return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + background

    with torch.random.fork_rng(devices=[]):
        ran = runpy.run_path(str(EXAMPLES / "curve_fit/fit.py"))
    x, y, lower, upper, truth = (ran[k].numpy() for k in ("x", "y", "LOWER", "UPPER", "TRUTH"))
    values, covariance = curve_fit(peak, x, y, truth, bounds=(lower, upper))
    assert ran["values"].tolist() == pytest.approx(values, rel=1e-5)
    assert ran["fit"].stderr.tolist() == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-4)


@pytest.mark.usefixtures("own_registry")
def test_the_own_node_trains_and_is_yogi(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "own_node")
    with torch.random.fork_rng(devices=[]):
        ran = runpy.run_path(str(EXAMPLES / "own_node/train.py"))
    assert ran["loss"] < 0.01 * ran["x"].sin().var()

    weights = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
    optimizer = optzero.build([weights], chain=["Yogi"], lr=0.1)
    x, m, v = np.arange(4.0), 0.0, 1e-6
    for t in range(1, 31):
        optimizer.zero_grad()
        optimizer.step(lambda: -weights.cos().sum())
        g = np.sin(x)
        m, v = 0.9 * m + 0.1 * g, v - 0.001 * np.sign(v - g**2) * g**2
        x = x - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
    assert weights.tolist() == pytest.approx(x, rel=1e-9)
