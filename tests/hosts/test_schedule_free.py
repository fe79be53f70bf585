"""Under Lightning, a schedule-free chain validates, saves and ends on its averaged weights."""

import pytest
import torch

import optzero
from tests.hosts.apps.regression import assert_same, batches, compose, network, train, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)"),
    pytest.mark.filterwarnings("error:This chain is schedule-free"),
]


@pytest.fixture
def spec():
    return optzero.Spec(preset="schedule_free_adamw")


@pytest.fixture
def callback():
    from optzero.lightning import SwitchModes

    return SwitchModes()


def averaged(steps, **settings):
    """The weights on which the authors' optimizer evaluates after so many steps."""
    from schedulefree import AdamWScheduleFree

    model = network()
    optimizer = AdamWScheduleFree(model.parameters(), **settings)
    optimizer.train()
    train(model, optimizer, (batches(4) * 3)[:steps])
    optimizer.eval()
    return weights(model)


def test_two_overrides_and_no_code(lit):
    cfg = compose(
        "inline",
        "+optzero@model.optimizer=schedule_free_adamw",
        "+callbacks.modes._target_=optzero.lightning.SwitchModes",
    )
    model = lit.run(cfg).model
    expected = [averaged(steps, eps=1e-6) for steps in (0, 4, 8)]  # The first is the sanity check.
    assert_same(model.validated, expected)
    assert_same(weights(model), expected[-1])


def test_a_checkpoint_between_validations_holds_the_average_and_resumes(lit, spec, callback):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(".", "run", every_n_train_steps=4, save_on_train_epoch_end=False)
    options = {"limit_val_batches": 0, "enable_checkpointing": True}
    lit.fit(lit.Regressor(spec), batches(4), callbacks=[callback, saver], **options)
    model = lit.Regressor.load_from_checkpoint("run.ckpt")
    assert_same(weights(model), averaged(4))

    options = {"limit_val_batches": 0, "max_epochs": 3, "callbacks": [callback]}
    lit.fit(model, batches(4), {"ckpt_path": "run.ckpt"}, **options)
    assert_same(weights(model), averaged(12))


def test_the_hosts_own_hooks_do_as_well(lit, spec):
    class Switches(lit.Regressor):
        def on_train_batch_start(self, *_):
            self.optimizers().train()

        def on_validation_start(self):
            self.optimizers().eval()

    model = Switches(spec)
    trainer = lit.fit(model, batches(4), max_epochs=2)
    assert_same(model.validated, [averaged(steps) for steps in (0, 4, 8)])
    assert not trainer.optimizers[0].training


def test_without_either_the_user_is_told_once(lit, spec):
    with pytest.warns(optzero.ChainWarning, match="optzero.lightning.SwitchModes") as said:
        lit.fit(lit.Regressor(spec), batches(4))
    assert sum(warning.category is optzero.ChainWarning for warning in said) == 1


def test_the_callback_leaves_other_optimizers_alone(lit, callback):
    plain = network()
    expected = train(plain, torch.optim.AdamW(plain.parameters()), batches(4))
    for factory in (torch.optim.AdamW, optzero.Spec(preset="adamw")):
        model = lit.Regressor(factory)
        lit.fit(model, batches(4), callbacks=[callback])
        assert_same(weights(model), expected)


def test_the_package_called_pytorch_lightning(lit, spec, callback):
    import pytorch_lightning

    class Regressor(pytorch_lightning.LightningModule):
        training_step = lit.Regressor.training_step
        configure_optimizers = lit.Regressor.configure_optimizers

    model = Regressor()
    model.net, model.factories = network(), (spec, None)
    lit.fit(model, batches(4), package=pytorch_lightning, callbacks=[callback], limit_val_batches=0)
    assert_same(weights(model), averaged(4))
