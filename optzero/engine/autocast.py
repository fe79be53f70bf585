"""Keeps a host's autocast, TF32 and inference mode away from the optimizer's arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch

Closure = TypeVar("Closure", bound=Callable[..., Any] | None)

_DEVICES = ("cpu", "cuda", "mps", "xpu")
_MATMULS = [cast(Any, backend).matmul for backend in (torch.backends.cuda, torch.backends.mkldnn)]
_EXACT = ("highest", "ieee", "ieee")


def in_special_mode() -> bool:
    """Whether the caller is under autocast or in inference mode, or has allowed TF32."""
    autocast = any(map(torch.is_autocast_enabled, _DEVICES))
    return autocast or torch.is_inference_mode_enabled() or _matmul_precision() != "highest"


@contextmanager
def outside_autograd() -> Iterator[None]:
    """A block without gradients or inference mode, whose tensors could not be updated later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def shielded(closure: Closure) -> Iterator[Closure]:
    """A block outside those modes. Gives the closure, wrapped in the host's autocast and TF32."""
    devices = list(filter(torch.is_autocast_enabled, _DEVICES))
    reduced = _matmul_precision() != "highest"
    if devices and closure is not None:
        closure = cast(Closure, _autocast(devices, True)(closure))
    if reduced and closure is not None:
        closure = cast(Closure, _products(_present())(closure))
    try:
        with (
            outside_autograd(),
            _autocast(devices, False),
            _products(_EXACT) if reduced else nullcontext(),
        ):
            yield closure
    finally:
        torch.clear_autocast_cache()  # It holds casts of the old parameters.


@contextmanager
def _products(precisions: Sequence[str]) -> Iterator[None]:
    """A block in which float32 matrix products have these precisions."""
    before = _present()
    try:
        _set(precisions)
        yield
    finally:
        _set(before)


def _present() -> list[str]:
    """Torch's overall setting for float32 matrix products, and then that of each backend."""
    return [_matmul_precision() or "highest", *(own.fp32_precision for own in _MATMULS)]


def _set(precisions: Sequence[str]) -> None:
    torch.set_float32_matmul_precision(precisions[0])
    for backend, precision in zip(_MATMULS, precisions[1:], strict=True):
        backend.fp32_precision = "none"  # It then follows `torch.backends.fp32_precision`.
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The host has set a backend's own `fp32_precision`.
        return None


@contextmanager
def _autocast(devices: list[str], enabled: bool) -> Iterator[None]:
    for device in devices:
        torch.set_autocast_enabled(device, enabled)
    try:
        yield
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, not enabled)
