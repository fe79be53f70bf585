"""Trains the text task with AdamW in each precision, and prints the losses and the state's size.

python -m scripts.benchmarks.precision [--path tinyshakespeare.txt] [--steps 600]
"""

import argparse
import statistics
from typing import Any

import torch

import optzero
from optzero.lab.tasks.text import Text

SETTINGS = {"lr": 2.5e-3, "betas": (0.9, 0.999), "weight_decay": 0.01}
CONTESTANTS: dict[str, tuple[torch.dtype, dict[str, Any] | None]] = {
    "float32": (torch.float32, {}),
    "bfloat16 weights": (torch.bfloat16, {}),
    "and state, stochastic": (
        torch.bfloat16,
        {"state_dtype": "bfloat16", "rounding": "stochastic"},
    ),
    "and int8 state": (torch.bfloat16, {"state_dtype": "int8"}),
    "torch's AdamW in bfloat16": (torch.bfloat16, None),
}


def train(task: Text, optimizer: torch.optim.Optimizer, steps: int) -> None:
    """`lr` warms up over a twentieth of the run, and falls to zero over its second half."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(20 * (done + 1) / steps, 1, 2 - 2 * done / steps)
    )
    for step in range(steps):
        optimizer.zero_grad()
        task(*task.batch(step)).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", help="the file for the text task")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name, (dtype, options) in CONTESTANTS.items():
        losses = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            task = Text(path=args.path).to(dtype)
            optimizer = (
                torch.optim.AdamW(task.parameters(), **SETTINGS)
                if options is None
                else optzero.build(task, preset="adamw", seed=seed, **SETTINGS, **options)
            )
            train(task, optimizer, args.steps)
            state = sum(t.nbytes for own in optimizer.state.values() for t in own.values())
            with torch.no_grad():
                losses.append(task.float().evaluate()["loss"])
        size = state / sum(param.numel() for param in task.parameters())
        spread = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        print(f"| {name} | {size:.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
