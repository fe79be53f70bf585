"""Lightning's Tuner, its CLI and its spawned workers."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from hydra.utils import instantiate

import optzero
from tests.hosts.apps.regression import assert_same, batches, compose, weights

pytestmark = pytest.mark.slow


def tuned(lit, tool, **config):
    from lightning import Trainer
    from lightning.pytorch.tuner import Tuner

    class Tunable(lit.Regressor):
        lr, batch_size = 0.01, 2

        def train_dataloader(self):
            rows = [row for x, y in batches(4) for row in zip(x, y, strict=True)]
            return torch.utils.data.DataLoader(rows, self.batch_size)

        val_dataloader = train_dataloader

    model = Tunable(optzero.Spec(preset="schedule_free_adamw", **config))
    trainer = Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    limit = {"num_training": 30} if tool == "lr_find" else {"max_trials": 2}
    return trainer, model, getattr(Tuner(trainer), tool)(model, **limit)


@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_runs_a_chain_with_modes_and_no_length_yet(tool, lit):
    schedules = {"eps": {"decay": "linear", "end_factor": 0.5}}
    trainer, model, found = tuned(lit, tool, total_steps="auto", schedules=schedules)
    assert len(found.results["loss"]) > 5 if tool == "lr_find" else found > 2
    trainer.fit(model)
    assert trainer.optimizers[0].total_steps == trainer.global_step > 0
    assert not trainer.optimizers[0].training


def test_lr_find_refuses_a_schedule_that_would_bend_its_curve(lit):
    with pytest.raises(optzero.ConfigError, match="lr_find sets the learning rate"):
        tuned(lit, "lr_find", schedules={"lr": {"warmup": 100}})


def test_swa_has_its_own_rate_or_is_refused(lit):
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    def fit(factory):
        model, swa = lit.Regressor(factory), StochasticWeightAveraging(5e-3, 2, 1)
        lit.fit(model, batches(2), max_epochs=4, callbacks=[swa])
        return weights(model)

    assert_same(fit(optzero.Spec(preset="adamw")), fit(torch.optim.AdamW))
    decays = {"total_steps": "auto", "schedules": {"lr": {"decay": "cosine"}}}
    for config in (decays, {"append": [{"Schedule": 8}]}):
        with pytest.raises(optzero.ConfigError, match="Remove that schedule"):
            fit(optzero.Spec(preset="adamw", **config))
    with pytest.raises(optzero.ConfigError, match="Remove that callback"):
        fit(optzero.Spec(preset="schedule_free_adamw"))


WITHOUT_OPTZERO = """
import logging, pickle, sys, torch, lightning, pytorch_lightning
from tests.hosts.apps import lit
from tests.hosts.apps.regression import batches

said = []
logging.Logger.callHandlers = lambda _, record: said.append(record.getMessage())
for package in (lightning, pytorch_lightning):
    trainer = lit.fit(lit.in_package(package)(torch.optim.AdamW), batches(2), package=package)
    (callback,) = trainer.callbacks
    assert type(pickle.loads(pickle.dumps(callback))) is type(callback)
    trainer.save_checkpoint("run.ckpt")
    assert b"ptzero" not in open("run.ckpt", "rb").read()
    assert set(trainer.callback_metrics) == {"loss", "validation"}
assert said and not any("entry point" in line for line in said), said
print(sorted(name for name in sys.modules if name.startswith("optzero")))
"""


def test_a_run_without_optzero_imports_logs_and_saves_nothing_of_it(python):
    assert python("-c", WITHOUT_OPTZERO).strip() == "['optzero_lightning']"


def test_the_cli_takes_a_preset_and_reads_its_own_dump(lit, monkeypatch):
    from lightning import LightningModule
    from lightning.pytorch.cli import LightningCLI

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

    monkeypatch.setattr("sys.argv", ["train.py"])
    text = "optimizer: {class_path: optzero.Optimizer, init_args: {preset: soap, lr: 0.02}}"
    for _ in range(2):
        Path("cli.yaml").write_text(text)
        cli = LightningCLI(Model, args=["--config", "cli.yaml"], run=False)
        assert cli.model.configure_optimizers().spec == optzero.Spec(preset="soap", lr=0.02)
        text = cli.parser.dump(cli.config)


def test_a_run_is_recorded_under_ddp_spawn(python):
    printed = python(
        *("-m", "tests.hosts.apps.lit", "+optzero/keep@model.optimizer=soap", "hydra.run.dir=out"),
        *("+trainer.strategy=ddp_spawn", "+trainer.devices=2"),
        "+callbacks.record={_target_: optzero.lightning.RecordRun, metric: validation}",
        "+callbacks.record.maximize=false",
    )
    record = json.loads(Path("out/metrics.json").read_text())
    assert record["status"] == "finished" and record["labels"]["optimizer"] == "soap"
    assert record["optimizer"]["lr"] == 3e-3
    assert printed.count("It replaces torch.optim.AdamW(") == 1


def test_a_run_saved_with_torchs_adamw_continues_after_one_override(lit):
    def fit(epochs, *overrides, **resume):
        scheduler = "{_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 3}"
        model = instantiate(compose("inline", f"model.scheduler={scheduler}", *overrides).model)
        return model, lit.fit(model, batches(4), resume, max_epochs=epochs)

    fit(1)[1].save_checkpoint("torch.ckpt")
    override = "+optzero/keep@model.optimizer=adamw"
    with warnings.catch_warnings():
        warnings.simplefilter("error", optzero.ChainWarning)
        model, trainer = fit(2, override, ckpt_path="torch.ckpt", weights_only=False)
    assert isinstance(trainer.optimizers[0], optzero.Modular)
    assert_same(weights(model), weights(fit(2)[0]))
