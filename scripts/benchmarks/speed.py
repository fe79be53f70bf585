"""Times a step of optzero and of its peers, which take turns, and prints the ratios of the medians.

python -m scripts.benchmarks.speed presets [--only adam] [--variants 0 3] [--model transformer]
python -m scripts.benchmarks.speed special [--device cuda] [--threads 2] [--model gpt2]
"""

import argparse
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

import optzero
from optzero.core.node import Trait, any_has
from scripts.benchmarks.models import MODELS, loss_of, module
from scripts.benchmarks.rows import SPECIAL, Row, preset_row, training_presets
from scripts.benchmarks.timing import Step, Timed, bare_products, medians, plain_copy, seconds

VARIANTS = {
    "float32": (torch.float32, False),
    "bfloat16": (torch.bfloat16, False),
    "float32, changing": (torch.float32, True),
    "bfloat16, changing": (torch.bfloat16, True),
}
LIMITS = ("copy", "products")


class Result(NamedTuple):
    seconds: float
    ratios: dict[str, float]
    """Of optzero's time to that of each peer and limit."""
    fastest: str | None
    failures: list[str]

    def ratio(self, name: str | None) -> str:
        return f"{self.ratios[name]:.2f}" if name in self.ratios else "-"


def feeding(model: nn.Module, changing: bool) -> Step:
    """The call that gives a model its gradients. Every contestant lacks the same ones."""
    pairs = [(param, param.grad, param.grad.clone()) for param in model.parameters()]
    chance = random.Random(0)

    def feed() -> None:
        for param, grad, kept in pairs:
            if grad._version > 0 and not grad.is_sparse:  # Some peers write to it.
                grad.data.copy_(kept)
            param.grad = grad
        if changing and len(pairs) > 1:
            for param, _, _ in chance.sample(pairs, max(1, round(len(pairs) / 10))):
                param.grad = None

    return feed


def race(row: Row, device: str, budget: float, limits: bool) -> Result:
    def entered(model: nn.Module, step: Step) -> Timed:
        timed = Timed(step, feeding(model, row.changing))
        seconds(timed, row.span + 1, device)  # Compiles, allocates the state, and refreshes it.
        return timed

    model = module(row.model, device, row.dtype)
    optimizer = optzero.build(model, row.config)
    probes = any_has(optimizer.spec._blueprint.chain, Trait.PROBES)
    step = (lambda own=model: optimizer.step(loss_of(own))) if probes else optimizer.step
    field, failures = {"optzero": entered(model, step)}, []
    for name, make in row.peers.items():
        model = module(row.model, device, row.dtype)
        try:
            field[name] = entered(model, make(model))
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}")
    if row.less:
        model = module(row.model, device, row.dtype)
        field["less"] = entered(model, optzero.build(model, row.less).step)
    if limits:
        field["copy"] = plain_copy(optimizer)
        if products := bare_products(field["optzero"], row.span):
            field["products"] = products
    times = medians(field, device, budget, row.span)
    own = times.pop("optzero") - times.pop("less", 0)
    fastest = min(times.keys() & row.peers.keys(), key=times.__getitem__, default=None)
    return Result(own, {name: own / other for name, other in times.items()}, fastest, failures)


def table(options: argparse.Namespace) -> Iterator[list[str]]:
    presets = options.table == "presets"
    rows = {name: preset_row(name) for name in training_presets()} if presets else SPECIAL
    variants = [list(VARIANTS)[index] for index in options.variants] if presets else ["ratio"]
    head = ["", "ms", *variants, "fastest peer", *(f"over its {name}" for name in LIMITS), "failed"]
    yield head
    yield ["---"] * len(head)
    for name, row in rows.items():
        if options.only and name not in options.only:
            continue
        row = replace(row, model=options.model or row.model)
        results = []
        for variant in variants:
            dtype, changing = VARIANTS.get(variant, (row.dtype, row.changing))
            own = replace(row, dtype=dtype, changing=changing)
            results.append(race(own, options.device, options.seconds, limits=not results))
        first, failures = results[0], dict.fromkeys(f for own in results for f in own.failures)
        yield [
            name,
            f"{first.seconds * 1e3:.3g}",
            *(result.ratio(result.fastest) for result in results),
            first.fastest or "-",
            *map(first.ratio, LIMITS),
            ", ".join(failures),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["presets", "special"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="names of rows")
    parser.add_argument("--model", choices=MODELS, help="in place of each row's own")
    parser.add_argument(
        "--variants", type=int, nargs="+", default=range(4), help=f"places in {list(VARIANTS)}"
    )
    parser.add_argument("--seconds", type=float, default=2, help="for each figure, at least")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", optzero.CompileWarning)
    torch.set_num_threads(options.threads)
    print(f"{options.device}, {options.threads} thread(s), torch {torch.__version__}\n")
    for cells in table(options):
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
