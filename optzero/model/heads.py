"""Finds the further heads of a model that has several, such as an actor and a critic."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

from torch import Tensor, nn

from optzero.core.selector import ParamInfo, ParamRole

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def further_heads(
    models: Sequence[nn.Module],
    infos: Mapping[Tensor, ParamInfo],
    roles: Mapping[Tensor, ParamRole],
) -> Iterator[Tensor]:
    """The weights that give outputs too, beside the heads that `roles` has already."""
    heads = {tensor for tensor, role in roles.items() if role == "head"}
    stacks = {tensor for tensor, info in infos.items() if info.stacked}
    for model in models:
        yield from _parallel(model, heads, stacks)
    # A last layer whose outputs do not fit the head that is tied to an embedding does not feed it.
    linear = [tensor for tensor, info in infos.items() if "Linear" in info.modules]
    fitting = {size for t in linear if roles[t] == "embedding" for size in infos[t].tensor.shape}
    last = [tensor for tensor, info in infos.items() if info.tensor.ndim > 1][-1:]
    if fitting and last[0] in set(linear) and len(infos[last[0]].tensor) not in fitting:
        yield last[0]


def _parallel(
    model: nn.Module, heads: Collection[Tensor], stacks: Collection[Tensor]
) -> Iterator[Tensor]:
    """The last weight of each branch that runs beside a branch ending in one of `heads`.

    Neighbouring children of a module are such branches if they take inputs of the same size, and
    their outputs fit neither each other's inputs nor a fused projection, as of `qkv`. A child with
    `stacks` of experts is no branch: its only layer is their router.
    """
    for module in model.modules():
        if isinstance(module, nn.Sequential):
            continue
        plain = (c for c in module.children() if not any(p in stacks for p in c.parameters()))
        children = [weights for child in plain if (weights := _weights(child))]
        for size, group in groupby(children, lambda weights: weights[0].shape[1:]):
            ends = [weights[-1] for weights in group]
            others = [end for end in ends if end not in heads and _is_output(end, size[0])]
            # Outputs that add up to the size of the input are taken to be concatenated.
            if any(end in heads for end in ends) and sum(map(len, others)) != size[0]:
                yield from others


def _weights(branch: nn.Module) -> Sequence[Tensor]:
    layers = [layer for layer in branch.modules() if isinstance(layer, _LAYERS)]
    own = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return [weight for weight in own if not nn.parameter.is_lazy(weight) and weight.ndim > 1]


def _is_output(weight: Tensor, branch_inputs: int) -> bool:
    outputs, inputs = weight.shape[:2]
    return outputs != branch_inputs and (not inputs or outputs % inputs != 0)
