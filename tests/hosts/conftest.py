import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def python():
    """Runs Python in a process of its own, with these folders on its path, for its output."""

    def call(*arguments, path=(ROOT,)):
        folders = filter(None, [*map(str, path), os.environ.get("PYTHONPATH")])
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return call


@pytest.fixture
def lit():
    """The Lightning app. Importing it takes seconds, which collecting the tests should not."""
    from tests.hosts.apps import lit

    return lit


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its settings in state that all its objects share."""
    from accelerate.state import AcceleratorState, GradientState

    # Each run of a Trainer would begin with a second of collecting garbage.
    monkeypatch.setattr("accelerate.utils.memory.clear_device_cache", lambda **_: None)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
