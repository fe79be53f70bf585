"""Nodes that decide what becomes of the state of a chain: it is reset, or parts of it rest."""

from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from optzero.authoring import (
    Branch,
    Chain,
    Container,
    ContainerState,
    Flow,
    Pointwise,
    SearchRange,
    Trait,
    label,
    number,
    register,
    walk,
)


@register
class Restart(Container):
    """Runs `modules`, and now and then sets all their state back to that of a fresh optimizer.

    The two tests are those of O'Donoghue and Candès (2015), and suit a loss without noise. Each
    makes the host wait for an accelerator once a step.
    """

    modules: Branch = Field(description="The chain that is restarted.")
    every: Annotated[int | None, SearchRange(10, 1000, log=True)] = Field(
        None, ge=1, description="Steps from one restart to the next; null for no fixed ones."
    )
    when: Literal["uphill", "loss_rises"] | None = Field(
        None,
        description="Also restarts after a step with `g·u < 0`, or before one that starts from a "
        "higher loss than the last did.",
    )
    slots = {"last_loss": number(0.0)}
    example = {"lr": 0.3, "chain": [{"Restart": {"modules": "HeavyBall", "every": 3}}]}

    @model_validator(mode="after")
    def _check_occasion(self) -> "Restart":
        if self.every is None and self.when is None:
            raise ValueError("nothing says when to restart. Set `every`, `when` or both.")
        return self

    def has(self, trait: Trait) -> bool:
        tests = {Trait.LOSS: "loss_rises", Trait.SUMS: "uphill"}
        return self.when == tests[trait] if trait in tests else super().has(trait)

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        due = self.every is not None and (state.step - 1) % self.every == 0
        if self.when == "loss_rises":
            loss = float(flow.objective.loss)
            due, state.last_loss = due or loss > state.last_loss, loss
        if due and state.step > 1:
            state.restart(flow.active)
        result: Flow = state.modules(flow)
        if self.when == "uphill" and state.dot(flow.objective.grads, result.updates) < 0:
            state.restart(flow.active)
        return result


@register
class LazyRows(Container):
    """Runs a pointwise chain on the rows of a table that have a gradient, and on no others.

    A row whose input is all zeros, as are those that a sparse gradient lacks, does not move, and
    its state rests. Around Adam this is `torch.optim.SparseAdam`. A row is one index of the first
    axis, and a vector is never at rest. Step counts and norms are those of the whole table. Unless
    the chain has a norm or other nodes move every row, a sparse gradient costs only its own rows.
    """

    modules: Branch = Field(description="The chain, of pointwise nodes.")
    shorthand = "modules"
    traits = Trait.ROWS
    example = {"lr": 0.01, "chain": [{"LazyRows": ["Adam"]}]}

    @field_validator("modules")
    @classmethod
    def _check_pointwise(cls, modules: Chain) -> Chain:
        for _, node in walk(modules):
            if not isinstance(node, Pointwise):
                raise ValueError(
                    f"{label(node)} is not pointwise, so it cannot leave rows out. Move it out of "
                    "LazyRows."
                )
        return modules

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        absent = list(map(_absent_rows, flow.updates))
        before = [
            [] if rows is None else [buffer.clone() for buffer in buffers]
            for rows, buffers in zip(absent, state.buffers(), strict=True)
        ]
        updates = list(state.modules(flow).updates)
        for index, (rows, buffers) in enumerate(zip(absent, state.buffers(), strict=True)):
            if rows is not None:
                updates[index] = updates[index].masked_fill(rows, 0)
                for buffer, old in zip(buffers, before[index], strict=True):
                    torch.where(rows, old, buffer, out=buffer)
        return flow.with_updates(updates)


def _absent_rows(update: Tensor | None) -> Tensor | None:
    """A mask, true in each row of zeros, that broadcasts to the update. None if none is needed."""
    if update is None or update.ndim < 2 or update.is_sparse:
        return None
    return update.flatten(1).eq(0).all(1).view(len(update), *[1] * (update.ndim - 1))
