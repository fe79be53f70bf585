"""Short runs on tensors whose sizes and layouts take a kernel down each of its paths."""

import torch

import optzero

# Whole programs and a tail; a part of a block of codes; and the smallest tensors.
SHAPES = [(65, 64), (33, 7), (), (0, 2)]


def start(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def advance(params, optimizer, steps, idle=lambda step, index: False, place=torch.clone):
    """Gives the parameters new gradients, at new addresses, for each step."""
    for step in steps:
        torch.manual_seed(step)
        for index, param in enumerate(params):
            grad = place(torch.randn(param.shape).to(param.dtype))
            param.grad = None if idle(step, index) else grad
        optimizer.step()
    return torch.cat([param.detach().flatten().double() for param in params])


def trained(config, dtype=torch.float32, steps=3, shapes=SHAPES, **options):
    params = start(dtype, shapes)
    return advance(params, optzero.build(params, config, **options), range(steps))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()
