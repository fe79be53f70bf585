"""A Lightning app in the layout of lightning-hydra-template. None of its code knows of optzero.

    python src/train.py
    python src/train.py +optzero/keep@model.optimizer=soap

To compare several optimizers:

    python src/train.py -m +optzero/keep@model.optimizer=adam,muon,soap hydra.sweep.dir=race
    optzero report race
"""

import hydra
import lightning
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main(config_path="../configs", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float:
    lightning.seed_everything(cfg.seed)
    callbacks = [instantiate(callback) for callback in cfg.callbacks.values()]
    trainer: lightning.Trainer = instantiate(cfg.trainer, callbacks=callbacks)
    trainer.fit(instantiate(cfg.model), datamodule=instantiate(cfg.data))
    return trainer.callback_metrics["val/loss"].item()


if __name__ == "__main__":
    main()
