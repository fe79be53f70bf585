"""An ordinary Hydra app, which trains one of ten small tasks with an optimizer of torch's.

python -m scripts.benchmarks.dropin.app task=gpt host=sgd text=tinyshakespeare.txt
"""

import math
from collections.abc import Callable
from functools import partial

import hydra
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch.optim.lr_scheduler import LambdaLR

import optzero

WARMUP = 0.1
DIVERGED = 100
"""A batch's loss of this many times the first ends the run."""


def warmup_and_decay(step: int, steps: int) -> float:
    """The factor of the rate: it rises to 1 and falls to 0, both in a straight line."""
    warmup = math.ceil(WARMUP * steps)
    return (step + 1) / warmup if step < warmup else (steps - step) / max(steps - warmup, 1)


def train(cfg: DictConfig, record: Callable[[int, float], None]) -> float:
    """The final validation loss, or infinity if the run diverges."""
    data, criterion = instantiate(cfg.data), instantiate(cfg.model.loss)
    torch.manual_seed(cfg.seed)
    net = instantiate(cfg.model.net)
    optimizer = instantiate(cfg.model.optimizer)(params=net.parameters())
    scheduler = LambdaLR(optimizer, partial(warmup_and_decay, steps=cfg.steps))
    # The batches have their own generator, so that an optimizer's draws cannot change them.
    draws = torch.Generator().manual_seed(cfg.seed)
    batches = torch.randint(len(data.inputs), (cfg.steps, cfg.batch_size), generator=draws)
    evaluations = {math.ceil(cfg.steps * n / cfg.evals) for n in range(1, cfg.evals + 1)}

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        outputs = net(inputs)  # The last axis has the classes, or the values of a regression.
        return criterion(outputs.flatten(0, -2), targets.flatten(0, outputs.ndim - 2))

    first = validation = math.inf
    for step, rows in enumerate(batches, start=1):
        loss = loss_of(data.inputs[rows], data.targets[rows])
        first = loss.item() if step == 1 else first
        if not loss.item() < DIVERGED * first:
            record(step, math.inf)
            return math.inf
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step in evaluations:
            net.eval()
            with torch.no_grad():
                validation = loss_of(data.held_inputs, data.held_targets).item()
            net.train()
            record(step, validation)
    return validation if math.isfinite(validation) else math.inf


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    torch.set_num_threads(1)
    return train(cfg, optzero.record)


if __name__ == "__main__":
    main()
