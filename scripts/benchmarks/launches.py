"""Counts a step's launches on a GPU, the bytes that it moves, and those that it keeps.

python -m scripts.benchmarks.launches [--model gpt2] [row ...]

It needs Triton, and no GPU. The tensors are on the meta device, which raises if anything is read
back to the host. A kernel's bytes are those of the loads and stores that were compiled. Each of
torch's own operations, an upload included, counts as one launch.
"""

import argparse
import gc
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optzero
from optzero.core.selector import ParamInfo
from optzero.engine.fused.codegen.layout import SPAN
from scripts.benchmarks.models import MODELS, module
from scripts.benchmarks.pretended_gpu import Launched, pretended

_STOCHASTIC = {"preset": "adamw", "state_dtype": "bfloat16", "rounding": "stochastic"}
ROWS: dict[str, tuple[dict[str, Any], torch.dtype]] = {
    "adamw": ({"preset": "adamw"}, torch.float32),
    "adamw, bfloat16 weights": ({"preset": "adamw"}, torch.bfloat16),
    "adamw, all in bfloat16": (_STOCHASTIC, torch.bfloat16),
    "adamw_8bit, bfloat16 weights": ({"preset": "adamw_8bit"}, torch.bfloat16),
    "adamw after ClipNorm": ({"preset": "adamw", "prepend": [{"ClipNorm": 1}]}, torch.float32),
    "lamb": ({"preset": "lamb"}, torch.float32),
    "lion": ({"preset": "lion"}, torch.float32),
    "lion, lr_like: adamw": ({"preset": "lion", "lr_like": "adamw"}, torch.float32),
}

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided")
_ACCESS = re.compile(r"tt\.(?:load|store) .* : tensor<(\d+)x(\d+)x!tt\.ptr<[a-z]+(\d+)>>")


class Counts(NamedTuple):
    kernels: int
    others: int
    """Torch's operations."""
    moved: float
    kept: float
    """Bytes for each weight, as is `moved`."""


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        read = _on_device(args[1:] if name.endswith("copy_") else args)
        written = _on_device(args[0] if name.endswith("_") else result)
        same = not name.endswith("_") and args and result is args[0]
        if written and not (func.is_view or same or name in _ALLOCATIONS):
            self.count += 1
            self.bytes += sum(tensor.nbytes for tensor in read + written)
        return result


def _on_device(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


def _bytes_moved(launch: Launched) -> float:
    """Those of a pass. It has each access to entries twice: in vectors, and one by one."""
    accesses = [map(int, found) for found in _ACCESS.findall(launch.asm["ttir"])]
    bits = sum(rows * each * width / (1 if each == 1 else 2) for rows, each, width in accesses)
    return bits / 8 / SPAN * int(launch.table[:, 1].sum())


def _bytes_alive() -> int:
    """Those of all plain tensors. The engine's stand-ins for shapes are on `meta` on a GPU too."""
    gc.collect()
    things = gc.get_objects()
    stand_ins = {id(own.tensor) for own in things if type(own) is ParamInfo}
    tensors = (own for own in things if type(own) in (Tensor, nn.Parameter) and own.is_meta)
    real = (own for own in tensors if type(own) is nn.Parameter or id(own) not in stand_ins)
    storages = (own.untyped_storage() for own in real)
    return sum({own._cdata: own.nbytes() for own in storages}.values())


def counted(model: str, config: dict[str, Any], dtype: torch.dtype = torch.float32) -> Counts:
    network = module(model, "meta", dtype)
    weights, before = sum(param.numel() for param in network.parameters()), _bytes_alive()
    with pretended() as launches:
        optimizer = optzero.build(network, config)
        optimizer.step()
        launches.clear()
        with _Operations() as others:
            optimizer.step()
    moved, kept = others.bytes + sum(map(_bytes_moved, launches)), _bytes_alive() - before
    return Counts(len(launches), others.count, moved / weights, kept / weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="rows of the manual, or presets")
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    options = parser.parse_args()
    print("| | kernels | other launches | bytes moved | bytes kept |\n|---|---|---|---|---|")
    for name in options.rows:
        own = counted(options.model, *ROWS.get(name, ({"preset": name},)))
        print(f"| {name} | {own.kernels} | {own.others} | {own.moved:.1f} | {own.kept:.2f} |")


if __name__ == "__main__":
    main()
