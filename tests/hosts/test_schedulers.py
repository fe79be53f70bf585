"""Under each of torch's schedulers a chain follows its torch twin, across a checkpoint too."""

import io

import pytest
import torch
from torch.optim import lr_scheduler as s
from torch.optim.swa_utils import SWALR

import optzero
from tests.hosts.apps.regression import assert_same, batches, network, train, weights

STEPS = 10
SCHEDULERS = {
    "ChainedScheduler": lambda o: s.ChainedScheduler([s.LinearLR(o), s.ExponentialLR(o, 0.9)]),
    "ConstantLR": s.ConstantLR,
    "CosineAnnealingLR": lambda o: s.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: s.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: s.CyclicLR(o, 0.001, 0.05, step_size_up=3),
    "ExponentialLR": lambda o: s.ExponentialLR(o, 0.8),
    "LambdaLR": lambda o: s.LambdaLR(o, [lambda step: step / 5, lambda step: 0.9**step]),
    "LinearLR": s.LinearLR,
    "MultiStepLR": lambda o: s.MultiStepLR(o, [2, 6]),
    "MultiplicativeLR": lambda o: s.MultiplicativeLR(o, lambda _: 0.8),
    "OneCycleLR": lambda o: s.OneCycleLR(o, 0.05, total_steps=STEPS + 1),
    "PolynomialLR": lambda o: s.PolynomialLR(o, 8, 2),
    "ReduceLROnPlateau": lambda o: s.ReduceLROnPlateau(o, patience=1),
    "SWALR": lambda o: SWALR(o, 0.001, 6),
    "SequentialLR": lambda o: s.SequentialLR(o, [s.LinearLR(o), s.StepLR(o, 2)], [5]),
    "StepLR": lambda o: s.StepLR(o, 3),
}
TWINS = {
    "adam": (torch.optim.Adam, {"lr": 0.01}),
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
}


def test_no_scheduler_is_left_out():
    assert set(s.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


def run(make_optimizer, make_scheduler, reload_at=None):
    def start():
        model = network()
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2:].parameters()}]
        optimizer = make_optimizer(groups)
        return model, optimizer, make_scheduler(optimizer)

    model, optimizer, scheduler = start()
    for step, batch in enumerate(batches(STEPS)):
        if step == reload_at:
            file = io.BytesIO()
            torch.save([part.state_dict() for part in (model, optimizer, scheduler)], file)
            file.seek(0)
            model, optimizer, scheduler = parts = start()
            for part, saved in zip(parts, torch.load(file, weights_only=True), strict=True):
                part.load_state_dict(saved)
        train(model, optimizer, [batch])
        scheduler.step(*[1.0] if isinstance(scheduler, s.ReduceLROnPlateau) else [])
    return weights(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reload_at", [None, 4])
@pytest.mark.parametrize("preset", TWINS)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_run_is_the_twins(name, preset, reload_at):
    cls, settings = TWINS[preset]
    expected = run(lambda groups: cls(groups, **settings), SCHEDULERS[name])
    assert_same(run(optzero.Spec(preset=preset, **settings), SCHEDULERS[name], reload_at), expected)
