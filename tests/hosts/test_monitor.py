"""A monitor's figures in the loggers of Lightning and of the Trainer."""

import csv

import pytest
import torch

import optzero
from tests.hosts import test_trainer
from tests.hosts.apps.regression import assert_same, batches, compose, loss_of, network, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::optzero.ChainWarning"),
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|is smaller than)"),
]


def in_tensorboard(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {event.step: event.value for event in EventAccumulator(folder).Reload().Scalars(tag)}


def test_one_override_sends_them_to_lightnings_loggers(lit):
    from hydra.utils import instantiate
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    keep = "+optzero/keep@model.optimizer=adamw"
    model = instantiate(compose("inline", keep, "+model.optimizer.monitor=3").model)
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    lit.fit(model, batches(14), logger=loggers, accumulate_grad_batches=2)

    plain, expected = network(), {}
    name, weight = next(plain.named_parameters())
    optimizer = torch.optim.AdamW(plain.parameters(), 3e-3, (0.9, 0.95), 1e-6, 0.1)
    for step in range(7):  # Lightning counts from 0.
        optimizer.zero_grad()
        for batch in batches(14)[2 * step : 2 * step + 2]:
            (loss_of(plain, batch) / 2).backward()
        before = weight.detach().clone()
        optimizer.step()
        if step in (2, 5):
            expected[step] = ((weight - before).norm() / before.norm()).item()
    assert_same(weights(model), weights(plain))

    tag = f"optzero/update_ratio/net.{name}"
    with open(f"{loggers[0].log_dir}/metrics.csv") as file:
        rows = [(int(row["step"]), float(row[tag])) for row in csv.DictReader(file) if row[tag]]
    assert len(rows) == 2 and dict(rows) == pytest.approx(expected)
    assert in_tensorboard(loggers[1].log_dir, tag) == pytest.approx(expected)


@pytest.mark.usefixtures("fresh_accelerate")
def test_the_trainer_logs_them_at_their_own_steps_and_its_own_log_stays(capsys, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "board")
    settings = {"logging_steps": 3, "save_strategy": "no"}
    plain = test_trainer.trained(optzero.Spec(preset="adamw"), **settings | {"logging_steps": 1})
    make = optzero.Spec(preset="adamw", monitor=2)
    trainer = test_trainer.trained(make, report_to="tensorboard", **settings)

    def logged(trainer, key):
        return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}

    expected = {step: logged(plain, "grad_norm")[step] for step in (2, 4, 6)}
    assert logged(trainer, "optzero/grad_norm") == pytest.approx(expected)
    assert in_tensorboard("board", "train/optzero/grad_norm") == pytest.approx(expected)
    assert in_tensorboard("board", "train/optzero/update_ratio/transformer.h.0.mlp.c_fc.weight")
    assert list(logged(trainer, "loss")) == [3, 6] and "optzero/" not in capsys.readouterr().out
