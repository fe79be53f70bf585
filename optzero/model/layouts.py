"""Finds the weights that are not stored as one matrix of outputs by inputs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NO_STACKS = (
    *_CONVOLUTIONS,
    *_TRANSPOSED_CONVOLUTIONS,
    nn.Bilinear,
    nn.utils.parametrize.ParametrizationList,
)
_EXPERTS = re.compile(r"expert|(^|[ ._])moe([ ._]|$)", re.IGNORECASE)
_LOGARITHM = re.compile(r"^log_|_log$")


class Layout(NamedTuple):
    stacked: bool = False
    """Whether the first axis counts separate matrices, as of experts."""
    transposed: bool = False
    """Whether each matrix is stored as inputs by outputs."""


def layouts(model: nn.Module) -> Iterator[tuple[Tensor, Layout]]:
    """The stacks and the transposed matrices of a model."""
    parents = {child: module for module in model.modules() for child in module.children()}
    for prefix, owner in model.named_modules():
        kinds = [kind.__name__ for kind in type(owner).__mro__]
        for name, weight in owner.named_parameters(prefix, recurse=False):
            if _ndim(weight) == 2 and "Conv1D" in kinds:  # A linear layer of transformers.
                yield weight, Layout(transposed=True)
            elif _ndim(weight) == 3 and not isinstance(owner, _NO_STACKS):
                near = _neighbours(owner, parents.get(owner))
                if _EXPERTS.search(f"{kinds[0]} {name}") or _is_stack(weight, near):
                    inputs_first = kinds[0] == "Llama4TextExperts" or _inputs_first(weight, near)
                    yield weight, Layout(True, bool(getattr(owner, "is_transposed", inputs_first)))


def is_depthwise(module: nn.Module) -> bool:
    """Whether it is a convolution in which each channel has filters of its own."""
    if not isinstance(module, (*_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS)):
        return False
    return module.groups == module.in_channels != 1


def channelwise(model: nn.Module) -> Iterator[Tensor]:
    """The weights that have several axes and yet mix no channels, so are no matrices.

    They are depthwise filters, the bare parameters with a row for each channel of such a filter
    beside them (the `A_log` of a state-space layer), and logarithms.
    """
    for module in model.modules():
        if is_depthwise(module):
            yield from module.parameters()
        channels = [child.out_channels for child in module.children() if is_depthwise(child)]
        for name, weight in module.named_parameters(recurse=False):
            per_channel = _ndim(weight) == 2 and len(weight) in channels
            if _LOGARITHM.search(name) or (per_channel and weight.shape[1] < len(weight)):
                yield weight


def _neighbours(owner: nn.Module, parent: nn.Module | None) -> list[Tensor]:
    """The weights among which a stack's router would be: its owner's, or else the parent's."""
    has_layers = any(isinstance(child, nn.Linear) for child in owner.modules())
    scope = owner if parent is None or has_layers else parent
    return [weight for name, weight in scope.named_parameters() if not name.endswith("bias")]


def _is_stack(weight: Tensor, near: list[Tensor]) -> bool:
    """Whether a router or a second stack nearby counts as many matrices as its first axis."""
    count, *sides = weight.shape
    others = (other.shape for other in near if other is not weight and _ndim(other) == 3)
    twins = any(shape[0] == count and {*shape[1:]} & {*sides} for shape in others)
    # The last axis of a convolution's kernel is short, and the first of a stack.
    return 1 < count <= min(sides) and (twins or _routed_width(weight, near) is not None)


def _routed_width(stack: Tensor, near: list[Tensor]) -> int | None:
    """The size of the router's inputs, if there is one: a matrix with an output for each expert."""
    count, *sides = stack.shape
    for router in near:
        if _ndim(router) == 2 and count in router.shape:
            width = router.numel() // count
            if width in sides:
                return width
    return None


def _inputs_first(stack: Tensor, near: list[Tensor]) -> bool:
    """Decides by the experts' first stack, which takes the same inputs as their router."""
    stacks = (other for other in near if _ndim(other) == 3 and len(other) == len(stack))
    first = next(stacks, stack)
    return first.shape[1] == _routed_width(first, near) != first.shape[2]


def _ndim(weight: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(weight) else weight.ndim
