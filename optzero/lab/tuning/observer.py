"""Learns about a run from its optimizers' steps, which torch shows to a global hook."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from optzero.lab.hydra_app.recording import RunEnded, follow_job
from optzero.lab.training.ledger import Facts
from optzero.model.owners import find_models
from optzero.model.roles import described
from optzero.optimizer.modular import Modular

_FIRST_STEPS = 5


@contextmanager
def observing(result: dict[str, Any], closely: bool) -> Iterator[None]:
    """A block around the app's main function, which adds the run's `Facts` to `result`.

    It also closes the record of `optzero.record`, and lets that end the run with no error.
    `closely` adds the facts that take some time to find.
    """
    observer, job = Observer(closely), follow_job()
    assert job is not None
    error: BaseException | None = None
    try:
        with register_optimizer_step_post_hook(observer.after_step):
            yield
    except RunEnded:
        pass
    except BaseException as raised:
        error = raised
        raise
    finally:
        job.close(error)
        result["facts"] = observer.facts.model_dump()


class Observer:
    def __init__(self, closely: bool) -> None:
        self.facts, self._closely = Facts(), closely
        self._steps: Counter[int] = Counter()
        self._first_rates: dict[int, float] = {}
        self._norms: list[float] = []

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        facts, groups = self.facts, optimizer.param_groups
        self._steps[id(optimizer)] += 1
        step = self._steps[id(optimizer)]
        facts.steps = max(facts.steps, step)
        facts.chain |= isinstance(optimizer, Modular)
        # Ever more rarely, since a rate may be on a GPU: at the steps 9, 16, 25 and so on.
        if step > _FIRST_STEPS and math.isqrt(step) ** 2 != step:
            return
        rate = max(float(group.get("lr") or 0) for group in groups)
        facts.rate += rate if step <= _FIRST_STEPS else 0
        facts.warms_up |= rate > self._first_rates.setdefault(id(optimizer), rate)
        if self._closely:
            self._look_at([p for group in groups for p in group["params"]], step)

    def _look_at(self, params: list[torch.Tensor], step: int) -> None:
        if step == 1:
            roles = described(find_models(params))
            self.facts.embeddings |= any(roles[p].role == "embedding" for p in params if p in roles)
        # Plain, dense gradients only: the norm of a sharded one would need every rank.
        grads = (p.grad for p in params if type(p.grad) is torch.Tensor and not p.grad.is_sparse)
        norm = math.hypot(*(float(torch.linalg.vector_norm(grad.detach())) for grad in grads))
        if 0 < norm < math.inf:
            self._norms.append(norm)
            self.facts.gradient_norm = statistics.median(self._norms)
