"""Runs the app in this process, and keeps each result in a file that processes can share.

>>> runs = Runs("runs.jsonl", text="tinyshakespeare.txt")
>>> runs("gpt", 0, ["host=sgd", "+optzero/keep@model.optimizer=soap"]).loss
"""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import hydra
import torch
from filelock import FileLock
from omegaconf import OmegaConf

from scripts.benchmarks.dropin.app import train

CONF = Path(__file__).with_name("conf")
TASKS = {file.stem: OmegaConf.load(file) for file in sorted((CONF / "task").glob("*.yaml"))}
KEPT_OUT = tuple(name for name, task in TASKS.items() if task.kept_out)
"""The tasks that have had no part in the design of any preset, nor of `lr_like`."""
DESIGN = tuple(name for name in TASKS if name not in KEPT_OUT)
HOSTS = ("adamw", "adamw_low", "sgd")


class Result(NamedTuple):
    loss: float
    """On the validation set, at the end. Infinite if the run diverged."""
    seconds: float
    """Of CPU. The first run of a task in a process also makes its data."""
    curve: list[tuple[int, float]]
    """Steps, and the validation loss after them."""


class Runs:
    """Makes each run once. `text` is the path of Tiny Shakespeare.

    A run is known by its task, seed, overrides and tag. The tag changes nothing in the run: give
    a new one when the code has changed.
    """

    def __init__(self, path: str | Path, text: str | Path) -> None:
        self.path, self.text = Path(path), Path(text).resolve(strict=True)
        self._lock = FileLock(f"{path}.lock")
        self._known: dict[str, Result] = {}
        self._offset = 0

    def __call__(
        self, task: str, seed: int = 0, overrides: Sequence[str] = (), tag: str = ""
    ) -> Result:
        run = {"task": task, "seed": seed, "overrides": list(overrides), "tag": tag}
        key = json.dumps(run)
        self._read()
        if key not in self._known:
            result = run_app([f"task={task}", f"seed={seed}", f"text='{self.text}'", *overrides])
            with self._lock, self.path.open("a") as file:
                print(json.dumps(run | result._asdict()), file=file)
            self._read()
        return self._known[key]

    def _read(self) -> None:
        """Takes in the lines that any process has added since the last call."""
        with self._lock, self.path.open("a+b") as file:
            file.seek(self._offset)
            for row in map(json.loads, file):
                result = Result(*(row.pop(field) for field in Result._fields))
                self._known[json.dumps(row)] = result
            self._offset = file.tell()


def run_app(overrides: Sequence[str]) -> Result:
    """One run, with the config that Hydra composes."""
    torch.set_num_threads(1)
    curve: list[tuple[int, float]] = []
    start = time.process_time()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        cfg = hydra.compose("config", list(overrides))
        loss = train(cfg, lambda step, value: curve.append((step, value)))
    return Result(loss, round(time.process_time() - start, 3), curve)
