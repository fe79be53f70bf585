"""A Hydra app that imports no torch, and reads its loss off the optimizer's config.

Each start of its main function leaves a line in `starts`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig

BASE = {"version_base": "1.3"} if hydra.__version__.startswith("1.3") else {}


def wait_for(condition):
    deadline = time.time() + 120
    while not condition():
        assert time.time() < deadline
        time.sleep(0.05)


def act_out(fault, number):
    first = not Path(f"tried-{number}").exists()
    Path(f"tried-{number}").touch()
    if fault == "raises" or (fault == "raises_once" and first):
        raise OSError("the disk is away")
    if fault == "killed" or (fault == "killed_once" and first):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exits":
        sys.exit(3)
    if fault == "preempted_once" and first:
        os.kill(os.getpid(), signal.SIGUSR2)
        wait_for(lambda: False)
    if fault == "hangs_once" and first:
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        Path("pids").write_text(f"{os.getpid()} {helper.pid}")
        wait_for(lambda: False)
    if fault == "outlasts_run_2":
        wait_for(Path("out/2/optzero-result.json").exists)
    if fault == "edits_code":
        Path("formula.py").write_text(Path("formula.py").read_text().replace("1.0", "7.0"))
    if fault == "edits_config":
        Path("app.yaml").write_text(Path("app.yaml").read_text().replace("size: 1", "size: 2"))


def train(cfg):
    import formula

    job, optimizer = HydraConfig.get(), cfg.model.optimizer
    in_submitit = "submitit" in job.runtime.choices["hydra/launcher"]
    rank = sys.modules["submitit"].JobEnvironment().global_rank if in_submitit else 0
    seen = {"number": job.job.num, "pid": os.getpid(), "size": cfg.size, "rank": rank}
    seen["devices"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    with Path("starts").open("a") as starts:
        print(json.dumps(seen), file=starts)
    if not rank:
        act_out(cfg.faults.get(job.job.num), job.job.num)
    return formula.loss(optimizer.get("preset"), optimizer.lr, cfg.seed, cfg.size) + rank


main = hydra.main(str(Path(__file__).parent), "app", **BASE)(train)

if __name__ == "__main__":
    main()
