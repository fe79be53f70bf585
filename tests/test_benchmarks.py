"""The speed benchmark leaves no preset out."""

from dataclasses import replace

import pytest

from scripts.benchmarks import launches, rows, speed


def test_every_training_preset_has_peers():
    assert sorted(rows.PRESETS) == rows.training_presets()
    assert {"adamw", "sam"} <= rows.PRESETS.keys() and "lbfgs" not in rows.PRESETS


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_row_runs(name):
    row = replace(rows.preset_row(name), model="8 tensors", changing=True)
    result = speed.race(row, "cpu", budget=0, limits=True)
    assert not result.failures
    assert result.ratios.keys() == {*row.peers, "copy", *["products"] * (name == "muon")}


@pytest.mark.slow
def test_in_place_a_step_moves_only_the_bytes_that_it_must():
    config = {"preset": "adamw", "compile": True}
    # AdamW reads four tensors of float32 and writes three. Buckets copy two in, and one out.
    count, size = launches.counted("8 tensors", buckets=False, **config)
    assert size == pytest.approx(4 * 7, rel=0.01)
    assert count == 8 + 1  # The step's numbers are sent ahead of the kernels.
    assert launches.counted("8 tensors", **config)[1] == pytest.approx(4 * (7 + 2 * 3), rel=0.01)
