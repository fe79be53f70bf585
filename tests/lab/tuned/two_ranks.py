"""A Hydra app for two processes, of which only the first sees its loss blow up."""

import os
import sys
from datetime import timedelta

import hydra
import torch.distributed as dist

import optzero
from tests.lab.tuned.app import BASE


@hydra.main(".", "app", **BASE)
def main(cfg):
    rank = int(os.environ["RANK"])
    for step, loss in enumerate([1, 2, 50, 3] if rank == 0 else [1, 1, 1, 1]):
        if cfg.all_ranks or rank == 0:
            optzero.record(step, loss, metric="loss", all_ranks=cfg.all_ranks)
        dist.barrier()
        print(f"passed {cfg.all_ranks} {step}", flush=True)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group(
        "gloo",
        store=dist.FileStore("meeting", 2),
        rank=int(os.environ["RANK"]),
        world_size=2,
        timeout=timedelta(seconds=120),
    )
    main()
    dist.destroy_process_group()
