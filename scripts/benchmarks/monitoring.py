"""The figures of docs/monitoring.md: what a monitor costs, what SkipSpikes saves, and that healthy
runs draw no remark.

python -m scripts.benchmarks.monitoring cost
python -m scripts.benchmarks.monitoring spikes --text tinyshakespeare.txt
python -m scripts.benchmarks.monitoring healthy --text tinyshakespeare.txt
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch.optim.optimizer import register_optimizer_step_post_hook

import optzero
from optzero.lab.report.remarks import remarks
from optzero.lab.tasks.text import Text
from optzero.lab.training.health import Health, HealthFile
from scripts.benchmarks import models
from scripts.benchmarks.dropin import app
from scripts.benchmarks.timing import Timed, seconds

EVERY = 100
ROWS = [
    *(("adamw", model) for model in ("8 tensors", "500 tensors", "matrices", "transformer")),
    *((preset, "matrices") for preset in ("muon", "soap")),
]
STEPS, CORRUPTED = 600, (200, 201, 300, 301, 400, 401)
RATES = {"adamw": 6e-3, "muon": 2e-2}
OWN_TASKS = ("digits", "pinn", "text", "rosenbrock", "beale", "powell", "rastrigin")
APP_TASKS = ("cnn", "lstm", "lora", "finetune", "classifier", "field", "regression")
PRESETS = ("adamw", "sgd", "muon", "soap")


def cost(device: str, budget: float) -> None:
    """One optimizer takes turns at steps that are not monitored, only probed, and measured."""
    print(f"preset, model: a step in ms; added by a probe and by a measured step; at {EVERY}")
    for preset, model in ROWS:
        optimizer = optzero.build(models.module(model, device, torch.float32), preset=preset)
        optimizer.monitor()
        timed = Timed(optimizer.step)
        seconds(timed, 3, device)
        # SOAP finds a new basis at every tenth step.
        count = 10 if preset == "soap" else max(1, round(0.005 / seconds(timed, 1, device)))
        rounds: list[list[float]] = []
        end = time.process_time() + budget
        while len(rounds) < 5 or time.process_time() < end:
            rounds.append([])
            for every in (0, 10**9, 1):
                optimizer.monitor(every)
                timed.step()  # The caches then hold what this kind of step leaves there.
                rounds[-1].append(seconds(timed, count, device))
        step = statistics.median(own[0] for own in rounds)
        probe, measured = (statistics.median(own[i] / own[0] - 1 for own in rounds) for i in (1, 2))
        mean = probe + (measured - probe) / EVERY
        print(f"{preset}, {model}: {step * 1e3:.3g}; {probe:+.1%}, {measured:+.0%}; {mean:+.1%}")


def on_text(text: str, preset: str, seed: int, corrupt: bool, guard: bool) -> tuple[float, int]:
    """The final validation loss, and how many steps were skipped."""
    torch.manual_seed(seed)
    task = Text(path=text, width=64, context=32, batch_size=16, eval_windows=512)
    config = {"preset": preset, "lr": RATES[preset], "prepend": ["SkipSpikes"] * guard}
    schedules = {"lr": {"warmup": 20, "decay": "linear"}}
    optimizer, skips = optzero.build(task, config, total_steps=STEPS, schedules=schedules), 0
    for step in range(1, STEPS + 1):
        [batch] = task.batch(step)
        if corrupt and step in CORRUPTED:  # One character over and over, as in a damaged file.
            batch = torch.full_like(batch, step % task.head.out_features)
        optimizer.zero_grad()
        task(batch).backward()
        optimizer.step()
        skips += bool(optimizer.stops)
    with torch.no_grad():
        return task.evaluate()["loss"], skips


def spikes(text: str, seeds: int) -> None:
    for preset in RATES:
        for seed in range(seeds):
            guarded, false_skips = on_text(text, preset, seed, corrupt=False, guard=True)
            # A guard that skips nothing changes nothing.
            clean = on_text(text, preset, seed, False, False)[0] if false_skips else guarded
            plain, _ = on_text(text, preset, seed, corrupt=True, guard=False)
            saved, skips = on_text(text, preset, seed, corrupt=True, guard=True)
            print(
                f"{preset}, seed {seed}: clean {clean:.4f} ({false_skips} skipped); "
                f"corrupted {plain / clean - 1:+.2%}; "
                f"with SkipSpikes {saved / clean - 1:+.2%} ({skips} skipped)"
            )


def own_task(name: str, preset: str, text: str) -> None:
    config: Any = OmegaConf.load(Path(__file__).parents[2] / f"configs/task/{name}.yaml").task
    small = {"path": text, "width": 48, "context": 32, "batch_size": 12} if name == "text" else {}
    torch.manual_seed(0)
    task = instantiate(config, **small)
    optimizer = optzero.build(task, preset=preset, monitor=5)
    for step in range(150):
        result = task(*(task.batch(step) if hasattr(task, "batch") else ()))
        optimizer.zero_grad()
        (result.square().sum() if result.ndim else result).backward()
        optimizer.step()


def app_task(name: str, preset: str, text: str) -> None:
    overrides = [f"task={name}", f"host={'sgd' if preset == 'sgd' else 'adamw'}", f"text={text}"]
    overrides += [
        f"+optzero/keep@model.optimizer={preset}",
        "+model.optimizer.monitor=5",
        "evals=1",
    ]
    with initialize_config_dir(str(Path(app.__file__).with_name("conf")), version_base="1.3"):
        config = compose("config", overrides)
        config.steps = min(config.steps, 150)
        app.train(config, lambda *_: None)


def healthy(text: str) -> None:
    stepped: dict[str, Any] = {}
    register_optimizer_step_post_hook(lambda optimizer, *_: stepped.update(last=optimizer))
    for name in (*OWN_TASKS, *APP_TASKS):
        for preset in PRESETS:
            (own_task if name in OWN_TASKS else app_task)(name, preset, text)
            with tempfile.TemporaryDirectory() as folder:
                HealthFile(Path(folder), resuming=False).update(stepped["last"])
                health = Health.found_in(Path(folder))
            assert health is not None
            print(f"{name}, {preset}: {' '.join(remarks(health)) or 'no remark'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cost", "spikes", "healthy"])
    parser.add_argument("--text", help="the path of Tiny Shakespeare")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="for each row of the cost")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    if given.part != "cost" and not given.text:
        parser.error(f"{given.part} needs --text")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "SkipSpikes has skipped")
    if given.part == "cost":
        cost(given.device, given.seconds)
    elif given.part == "spikes":
        spikes(given.text, given.seeds)
    else:
        healthy(given.text)


if __name__ == "__main__":
    main()
