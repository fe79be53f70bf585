"""The parameter sets on which steps are timed, with gradients in place."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn

Shapes = list[tuple[int, ...]]


def transformer(
    layers: int = 4, width: int = 512, vocabulary: int = 8192, context: int = 256
) -> Shapes:
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    vectors = [(rows,) for rows, _ in block] + [(width,)] * 4
    return [(vocabulary, width), (context, width), *(block + vectors) * layers, (width,), (width,)]


def matrices(width: int) -> Shapes:
    """The hidden weights of two layers of a transformer."""
    return [shape for shape in transformer(layers=2, width=width)[2:] if len(shape) == 2]


def many(tensors: int) -> Shapes:
    return [(32, 32), (32,)] * (tensors // 2)


MODELS: dict[str, Shapes] = {
    "8 tensors": [(64, 32), (64,), (64, 64), (64,), (32, 64), (32,), (16, 32), (16,)],
    "400 tensors": many(400),
    "500 tensors": many(500),
    "transformer": transformer(),
    "gpt2": transformer(layers=12, width=768, vocabulary=50257, context=1024),
    "table": [(32768, 512)],
    "5,000 tensors": many(5000),
    "170M transformer": transformer(layers=12, width=1024, vocabulary=18432),
    "matrices": matrices(256),
    **{f"matrices of side {side}": matrices(side) for side in (64, 96, 128)},
}


def parameters(model: str, device: str) -> list[torch.Tensor]:
    generator = torch.Generator("cpu" if device == "meta" else device).manual_seed(0)
    params = []
    for shape in MODELS[model]:
        param = torch.randn(shape, generator=generator, device=device).mul_(0.02).requires_grad_()
        param.grad = torch.randn(shape, generator=generator, device=device).mul_(0.01)
        params.append(param)
    return params


_originals = lru_cache(1)(parameters)


def module(model: str, device: str, dtype: torch.dtype) -> nn.Module:
    """The same tensors in layers. A transformer's head is tied to its table of tokens."""
    params = [_cast(param, dtype) for param in _originals(model, device)]
    tables = {"table": 1}.get(model, 2 * ("transformer" in model or model == "gpt2"))
    layers = nn.ModuleList()
    for index, param in enumerate(params):
        if index < tables:
            layers.append(nn.Embedding(*param.shape, sparse=model == "table", device="meta"))
        elif param.ndim == 2:
            layers.append(nn.Linear(*param.shape[::-1], bias=False, device="meta"))
        else:
            layers.append(nn.RMSNorm(param.shape, device="meta"))
        layers[-1].weight = param
    if model == "table":  # A batch has looked up one row in eight.
        params[0].grad[torch.arange(len(params[0])) % 8 > 0] = 0
        params[0].grad = params[0].grad.to_sparse(1)
    elif tables:
        layers.append(nn.Linear(*params[0].shape[::-1], bias=False, device="meta"))
        layers[-1].weight = params[0]
    elif model.startswith("matrices"):  # So that none of them is taken for the head.
        layers.append(nn.Linear(2, 2, bias=False, device="meta"))
        layers[-1].weight = _cast(parameters("8 tensors", device)[-2], dtype)
    return layers


def _cast(param: Tensor, dtype: torch.dtype) -> nn.Parameter:
    cast = nn.Parameter(param.detach().to(dtype, copy=True))
    cast.grad = param.grad.to(dtype, copy=True)
    return cast


def hidden(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The weights of the linear layers before the last, and all other parameters."""
    matrices = [layer.weight for layer in model.children() if isinstance(layer, nn.Linear)][:-1]
    return matrices, [param for param in model.parameters() if param not in set(matrices)]


def loss_of(model: nn.Module) -> Callable[..., Tensor]:
    """A closure that costs little beside the step. It leaves out tensors that have no gradient."""
    used = [param for param in model.parameters() if param.grad is not None]

    def closure(backward: bool = True) -> Tensor:
        loss = sum(torch.dot(param.view(-1), param.view(-1)).float() for param in used) / 2
        if backward:
            model.zero_grad()
            loss.backward()
        return loss

    return closure
