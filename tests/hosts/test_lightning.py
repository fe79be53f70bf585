"""Chains under Lightning's own closure, loops and checkpoints."""

import warnings
from functools import partial

import pytest
import torch

import optzero
from tests.hosts.apps.regression import (
    HYDRA_1_3,
    assert_same,
    batches,
    compose,
    loss_of,
    network,
    train_with_closure,
    weights,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec|is smaller than)"),
]

ADAMW = "+optzero@model.optimizer=adamw"
SAME_SETTINGS = ["model.optimizer.lr=3e-3", "model.optimizer.weight_decay=0.1"]
AS_SPEC = ["model.optimizer._target_=optzero.Spec", "model.optimizer._partial_=false"]
ONE_CYCLE = (
    "model.scheduler={_target_: torch.optim.lr_scheduler.OneCycleLR, _partial_: true, "
    "max_lr: 0.05, total_steps: 9}"
)


@pytest.mark.parametrize(
    "habits",
    [
        [],
        ["+trainer.accumulate_grad_batches=2"],
        ["+trainer.gradient_clip_val=0.1", "+trainer.accumulate_grad_batches=3"],
        [ONE_CYCLE],
    ],
    ids=["plain", "accumulating", "clipping", "scheduled"],
)
def test_the_app_runs_as_it_did_with_torchs_adamw(lit, habits):
    theirs = lit.run(compose("inline", *habits))
    ours = lit.run(compose("inline", *habits, ADAMW, *SAME_SETTINGS))
    assert isinstance(ours.optimizers[0], optzero.Optimizer)
    assert_same(weights(ours.model), weights(theirs.model))


def test_the_app_sweeps_presets_from_its_command_line(python):
    sweep = ["-m", "hydra.job.chdir=false", "+optzero@model.optimizer=soap,lbfgs"]
    lines = python("-m", "tests.hosts.apps.lit", *sweep).splitlines()
    soap, lbfgs = [line.split()[1:] for line in lines if line.startswith("result")]
    assert soap[0] == lbfgs[0] == "Optimizer"
    assert float(lbfgs[1]) < float(soap[1]) < loss_of(network(), batches(4)[-1])


@pytest.mark.filterwarnings("ignore:Roles are guessed")
@pytest.mark.parametrize("preset", sorted(set(optzero.presets) - {"levenberg_marquardt"}))
def test_every_preset_steps_as_in_a_plain_loop(lit, preset):
    spec, plain = optzero.Spec(preset=preset), network()
    model = lit.Regressor(spec)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Hessian products come from differences")
        lit.fit(model, batches(3), limit_val_batches=0)
    optimizer = spec(plain.parameters())
    train_with_closure(plain, optimizer, batches(3))
    optimizer.eval()
    assert torch.equal(weights(model), weights(plain))
    assert not torch.equal(weights(plain), weights(network()))


def test_newtons_first_step_solves_a_linear_regression(lit):
    model, ((x, y),) = lit.Regressor(optzero.Spec(chain=["Newton"], lr=1)), batches(1)
    model.net = torch.nn.Linear(3, 2, bias=False).double()
    lit.fit(model, [(x, y)])
    assert_same(model.net.weight.detach().T, torch.linalg.lstsq(x, y).solution)


@pytest.mark.parametrize("preset", ["lbfgs", "sam", "newton_cg"])
def test_a_chain_that_evaluates_again_refuses_accumulation(lit, preset):
    model = lit.Regressor(optzero.Spec(preset=preset))
    with pytest.raises(RuntimeError, match="accumulate_grad_batches at 1"):
        lit.fit(model, batches(4), accumulate_grad_batches=2)
    assert torch.equal(weights(model), weights(network()))


def test_a_chain_that_needs_residuals_is_refused(lit):
    model = lit.Regressor(optzero.Spec(preset="levenberg_marquardt"))
    with pytest.raises(RuntimeError, match="needs residuals"):
        lit.fit(model, batches(1))


@pytest.mark.parametrize("preset", ["newton", "newton_cg", "lbfgs", "trust_newton", "sophia"])
def test_clipping_is_refused_where_the_true_gradient_is_needed(lit, preset):
    model = lit.Regressor(optzero.Spec(preset=preset))
    with pytest.raises(optzero.ConfigError, match="Leave gradient_clip_val unset"):
        lit.fit(model, batches(1), gradient_clip_val=1)
    assert torch.equal(weights(model), weights(network()))


def test_sam_takes_clipped_gradients(lit):
    spec, plain, (batch,) = optzero.Spec(preset="sam"), network(), batches(1)
    model, optimizer = lit.Regressor(spec), spec(plain)
    lit.fit(model, [batch], gradient_clip_val=0.01)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(plain, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
        return loss

    optimizer.step(closure)
    assert_same(weights(model), weights(plain))


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("preset", ["adamw", "sam", "lbfgs", "newton_cg"])
def test_a_skipped_batch_moves_nothing(lit, preset):
    class Skips(lit.Regressor):
        def training_step(self, batch, index):
            return None if index == 1 else super().training_step(batch, index)

    spec, plain = optzero.Spec(preset=preset), network()
    model = Skips(spec)
    lit.fit(model, batches(3))
    assert torch.equal(weights(model), train_with_closure(plain, spec(plain), batches(3)[::2]))


@pytest.mark.parametrize("preset", ["adamw", "lbfgs"])
def test_bfloat16_mixed_precision(lit, preset):
    model, (batch,) = lit.Regressor(optzero.Spec(preset=preset)), batches(1, torch.float32)
    before = loss_of(model.float().net, batch)
    lit.fit(model, [batch] * 3, precision="bf16-mixed")
    assert loss_of(model.net, batch) < before


def test_float16_mixed_precision_goes_through_the_scaler(lit):
    from lightning.pytorch.plugins import MixedPrecision

    def run(factory):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**8))
        model = lit.Regressor(factory).float()
        lit.fit(model, batches(3, torch.float32), plugins=[plugin], gradient_clip_val=0.1)
        return weights(model)

    torch.testing.assert_close(
        run(optzero.Spec(preset="adamw")), run(torch.optim.AdamW), rtol=0, atol=1e-6
    )
    with pytest.raises(RuntimeError, match="SAM needs a closure.*GradScaler"):
        run(optzero.Spec(preset="sam"))


@pytest.mark.filterwarnings("ignore::optzero.ChainWarning")
@pytest.mark.parametrize("factory", ["partial", "Spec"])
@pytest.mark.parametrize("preset", ["soap", "lbfgs", "mezo"])
def test_a_resumed_run_is_the_unbroken_one(lit, preset, factory):
    from hydra.utils import instantiate
    from lightning.pytorch.loggers import CSVLogger

    if factory == "partial" and not HYDRA_1_3:
        pytest.skip("Hydra 1.4 pickles nobody's partial.")
    overrides = [f"+optzero@model.optimizer={preset}", *(AS_SPEC if factory == "Spec" else [])]
    cfg, data = compose("inline", *overrides).model, batches(4)
    unbroken = instantiate(cfg)
    lit.fit(unbroken, data, max_epochs=3)

    # The logger writes the hyperparameters as YAML, and the checkpoint pickles them.
    lit.fit(instantiate(cfg), data, logger=CSVLogger("logs")).save_checkpoint("run.ckpt")
    safely = {"weights_only": factory == "Spec"}
    resumed = lit.Regressor.load_from_checkpoint("run.ckpt", **safely)
    lit.fit(resumed, data, {"ckpt_path": "run.ckpt", **safely}, max_epochs=3)
    assert torch.equal(weights(resumed), weights(unbroken))


@pytest.mark.filterwarnings("ignore:Attribute 'optimizer'")
def test_a_group_added_through_lightnings_wrapper_reaches_the_optimizer(lit):
    class Thaws(lit.Regressor):
        def configure_optimizers(self):
            return self.factories[0](self.net[4].parameters())

        def on_train_batch_start(self, batch, index):
            if index == 2:
                self.zero_grad()
                self.optimizers().add_param_group({"params": self.net[:4].parameters()})
            if index == 3:
                self.optimizers().load_state_dict(self.optimizers().state_dict())
                self.optimizers().param_groups[0]["lr"] = 0.1

    ours, theirs = Thaws(optzero.Spec(preset="adamw")), Thaws(partial(torch.optim.AdamW))
    lit.fit(ours, batches(5))
    # torch's own optimizer keeps nothing that is loaded through the wrapper.
    theirs.optimizers = lambda: theirs.trainer.optimizers[0]
    lit.fit(theirs, batches(5))
    assert_same(weights(ours), weights(theirs))
