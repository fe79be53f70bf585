"""What hand-written training loops do to an optimizer, beside torch's own."""

import pytest
import torch

import optzero
from tests.hosts.apps.regression import assert_same, batches, loss_of, network, train, weights

TWINS = {
    "adamw": (torch.optim.AdamW, {"lr": 0.01}),
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.01}),
}


@pytest.fixture(params=TWINS)
def makers(request):
    """Ours, then torch's."""
    cls, settings = TWINS[request.param]
    return optzero.Spec(preset=request.param, **settings), lambda params: cls(params, **settings)


def test_options_found_in_defaults_are_written_into_groups_at_each_step(makers):
    def run(make):
        model = network()
        optimizer = make([{"params": model[i].parameters(), "lr_scale": i + 1} for i in (0, 2, 4)])
        for step, batch in enumerate(batches(6)):
            wanted = {"weight_decay": step / 10, "eps": 0.1**step, "betas": (step / 10, 0.9)}
            if optimizer.defaults.get("momentum"):
                wanted["momentum"] = 0.5 + step / 20
            for group in optimizer.param_groups:
                group.update({k: v for k, v in wanted.items() if k in optimizer.defaults})
                group["lr"] = group["lr_scale"] * 0.01 / (1 + step)
            train(model, optimizer, [batch])
        return weights(model)

    assert_same(*map(run, makers))


def test_an_lr_held_in_a_tensor_and_changed_in_place(makers):
    def run(make):
        model, lr = network(), torch.tensor(0.02, dtype=torch.float64)
        optimizer = make([{"params": model.parameters(), "lr": lr}])
        for batch in batches(4):
            train(model, optimizer, [batch])
            lr.mul_(0.5)
        return weights(model)

    assert_same(*map(run, makers))


CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="GPU"))


@pytest.mark.parametrize("target", [torch.float64, CUDA])
@pytest.mark.parametrize("steps_before", [0, 3])
def test_the_model_and_the_state_move_after_construction(makers, steps_before, target):
    def run(make):
        model = network(torch.float32)
        optimizer = make(model.parameters())
        train(model, optimizer, batches(steps_before, torch.float32))
        model.to(target)
        for state in optimizer.state.values():
            state.update({k: v.to(target) for k, v in state.items() if torch.is_tensor(v)})
        data = [(x.to(target), y.to(target)) for x, y in batches(4, torch.float32)]
        return train(model, optimizer, data)

    torch.testing.assert_close(*map(run, makers), rtol=0, atol=1e-6)  # A few roundings of float32.


def scaled_run(make, overflow_at=None):
    model, scaler = network(torch.float32), torch.amp.GradScaler("cpu", init_scale=2.0**8)
    optimizer = make(model.parameters())
    for step, batch in enumerate(batches(5, torch.float32)):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * (torch.inf if step == overflow_at else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    return weights(model), scaler.get_scale()


def test_grad_scaler_unscales_and_skips_an_overflow(makers):
    (ours, scale), (theirs, _) = (scaled_run(make, overflow_at=2) for make in makers)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    assert scale == 2.0**7


def test_grad_scaler_with_a_chain_that_needs_a_closure_is_refused():
    with pytest.raises(RuntimeError, match="SAM needs a closure.*GradScaler.*bfloat16"):
        scaled_run(optzero.Spec(preset="sam"))
