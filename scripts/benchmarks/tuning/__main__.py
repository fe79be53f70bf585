"""Runs the tuner, a grid and random search on four tasks, and judges them on unseen seeds.

python -m scripts.benchmarks.tuning RUNS.jsonl [digits] [text] [pinn] [adding]

The tuner's own `Search` chooses the runs, with training steps for its clock. Each run is made in
full and kept in the file, and then cut where the tuner's limits would end it. So what a stopped
run would have scored is known.
"""

import math
import random
import statistics
import sys
import warnings
from collections import Counter

import numpy as np

import optzero
from hydra_plugins.optzero_sweeper import _DEFAULTS
from optzero.lab.training.ledger import Trial, Tuning
from optzero.lab.training.stopping import Watch
from optzero.lab.tuning.contestants import gather
from optzero.lab.tuning.host import Host
from optzero.lab.tuning.limits import limits_for
from optzero.lab.tuning.observer import observing
from optzero.lab.tuning.search import Search
from scripts.benchmarks.tuning.runs import (
    PRESETS,
    RATES,
    SEEDS,
    TASKS,
    UNSEEN,
    Runs,
    at_random,
    config,
    grid,
    train,
)

OWN = optzero.Spec(preset="adamw").to_dict()
ORDERS = 100


def badness(record):
    return math.inf if record.score is None else record.score * (-1 if record.maximize else 1)


def play(trial, record):
    """Gives the trial the outcome that the whole run `record` has under the trial's limits."""
    trial.status, trial.score, trial.cost = record.status, record.score, record.step
    trial.record, watch = record, Watch(record.metric, trial.limits)
    for index, point in enumerate(record.history[:-1]):
        if ending := watch.see(point["step"], point[record.metric]):
            trial.status, trial.score, trial.cost = ending.status, None, point["step"]
            trial.record = record.model_copy(update={"history": record.history[: index + 1]})
            break
    return trial


def tune(runs, task, seed, budget, stops):
    """The tuner's winner and the steps that it took, given those of `budget` whole runs."""
    metric, steps, _ = TASKS[task]
    # Less half a run, by which the tuner may go over.
    tuning = Tuning(task=task, maximize=metric == "accuracy", budget=((budget - 0.5) * steps, None))
    contestants = gather(_DEFAULTS["presets"], Host("optimizer", OWN), lambda _: None)
    search = Search(tuning, [], contestants, OWN, app_seed=seed, seed=seed)
    while batch := search.next_batch(1):
        [trial] = batch
        if trial.stage == "own":
            with observing(closely=True) as trial.facts:
                train(task, OWN, seed)
        search.trials.append(play(trial, runs(task, trial.optimizer, trial.seed)))
    searched = [trial for trial in search.trials if trial.stage != "final"]
    best = min(searched, key=lambda trial: badness(runs(task, trial.optimizer, seed)))
    stops.update(searches=1, trials=len(searched), winner_stopped=best.score is None)
    stops.update(ended_early=sum(trial.cost < steps for trial in searched))
    finals = {
        number: statistics.fmean(tuning.badness(t) for t in search.trials if t.repeats == number)
        for number in tuning.finalists
    }
    return search.trials[min(finals, key=finals.get)], search.spent


def replay_grid(runs, task, seed, stops):
    """Meets the grid's runs in random orders, to count how often its winner would be stopped."""
    points = [(name, lr, runs(task, config(name, lr), seed)) for name in PRESETS for lr in RATES]
    winner = min(points, key=lambda point: badness(point[2]))
    draw = random.Random(seed)
    for _ in range(ORDERS):
        done = []
        for name, lr, record in draw.sample(points, len(points)):
            trial = Trial(stage="bracket", contestant=name, settings={"lr": lr}, optimizer={})
            if done:
                rival = next((each for each in done if each.contestant == name), None)
                trial.limits = limits_for(lr, rival, done[0], done[0])
            if play(trial, record).score is not None:
                done = sorted([*done, trial], key=lambda each: badness(each.record))
            stops.update(grid_winner_stopped=record is winner[2] and trial.score is None)
            stops.update(grid_steps=trial.cost, grid_whole_steps=record.step)
        stops.update(grid_orders=1)


def measure(runs, task, stops):
    def judged(optimizer):
        scores = (runs(task, optimizer, seed).score for seed in UNSEEN)
        return [math.nan if score is None else score for score in scores]

    def best_of(points, seed):
        return min(points, key=lambda point: badness(runs(task, point, seed)))

    size, rows = len(grid()), {}
    for seed in SEEDS:
        found = {"app's own": OWN, "grid": best_of(grid(), seed)}
        for label, budget in (("half", size // 2), ("whole", size)):
            winner, steps = tune(runs, task, seed, budget, stops)
            found[f"tuner, {label}"] = winner.optimizer
            found[f"random, {label}"] = best_of(at_random(seed)[:budget], seed)
            share = steps / (size * TASKS[task][1])
            print(f"{task}, seed {seed}: {winner.name}, in {share:.1%} of the grid's steps")
        replay_grid(runs, task, seed, stops)
        for label, optimizer in found.items():
            rows.setdefault(label, []).append(judged(optimizer))
    for label, scores in rows.items():
        print(f"{task:8}{label:15}{summary(np.array(scores), np.array(rows['grid']))}", flush=True)


def summary(scores, grids):
    """Both have a row for each search, and a column for each unseen seed."""
    gaps = (scores - grids).mean(axis=0)
    each = "  ".join(f"{mean:.4g}" for mean in scores.mean(axis=1))
    error = gaps.std(ddof=1) / math.sqrt(len(gaps))
    return f"{scores.mean():<9.4g}({each})  less the grid's: {gaps.mean():+.2g} ± {error:.1g}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    runs, stops = Runs(sys.argv[1]), Counter()
    for task in sys.argv[2:] or TASKS:
        measure(runs, task, stops)
    print(dict(stops))
