"""Learns about an app from its optimizers' steps, which torch shows to a global hook."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from optzero.lab.training.ledger import Facts
from optzero.model.owners import find_models
from optzero.model.roles import described
from optzero.optimizer.modular import Modular

_FIRST_STEPS = 5


@contextmanager
def observing(closely: bool) -> Iterator[Facts]:
    """Gives facts that fill in as steps are taken. `closely` adds those that cost some time."""
    facts, norms = Facts(), list[float]()
    steps: Counter[int] = Counter()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        steps[id(optimizer)] += 1
        step = steps[id(optimizer)]
        facts.steps = max(facts.steps, step)
        facts.chain = facts.chain or isinstance(optimizer, Modular)
        if step <= _FIRST_STEPS:
            facts.rate += max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        # Ever more rarely: at the steps 1, 4, 9, 16 and so on.
        if closely and math.isqrt(step) ** 2 == step:
            params = [p for group in optimizer.param_groups for p in group["params"]]
            if step == 1:
                roles = described(find_models(params))
                facts.embeddings |= any(p in roles and roles[p].role == "embedding" for p in params)
            if 0 < (norm := _gradient_norm(params)) < math.inf:
                norms.append(norm)
                facts.gradient_norm = statistics.median(norms)

    with register_optimizer_step_post_hook(after_step):
        yield facts


def _gradient_norm(params: list[torch.Tensor]) -> float:
    """Of the plain, dense gradients: the norm of a sharded one would need every rank."""
    grads = (p.grad for p in params if type(p.grad) is torch.Tensor and not p.grad.is_sparse)
    return math.hypot(*(float(torch.linalg.vector_norm(grad.detach())) for grad in grads))
