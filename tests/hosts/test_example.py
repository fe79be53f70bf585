"""The example app, which is also a plain host for `optzero/keep` under Hydra's launchers."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
APP = ROOT / "examples/language_model/train.py"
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
