"""What the monitor calls each parameter, and where in its model that lies."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from optzero.engine.state.params import Param
from optzero.engine.watch import Squares
from optzero.model.owners import find_models
from optzero.model.roles import described, plain_name
from optzero.optimizer.roster import Roster

MOST_PARAMETERS = 32
"""Up to so many have curves of their own in a logger."""
MOST_RANGES = 8
"""More blocks than this are summed up with their neighbours."""

_BLOCK = re.compile(r"(\w+\.)*?\d+(?=\.)")


class Place(NamedTuple):
    name: str
    role: str
    block: str
    """The name as far as its first index, such as `layers.3`. Empty if it has none."""
    size: int
    from_zero: bool
    """Whether it was all zeros when it was first seen."""


class Places:
    """Names the parameters, in their model's order.

    It looks for the model itself, since what the roster knows goes into checkpoints.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.of: dict[Tensor, Place] = {}
        self._groups: dict[Tensor, str] = {}

    @property
    def are_many(self) -> bool:
        return len(self.of) > MOST_PARAMETERS

    def follow(self, weights: Squares) -> None:
        """Takes in the parameters of a step, if some are new."""
        params, before = list(weights), self.of
        if all(param.owner in before for param in params):
            return
        models = [model for weak in self._roster.models if (model := weak()) is not None]
        known = described(models)
        if not all(param.owner in known for param in params):
            known |= described(find_models([param.owner for param in params]))
        order = {tensor: index for index, tensor in enumerate(known)}
        self.of, uses = {}, Counter[str]()
        for param in sorted(params, key=lambda param: order.get(param.owner, len(order))):
            info = known.get(param.owner, param.info)
            name = plain_name(next(iter(param.info.names or info.names), param.name))
            uses[name] += 1  # Several models may have the same names.
            name = name if uses[name] == 1 else f"{name} ({uses[name]})"
            block = _BLOCK.match(name)
            from_zero = old.from_zero if (old := before.get(param.owner)) else not weights[param]
            self.of[param.owner] = Place(
                name, info.role, block[0] if block else "", param.whole_size, from_zero
            )
        ranges = _ranges(list(dict.fromkeys(own.block for own in self.of.values() if own.block)))
        self._groups = {
            tensor: f"{ranges[own.block]}.{own.role}" if own.block else own.role
            for tensor, own in self.of.items()
        }

    def figures(
        self, rows: Iterable[tuple[Param, float, float, float]], gradients: bool, summed: bool
    ) -> dict[str, float]:
        """`grad_norm/NAME` and `update_ratio/NAME`, from the squares of gradient, step and weight.

        Weights that are all zero have no ratio.
        """
        sums: dict[str, tuple[float, float, float]] = {}
        for param, grad, step, weight in rows:
            name = self._groups[param.owner] if summed else self.of[param.owner].name
            if so_far := sums.get(name):
                grad, step, weight = so_far[0] + grad, so_far[1] + step, so_far[2] + weight
            sums[name] = grad, step, weight
        found = {f"grad_norm/{name}": math.sqrt(own[0]) for name, own in sums.items() if gradients}
        for name, (_, step, weight) in sums.items():
            if weight and weight != math.inf:
                found[f"update_ratio/{name}"] = math.sqrt(step / weight)
        return found


def _ranges(blocks: Sequence[str]) -> dict[str, str]:
    """For each block, the name of the neighbours that it is summed up with, as `layers.0-3`."""
    size = math.ceil(len(blocks) / MOST_RANGES) or 1
    names: dict[str, str] = {}
    for start in range(0, len(blocks), size):
        own = blocks[start : start + size]
        last = own[-1].removeprefix(own[0].rpartition(".")[0] + ".")
        name = f"{own[0]}-{last}" if len(own) > 1 else own[0]
        names |= dict.fromkeys(own, name)
    return names
