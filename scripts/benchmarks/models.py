"""The parameter sets on which steps are timed, with gradients in place."""

import torch

Shapes = list[tuple[int, ...]]


def transformer(layers: int = 4, width: int = 512, vocabulary: int = 8192) -> Shapes:
    block = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    vectors = [(rows,) for rows, _ in block] + [(width,)] * 4
    return [(vocabulary, width), (256, width), *(block + vectors) * layers, (width,), (width,)]


def many(tensors: int) -> Shapes:
    return [(32, 32), (32,)] * (tensors // 2)


MODELS: dict[str, Shapes] = {
    "8 tensors": [(64, 32), (64,), (64, 64), (64,), (32, 64), (32,), (16, 32), (16,)],
    "500 tensors": many(500),
    "transformer": transformer(),
    "5,000 tensors": many(5000),
    "170M transformer": transformer(layers=12, width=1024, vocabulary=18432),
    "matrices": [shape for shape in transformer(layers=2, width=256)[2:] if len(shape) == 2],
}


def parameters(model: str, device: str) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    params = []
    for shape in MODELS[model]:
        param = torch.randn(shape, generator=generator, device=device).mul_(0.02).requires_grad_()
        param.grad = torch.randn(shape, generator=generator, device=device).mul_(0.01)
        params.append(param)
    return params
