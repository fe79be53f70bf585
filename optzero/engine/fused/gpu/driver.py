"""All of optzero's calls to Triton: making a kernel from its text, and launching it on a table."""

import hashlib
import linecache
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from optzero.engine.devices import uploaded
from optzero.engine.fused.codegen.layout import HEAD, Grid, Launcher, Listing
from optzero.engine.fused.gpu import source

DEVICES = ("cuda",)

_IMPORTS = """
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
# Products are not fused with sums, so that rounding to 16 bits works as it does eagerly.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def serves(device: torch.device) -> bool:
    """Whether Triton's kernels run on a device."""
    return device.type in DEVICES and _has_triton()


def launcher(listing: Listing) -> Launcher:
    kernel = kernel_from(source.write(listing), "optzero_pass")
    streamed = [HEAD + at for at, column in enumerate(listing.columns) if column.role == "entries"]

    def run(grid: Grid, table: np.ndarray) -> None:
        table[:, HEAD - 1] = ~(table[:, streamed] % source.ALIGNMENT).any(1)
        launch(kernel, grid.count, table, grid.device)

    return lambda grid, table: partial(run, grid, table)


@cache
def kernel_from(text: str, name: str) -> Any:
    """The function of this name in a module of Triton. It is compiled at its first launch."""
    text = _IMPORTS + text
    file = f"<optzero kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file  # Triton reads it again.
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, file, "exec"), module)
    return module[name]


def launch(kernel: Any, programs: int, table: np.ndarray, device: torch.device) -> None:
    """Runs `kernel(table, its number of rows)` on a device's current stream, without waiting."""
    if programs:
        rows = uploaded(torch.from_numpy(table), device)
        with torch.cuda.device_of(rows):
            kernel[programs,](rows, len(table), **_OPTIONS)
