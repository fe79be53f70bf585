"""The orthogonal factor `U Vᵀ` of each `U S Vᵀ` in a stack of matrices, exact or approximate."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from optzero.linalg.factors import svd
from optzero.linalg.roots import guarded, peak_scaled
from optzero.linalg.symmetric import symmetric_product

Quintic = tuple[float, float, float]
"""`(a, b, c)`: the step that maps each singular value `s` to `a s + b s³ + c s⁵`."""

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CONVERGENT = (1.875, -1.25, 0.375)
_SAFETY = 1.01  # Keeps a singular value that rounding has pushed past its bound from diverging.
_GRAM_ERROR = 0.01  # How far rounding in the Gram matrix may grow before it is formed anew.
_SHORT_GAIN = 3.5  # In 16 bits: two of Muon's steps, which err little more together than singly.
_BFLOAT16_SIDE = 96  # Below it, a CPU spends more on starting a product than bfloat16 saves.


def newton_schulz(steps: int) -> list[Quintic]:
    """Muon's steps (Jordan et al., 2024), which leave singular values in about [0.7, 1.2].

    Args:
        steps: How many.

    Returns:
        The `quintics` for `polar_by_iteration`.

    Examples:
        >>> linalg.newton_schulz(1)
        [(3.4445, -4.775, 2.0315)]
    """
    return [_NEWTON_SCHULZ] * steps


def polar_express(steps: int) -> list[Quintic]:
    """The minimax steps of Amsel et al., 2025, for singular values from 0.001. They converge.

    Args:
        steps: How many.

    Returns:
        The `quintics` for `polar_by_iteration`.

    Examples:
        >>> linalg.polar_express(9)[-1]
        (1.875, -1.25, 0.375)
    """
    safe = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS]
    return (safe + [_CONVERGENT] * steps)[:steps]


def polar_by_svd(stack: Tensor) -> Tensor:
    """The exact orthogonal factor, less directions whose singular values are lost in rounding.

    Args:
        stack: Matrices, along a first axis.

    Returns:
        `U Vᵀ` of each, or NaNs for one that fails.

    Examples:
        >>> linalg.polar_by_svd(torch.tensor([[[3.0, 4]]]))
        tensor([[[0.6000, 0.8000]]])
    """

    def factor(matrices: Tensor) -> Tensor:
        left, values, right = svd(matrices)
        noise = values[:, :1] * torch.finfo(stack.dtype).eps * max(*stack.shape[1:], 64) ** 0.5
        product: Tensor = (left * (values > noise)[:, None]).bmm(right)
        return product

    return guarded(factor, stack)


def polar_by_iteration(
    stack: Tensor, quintics: Sequence[Quintic], dtype: torch.dtype, eps: float = 0.0
) -> Tensor:
    """Scales each matrix to a Frobenius norm of 1, then brings its singular values near 1.

    A step is `X = Z X`, with `Z` a polynomial in the Gram matrix `R = X Xᵀ` of the shorter side.
    Where it is cheaper, several are taken on `R` alone (`R = Z R Z`), and the product of their
    `Z` is applied to `X` once.

    Args:
        stack: Matrices, along a first axis.
        quintics: The steps, from `newton_schulz` or `polar_express`.
        dtype: In which to take them.
        eps: A matrix whose norm is below it is divided by it instead.

    Returns:
        About `U Vᵀ` of each, in the dtype of `stack`.

    Examples:
        >>> steps = linalg.polar_express(9)
        >>> linalg.polar_by_iteration(torch.tensor([[[3.0, 4]]]), steps, torch.float32)
        tensor([[[0.6000, 0.8000]]])
    """
    x = peak_scaled(stack)
    x = x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1))
    if eps:
        x.mul_((torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) / eps).clamp_(max=1))
    x = x.to(dtype)
    short, long = sorted(x.shape[1:])
    tall = x.shape[1] > short
    # A step on X costs two products with the long side; one on R, three more with the short.
    for run in _runs(quintics, _max_gain(x) if 2 * long > 3 * short else 0):
        gram = symmetric_product(x.mT, x) if tall else symmetric_product(x, x.mT)
        total = step = _polynomial(gram, run[0])
        for quintic in run[1:]:
            gram = symmetric_product(symmetric_product(step, gram), step)
            step = _polynomial(gram, quintic)
            total = symmetric_product(step, total)
        x = x.bmm(total) if tall else total.bmm(x)
    return x.to(stack.dtype)


@cache
def bfloat16_is_faster(device: torch.device, side: int) -> bool:
    """Chooses a dtype for products. Without units for bfloat16, it is many times slower.

    Args:
        device: Where the matrices are.
        side: Their shorter side.

    Returns:
        Whether they multiply faster in bfloat16 than in float32.

    Examples:
        >>> linalg.bfloat16_is_faster(torch.device("cpu"), side=8)
        False
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or side < _BFLOAT16_SIDE or not torch.backends.mkldnn.is_available():
        return False
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, lambda: False)() for probe in probes)


def _polynomial(gram: Tensor, quintic: Quintic) -> Tensor:
    a, b, c = quintic
    if gram.dtype.itemsize < 4:  # One rounding, not three.
        result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    else:
        result = symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)
    result.diagonal(dim1=1, dim2=2).add_(a)
    return result


def _max_gain(x: Tensor) -> float:
    """How far small singular values may grow before the Gram matrix is formed anew."""
    if x.dtype.itemsize >= 4:
        return float((_GRAM_ERROR / torch.finfo(x.dtype).eps) ** 0.5)
    return _SHORT_GAIN if x.is_cpu else 0  # It takes more launches, which a CPU does not feel.


def _runs(quintics: Sequence[Quintic], max_gain: float) -> Iterator[list[Quintic]]:
    """Splits the steps where small singular values have grown by more than `max_gain`."""
    run: list[Quintic] = []
    gain = 1.0
    for quintic in quintics:
        if run and gain > max_gain:
            yield run
            run, gain = [], 1.0
        run.append(quintic)
        gain *= quintic[0]
    yield run
