"""Prints the final validation loss with each preset, over that with the app's own optimizer.

python -m scripts.benchmarks.dropin RUNS.jsonl TINYSHAKESPEARE.txt [presets | best | tune]

`presets` drops the matrix methods into each host, `best` sets `lion` and `sgd` beside the same
presets at their own best rates, and `tune` finds the hosts' rates again and writes them down.
"""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean

from scripts.benchmarks.dropin.rates import best_rate, tune_hosts
from scripts.benchmarks.dropin.runs import DESIGN, HOSTS, KEPT_OUT, TASKS, Runs

MATRIX_METHODS = ("soap", "muon", "polar_normuon", "kl_shampoo", "soap_muon")
POINTWISE = ("lion", "sgd")


def kept(preset: str) -> str:
    return f"+optzero/keep@model.optimizer={preset}"


class Benchmark:
    """The cells of the tables. Each is a ratio of two losses, both averaged over the seeds."""

    def __init__(self, runs: Runs, seeds: Sequence[int], tag: str) -> None:
        self.runs, self.seeds, self.tag = runs, seeds, tag

    def over_host(self, host: str, task: str, preset: str) -> float:
        own = self._loss(task, [f"host={host}"], tag="")
        return self._loss(task, [f"host={host}", kept(preset)], self.tag) / own

    def over_best_rate(self, task: str, preset: str) -> float:
        """The preset at the rate of tuned AdamW, over the same with a tuned rate of its own."""
        dropped_in = ["host=adamw", kept(preset)]
        alone = [*dropped_in, "++model.optimizer.lr_like=null"]
        start = TASKS[task].lr.sgd if preset == "sgd" else TASKS[task].lr.adamw / 4
        _, best = best_rate(self.runs, task, self.seeds, alone, start, self.tag)
        return self._loss(task, dropped_in, self.tag) / best

    def _loss(self, task: str, overrides: list[str], tag: str) -> float:
        return fmean(self.runs(task, seed, overrides, tag).loss for seed in self.seeds)


def print_table(
    title: str, tasks: Sequence[str], presets: Sequence[str], cell: Callable[[str, str], float]
) -> None:
    """A Markdown table with a row for each task, and those kept out of the design apart."""

    def print_row(name: str, cells: Iterable[str]) -> None:
        print(f"| {name:26} |", *(f"{text:>13} |" for text in cells), flush=True)

    print()
    print_row(title, presets)
    print_row("---", ["--:"] * len(presets))
    for group, names in (("design", DESIGN), ("kept out", KEPT_OUT)):
        rows = []
        for task in (task for task in names if task in tasks):
            rows.append([cell(task, preset) for preset in presets])
            print_row(task, (f"{ratio:.3f}" for ratio in rows[-1]))
        if rows:
            means = (math.prod(column) ** (1 / len(rows)) for column in zip(*rows, strict=True))
            print_row(f"geometric mean, {group}", (f"{mean:.3f}" for mean in means))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", help="the file that keeps the results; it is made if need be")
    parser.add_argument("text", help="the path of Tiny Shakespeare")
    parser.add_argument("part", nargs="?", choices=["presets", "best", "tune"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS)
    parser.add_argument("--presets", nargs="+", default=MATRIX_METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--tag", default="", help="a new one makes the presets' runs again")
    options = parser.parse_args(arguments)
    runs = Runs(options.runs, options.text)
    benchmark = Benchmark(runs, options.seeds, options.tag)
    if options.part == "tune":
        for task in options.tasks:
            print(task, tune_hosts(runs, task, options.seeds), flush=True)
    if options.part in (None, "presets"):
        for host in options.hosts:
            cell = partial(benchmark.over_host, host)
            print_table(f"over the host {host}", options.tasks, options.presets, cell)
    if options.part in (None, "best"):
        print_table("over its own best rate", options.tasks, POINTWISE, benchmark.over_best_rate)


if __name__ == "__main__":
    main()
