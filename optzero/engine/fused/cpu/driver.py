"""Compiles a C++ kernel for this processor, and runs it on torch's own threads."""

import ctypes
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from optzero.engine.fused.codegen.layout import Grid, Launcher, Listing
from optzero.engine.fused.cpu import source

_OPTIONS = [
    *("-std=c++17", "-shared", "-fPIC", "-O3", "-march=native", "-fwrapv"),
    # Without these two, a root or a comparison would keep its loop from running in vectors.
    *("-fno-math-errno", "-fno-trapping-math"),
    # Products are not fused with sums, so that rounding to 16 bits works as it does eagerly.
    "-ffp-contract=off",
    *["-mprefer-vector-width=512"] * (platform.machine() == "x86_64"),
]
_WORTH_A_THREAD = 2**15  # In entries.


def launcher(listing: Listing) -> Launcher:
    kernel, parallel_for = kernel_from(source.write(listing)), _parallel_for()

    def bound(grid: Grid, table: np.ndarray) -> Callable[[], object]:
        least = grid.count * _WORTH_A_THREAD // max(grid.entries, 1)
        programs = map(ctypes.c_int64, (0, grid.count, least))
        return partial(parallel_for, *programs, kernel, table.ctypes.data_as(ctypes.c_void_p))

    return bound


def kernel_from(text: str) -> Any:
    """The function `optzero_pass` in a file of C++. The compiler is `CXX`, or else `c++`."""
    compiler = shlex.split(os.environ.get("CXX") or "c++", posix=os.name == "posix")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = os.path.join(folder, "kernel.so")
        command = [*compiler, *_OPTIONS, "-x", "c++", "-", "-o", library]
        done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
        if done.returncode:
            faults = [line for line in done.stderr.splitlines() if "error" in line]
            raise RuntimeError(faults[0] if faults else done.stderr)
        return ctypes.CDLL(library).optzero_pass


@cache
def _parallel_for() -> Any:
    """The function of torch's stable C interface that divides a range among its threads."""
    found = Path(torch.__file__).with_name("lib").glob("*torch_cpu.*")
    path = next(path for path in found if path.suffix in (".so", ".dylib", ".dll"))
    return ctypes.CDLL(str(path)).torch_parallel_for
