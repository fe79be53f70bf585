"""Nodes that send parameters, or steps, to different chains."""

from bisect import bisect_left
from itertools import accumulate
from typing import ClassVar

from pydantic import Field, ValidationInfo, field_validator

from optzero.authoring import (
    Branch,
    Branches,
    Container,
    ContainerState,
    Count,
    Flow,
    Match,
    ParamInfo,
    matches,
    register,
)


@register
class Split(Container):
    """Sends the parameters that `match` through `then`, and the rest through `otherwise`.

    Each branch sees its own parameters only, so its norms and searches are its own. An absent
    branch passes its update on unchanged: at the head of a chain, that is plain SGD.
    """

    match: Match = Field(description="A selector, or a function from a parameter to a boolean.")
    then: Branch = Field((), description="The chain for the parameters that match.")
    otherwise: Branch = Field((), description="The chain for the others.")
    example = {
        "lr": 0.01,
        "chain": [{"Split": {"match": {"min_ndim": 2}, "then": "Adam", "otherwise": "Sign"}}],
    }

    def routes(self, place: str, param: ParamInfo) -> bool:
        return matches(self.match, param) == (place == "then")

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        return flow.merged(state.then(flow), state.otherwise(flow))


class _Turns(Container):
    """Chains that take turns. One that is waiting keeps its state, and does not advance."""

    modules: Branches = Field(description="The chains, in the order of their turns.")
    steps: Count | tuple[Count, ...]
    endless: ClassVar[int]
    """How many chains, at the end, have a turn that never ends."""

    @field_validator("steps")
    @classmethod
    def _one_each(cls, steps: int | tuple[int, ...], info: ValidationInfo) -> int | tuple[int, ...]:
        chains = len(info.data.get("modules", ()))
        if chains and isinstance(steps, tuple) and len(steps) != chains - cls.endless:
            raise ValueError(
                f"expected one integer, or one for each chain{' but the last' * cls.endless}, "
                f"which makes {chains - cls.endless}, not {len(steps)}."
            )
        return steps

    def ends(self) -> list[int]:
        """The last step of each chain's first turn."""
        turns = len(self.modules) - self.endless
        return list(accumulate([self.steps] * turns if isinstance(self.steps, int) else self.steps))

    def run(self, flow: Flow, state: ContainerState) -> Flow:
        return state.modules[self.current(state.step)](flow)


@register
class Alternate(_Turns):
    """Runs each chain for its number of steps, in a cycle."""

    steps: Count | tuple[Count, ...] = Field(
        1, description="Steps in a turn: one number for all chains, or one for each."
    )
    shorthand = "modules"
    endless = 0
    example = {"lr": 0.01, "chain": [{"Alternate": {"modules": ["Adam", "Sign"], "steps": 2}}]}

    def current(self, step: int) -> int:
        ends = self.ends()
        return bisect_left(ends, (step - 1) % ends[-1] + 1)


@register
class Switch(_Turns):
    """Runs each chain for its number of steps, once, and stays on the last."""

    steps: Count | tuple[Count, ...] = Field(
        description="Steps in a turn: one number for all chains, or one for each but the last."
    )
    endless = 1
    example = {"lr": 0.01, "chain": [{"Switch": {"modules": ["Sign", "Adam"], "steps": 2}}]}

    def current(self, step: int) -> int:
        return bisect_left(self.ends(), step)
