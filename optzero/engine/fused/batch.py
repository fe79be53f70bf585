"""Works out, at each step, which blocks of a fused stage run, and with which numbers."""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any

import torch

from optzero.core.kinds import Proximal
from optzero.core.node import Node, Trait
from optzero.core.state import PointwiseState, ProximalState
from optzero.engine.fused.blocks import Block
from optzero.engine.fused.jobs import Cohort, Job, Program
from optzero.engine.state.hyperparameters import Hyperparameters, Site
from optzero.engine.state.numbers import Numbers, advanced
from optzero.engine.state.params import Param

_CALL_IN_ELEMENTS = 2**13  # A job's fixed cost is that of running about this many.


def coefficients_of(
    node: Any, numbers: dict[str, Any], lr: float | None, stored_as: torch.dtype | None
) -> dict[str, Any]:
    """The numbers for a node's `apply`: `lr`, and its coefficients. It may change its `numbers`.

    `stored_as` is the parameters' dtype for a `Proximal` node, and None for any other.
    """
    given = {} if lr is None else {"lr": lr}
    if stored_as is not None:
        lazy = {"dtype": lambda: stored_as}
        state = ProximalState(numbers, numbers.keys() - {"step"}, lazy)
        numbers |= given
        return {**given, **node.coefficients(state)}
    if not numbers:
        return given
    slots = numbers.keys() - {"step"}
    numbers |= given
    return {**given, **node.coefficients(PointwiseState(numbers, slots))}


def stored_as(node: Node, param: Param) -> torch.dtype | None:
    return param.owner.dtype.to_real() if isinstance(node, Proximal) else None


class Batch:
    """The parameters of a fused stage that agree in group, dtype and device.

    Those of them that also agree in their step counts are a cohort, whose coefficients are computed
    once. A bucket that holds several cohorts gets a coefficient for each element, if the nodes can
    take that, which `spreads` finds out. Parameters without a gradient run along in their bucket,
    and are put back afterwards. So the layout never changes, whichever gradients are missing.
    """

    def __init__(
        self,
        program: Program,
        sites: Sequence[Site],
        numbers: Sequence[Numbers],
        blocks: Sequence[Block],
        spreads: Callable[[Sequence[Node]], bool],
    ) -> None:
        self._program = program
        self._sites = sites
        self._numbers = numbers
        """For each node, the host numbers of the blocks' parameters, in their order."""
        self._blocks = blocks
        self._first = blocks[0].params[0]
        self._members = [index for block in blocks for index in block.members]
        self._counted = [(index, own) for index, own in enumerate(numbers) if own.values]
        self._spreads = spreads
        self._version = -1
        self._all = Cohort([{} for _ in sites], [{} for _ in sites])
        self._jobs = [Job(program, block, self._all) for block in blocks]
        self._keys: list[Hashable] = []
        """Unless all are one cohort, each parameter's numbers; or None, if it sits out."""
        self._cohorts: dict[Hashable, Cohort] = {}

    def begin(self, settings: Hyperparameters, active: Sequence[bool] | None) -> list[Job]:
        """Reads this step's settings, and gives its jobs. `active` is None if all take part."""
        if settings.version != self._version:
            self._program.configure([settings.node(s, self._first.groups) for s in self._sites])
            self._changing = [
                (index, site, uses_lr, stored_as(site.node, self._first))
                for index, site in enumerate(self._sites)
                if (uses_lr := site.node.has(Trait.USES_LR))
                or self._numbers[index].values
                or isinstance(site.node, Proximal)
            ]
            self._version = settings.version
        agree = True
        for _, own in self._counted:
            agree &= own.agree()  # Which also reads what a host has written.
        if not agree or (active and not all(map(active.__getitem__, self._members))):
            return self._divided(settings, active)
        if self._keys:
            self._keys = []
            for block in self._blocks:
                block.absent = ()
        for index, own in self._counted:
            self._all.values[index] = advanced(own.values.copy())
        self._compute(self._all, settings)
        return self._jobs

    def end(self) -> None:
        """Saves the nodes' step counts and other host numbers."""
        for index, own in self._counted:
            if not self._keys:
                own.commit(self._all.values[index])
                continue
            new = {
                key: tuple(cohort.values[index][name] for name in own.values)
                for key, cohort in self._cohorts.items()
            }
            own.commit_rows(list(map(new.get, self._keys, own.rows())))

    def _compute(self, cohort: Cohort, settings: Hyperparameters) -> None:
        nodes = self._program.nodes
        cohort.arguments.clear()
        for index, site, uses_lr, dtype in self._changing:
            lr = settings.lr(site, self._first.groups) if uses_lr else None
            values = cohort.values[index]
            cohort.coefficients[index] = coefficients_of(nodes[index], values, lr, dtype)

    def _divided(self, settings: Hyperparameters, active: Sequence[bool] | None) -> list[Job]:
        rows = zip(self._members, *(own.rows() for _, own in self._counted), strict=True)
        self._keys = [row[1:] if active is None or active[row[0]] else None for row in rows]
        self._cohorts = {}
        key: Any
        for key in dict.fromkeys(self._keys):
            if key is not None:
                cohort = Cohort([{} for _ in self._sites], [{} for _ in self._sites])
                for (index, own), row in zip(self._counted, key, strict=True):
                    cohort.values[index] = advanced(dict(zip(own.values, row, strict=True)))
                self._compute(cohort, settings)
                self._cohorts[key] = cohort
        cohorts = map(self._cohorts.get, self._keys)
        return [
            job
            for block in self._blocks
            for job in self._jobs_for(block, list(islice(cohorts, len(block.members))))
        ]

    def _jobs_for(self, block: Block, cohorts: list[Cohort | None]) -> list[Job]:
        program = self._program
        present = [cohort for cohort in dict.fromkeys(cohorts) if cohort]
        block.absent = [place for place, cohort in enumerate(cohorts) if not cohort]
        few = (len(cohorts) - len(block.absent)) * _CALL_IN_ELEMENTS < block.whole_size
        if len(present) == 1 and not (few and block.absent):
            return [Job(program, block, present[0])]
        if present and not few and not program.rings and self._spreads(program.nodes):
            return [Job(program, block, _spread(block, cohorts, present))]
        return [Job(program, block.alone(i), cohort) for i, cohort in enumerate(cohorts) if cohort]


def _spread(block: Block, cohorts: list[Cohort | None], present: list[Cohort]) -> Cohort:
    """One cohort for a bucket of several. A coefficient in which they differ becomes a tensor."""
    places: dict[Cohort | None, int] = {cohort: place for place, cohort in enumerate(present)}
    chosen = torch.tensor([places.get(cohort, 0) for cohort in cohorts], device="cpu")

    def merged(values: Sequence[Any]) -> Any:
        many = isinstance(values[0], Sequence)
        return tuple(map(single, zip(*values, strict=True))) if many else single(values)

    def single(values: Sequence[Any]) -> Any:
        if values.count(values[0]) == len(values):
            return values[0]
        each = torch.tensor(values, dtype=block.dtype, device="cpu")[chosen]
        return block.spread(each.to(block.device, non_blocking=True))

    coefficients = [
        {name: merged([cohort.coefficients[index][name] for cohort in present]) for name in own}
        for index, own in enumerate(present[0].coefficients)
    ]
    return Cohort(present[0].values, coefficients, spread=True)
