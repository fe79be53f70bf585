import pytest
import pytorch_optimizer as peer
import torch

import optzero
from tests.nodes.twins import Twin, assert_same

ASAM = {"chain": [{"ASAM": {"eta": 0}}, "Adam", "WeightDecay"], "lr": 1e-3, "weight_decay": 0.01}


@pytest.mark.parametrize(
    ("config", "options"), [({"preset": "sam"}, {}), (ASAM, {"rho": 0.5, "adaptive": True})]
)
def test_the_peers_trajectory_in_two_evaluations_a_step(config, options):
    ours = Twin(config)
    theirs = Twin(lambda params: peer.SAM(params, torch.optim.AdamW, **options))
    expected = []
    for _ in range(20):
        theirs.closure()  # It starts from a gradient that is already there.
        expected.append(theirs.path(1))
    assert_same(ours.path(20), torch.cat(expected))
    assert ours.opt.evaluations == 40


def test_asam_perturbs_a_weight_at_zero():
    # T = (1, 2) and g = (3, 2), so the perturbation is 5 * (3, 8) / 5.
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    opt = optzero.build([x], chain=[{"ASAM": {"rho": 5, "eta": 1}}], lr=1)
    loss = opt.step(lambda: (x - torch.tensor([-3.0, -1.0])).square().sum() / 2)
    assert x.tolist() == [0 - (3 + 3), 1 - (2 + 8)]
    assert loss.item() == 6.5
