"""Calls the user's closure once, and works out what it did."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optzero.core.objective import lacks_double_backward
from optzero.engine.torch_compat import write_count

_GLANCE = 2**14


@dataclass
class Call:
    """What one call of the closure gave."""

    result: Any
    set_grads: bool  # Whether the closure ran a backward pass or set any `.grad`.
    touched: bool = False  # Whether it wrote to any `.grad`, if only zeros.
    piled_up: bool = False  # Whether it added to gradients that were there before.
    graph: "KeepGraph | None" = None
    grads: list[Tensor | None] = field(default_factory=list)
    drew: bool = False  # Whether it drew random numbers. Only `minimize` asks.


def takes_backward(closure: Callable[..., Any]) -> bool:
    """Whether the closure has an argument `backward`, by which it can be told to skip that pass."""
    function = closure if isinstance(closure, FunctionType | MethodType) else type(closure).__call__
    code = getattr(function, "__code__", None)  # Much quicker to read than a signature.
    if code and not hasattr(function, "__wrapped__") and not hasattr(closure, "__wrapped__"):
        return "backward" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    try:
        return "backward" in inspect.signature(closure).parameters
    except (TypeError, ValueError):
        return False


def call(
    closure: Callable[[], Any],
    params: Sequence[Tensor],
    keep_graph: bool = False,
    check_piling: bool = False,
) -> Call:
    """Calls the closure, and reports whether it set the gradients.

    With `keep_graph`, differentiable gradients are taken too. With `check_piling`, it also finds
    out whether the closure added to gradients from before the call.
    """
    # Weak references, so that the old gradients can be freed while the closure runs.
    before = [None if (g := p.grad) is None else (weakref.ref(g), write_count(g)) for p in params]
    graph = KeepGraph(params) if keep_graph else None
    with _backward_seen(params, check_piling) as seen, torch.enable_grad(), graph or nullcontext():
        result = closure()
    grads = [param.grad for param in params]
    if seen:
        return Call(result, True, True, seen[0], graph, grads)
    touched = [
        (grad, old is None or old[0]() is not grad)
        for grad, old in zip(grads, before, strict=True)
        if grad is not None and (old is None or old[0]() is not grad or write_count(grad) != old[1])
    ]
    # A gradient that was only zeroed in place has not been set.
    set_grads = any(is_new or grad.any() for grad, is_new in touched)
    return Call(result, set_grads, bool(touched), False, graph, grads)


@contextmanager
def _backward_seen(params: Sequence[Tensor], check_piling: bool) -> Iterator[list[bool]]:
    """Gives a list that gains an entry for each backward pass during the block.

    It watches one parameter that already has a gradient. An entry is true if that old gradient was
    still there, and so was added to.
    """
    seen: list[bool] = []
    old = [p for p in params if p.grad is not None and p.requires_grad]
    watched = next((p for p in old if not check_piling or _is_nonzero(p.grad)), None)
    if watched is None:
        yield seen
        return

    piling = False

    def look(_: Tensor) -> None:
        nonlocal piling
        piling = check_piling and _is_nonzero(watched.grad)

    # `autograd.grad` runs the first hook too, but it is no backward pass: it sets no `.grad`.
    with (
        watched.register_hook(look),
        watched.register_post_accumulate_grad_hook(lambda _: seen.append(piling)),
    ):
        yield seen


def _is_nonzero(grad: Tensor | None) -> bool:
    """Whether any entry is. The last few usually settle it, and `any` would read them all."""
    if grad is None:
        return False
    plain = type(grad) is Tensor and grad.layout is torch.strided and grad.is_contiguous()
    return bool((plain and grad.view(-1)[-_GLANCE:].any()) or grad.any())


class KeepGraph(TorchFunctionMode):
    """Collects gradients that can be differentiated again, from a closure that calls `backward`.

    That call would free the graph, so this mode intercepts it and differentiates first.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        self._params = params
        self.grads: list[Tensor | None] = [None] * len(params)
        self.loss: Tensor | None = None
        self.failure: str | None = None
        self.has_result = False  # Whether what the closure returned has been added.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.backward or func is torch.autograd.backward:
            weights = kwargs.get("gradient", kwargs.get("grad_tensors"))
            if self.add(args[0], weights):
                kwargs["retain_graph"] = True
        return func(*args, **kwargs)

    def add(self, outputs: Any, weights: Any = None) -> bool:
        """Adds a term to the loss and to the gradients. False if it has no second derivative."""
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        if not isinstance(weights, Sequence):
            weights = [weights] * len(outputs)
        with torch.enable_grad():
            pairs = zip(outputs, weights, strict=True)
            term = torch.stack([(y if w is None else y * w).sum() for y, w in pairs]).sum()
            try:
                grads = differentiate(term, self._params, create_graph=True)
            except RuntimeError as error:
                if not (lacks_double_backward(error) or "checkpoint" in str(error).lower()):
                    raise
                self.failure = str(error).partition("\n")[0]
                return False
            self.loss = term if self.loss is None else self.loss + term
            self.grads = [
                new if old is None else old if new is None else old + new
                for old, new in zip(self.grads, grads, strict=True)
            ]
        return True


def differentiate(
    loss: Tensor, params: Sequence[Tensor], create_graph: bool = False, retain_graph: bool = False
) -> list[Tensor | None]:
    """The gradient for each parameter, or None where the loss does not depend on it."""
    leaves = [param for param in params if param.requires_grad]
    if not leaves:
        return [None] * len(params)
    retain_graph |= create_graph
    found = iter(
        torch.autograd.grad(loss, leaves, None, retain_graph, create_graph, allow_unused=True)
    )
    return [next(found) if param.requires_grad else None for param in params]


def as_real(tensor: Tensor) -> Tensor:
    """Complex entries as pairs of real ones, whose squares add up to the squared moduli."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def hides_loss(result: Any, params: Sequence[Tensor]) -> bool:
    """Whether a closure returned its loss inside a tuple, list or dict."""
    parts = [] if isinstance(result, Tensor) else _items_in(result)
    with torch.enable_grad():
        terms = [part.sum() for part in parts if isinstance(part, Tensor) and part.requires_grad]
    return any(g is not None for t in terms for g in differentiate(t, params, retain_graph=True))


def _items_in(value: Any) -> list[Any]:
    if not isinstance(value, Mapping | list | tuple):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value
    return [item for part in parts for item in _items_in(part)]


def is_cut(gradient: Tensor) -> bool:
    """Whether a graph has a `once_differentiable` function, which a Hessian would leave out."""
    pending, seen = [gradient.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False
