"""Sends values from the host to a device."""

import torch
from torch import Tensor


def uploaded(host: Tensor, device: torch.device) -> Tensor:
    """A tensor of the host's on a device. The host does not wait for the copy.

    CUDA may wait for its stream before it copies ordinary memory. Torch keeps pinned memory from
    reuse until the copy has been made.
    """
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
