"""Every preset for training networks works untuned."""

import pytest
import torch

import optzero
from optzero.lab.tasks.digits import Digits

# docs/choosing.md says what each of these is for instead.
OTHER_USES = {
    *("rprop", "lbfgs", "bfgs", "ssbroyden", "nonlinear_cg", "adam_then_lbfgs"),
    *("newton", "newton_cg", "newton_solver", "trust_newton", "levenberg_marquardt", "mezo"),
}
# These keep torch's timid defaults, so they run with what their comments recommend.
RECOMMENDED = {"sgd": {"lr": 0.1, "momentum": 0.9}, "muon": {"lr": 0.02}}


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(set(optzero.presets) - OTHER_USES))
def test_over_nine_in_ten_held_out_digits_are_right(preset):
    torch.manual_seed(0)
    task = Digits()
    opt = optzero.build(task, preset=preset, **RECOMMENDED.get(preset, {}))
    for step in range(400):
        batch = task.batch(step)
        opt.step(lambda batch=batch: task(*batch))
    opt.eval()
    assert task.evaluate()["accuracy"] > 0.9
