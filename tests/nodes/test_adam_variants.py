from functools import partial

import pytest
import torch

from tests.nodes.twins import assert_same_path

NAMES = ["NAdam", "RAdam", "Adamax", "Adadelta"]


@pytest.fixture(autouse=True)
def float64_by_default():
    """Otherwise torch's NAdam keeps its product of momenta in float32."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", NAMES)
def test_a_preset_has_the_defaults_of_torch(name):
    assert_same_path({"preset": name.lower()}, getattr(torch.optim, name))


@pytest.mark.parametrize("name", NAMES)
def test_torchs_words_mean_what_they_do_there(name):
    words = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-2}
    words |= {} if name == "Adadelta" else {"betas": (0.7, 0.9)}
    assert_same_path(
        {"preset": name.lower(), **words}, partial(getattr(torch.optim, name), **words)
    )


def test_nadam_with_decoupled_decay_and_a_faster_schedule():
    words = {"lr": 0.05, "weight_decay": 0.1}
    assert_same_path(
        {"chain": [{"NAdam": {"momentum_decay": 0.5}}, "WeightDecay"], **words},
        partial(torch.optim.NAdam, momentum_decay=0.5, decoupled_weight_decay=True, **words),
    )


def test_adadelta_with_a_short_memory():
    assert_same_path(
        {"chain": [{"Adadelta": {"rho": 0.5}}], "lr": 1}, partial(torch.optim.Adadelta, rho=0.5)
    )
