"""A user's Hydra app: descent on x²/2, where a plain step multiplies x by 1 - lr.

The start depends on the seed. `fault` builds in one of the things that real apps do.
"""

from pathlib import Path

import hydra
import torch
from hydra.utils import instantiate

import optzero

BASE = {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {}


def start(seed):
    return 1 + (seed % 5) / 100


def train(cfg):
    x = torch.nn.Parameter(torch.tensor(start(cfg.get("seed", 0)), dtype=torch.float64))
    optimizer = instantiate(cfg.model.optimizer)([x])
    lr = optimizer.param_groups[0]["lr"]
    if cfg.fault == "ignores_config":
        optimizer = torch.optim.SGD([x], lr=0.01)
    if cfg.fault == "always_raises":
        raise RuntimeError("out of coffee")
    with Path("log").open("a") as log:
        print(lr, cfg.get("seed"), file=log)
    for step in range(cfg.steps + 1):
        if cfg.records:
            optzero.record(step, x**2 / 2)
        if step < cfg.steps:
            if cfg.fault == "overwrites_lr":
                optimizer.param_groups[0]["lr"] = 0.01
            if cfg.fault == "warms_up":
                optimizer.param_groups[0]["lr"] = 1e-6 if step < 6 else lr
            x.grad = x.detach().clone()
            optimizer.step()
    if cfg.fault == "returns_nan" and lr == 0.04:
        return float("nan")
    return None if cfg.fault == "returns_nothing" else (x**2 / 2).item()


main = hydra.main(str(Path(__file__).parent), "app", **BASE)(train)

if __name__ == "__main__":
    main()
