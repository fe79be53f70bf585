"""The one place through which an optimizer reaches the program that drives it."""

import torch


def meet(optimizer: torch.optim.Optimizer, stepping: bool = False) -> None:
    """Adapts an optimizer and the host on the call stack to each other."""
