"""A Lightning app on two ranks: descent on x²/2, with the config of tests/lab/tuned."""

import os
from pathlib import Path

import hydra
import lightning
import torch
from hydra.utils import instantiate

from tests.hosts.apps.loopback import keep_to_loopback
from tests.lab.tuned.app import BASE


class Parabola(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.x = torch.nn.Parameter(torch.ones(()))
        self.optimizer = optimizer

    def training_step(self, batch, index):
        return self.x**2 / 2

    def configure_optimizers(self):
        optimizer = instantiate(self.optimizer)(self.parameters())
        with Path("log").open("a") as log:
            print(self.global_rank, optimizer.defaults["lr"], file=log)
        return optimizer


@hydra.main(str(Path(__file__).parents[1] / "tuned"), "app", **BASE)
def main(cfg):
    keep_to_loopback()
    model = Parabola(cfg.model.optimizer)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_steps=cfg.steps, barebones=True
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(100)))
    return model.x.item() ** 2 / 2 + int(os.environ["LOCAL_RANK"])


if __name__ == "__main__":
    main()
