"""The benchmark's tasks, and whole training runs on them, each made once and kept in a file."""

import json
import math
import random
import tempfile
from pathlib import Path

import torch

import optzero
from optzero.lab.training import assembly
from optzero.lab.training.loop import Loop
from optzero.lab.training.ranks import Ranks
from optzero.lab.training.record import Record
from optzero.lab.training.settings import Settings

# Small, so that the runs fit into a quarter of an hour of one core.
TASKS = {
    "digits": ("accuracy", 60, {"_target_": "digits.Digits", "width": 32, "batch_size": 32}),
    "text": (
        "loss",
        80,
        {"_target_": "text.Text", "layers": 1, "width": 32, "heads": 2, "context": 16}
        | {"batch_size": 16, "eval_windows": 96},
    ),
    "pinn": (
        "error",
        100,
        {"_target_": "pinn.Poisson", "width": 16, "points": 64, "points_per_edge": 8},
    ),
    "adding": ("loss", 80, {"_target_": "Adding", "width": 16, "length": 8, "batch_size": 32}),
}
SEEDS = (0, 100, 200)  # One for each search. The tuner's last stage takes the next few.
UNSEEN = range(1000, 1020)
PRESETS = ("adamw", "soap", "polar_normuon", "kl_shampoo", "lion", "muon")
RATES = (3.16e-4, 1e-3, 3.16e-3, 1e-2, 3.16e-2, 1e-1)


def config(preset, lr):
    """As under `optzero/keep`, every preset has the weight decay of the app's own AdamW."""
    return optzero.Spec(preset=preset, lr=lr, weight_decay=0.01).to_dict()


def grid():
    return [config(preset, lr) for preset in PRESETS for lr in RATES]


def at_random(seed):
    """As many points as the grid has, from its presets and its range of rates."""
    draw, ends = random.Random(seed), (math.log(RATES[0]), math.log(RATES[-1]))
    return [config(draw.choice(PRESETS), math.exp(draw.uniform(*ends))) for _ in grid()]


def train(task, optimizer, seed):
    metric, steps, own = TASKS[task]
    home = "scripts.benchmarks.tuning.adding" if task == "adding" else "optzero.lab.tasks"
    settings = Settings.model_construct(
        task=own | {"_target_": f"{home}.{own['_target_']}"},
        optimizer=optimizer,
        seed=seed,
        steps=steps,
        seconds=None,
        lr_scale=1,
        schedule="cosine",
        warmup=0,
        eval_every=steps // 10,
        checkpoint_seconds=math.inf,
    )
    torch.set_num_threads(1)
    record = Record(task=task, metric=metric, maximize=metric == "accuracy", labels={})
    model = assembly.make_task(settings)
    with tempfile.TemporaryDirectory() as folder:
        optimizer = assembly.make_optimizer(settings, model)
        Loop(settings, model, optimizer, record, Path(folder), Ranks()).run()
    return record


class Runs:
    def __init__(self, path):
        self.path = Path(path)
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.known = {key: Record(**record) for key, record in map(json.loads, lines)}

    def __call__(self, task, optimizer, seed):
        key = json.dumps([task, TASKS[task], optimizer, seed], sort_keys=True)
        if key not in self.known:
            self.known[key] = train(task, optimizer, seed)
            with self.path.open("a") as file:
                print(json.dumps([key, self.known[key].model_dump()]), file=file)
        return self.known[key]
