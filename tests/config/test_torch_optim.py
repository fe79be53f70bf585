"""Each optimizer of `torch.optim`, with each of its settings, as a chain and as a checkpoint."""

import copy

import pytest
import torch

import optzero
from optzero.config import torch_optim

SETTINGS = {
    "SGD": [
        {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
        {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    ],
    "Adam": [
        {"lr": 0.05, "betas": [0.8, 0.5], "eps": 0.01, "amsgrad": True, "weight_decay": 0.1},
        {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
    ],
    "AdamW": [
        {"lr": 0.05, "betas": [0.8, 0.5], "eps": 0.01, "amsgrad": True},
        {"weight_decay": 0.3, "maximize": True},
    ],
    "RMSprop": [
        {"lr": 0.02, "alpha": 0.9, "centered": True, "momentum": 0.5, "eps": 0.01},
        {"weight_decay": 0.1, "maximize": True},
    ],
    "Adagrad": [
        {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01},
        {"weight_decay": 0.1, "maximize": True},
    ],
    "Adadelta": [{"lr": 5e-5, "rho": 0.7, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}],
    "Adamax": [
        {"lr": 0.05, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.1, "maximize": True}
    ],
    "NAdam": [
        {"lr": 0.05, "betas": [0.8, 0.9], "eps": 0.01, "momentum_decay": 0.5, "weight_decay": 0.1},
        {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
    ],
    "RAdam": [
        {"lr": 0.05, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.1},
        {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
    ],
    "Rprop": [{"lr": 0.03, "etas": [0.3, 1.5], "step_sizes": [0.01, 0.05], "maximize": True}],
    "Adafactor": [
        {"lr": 0.05, "beta2_decay": -0.5, "eps": [0.5, 2.0], "d": 1.5, "weight_decay": 0.1},
        {"maximize": True},
    ],
    "Muon": [
        {"lr": 0.05, "momentum": 0.5, "nesterov": False, "ns_steps": 2, "weight_decay": 0.3},
        {"ns_coefficients": [1.5, -0.5, 0.0], "adjust_lr_fn": "match_rms_adamw", "eps": 3.0},
    ],
    "SparseAdam": [{"lr": 0.05, "betas": [0.8, 0.9], "eps": 0.01, "maximize": True}],
}
CASES = [
    pytest.param(name, settings, id=f"{name}-{index}")
    for name, sets in SETTINGS.items()
    for index, settings in enumerate([{}, *sets])
]


def weights():
    return torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def moved(optimizer, steps=range(12), sparse=False):
    """How far these steps take the optimizer's one matrix."""
    (param,) = optimizer.param_groups[0]["params"]
    start = param.detach().clone()
    for step in steps:
        noise = torch.Generator().manual_seed(step + 1)
        grad = torch.randn(6, 4, dtype=torch.float64, generator=noise) + 0.5
        if sparse:
            grad[step % 6] = 0
        param.grad = grad.to_sparse(1) if sparse else grad
        optimizer.step()
    return param.detach() - start


def assert_takes_torchs_steps(make, name, settings):
    ours = moved(make([weights().requires_grad_()]), sparse=name == "SparseAdam")
    torchs = getattr(torch.optim, name)([weights().requires_grad_()], **settings)
    assert_same_steps(ours, moved(torchs, sparse=name == "SparseAdam"), name)


def assert_same_steps(ours, theirs, name):
    # Torch's Muon iterates in bfloat16, and its NAdam keeps a product in float32.
    bound = {"Muon": 0.04, "NAdam": 1e-6}.get(name, 1e-9)
    assert (ours - theirs).norm() < bound * theirs.norm()


@pytest.mark.filterwarnings("error::optzero.ChainWarning")
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_the_chain_takes_torchs_steps(name, settings):
    assert_takes_torchs_steps(optzero.Spec(**torch_optim.config(name, settings)), name, settings)


@pytest.mark.parametrize("name", SETTINGS)
def test_no_setting_of_torchs_is_left_untried(name):
    tried = {key for settings in SETTINGS[name] for key in settings}
    tried |= {"foreach", "fused", "capturable", "differentiable"}
    assert torch_optim.defaults(name).keys() <= tried


LATER = ("foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay")


@pytest.mark.filterwarnings("ignore:The checkpoint does not say")
@pytest.mark.parametrize(("name", "settings"), [c for c in CASES if c.values[0] != "SparseAdam"])
def test_a_checkpoint_goes_on_without_the_keys_that_older_releases_lack(name, settings):
    torchs = getattr(torch.optim, name)([theirs := weights().requires_grad_()], **settings)
    moved(torchs, range(6))
    saved = copy.deepcopy(torchs.state_dict())
    for key in LATER:
        if key not in settings:
            saved["param_groups"][0].pop(key, None)
    config = torch_optim.config(name, settings)
    ours = optzero.build([theirs.detach().clone().requires_grad_()], config)
    ours.load_state_dict(saved)
    assert_same_steps(moved(ours, range(6, 12)), moved(torchs, range(6, 12)), name)


@pytest.mark.parametrize(
    ("extra", "buffers"),
    [({}, ["exp_avg"]), ({"correct_bias": True}, ["exp_avg", "exp_avg_sq"])],
    ids=["Lion", "the AdamW of transformers"],
)
def test_another_packages_checkpoint_is_not_taken_for_torchs(extra, buffers):
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0}
    saved = {"state": {0: dict.fromkeys(buffers, weights())}, "param_groups": [group | extra]}
    with pytest.raises(ValueError, match="not of these in torch.optim"):
        optzero.build([weights().requires_grad_()], preset="radam").load_state_dict(saved)
