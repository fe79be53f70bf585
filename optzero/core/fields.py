"""The types of nodes' fields: ranges, search ranges, and what the engine must know of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from optzero.core.functions import as_function


@dataclass(frozen=True)
class SearchRange:
    """The range in which a sweep should look for a field's best value.

    Attributes:
        low: Its lower end.
        high: Its upper end.
        log: Whether to search on a logarithmic scale.

    Examples:
        >>> Rank = Annotated[int, Field(ge=1), SearchRange(4, 256, log=True)]
    """

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Static:
    """Marks a float field that steers control flow, so that it is compiled in as a constant.

    Other float fields reach a compiled kernel as arguments, and may change without recompiling.

    Examples:
        >>> class Clamp(Pointwise):
        ...     limit: Annotated[float, Static()] = 0.0
        ...
        ...     def apply(self, update, state):
        ...         return update.clamp(-self.limit, self.limit) if self.limit else update
    """


Beta = Annotated[float, Field(ge=0, lt=1), SearchRange(0.8, 0.999)]
Share = Annotated[float, Field(ge=0, le=1), SearchRange(0, 1)]
Positive = Annotated[float, Field(gt=0), SearchRange(1e-2, 1e2, log=True)]
NonNegative = Annotated[float, Field(ge=0), SearchRange(1e-4, 1, log=True)]
Epsilon = Annotated[float, Field(ge=0), SearchRange(1e-12, 1e-4, log=True)]
Floor = Annotated[float, Field(gt=0), SearchRange(1e-12, 1e-4, log=True)]  # Under a divisor.
Real = Annotated[float, SearchRange(-1, 1)]
Count = Annotated[int, Field(ge=1), SearchRange(1, 100, log=True)]
Power = Annotated[float, Field(gt=0), SearchRange(1, 4), Static()]
Ord = Annotated[
    Annotated[float, Field(gt=0, allow_inf_nan=True)] | Literal["mad", "std", "var", "sum"],
    SearchRange(1, 4),
    Static(),
]
Distribution = Literal["normal", "uniform", "sphere", "rademacher"]
HvpMethod = Literal["auto", "autograd", "forward", "central"]
Function = Annotated[Callable[..., Any], PlainValidator(as_function)]
