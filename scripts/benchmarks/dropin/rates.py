"""Finds the best rate among the powers of 2, and tunes the hosts with that."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from scripts.benchmarks.dropin.runs import CONF, TASKS, Runs


def best_rate(
    runs: Runs, task: str, seeds: Sequence[int], overrides: Sequence[str], start: float, tag: str
) -> tuple[float, float]:
    """Walks downhill from near `start`, until twice and half the rate are both worse.

    Returns the rate and its mean loss over the seeds.
    """

    def loss(power: int) -> float:
        written = [*overrides, f"model.optimizer.lr={2.0**power}"]
        return fmean(runs(task, seed, written, tag).loss for seed in seeds)

    power = round(math.log2(start))
    while math.isinf(loss(power)):
        power -= 1
    for direction in (1, -1):
        while loss(power + direction) < loss(power):
            power += direction
    return 2.0**power, loss(power)


def tune_hosts(runs: Runs, task: str, seeds: Sequence[int]) -> dict[str, float]:
    """Finds the rate of each host, and writes them into the task's config."""
    rates = {
        host: best_rate(runs, task, seeds, [f"host={host}"], TASKS[task].lr[host], tag="")[0]
        for host in ("adamw", "sgd")
    }
    rates["adamw_low"] = rates["adamw"] / 10
    line = ", ".join(f"{host}: {rate}" for host, rate in sorted(rates.items()))
    file = CONF / "task" / f"{task}.yaml"
    file.write_text(re.sub(r"(?m)^lr: .*", f"lr: {{{line}}}", file.read_text()))
    return rates
