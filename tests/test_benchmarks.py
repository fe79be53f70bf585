"""The speed benchmark leaves no preset out."""

from dataclasses import replace

import pytest

from scripts.benchmarks import rows, speed


def test_every_training_preset_has_peers():
    assert sorted(rows.PRESETS) == rows.training_presets()
    assert {"adamw", "sam"} <= rows.PRESETS.keys() and "lbfgs" not in rows.PRESETS


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_row_runs(name):
    row = replace(rows.preset_row(name), model="8 tensors", changing=True)
    result = speed.race(row, "cpu", budget=0, limits=True)
    assert not result.failures
    assert result.ratios.keys() == {*row.peers, "copy", *["products"] * (name == "muon")}
