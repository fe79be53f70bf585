"""Learns about a run from its optimizers' steps, which torch shows to a global hook."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from optzero.lab.hydra_app.recording import RunEnded, follow_job
from optzero.lab.training.ledger import Facts
from optzero.optimizer.modular import Modular

_FIRST_STEPS = 5


@contextmanager
def observing(result: dict[str, Any]) -> Iterator[None]:
    """A block around the app's main function, which adds the run's `Facts` to `result`.

    It also closes the record of `optzero.record`, and lets that end the run with no error.
    """
    facts, steps, job = Facts(), Counter[int](), follow_job()
    assert job is not None

    def after_step(optimizer: Optimizer, *_: Any) -> None:
        step = steps[id(optimizer)] = steps[id(optimizer)] + 1
        facts.chain |= isinstance(optimizer, Modular)
        if step <= _FIRST_STEPS:
            facts.rate += _rate(optimizer)
        if step.bit_count() == 1:  # Seldom, since a rate may be a tensor on an accelerator.
            facts.rates.append(_rate(optimizer))

    try:
        with suppress(RunEnded), register_optimizer_step_post_hook(after_step):
            yield
    finally:
        job.close(sys.exc_info()[1])
        result["facts"] = facts.model_dump() | {"steps": max(steps.values(), default=0)}


def _rate(optimizer: Optimizer) -> float:
    return max(float(group.get("lr") or 0) for group in optimizer.param_groups)
