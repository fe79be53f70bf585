"""What the solvers cost outside the closure: time against torch's L-BFGS, and peak memory."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import optzero

HISTORY, SIZE, ROUND = 100, 10_000, 20
MATRIX_FREE = ("lbfgs", "nonlinear_cg", "newton_cg")


class Bowl:
    """A quadratic too ill-conditioned to be solved while it is timed. It times its own calls."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.x = torch.ones(size, dtype=dtype, requires_grad=True)
        self.scales = torch.logspace(-6, 0, size, dtype=dtype)
        self.seconds = 0.0

    def __call__(self) -> Tensor:
        start = time.process_time()
        self.x.grad = None
        loss = (self.scales * self.x.square()).sum()
        loss.backward()
        self.seconds += time.process_time() - start
        return loss

    def outside(self, iterate: Callable[[], object]) -> float:
        """The milliseconds per iteration that a round spends outside this closure."""
        start, inside = time.process_time(), self.seconds
        iterate()
        return (time.process_time() - start - (self.seconds - inside)) * 1000 / ROUND


def compare_time(dtype: torch.dtype, searching: bool) -> None:
    ours, theirs = Bowl(SIZE, dtype), Bowl(SIZE, dtype)
    chain = [{"LBFGS": HISTORY}, "StrongWolfe" if searching else None]
    modular = optzero.build([ours.x], chain=chain, lr=1.0)
    peer = torch.optim.LBFGS(
        [theirs.x],
        history_size=HISTORY,
        max_iter=ROUND,
        max_eval=100 * ROUND,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe" if searching else None,
    )
    rounds = [
        (
            ours.outside(lambda: [modular.step(ours) for _ in range(ROUND)]),
            theirs.outside(lambda: peer.step(theirs)),
        )
        for _ in range(15)
    ]
    if min(modular.node("LBFGS").pairs, peer.state[theirs.x]["n_iter"]) < 14 * ROUND:
        raise RuntimeError("An optimizer converged or restarted, so its history was not full.")
    full = rounds[HISTORY // ROUND + 1 :]
    mine, torchs = (statistics.median(side) for side in zip(*full, strict=True))
    ratio = statistics.median(a / b for a, b in full)
    print(
        f"{dtype!s:15}{'with' if searching else 'no':>5} search{mine:8.2f}{torchs:8.2f}{ratio:8.2f}"
    )


def peak_megabytes(preset: str, size: int) -> float:
    """How far twelve steps raise the peak memory of a fresh process."""
    torch.set_num_threads(1)
    peaks = []
    for variables in (10, size):  # The first run loads all the code.
        bowl = Bowl(variables, torch.float64)
        optzero.minimize(bowl, [bowl.x], preset=preset, max_steps=12, gtol=0)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[1] - peaks[0]) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["time", "memory"])
    part = parser.parse_args().part
    torch.set_num_threads(1)
    if part != "time":  # First, since a child process starts from its parent's peak.
        print("Peak MB in float64, the closure's own included, at 100K and 1M variables")
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for preset in MATRIX_FREE:
                peaks = [pool.apply(peak_megabytes, (preset, size)) for size in (10**5, 10**6)]
                print(f"{preset:15}{peaks[0]:8.0f}{peaks[1]:8.0f}", flush=True)
    if part != "memory":
        print(f"ms per iteration at history {HISTORY}, {SIZE} variables: optzero, torch, ratio")
        for dtype in (torch.float32, torch.float64):
            for searching in (False, True):
                compare_time(dtype, searching)


if __name__ == "__main__":
    main()
