"""Adagrad with a full matrix."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Literal

from pydantic import Field
from torch import Tensor

from optzero.authoring import (
    Count,
    Dense,
    PerTensorState,
    Slot,
    Trait,
    full,
    identity,
    linalg,
    register,
)
from optzero.nodes.preconditioners.refresh import FAILURES, adopt, is_due, restrained
from optzero.nodes.preconditioners.shampoo import OuterProducts


@register
class FullMatrixAdagrad(OuterProducts, Dense):
    """Full-matrix Adagrad: `G^(-1/2) u`, with `G` the sum of `u uᵀ` over the flattened updates.

    Duchi et al., 2011. Where `G` is singular, its null space is left out. Between changes of `G`,
    a result's length is bounded as in Shampoo.

    - Duchi et al., 2011: <https://jmlr.org/papers/v12/duchi11a.html>
    """

    sqrt: bool = Field(True, description="Whether the power of `G` is -1/2, or -1.")
    concat_params: bool = Field(
        False, description="Whether all parameters share one matrix, or each has its own."
    )
    update_freq: Count = Field(1, description="Steps from one change of `G` to the next.")
    init: Literal["identity", "zeros", "ones", "GGT"] = Field(
        "identity", description="Where `G` starts. With `GGT` it is `u uᵀ` after the first step."
    )
    alternative = "Shampoo or Adagrad"
    example = {"lr": 0.1, "chain": ["FullMatrixAdagrad"]}

    def has(self, trait: Trait) -> bool:
        return super().has(trait) and self.sqrt

    def concatenates(self) -> bool:
        return self.concat_params

    def declare(self, shape: tuple[int, ...]) -> Mapping[str, Slot]:
        size = math.prod(shape)
        self.check_fits(size, size)
        start = (
            identity(size) if self.init == "identity" else full(self.init == "ones", (size, size))
        )
        return {"statistic": start, "root": identity(size), **FAILURES}

    def apply(self, update: Tensor, state: PerTensorState) -> Tensor:
        keep, gain = (0, 1) if self.init == "GGT" and state.step == 1 else self.weights()
        column, root = update.reshape(len(update), -1, 1), 2 if self.sqrt else 1
        if fresh := is_due(state.step, self.update_freq):
            linalg.add_gram_(state.statistic, column, keep, gain)
            power = partial(linalg.inverse_root, root=root, pseudo=self.init != "identity")
            adopt(self, state, [state.root], [state.share(power, state.statistic)])
        result: Tensor = state.root.bmm(state.inner.reshape(len(update), -1, 1))
        if not fresh:
            present = state.statistic.clone()
            linalg.add_gram_(present, column, keep, gain)
            result = restrained(result, [linalg.growth(present, state.root, root, result)], root)
        return result.view(update.shape)
