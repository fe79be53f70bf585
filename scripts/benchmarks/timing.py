"""Times contestants that take turns, and makes the two limits beside which they are shown."""

import statistics
import time
from collections.abc import Callable, Hashable
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], Any]

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


class Timed(NamedTuple):
    step: Step
    prepare: Step = lambda: None
    """Runs before each step, outside the time."""


def seconds(timed: Timed, count: int, device: str) -> float:
    """The mean time of a step. On one thread it is processor time, which other jobs change less."""
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    total = 0.0
    for _ in range(count):
        timed.prepare()
        wait()
        began = clock()
        timed.step()
        wait()
        total += clock() - began
    return total / count


def medians(
    all_of: dict[str, Timed], device: str, budget: float, span: int = 1
) -> dict[str, float]:
    """Each timing covers a multiple of `span` steps, and 20 ms. All get three turns or more."""
    counts = {
        name: span * max(1, round(0.02 / span / seconds(timed, 1, device)))
        for name, timed in all_of.items()
    }
    times: dict[str, list[float]] = {name: [] for name in all_of}
    end, rounds = time.perf_counter() + budget, 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, timed in all_of.items():
            times[name].append(seconds(timed, counts[name], device))
    return {name: statistics.median(found) for name, found in times.items()}


def plain_copy(optimizer: torch.optim.Optimizer) -> Timed:
    """Moves as many bytes as a step that reads gradients, and rewrites weights and state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = sum(tensor.nbytes for own in optimizer.state.values() for tensor in own.values())
    size = state + sum(param.nbytes for param in params) * 3 // 2
    source = torch.ones(size // 4, device=params[0].device)
    target = torch.empty_like(source)
    return Timed(lambda: target.copy_(source))


def bare_products(timed: Timed, span: int) -> Timed | None:
    """Repeats the matrix products of `span` steps over as many calls, and does nothing else."""
    calls: dict[Hashable, Step] = {}
    made: list[Hashable] = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = func.overloadpacket.__name__.rstrip("_")
            if name in _PRODUCTS:
                key = tuple((part.shape, part.stride(), part.dtype) for part in args[-2:])
                if key not in calls:
                    left, right = map(torch.randn_like, args[-2:])
                    calls[key] = lambda out=left @ right: torch.matmul(left, right, out=out)
                made.append(key)
            return func(*args, **(kwargs or {}))

    with Watch():
        seconds(timed, span, "cpu")
    shares = cycle([made[turn::span] for turn in range(span)])
    return Timed(lambda: [calls[key]() for key in next(shares)]) if made else None
