"""Counts the launches of a step on an accelerator, and the bytes that they move. It needs none.

python -m scripts.benchmarks.launches [--model gpt2] [preset ...]

The tensors are on the meta device, which gets an accelerator's sizes of buckets and tiles, and
raises if anything is read back to the host. A call of a compiled kernel counts as one launch.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import optzero
from optzero.engine import torch_compat
from optzero.engine.fused import kernels
from scripts.benchmarks.models import MODELS, module

_ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided")


def _on_device(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


class Counts(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        read = _on_device(args[1:] if name.endswith("copy_") else args)
        written = _on_device(args[0] if name.endswith("_") else result)
        if written and not func.is_view and name not in _ALLOCATIONS:
            self._add(read + written)
        return result

    def compiled(self, graph: Callable[..., Any], *_: Any, **__: Any) -> Callable[..., Any]:
        """Stands in for the compiler."""

        def kernel(tensors: list[Tensor]) -> Any:
            before = list(map(torch_compat.write_count, tensors))
            with _disable_current_modes():
                result = graph(*tensors)
            pairs = zip(tensors, before, strict=True)
            self._add([*tensors, *(t for t, was in pairs if torch_compat.write_count(t) != was)])
            return result

        return kernel

    def _add(self, tensors: Sequence[Tensor]) -> None:
        self.launches += 1
        self.bytes += sum(tensor.nbytes for tensor in tensors)


def counted(model: str, **config: Any) -> tuple[int, float]:
    """A step's launches, and its bytes for each weight."""
    network, counts = module(model, "meta", torch.float32), Counts()
    with (
        patch.object(torch_compat, "compile_graph", counts.compiled),
        patch.object(kernels, "compiled", {}),
    ):
        optimizer = optzero.build(network, config)
        optimizer.step()
        counts.launches = counts.bytes = 0
        with counts:
            optimizer.step()
    return counts.launches, counts.bytes / sum(param.numel() for param in network.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["adamw"])
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["gpt2", "transformer"])
    options = parser.parse_args()
    print("| preset | model | buckets | in place |\n|---|---|---|---|")
    for preset in options.presets:
        for model in options.model:
            found = (counted(model, preset=preset, buckets=buckets) for buckets in (True, False))
            cells = (f"{launches} launches, {size:.1f} bytes" for launches, size in found)
            print(f"| {preset} | {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
