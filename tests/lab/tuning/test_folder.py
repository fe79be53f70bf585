"""Which folder a repeated command takes up."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from optzero.lab.training.ledger import Tuning
from optzero.lab.tuning.folder import claim


@pytest.mark.parametrize(
    ("template", "earlier", "is_taken"),
    [
        ("runs/${now:%Y-%m}", "app2/runs/1999-12", True),
        ("runs/${stamp}", "app2/runs/1999-12", True),
        ("../logs/${now:%Y-%m}", "logs/1999-12", True),
        ("runs/${now:%Y-%m}", "app1/runs/1999-12", False),
        ("runs/2000-01", "app2/runs/1999-12", False),
    ],
)
def test_only_this_apps_search_in_a_folder_named_by_the_time_is_taken_up(
    tmp_path, monkeypatch, template, earlier, is_taken
):
    setup_globals()
    (tmp_path / "app2").mkdir()
    monkeypatch.chdir(tmp_path / "app2")
    tuning = Tuning(task="app", maximize=False)
    tuning.save(tmp_path / earlier)
    config = OmegaConf.create({"stamp": "${now:%Y-%m}", "hydra": {"sweep": {"dir": template}}})
    assert config.stamp  # The time is now known to the config, whether its folder has it or not.
    with ExitStack() as held:
        folder, _ = claim(config, tuning, held)
    assert folder == (tmp_path / earlier if is_taken else Path(config.hydra.sweep.dir)).resolve()
