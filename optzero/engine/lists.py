"""Divides, copies and combines lists of parameters, or of their tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from optzero.core.space import Tensors
from optzero.engine.torch_compat import copy_all
from optzero.linalg.memory import all_empty_like

T = TypeVar("T")


def each_operand(operand: Any, function: Callable[[Any], Any]) -> Any:
    """Applies a function to an operand, or to each in a tuple. Operands that are numbers stay."""
    if isinstance(operand, tuple):
        return tuple(each_operand(item, function) for item in operand)
    return operand if isinstance(operand, float) else function(operand)


def flattened(dicts: Iterable[Mapping[str, Any]]) -> list[Any]:
    """The values of some dicts, with the items of each sequence among them in its place."""
    flat: list[Any] = []
    for own in dicts:
        for value in own.values():
            if isinstance(value, (tuple, list)):
                flat += value
            else:
                flat.append(value)
    return flat


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def chunked(items: Iterable[T], size: Callable[[T], int], limit: int) -> list[list[T]]:
    """Runs of items whose sizes add up to at most `limit`, or of one item that is over it."""
    chunks: list[list[T]] = []
    room = -1
    for item in items:
        if size(item) > room:
            chunks.append([])
            room = limit
        chunks[-1].append(item)
        room -= size(item)
    return chunks


def copies(tensors: list[Tensor]) -> list[Tensor]:
    made = all_empty_like(tensors)
    copy_all(made, tensors)
    return made


def added(parts: Iterable[Tensors], count: int) -> Tensors:
    """The sum of several lists of `count` tensors, in which None counts as absent."""
    total: list[Tensor | None] = [None] * count
    for part in parts:
        pairs = zip(total, part, strict=True)
        total = [b if a is None else a if b is None else a + b for a, b in pairs]
    return total
