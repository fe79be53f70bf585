"""Under Lightning, a chain with evaluation weights validates, saves and ends on them."""

import pickle
from importlib import import_module

import pytest
import torch

import optzero
from tests.hosts.apps.regression import (
    assert_same,
    averaged,
    batches,
    compose,
    loss_of,
    network,
    train,
    weights,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)"),
    pytest.mark.filterwarnings("error::optzero.ChainWarning"),
]

FREE = optzero.Spec(preset="schedule_free_adamw")


def saved_weights(path):
    saved = torch.load(path, weights_only=False)["state_dict"]
    return torch.cat([tensor.flatten() for tensor in saved.values()])


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize("setting", ["alone", "named callbacks", "no entry point"])
def test_validation_checkpoint_and_end_have_the_average(lit, name, setting, monkeypatch):
    from optzero.lightning import FollowTrainer, SwitchModes

    package = import_module(name)
    if setting == "no entry point":
        monkeypatch.setattr("optzero_lightning._Lookout.on_fit_start", lambda *_: None)
    named = setting == "named callbacks"
    callbacks = [SwitchModes(), FollowTrainer()] if named else []
    model = lit.in_package(package)(FREE)
    trainer = lit.fit(model, batches(4), package=package, max_epochs=2, callbacks=callbacks)
    expected = [averaged(steps) for steps in (0, 4, 8)]  # The first is the sanity check.
    assert_same(model.validated, expected)
    assert_same(weights(model), expected[-1])
    trainer.save_checkpoint("run.ckpt")
    assert_same(saved_weights("run.ckpt"), expected[-1])
    assert [type(each).__name__ for each in trainer.callbacks] == [
        "FollowTrainer",
        "OptzeroLookout",
    ]
    if not named:  # Lightning gives named ones a reference to the module.
        assert type(pickle.loads(pickle.dumps(trainer.callbacks[0]))) is type(trainer.callbacks[0])


def test_a_callback_from_the_hosts_config(lit):
    cfg = compose(
        "inline",
        "+optzero@model.optimizer=schedule_free_adamw",
        "+callbacks.modes._target_=optzero.lightning.SwitchModes",
    )
    assert_same(weights(lit.run(cfg).model), averaged(8, eps=1e-6))


def test_a_moving_average_of_the_weights(lit):
    plain = network()
    optimizer = torch.optim.AdamW(plain.parameters())
    mean = train(plain, optimizer, batches(4)[:1])
    for batch in batches(4)[1:]:
        mean = 0.75 * mean + 0.25 * train(plain, optimizer, [batch])
    model = lit.Regressor(optzero.Spec(preset="adamw", append=[{"WeightEMA": 0.75}]))
    lit.fit(model, batches(4))
    assert_same([model.validated[-1], weights(model)], [mean, mean])


def test_a_checkpoint_of_the_weights_alone_holds_the_average(lit):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(
        ".", "{step}", save_top_k=-1, save_weights_only=True, every_n_train_steps=2
    )
    lit.fit(model := lit.Regressor(FREE), batches(4), callbacks=[saver], enable_checkpointing=True)
    assert_same(saved_weights("step=2.ckpt"), averaged(2))
    assert_same(weights(model), averaged(4))


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("manual", [False, True])
def test_a_checkpoint_in_mid_epoch_holds_the_average_and_resumes(lit, manual):
    from lightning.pytorch.callbacks import Callback

    class Saves(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    class Repeats(lit.Regressor):
        automatic_optimization = not manual

        def training_step(self, _, index):  # Lightning would start the data again.
            loss = loss_of(self.net, batches(4)[self.global_step % 4])
            if not manual:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            return self.optimizers().step()

    lit.fit(Repeats(FREE), batches(4), callbacks=[Saves()], limit_val_batches=0)
    assert_same(saved_weights("2.ckpt"), averaged(2))
    model = Repeats(FREE)
    lit.fit(model, batches(4), {"ckpt_path": "2.ckpt"}, max_epochs=3, max_steps=7)
    assert_same(weights(model), averaged(7))


@pytest.mark.parametrize("failure", [None, OSError, KeyboardInterrupt])
def test_what_follows_a_fit_sees_the_average_or_the_checkpoint(lit, failure):
    from lightning import Trainer
    from torch.utils.data import DataLoader

    class Model(lit.Regressor):
        def on_train_batch_start(self, batch, index):
            if failure and self.global_step == 6:
                raise failure

        def on_train_epoch_end(self):
            self.validated.append(weights(self))  # As if to export the model.
            self.trainer.save_checkpoint(f"{self.global_step}.ckpt")

        def predict_step(self, *_):
            return weights(self)

        test_step = lit.Regressor.validation_step

    model, data = Model(FREE), DataLoader(batches(4), batch_size=None)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, **options)
    try:
        trainer.fit(model, data)
    except (OSError, SystemExit):
        assert failure
    first, last = averaged(4), averaged(6 if failure else 8)
    assert_same(model.validated[0], first)
    assert_same(trainer.predict(model, data)[0], last)
    for run, path, expected in [(trainer.test, None, last), (trainer.validate, "4.ckpt", first)]:
        run(model, data, ckpt_path=path, verbose=False)
        assert_same(model.validated[-1], expected)


def test_the_hosts_own_hooks_do_no_harm(lit):
    class Switches(lit.Regressor):
        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_validation_start(self):
            self.optimizers().eval()

    model = Switches(FREE)
    lit.fit(model, batches(4), max_epochs=2)
    assert_same(model.validated, [averaged(steps) for steps in (0, 4, 8)])


def test_a_torch_optimizer_with_modes_is_left_alone(lit):
    from schedulefree import AdamWScheduleFree

    from optzero.lightning import SwitchModes

    def started(params):
        optimizer = AdamWScheduleFree(params)
        optimizer.train()
        return optimizer

    model, plain = lit.Regressor(started), network()
    lit.fit(model, batches(4), callbacks=[SwitchModes()])
    assert_same(weights(model), train(plain, started(plain.parameters()), batches(4)))


SPAWNED = """
import torch, optzero
from lightning.pytorch.callbacks import ModelCheckpoint
from tests.hosts.apps import lit
from tests.hosts.apps.regression import batches, weights

schedules = {"lr": {"warmup": 0.5}}
model = lit.Regressor(
    optzero.Spec(preset="schedule_free_adamw", total_steps="auto", schedules=schedules)
)
options = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
saver = ModelCheckpoint(".", "run")
lit.fit(model, batches(4), callbacks=[saver], enable_checkpointing=True, **options)
torch.save(weights(model), "ended.pt")
"""


def test_spawned_workers_need_no_callback_either(python):
    python("-c", SPAWNED)
    expected = averaged(4, warmup_steps=2)  # Both ranks have the same data.
    assert_same([torch.load("ended.pt"), saved_weights("run.ckpt")], [expected, expected])


def test_fabric_is_a_plain_loop():
    from lightning import Fabric

    def start():
        fabric, model = Fabric(accelerator="cpu"), network()
        config = {"total_steps": "auto", "schedules": {"lr": {"warmup": 0.5}}}
        model, optimizer = fabric.setup(model, FREE(model, **config))
        optimizer.total_steps = 8
        return fabric, {"model": model, "optimizer": optimizer}

    for steps in (4, 8):
        fabric, state = start()
        if steps == 8:
            fabric.load("run.ckpt", state)
        state["optimizer"].train()
        train(*state.values(), batches(4))
        state["optimizer"].eval()
        fabric.save("run.ckpt", state)
        saved = torch.cat([t.flatten() for t in torch.load("run.ckpt")["model"].values()])
        assert_same(saved, averaged(steps, warmup_steps=4))
