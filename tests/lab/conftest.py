import gc
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import hydra
import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper

from optzero.lab.hydra_app.choices import GROUPS
from optzero.lab.run import main

ROOT = Path(__file__).parents[2]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calls `optzero run` in an empty folder. Its results go to `out`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    logger, threads = logging.getLogger(), torch.get_num_threads()
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logger.level)
    # Composing configs is most of these tests' time, and this composes each job's a second time.
    monkeypatch.setattr(Sweeper, "validate_batch_is_legal", lambda *_: None)

    def call(*arguments, to="out"):
        places = [f"hydra.run.dir={to}", f"hydra.sweep.dir={to}"] if to else []
        code = main([*places, *arguments])
        return Outcome(code, *capsys.readouterr())

    gc.freeze()  # Or the collector walks all of torch again and again while Hydra copies configs.
    yield call
    gc.unfreeze()
    torch.set_num_threads(threads)
    sys.modules.pop("my_task", None)  # Two tests write a module of this name.
    for group in GROUPS:  # Other tests' apps would see this one's files.
        ConfigStore.instance().repo.pop(group, None)


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    """Runs Python in a process of its own, which can import these tests' tasks."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, **variables):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return call


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a report's time. For tests that do not look at the page."""
    monkeypatch.setattr("optzero.lab.report.figures.svg", lambda *_: "<svg></svg>")


@pytest.fixture
def metrics():
    return lambda folder="out": json.loads(Path(folder, "metrics.json").read_text())


@pytest.fixture
def weights():
    return lambda folder="out": torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["task"]


@pytest.fixture
def app(run, monkeypatch, capsys):
    """Calls the app in tests/lab/tuned, or another main function with its config."""
    from tests.lab.tuned import app

    def call(*arguments, to="out", main=app.train):
        places = [f"hydra.run.dir={to}", f"hydra.sweep.dir={to}"] if to else []
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        flags = [word for word in arguments if word.startswith("-")]
        words = [word for word in arguments if word not in flags]
        monkeypatch.setattr(sys, "argv", ["app.py", *places, *quiet, *words, *flags])
        try:
            hydra.main(str(Path(app.__file__).parent), "app", **app.BASE)(main)()
        except SystemExit as stop:
            return Outcome(stop.code, *capsys.readouterr())
        return Outcome(0, *capsys.readouterr())

    return call
