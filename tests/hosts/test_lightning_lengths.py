"""Under Lightning, `total_steps: auto` ends each optimizer's schedule with the run."""

import csv
from pathlib import Path

import pytest
import torch

import optzero
from tests.hosts.apps.regression import assert_same, batches, loss_of, network, train, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|is smaller than)"),
    pytest.mark.filterwarnings("error::optzero.ChainWarning"),
]

DECAYS = optzero.Spec(preset="adamw", total_steps="auto", schedules={"lr": {"decay": "linear"}})


def decayed(data):
    """The weights after torch's AdamW, with a linear decay over these batches."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(data))
    return train(model, optimizer, data, scheduler)


def gan(lit, spec, *patterns):
    """A module with an optimizer for each pattern, which says how often that steps on a batch."""

    class Gan(lit.Regressor):
        automatic_optimization = False

        def configure_optimizers(self):
            self.rates = [[] for _ in patterns]
            return [spec(net) for net in self.nets]

        def training_step(self, batch, index):
            for number, optimizer in enumerate(self.optimizers()):
                for _ in range(patterns[number](index)):
                    optimizer.zero_grad()
                    self.manual_backward(loss_of(self.nets[number], batch))
                    optimizer.step()
                    self.rates[number].append(optimizer.param_groups[0]["scheduled_lr"] / 1e-3)

    model = Gan(spec)
    model.nets = torch.nn.ModuleList(network() for _ in patterns)
    return model


def test_the_length_is_supplied_and_the_values_are_logged(lit):
    from lightning.pytorch.loggers import CSVLogger

    model = lit.Regressor(DECAYS)
    options = {"logger": CSVLogger(".", ""), "log_every_n_steps": 2}
    lit.fit(model, batches(4), max_epochs=2, **options)
    assert_same(weights(model), decayed(batches(4) * 2))
    rows = csv.DictReader(Path("version_0/metrics.csv").read_text().splitlines())
    logged = {int(row["step"]): float(row["optzero/lr"]) for row in rows if row["optzero/lr"]}
    assert logged == pytest.approx({step: 1e-3 * (1 - step / 8) for step in (1, 3, 5, 7)})


@pytest.mark.parametrize("by", ["trainer", "chain"])
def test_accumulated_batches_are_one_step(lit, by):
    config = {"prepend": [{"GradientAccumulation": 2}]} if by == "chain" else {}
    model = lit.Regressor(optzero.Spec.load(DECAYS, **config))
    lit.fit(model, batches(8), accumulate_grad_batches=2 if by == "trainer" else 1)
    pairs = zip(batches(8)[::2], batches(8)[1::2], strict=True)
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
    assert_same(weights(model), decayed(joined))


def test_a_finished_run_is_made_longer(lit):
    lit.fit(lit.Regressor(DECAYS), batches(4)).save_checkpoint("run.ckpt")
    trainer = lit.fit(lit.Regressor(DECAYS), batches(4), {"ckpt_path": "run.ckpt"}, max_epochs=2)
    assert trainer.optimizers[0].param_groups[0]["scheduled_lr"] == pytest.approx(1e-3 / 8)


def test_a_length_that_the_user_has_set_holds_also_after_a_resume(lit):
    def of_eight(params):
        optimizer = DECAYS(params)
        optimizer.total_steps = 8
        return optimizer

    for epochs, resume in [(1, {}), (2, {"ckpt_path": "run.ckpt"})]:
        model = lit.Regressor(None)
        model.factories = of_eight, None
        trainer = lit.fit(model, batches(2), resume, max_epochs=epochs)
        trainer.save_checkpoint("run.ckpt")
        rate = trainer.optimizers[0].param_groups[0]["scheduled_lr"]
        assert rate == pytest.approx(1e-3 * (1 - (2 * epochs - 1) / 8))


def test_a_trial_run_is_too_short_for_a_schedule_and_runs(lit):
    model = lit.Regressor(optzero.Spec.load(DECAYS, **{"schedules.lr.warmup": 100}))
    assert lit.fit(model, batches(4), fast_dev_run=True).global_step == 1


def test_an_endless_run_is_refused(lit):
    with pytest.raises(optzero.ConfigError, match="Set its max_steps"):
        lit.fit(lit.Regressor(DECAYS), batches(4), max_epochs=-1)


@pytest.mark.parametrize("limit", [{"max_steps": 16, "max_epochs": -1}, {"max_epochs": 2}])
def test_two_optimizers_share_max_steps(lit, limit):
    model = gan(lit, DECAYS, lambda _: 1, lambda _: 1)
    lit.fit(model, batches(4), limit_val_batches=0, **limit)
    assert_same([weights(net) for net in model.nets], [decayed(batches(4) * 2)] * 2)


def test_a_length_copied_from_shared_max_steps_is_pointed_out(lit):
    model = gan(lit, optzero.Spec.load(DECAYS, total_steps=8), lambda _: 1, lambda _: 1)
    with pytest.warns(optzero.ChainWarning, match="total_steps is 8.* 4 steps"):
        lit.fit(model, batches(4), limit_val_batches=0, max_steps=8)


@pytest.mark.parametrize("limit", [{"max_steps": 158, "max_epochs": -1}, {"max_epochs": 5}])
def test_optimizers_that_step_at_their_own_pace(lit, limit):
    def fit(*resume, **options):
        model = gan(lit, DECAYS, lambda _: 3, lambda index: index % 5 == 0)
        lit.fit(model, batches(10), *resume, limit_val_batches=0, **limit, **options)
        return model

    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    model = fit(callbacks=[saver], enable_checkpointing=True)
    for rates, count in zip(model.rates, (150, 10), strict=True):
        line = [1 - step / count for step in range(count)]
        # The first batch runs on a guess, and later ones within a twentieth of the rest.
        assert rates == pytest.approx(line, abs=0.06)
        assert rates[-1] == pytest.approx(line[-1], abs=0.01)
    if "max_steps" not in limit:  # With it, Lightning resumes at another batch index.
        assert torch.equal(weights(fit({"ckpt_path": "epoch=1.ckpt"}).nets), weights(model.nets))


def test_accumulation_that_grows(lit):
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    callbacks = [GradientAccumulationScheduler({1: 4})]
    trainer = lit.fit(lit.Regressor(DECAYS), batches(8), max_epochs=5, callbacks=callbacks)
    assert trainer.optimizers[0].total_steps == trainer.global_step == 16
