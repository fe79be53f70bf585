"""Selectors: which parameters a group or a Split's branch takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from torch import Tensor

from optzero.core.errors import ConfigError
from optzero.core.functions import as_function
from optzero.core.validation import Settings

ParamRole = Literal["embedding", "head", "hidden", "vector"]


@dataclass(frozen=True, eq=False)
class ParamInfo:
    """What is known of a parameter: its `tensor`, its `role`, and what the fields below say.

    A tied one has several `names` and `modules`.

    Examples:
        >>> ParamInfo(torch.zeros(4, 2), "hidden", names=("layer.weight",)).tensor.ndim
        2
    """

    tensor: Tensor
    role: ParamRole
    names: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()  # The owners' classes and their bases.
    guessed: bool = False  # Whether the role comes from shapes alone.
    stacked: bool = False  # Whether its first axis counts separate matrices, as of experts.
    transposed: bool = False  # Whether a matrix is stored as inputs by outputs.
    no_decay: bool = False  # Whether it is a bias or a gain, or listed by `no_weight_decay()`.
    depth: int = 0  # Under `layer_decay`: how many times its rate is multiplied by the factor.


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Roles = Annotated[tuple[Literal[ParamRole, "no_decay"], ...], BeforeValidator(_listed)]


class Selector(Settings):
    """Matches the parameters that meet every condition given."""

    name: Names | None = Field(None, description="Globs, one of which the name must match.")
    exclude: Names | None = Field(None, description="Globs, none of which the name may match.")
    module: Names | None = Field(None, description="Class names of the module that owns it.")
    min_ndim: int | None = Field(None, ge=0, description="Fewest axes.")
    max_ndim: int | None = Field(None, ge=0, description="Most axes.")
    role: Roles | None = Field(
        None,
        description="What the parameter is to its model. `no_decay` cuts across the others: "
        "biases, gains, and what the model's `no_weight_decay()` lists.",
    )

    @model_validator(mode="after")
    def _check_axes(self) -> "Selector":
        if self.max_ndim is not None and (self.min_ndim or 0) > self.max_ndim:
            raise ValueError("min_ndim is above max_ndim, so nothing can match.")
        return self

    def matches(self, param: ParamInfo) -> bool:
        if (self.name is not None or self.exclude is not None) and not param.names:
            raise ConfigError(
                "A selector matches by name, but the parameters came without names, and no "
                "module that owns them was found. Pass `model=` or named parameters, or select "
                "by role, min_ndim or max_ndim."
            )
        if self.module is not None and not param.modules:
            raise ConfigError(
                "A selector matches by module, but no module that owns the parameters was found. "
                "Pass the model itself or `model=`, or select by role, min_ndim or max_ndim."
            )

        def named(globs: tuple[str, ...]) -> bool:
            return any(fnmatchcase(name, glob) for name in param.names for glob in globs)

        spared = param.no_decay or param.tensor.ndim < 2
        roles = {param.role, "no_decay"} if spared else {param.role}
        return (
            (self.name is None or named(self.name))
            and not named(self.exclude or ())
            and (self.module is None or any(owner in self.module for owner in param.modules))
            and (self.min_ndim is None or param.tensor.ndim >= self.min_ndim)
            and (self.max_ndim is None or param.tensor.ndim <= self.max_ndim)
            and (self.role is None or not roles.isdisjoint(self.role))
        )


def as_match(value: Any) -> Selector | Callable[[Tensor], bool]:
    """Validates a `match`: a selector's fields, a function of the tensor, or a function's name."""
    if isinstance(value, Mapping):
        return Selector(**{str(key): item for key, item in value.items()})
    if isinstance(value, Selector):
        return value
    if callable(value) or isinstance(value, str):
        return as_function(value)
    raise ValueError(f"expected a selector such as {{min_ndim: 2}}, not {value!r}.")


Match = Annotated[Selector | Callable[[Tensor], bool], PlainValidator(as_match)]


def matches(match: Selector | Callable[[Tensor], bool], param: ParamInfo) -> bool:
    """Applies a `Match` field, as a container does in `routes`.

    Args:
        match: The field's value.
        param: What `routes` was given.

    Returns:
        Whether the field selects that parameter.

    Examples:
        >>> split = optzero.nodes.Split(match={"min_ndim": 2}, then=["Sign"])
        >>> matches(split.match, ParamInfo(torch.zeros(4), "vector"))
        False
    """
    return match.matches(param) if isinstance(match, Selector) else bool(match(param.tensor))
