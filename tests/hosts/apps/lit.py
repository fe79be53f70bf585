"""A Lightning and Hydra app that has never heard of optzero."""

import hydra
import lightning
from hydra.utils import instantiate
from torch.utils.data import DataLoader

from tests.hosts.apps.loopback import keep_to_loopback
from tests.hosts.apps.regression import BASE, CONF, batches, loss_of, network, weights

keep_to_loopback()  # Spawned workers import this module too.


class Regressor(lightning.LightningModule):
    def __init__(self, optimizer, scheduler=None):
        super().__init__()
        self.save_hyperparameters()
        self.factories = optimizer, scheduler
        self.net = network()
        self.validated = []

    def training_step(self, batch, _):
        loss = loss_of(self.net, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.validated.append(weights(self.net))
        self.log("validation", loss_of(self.net, batch))

    def configure_optimizers(self):
        make_optimizer, make_scheduler = self.factories
        optimizer = make_optimizer(params=self.parameters())
        if make_scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": make_scheduler(optimizer), "interval": "step"}]


def in_package(package, module=Regressor):
    """The same module on the base class of `lightning` or of `pytorch_lightning`."""
    if package is lightning:
        return module

    class Twin(package.LightningModule):
        training_step = module.training_step
        validation_step = module.validation_step
        configure_optimizers = module.configure_optimizers

        def __init__(self, optimizer):
            super().__init__()
            self.factories, self.net, self.validated = (optimizer, None), network(), []

    return Twin


def fit(model, data, resume=None, package=lightning, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    trainer = package.Trainer(accelerator="cpu", **quiet, **defaults | options)
    loaders = [DataLoader(part, batch_size=None) for part in (data, data[:1])]
    trainer.fit(model, *loaders, **(resume or {}))
    return trainer


def run(cfg):
    model = instantiate(cfg.model)
    callbacks = [instantiate(callback) for callback in cfg.callbacks.values()]
    return fit(model, batches(4), callbacks=callbacks, **cfg.trainer)


@hydra.main(config_path=str(CONF), config_name="inline", **BASE)
def main(cfg):
    trainer = run(cfg)
    if trainer.optimizers:  # Under ddp_spawn only the workers have them.
        print(
            "result", type(trainer.optimizers[0]).__name__, trainer.callback_metrics["loss"].item()
        )


if __name__ == "__main__":
    main()
