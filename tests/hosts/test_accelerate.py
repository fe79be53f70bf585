"""Chains under Accelerate."""

import pickle

import pytest
import torch

import optzero
from tests.hosts.apps.regression import assert_same, batches, loss_of, network, train, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::optzero.ChainWarning"),
    pytest.mark.usefixtures("fresh_accelerate"),
]


def accelerated(make, accumulate=1, reload_at=None):
    from accelerate import Accelerator

    def start():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
        model = network()
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
        return accelerator, *accelerator.prepare(model, optimizer, scheduler)

    accelerator, model, optimizer, scheduler = start()
    for step, batch in enumerate(batches(8)):
        if step == reload_at:
            accelerator.save_state("state")
            accelerator, model, optimizer, scheduler = start()
            accelerator.load_state("state")
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("reload_at", [None, 4])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_prepared_steps_follow_the_schedule(accumulate, reload_at):
    ours = accelerated(optzero.Spec(preset="adamw"), accumulate, reload_at)
    assert_same(ours, accelerated(torch.optim.AdamW, accumulate))


def test_a_closure_passes_through_a_prepared_optimizer():
    from accelerate import Accelerator

    accelerator, ((x, y),) = Accelerator(cpu=True), batches(1)
    model = torch.nn.Linear(3, 2, bias=False).double()
    model, optimizer = accelerator.prepare(model, optzero.build(model, chain=["Newton"], lr=1))

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, (x, y))
        accelerator.backward(loss)
        return loss

    optimizer.step(closure)
    assert_same(model.weight.detach().T, torch.linalg.lstsq(x, y).solution)


def test_a_prepared_optimizer_switches_modes():
    from accelerate import Accelerator
    from schedulefree import AdamWScheduleFree

    def run(make):
        model = network()
        model, optimizer = Accelerator(cpu=True).prepare(model, make(model.parameters()))
        optimizer.train()
        train(model, optimizer, batches(4))
        optimizer.eval()
        return weights(model)

    assert_same(run(optzero.Spec(preset="schedule_free_adamw")), run(AdamWScheduleFree))


@pytest.mark.parametrize("device_placement", [True, False])
def test_a_prepared_optimizer_takes_the_length(device_placement):
    from accelerate import Accelerator

    model, plain = network(), network()
    decays = {"total_steps": "auto", "schedules": {"lr": {"decay": "linear"}}}
    accelerator = Accelerator(cpu=True, device_placement=device_placement)
    model, optimizer = accelerator.prepare(model, optzero.build(model, preset="adamw", **decays))
    optimizer.total_steps = 4
    theirs = torch.optim.AdamW(plain.parameters())
    expected = train(plain, theirs, batches(4), torch.optim.lr_scheduler.LinearLR(theirs, 1, 0, 4))
    assert_same(train(model, optimizer, batches(4)), expected)
    assert optimizer.hyperparameters()[0]["lr"] == pytest.approx(1e-3 / 4)
    assert pickle.loads(pickle.dumps(optimizer)).total_steps == 4
