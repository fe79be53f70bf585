"""Products that are known to be symmetric, so that about half of the work can be skipped."""

from collections.abc import Iterator

from torch import Tensor

# Narrower panels skip more of the product, but run further below the processor's peak.
_PANEL_ROWS = 128
# With a shorter inner side, mirroring an entry costs as much as computing it.
_MIRROR_DEPTH = 512
# In 16 bits each panel is copied and packed first, which only larger products repay.
_SHORT_SIZE = 768


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies matrices whose product is known to be symmetric, with about half of the work.

    Args:
        left: Matrices, along a first axis.
        right: As many others.

    Returns:
        `left @ right`.

    Examples:
        >>> x = torch.tensor([[[3.0, 4]]])
        >>> linalg.symmetric_product(x, x.mT)
        tensor([[[25.]]])
    """
    size = left.shape[1]
    least = _SHORT_SIZE if left.dtype.itemsize < 4 else 2 * _PANEL_ROWS
    if size < least or left.shape[2] < _MIRROR_DEPTH or not left.is_cpu:
        return left.bmm(right)
    product = left.new_empty(len(left), size, size)
    for start, stop in _panels(size):
        panel = left[:, start:stop].bmm(right[:, :, :stop])
        product[:, start:stop, :stop] = panel
        product[:, :start, start:stop] = panel[:, :, :start].mT
    return product


def add_gram_(total: Tensor, rows: Tensor, keep: float, gain: float) -> None:
    """`total = keep * total + gain * rows @ rowsᵀ`, right in the lower triangle alone.

    That is all that `eigh` reads. For other uses, see `mirror_`.

    Args:
        total: Square matrices, along a first axis. They are changed in place.
        rows: A matrix for each.
        keep: The weight of the old total.
        gain: The weight of the new term.

    Examples:
        >>> total = torch.ones(1, 1, 1)
        >>> linalg.add_gram_(total, torch.tensor([[[3.0, 4]]]), keep=0.5, gain=2)
        >>> total.item()
        50.5
    """
    if rows.shape[1] < 2 * _PANEL_ROWS or not rows.is_cpu:
        total.baddbmm_(rows, rows.mT, beta=keep, alpha=gain)
        return
    for start, stop in _panels(rows.shape[1]):
        for matrix, own in zip(total, rows, strict=True):
            matrix[start:stop, :stop].addmm_(own[start:stop], own[:stop].T, beta=keep, alpha=gain)


def mirror_(total: Tensor) -> Tensor:
    """Fills in what `add_gram_` leaves out."""
    for start, stop in _panels(total.shape[1]):
        total[:, :start, start:stop] = total[:, start:stop, :start].mT
    return total


def _panels(size: int) -> Iterator[tuple[int, int]]:
    count = size // _PANEL_ROWS
    return ((size * index // count, size * (index + 1) // count) for index in range(count))
