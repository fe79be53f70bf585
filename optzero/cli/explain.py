"""`optzero explain`: builds a config for some model, and prints what the optimizer says."""

import argparse
import re

import torch
from torch import nn

from optzero.cli import configs
from optzero.config.load import overrides
from optzero.config.load.presets import CONFIGS
from optzero.config.load.reader import read_file
from optzero.core.errors import ConfigError
from optzero.optimizer.modular import Spec


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a preset's name")
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="such as nodes.Adam.beta1=0.8, or ~eps"
    )
    configs.key_argument(parser)
    parser.epilog = "By default the model is a small one with a parameter of every role."
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--shapes", type=_shapes, help="of the parameters, such as 512x64,512")
    model.add_argument("--task", help="use the model of this task of `optzero run`")


def run(options: argparse.Namespace) -> int:
    changes = overrides.parse(options.overrides)
    for name in changes.keys() & {"key", "source"}:  # The arguments of `Spec.load` itself.
        raise ConfigError(f"{name}: a config has no such key. Did you mean --key?")
    spec = Spec.load(configs.source(options.config), key=options.key, **changes)
    if options.shapes:
        print(spec([nn.Parameter(torch.empty(shape)) for shape in options.shapes]).explain())
    else:
        print(spec(_task_model(options.task) if options.task else _stand_in(spec)).explain())
    return 0


def _shapes(text: str) -> list[tuple[int, ...]]:
    if not re.fullmatch(r"[0-9]{1,9}([x,][0-9]{1,9})*", text):
        raise argparse.ArgumentTypeError(f"expected shapes such as 512x64,512, not {text!r}")
    return [tuple(map(int, shape.split("x"))) for shape in text.split(",")]


def _stand_in(spec: Spec) -> nn.Module:
    layers: dict[str, nn.Module] = {
        "embedding": nn.Embedding(32, 8),
        "conv": nn.Conv1d(8, 8, 3),
        "hidden1": nn.Linear(8, 16),
        "norm": nn.LayerNorm(16),
        "hidden2": nn.Linear(16, 8),
        "head": nn.Linear(8, 32),
    }
    if spec._blueprint.layer_decay:
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(3))
        head = layers.pop("head")
        layers |= {"blocks": nn.ModuleList(blocks), "head": head}
    return nn.ModuleDict(layers)


def _task_model(name: str) -> nn.Module:
    from hydra.utils import instantiate  # Only this option pays for the import.

    tasks = {path.stem: read_file(path).data.get("task") for path in CONFIGS.glob("task/*.yaml")}
    names = sorted(name for name, task in tasks.items() if task)
    if name not in names:
        raise ConfigError(f"There is no task called {name}. The tasks: {', '.join(names)}.")
    try:
        model: nn.Module = instantiate(tasks[name])
    except Exception as error:  # Hydra wraps it: a missing extra, say.
        raise ConfigError(f"The task {name} cannot be made: {error.__cause__ or error}") from error
    return model
