"""Functions of each entry."""

from torch import Tensor


def sign(tensor: Tensor) -> Tensor:
    """As `torch.sign`, but a NaN stays one. Torch makes it 0, which would hide it for good.

    Args:
        tensor: Of any shape.

    Returns:
        The sign of each entry.

    Examples:
        >>> linalg.sign(torch.tensor([-3.0, torch.nan]))
        tensor([-1., nan])
    """
    return tensor.sign().add_(tensor.clamp(0, 0))
