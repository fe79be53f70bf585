"""Compares the tuner with a grid of 36 and with Optuna's TPE, on seeds that none of them saw.

python -m scripts.benchmarks.tuning RUNS.jsonl TINYSHAKESPEARE.txt [search|proxy] [--tasks ...]
"""

import argparse
import itertools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence

import optuna

from hydra_plugins.optzero_sweeper import DEFAULTS
from optzero.lab.training.ledger import OWN
from scripts.benchmarks.dropin.runs import Runs
from scripts.benchmarks.tuning.replay import App, Overrides

PRESETS: list[str] = DEFAULTS["presets"]  # type: ignore[assignment]
GRID = (OWN, "soap_muon", "soap", "polar_normuon", "kl_shampoo", "muon")
RUNGS = range(-3, 3)
"""The grid's rates: AdamW's best, which the grid is told, times 2 to these powers."""
STARTS = (0, -2, -3, -5)
"""The app's own rate in each search, in the same terms."""
SEED, UNSEEN = 0, (100, 101)
TASKS = ("gpt", "lstm", "regression", "cnn", "classifier", "field", "finetune")
FULL_SIZE, PROXY = ("model.net.width=128", "steps=200"), ("model.net.width=32", "steps=50")


def at(app: App, name: str, rung: int) -> Overrides:
    return app.overrides(name, {"lr": app.tuned * 2.0**rung})


def judged(app: App, answers: Iterable[Overrides]) -> float:
    """The geometric mean, over the answers, of each one's mean loss on the unseen seeds."""
    losses = (statistics.fmean(app.run(each, seed).loss for seed in UNSEEN) for each in answers)
    return statistics.geometric_mean(losses)


def by_tpe(app: App, count: int, seed: int) -> Overrides:
    """TPE searches the grid's own points, so it too is told where the good rates are."""

    def loss(trial: optuna.Trial) -> float:
        name = trial.suggest_categorical("name", GRID)
        return app.run(at(app, name, trial.suggest_int("rung", RUNGS[0], RUNGS[-1])), SEED).loss

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=5, seed=seed))
    study.optimize(loss, n_trials=count)
    return at(app, **study.best_params)


def compare(app: App, counts: Sequence[int]) -> dict[str, float]:
    """The loss of each way of searching, over that of the grid."""
    grid = [at(app, *point) for point in itertools.product(GRID, RUNGS)]
    best = min(grid, key=lambda point: app.run(point, SEED).loss)
    print(f"{app.task}: the grid finds {' '.join(best)}", flush=True)
    found = {"AdamW, tuned": [at(app, OWN, 0)]}
    for count in counts:
        answers = [app.search(PRESETS, app.tuned * 2.0**start, count, SEED) for start in STARTS]
        found[f"tuner, {count}"] = [answer.overrides for answer in answers]
        found[f"TPE, {count}"] = [by_tpe(app, count, seed) for seed in range(len(STARTS))]
        for start, answer in zip(STARTS, answers, strict=True):
            ratio = judged(app, [answer.overrides]) / judged(app, [best])
            print(f"  {count} runs from 2^{start}: {answer.name}: {ratio:.3f}", flush=True)
    return {label: judged(app, each) / judged(app, [best]) for label, each in found.items()}


def with_proxy(app: App, counts: Sequence[int]) -> dict[str, float]:
    """The loss and the cost of 13 runs with the proxy, over those of searches at full size."""
    start, found = app.tuned / 4, {}
    small = app.search(PRESETS, start, 13, SEED, PROXY)
    for count in counts:
        full = app.search(PRESETS, start, count, SEED)
        found[f"loss, {count}"] = judged(app, [small.overrides]) / judged(app, [full.overrides])
        found[f"cost, {count}"] = small.seconds / full.seconds
        print(f"{small.name} for {full.name}: {found}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs")
    parser.add_argument("text")
    parser.add_argument("what", choices=("search", "proxy"), nargs="?", default="search")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--counts", nargs="+", type=int, default=[10, 25])
    parser.add_argument("--tag", default="", help="give a new one when the presets have changed")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    runs, rows = Runs(given.runs, given.text), defaultdict(list)
    tasks, measure, size = given.tasks, compare, FULL_SIZE * (given.what == "proxy")
    if size:
        tasks, measure = ["gpt_wide"], with_proxy
    for task in tasks:
        app = App(runs, task, [*PRESETS, *GRID[1:]], given.tag, size)
        for label, ratio in measure(app, given.counts).items():
            rows[label].append(ratio)
    print("| | " + " | ".join([*tasks, "geometric mean"]) + " |")
    for label, ratios in rows.items():
        cells = (f"{ratio:.3f}" for ratio in (*ratios, statistics.geometric_mean(ratios)))
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
