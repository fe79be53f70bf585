"""The one message about the first value that is not finite."""

import warnings

import pytest
import torch
from torch import nn

import optzero
from optzero.authoring import Pointwise
from optzero.optimizer.monitor import faults
from tests.monitor.runs import network, train


class Spoil(Pointwise):
    """Divides the update by zero at step 7, where the gradient is 123."""

    def coefficients(self, state):
        return {"due": float(state.step == 7)}

    def apply(self, update, state):
        return update / (1 - state.due * (state.grad == 123).to(update.dtype))


def messages(config, edit, every, steps=12, model=None):
    model = model or network()
    optimizer = optzero.build(model.parameters(), config, lr=0.01, monitor=every)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, range(1, steps + 1), lambda step: edit(model, step))
    said = [str(each.message) for each in caught]
    return [text for text in said if text.startswith("The first")], optimizer.monitor()


def one_entry(value):
    def edit(model, step):
        if step == 7:
            model[2].weight.grad[1, 1] = value

    return edit


def all_entries(model, step):
    for param in model.parameters() if step == 7 else ():
        param.grad.fill_(torch.nan)


@pytest.mark.parametrize("every", [1, 7, 8, 100])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "config",
    [
        {"preset": "adamw"},
        {"preset": "sgd", "momentum": 0.9},
        {"preset": "muon"},
        {"preset": "adamw", "prepend": ["SkipNonFinite"]},
    ],
    ids=str,
)
def test_one_bad_entry_of_a_gradient_is_named_at_any_step(config, value, every):
    [said], monitor = messages(config, one_entry(value), every)
    assert "at step 7 from the gradient, in 2.weight. This is a bad gradient" in said
    assert monitor.first_nan == ("gradient", "2.weight")


def test_a_bad_gradient_that_a_shared_number_spreads_is_traced_to_its_parameter():
    class Spread(Pointwise):
        def apply(self, update, state):
            return update + 0 * state.sum(update)

    [said], _ = messages({"chain": ["Adam", Spread()]}, one_entry(torch.nan), 100)
    assert "at step 7 from the gradient, in 2.weight and 5 other parameters" in said


def test_after_a_bad_loss_it_names_the_last_layer():
    [said], _ = messages({"preset": "adamw"}, all_entries, 100)
    assert "at step 7 from the gradient, in 4.bias and 5 other parameters" in said


def test_a_measured_step_names_the_node_among_fused_ones():
    config = {"chain": ["Adam", Spoil(), "Identity", {"ClipValue": 1e9}, "Negate"]}
    [said], monitor = messages(config, one_entry(123), 7)
    assert "at step 7 from 1.Spoil, in 2.weight. This is a bad update" in said
    assert monitor.first_nan == ("1.Spoil", "2.weight")


def test_between_measured_steps_the_state_narrows_a_bad_update_down():
    config = {"chain": ["Adam", Spoil(), {"WeightDecay": 0.1}]}
    [said], _ = messages(config, one_entry(123), 100)
    assert "at step 7 from 0.Adam or 1.Spoil, in 2.weight" in said
    assert "The gradient was finite" in said


def test_with_no_state_to_go_by_it_does_not_guess():
    [said], _ = messages({"chain": [Spoil()]}, one_entry(123), 100)
    assert "at step 7 from the gradient or 0.Spoil, in 2.weight. To tell which" in said


def test_the_first_step_is_watched_whatever_the_interval():
    def no_gradient(model, step):
        model[2].bias.grad.zero_()

    [said], _ = messages({"preset": "adamw", "eps": 0}, no_gradient, 100, steps=1)
    assert "at step 1 from 0.Adam, in 2.bias. This is a bad update" in said


def test_a_weight_that_the_loss_does_not_use_is_found_at_the_next_measured_step():
    def edit(model, step):
        model.spare.grad = torch.full((9000,), torch.nan if step == 7 else 1).double()

    model = network()
    model.spare = nn.Parameter(torch.ones(9000).double())
    [said], _ = messages({"preset": "adamw"}, edit, 5, model=model)
    assert "between steps 6 and 9 from the gradient, in spare." in said


@pytest.mark.parametrize(
    ("prepend", "ending"),
    [([], "Either it came so, or step 6 had spoilt"), (["SkipNonFinite"], "is a bad gradient")],
)
def test_an_accelerators_probes_are_read_later(prepend, ending, monkeypatch):
    monkeypatch.setattr(faults, "_is_at_hand", lambda tensor: False)
    config = {"preset": "adamw", "prepend": prepend}
    assert len(messages(config, all_entries, 10, steps=9)[0]) == len(prepend)
    [said], _ = messages(config, all_entries, 10)
    assert "at step 7 from the gradient" in said and ending in said


def test_huge_values_and_an_infinite_mask_are_no_faults():
    def huge(model, step):
        model.mask.grad = torch.zeros(2)
        model[2].weight.grad.fill_(1e30)

    model = network(torch.float32)
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]))
    said, monitor = messages({"chain": ["Identity", "Sign"]}, huge, 2, model=model)
    assert not said and monitor.metrics["grad_norm/2.weight"] == pytest.approx(6e30)
    assert monitor.metrics["0.Identity/norm"] == pytest.approx(6e30)


def test_a_weight_that_starts_as_nan_is_blamed_itself():
    model = network()
    nn.init.constant_(model[2].bias, torch.nan)
    [said], _ = messages({"preset": "adamw"}, lambda *_: None, 100, model=model)
    assert "before step 1 from the weight, in 2.bias" in said
