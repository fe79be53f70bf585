import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from optzero.lab.training.ledger import trials_in

TUNE = ["-m", "hydra/sweeper=optzero"]


@pytest.fixture
def trials():
    return lambda folder="out": trials_in(Path(folder))


@pytest.fixture
def tune(app, monkeypatch, no_figures):
    """Tunes the app in tests/lab/tuned, with its runs in a thread of this process."""
    monkeypatch.setattr("optzero.lab.tuning.sweeper._LOCAL_LAUNCHERS", ())
    monkeypatch.setattr("optzero.lab.tuning.sweeper.source_files", lambda **_: [])
    monkeypatch.setattr("hydra_plugins.optzero_sweeper.job.source_files", lambda **_: [])

    def call(count, *words, presets="[sgd]", **options):
        chosen = [f"hydra.sweeper.presets={presets}"] if presets else []
        budget = [f"hydra.sweeper.n_trials={count}"] if count else []
        return app(*TUNE, *budget, *chosen, *words, **options)

    return call


class Bowl:
    """Tunes a copy of the app in `bowl`. The tuner is in this process, and each run in its own."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys
        shutil.copytree(Path(__file__).with_name("bowl"), ".", dirs_exist_ok=True)
        monkeypatch.setattr("optzero.lab.tuning.sweeper.source_files", lambda **_: [])
        monkeypatch.setattr("optzero.lab.tuning.sweeper.this_command", lambda: list(sys.argv))
        monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def words(self, count, *more, to="out"):
        settings = [f"hydra.sweeper.n_trials={count}", "hydra.sweeper.presets=[soap]"]
        return ["app.py", *TUNE, *settings, *([f"hydra.sweep.dir={to}"] if to else []), *more]

    def __call__(self, count, *more, to="out"):
        self._monkeypatch.setattr(sys, "argv", self.words(count, *more, to=to))
        self.code = 0
        try:
            runpy.run_path(str(Path("app.py").resolve()), run_name="__main__")
        except SystemExit as stop:
            self.code = stop.code
        self.out, self.err = self._capsys.readouterr()
        return self

    @property
    def starts(self):
        return list(map(json.loads, Path("starts").read_text().splitlines()))


@pytest.fixture
def bowl(run, monkeypatch, capsys, no_figures):
    return Bowl(monkeypatch, capsys)
