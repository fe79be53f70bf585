"""How the nodes of this family measure a tensor."""

from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from optzero.authoring import Node, PerTensor, Pointwise, SearchRange, State, Static, Trait, label

NormOrder = Annotated[
    Annotated[float, Field(gt=0, allow_inf_nan=True)] | Literal["rms", "mad", "std", "var", "sum"],
    SearchRange(1, 4),
    Static(),
]


class MayTakeRows(Pointwise):
    """A pointwise node that can also take the norm of each row of a matrix.

    It is then not fused, but given stacks of matrices, and every measure is of one row.
    """

    per: Literal["tensor", "row"] | None = Field(
        None,
        description="If set, what has a norm of its own: each tensor, or each index of a tensor's "
        "first axis. A vector is one row.",
    )

    def has(self, trait: Trait) -> bool:
        return self.per == "row" if trait is Trait.MATRICES else super().has(trait)

    def runs_as(self) -> type[Node]:
        return PerTensor if self.per == "row" else Pointwise

    def check_layout(self, update: Tensor) -> None:
        if (update.ndim > 1) != (self.per == "row"):
            raise ValueError(
                f"{label(self)} was not set up for per: {self.per}. A group cannot change `per` to "
                "or from row. Route its parameters apart with Split."
            )


class ByNorm(MayTakeRows):
    """The fields of a node that takes norms."""

    ord: NormOrder = Field(
        2, description="Which norm: a number (.inf too), rms, mad, std, var or sum."
    )
    tensorwise: bool = Field(False, description="Whether each tensor has a norm of its own.")

    def norms(self, state: State, *tensors: Tensor) -> tuple[Tensor, ...]:
        self.check_layout(tensors[0])
        tensorwise = self.tensorwise or self.per is not None
        if self.ord == "rms":
            found = state.average(*(x.square() for x in tensors), tensorwise=tensorwise)
        else:
            found = state.norm(*tensors, ord=self.ord, tensorwise=tensorwise)
        measures = found if isinstance(found, tuple) else (found,)
        return tuple(x.sqrt() for x in measures) if self.ord == "rms" else measures

    def scaled(self, tensor: Tensor, ratio: Tensor) -> Tensor:
        """The tensor at `ratio` times its norm. A variance grows with the square of the scale."""
        return tensor * (ratio.sqrt() if self.ord == "var" else ratio)
