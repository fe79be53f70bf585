"""Finds the modules that own some bare tensors.

Most hosts hand an optimizer `model.parameters()`, and a parameter does not know its module. So the
module is looked for among the live objects. Unlike a guess from shapes, that can fail but cannot
be wrong.
"""

import gc
from collections.abc import Collection
from functools import cache
from weakref import ref

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

_modules: list[ref[nn.Module]] = []
"""All that the last search found. Some hosts build an optimizer for each parameter."""


def find_models(tensors: Collection[Tensor]) -> list[nn.Module]:
    """The model whose parameters these are; or if no one module holds them all, several."""
    wanted = {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}
    if not wanted:
        return []
    tree = _Tree(wanted)
    if tree.found != wanted:
        _search()
        tree = _Tree(wanted)
    if exact := tree.exact():
        return [exact]
    models, left = [], set(tree.found)
    for tensor in tensors:
        if id(tensor) in left:
            roots = [key for key in tree.roots if id(tensor) in tree.holds[key]]
            best = max(roots, key=lambda key: (len(tree.holds[key] & left), tree.size(key)))
            models.append(tree.modules[best])
            left -= tree.holds[best]
    return models


def hidden_from_search(tensor: Tensor) -> bool:
    """Whether `gc.freeze()` has hidden a parameter, and so perhaps its module too."""
    frozen = isinstance(tensor, nn.Parameter) and gc.get_freeze_count() > 0
    return frozen and id(tensor) not in map(id, gc.get_objects())


def _search() -> None:
    _forget_when_modules_change()
    # By type, since `isinstance` would wake proxies and lazy imports.
    _modules[:] = [ref(item) for item in gc.get_objects() if issubclass(type(item), nn.Module)]


@cache
def _forget_when_modules_change() -> None:
    """A model that gains a parent has other names, and perhaps another head."""
    register_module_module_registration_hook(lambda *_: _modules.clear())


class _Tree:
    """The modules that hold any wanted tensor, directly or through children. Keys are ids."""

    def __init__(self, wanted: set[int]) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.holds: dict[int, set[int]] = {}
        self.parents: dict[int, list[int]] = {}
        direct: dict[int, set[int]] = {}
        for module in [module for weak in _modules if (module := weak()) is not None]:
            try:
                own, children = [*module.parameters(recurse=False)], [*module.children()]
            except Exception:  # Half built, or of a class that allows neither call.
                continue
            self.modules[id(module)] = module
            direct[id(module)] = wanted.intersection(map(id, own))
            for child in children:
                self.parents.setdefault(id(child), []).append(id(module))
        pending = [(key, own) for key, own in direct.items() if own]
        while pending:
            key, held = pending.pop()
            if not held <= self.holds.setdefault(key, set()):
                self.holds[key] |= held
                pending += [(parent, held) for parent in self.parents.get(key, ())]
        self.roots = [key for key in self.holds if key not in self.parents]
        self.found: set[int] = set().union(*(self.holds[key] for key in self.roots))

    def size(self, key: int) -> tuple[int, int]:
        module = self.modules[key]
        return len([*module.parameters()]), len([*module.modules()])

    def exact(self) -> nn.Module | None:
        """The outermost network that has these parameters and no others, or no trainable others.

        It may be one of several in a larger module, as a GAN's generator is. A single layer, or a
        block in a list, is only a part of a network.
        """
        whole = [key for key, held in self.holds.items() if held == self.found and held]
        networks = [key for key in whole if key in self.roots or not self._is_part(key)]
        for frozen_too in (True, False):
            fitting = [
                key
                for key in networks
                if all(
                    id(param) in self.found
                    for param in self.modules[key].parameters()
                    if frozen_too or param.requires_grad
                )
            ]
            if fitting:
                return self.modules[max(fitting, key=self.size)]
        return None

    def _is_part(self, key: int) -> bool:
        if len(self.found) == 1 or not any(True for _ in self.modules[key].children()):
            return True
        seen: set[int] = set()
        pending = [key]
        while pending:
            parents = set(self.parents.get(pending.pop(), ())) - seen
            if any(isinstance(self.modules[p], nn.ModuleList | nn.Sequential) for p in parents):
                return True
            seen |= parents
            pending += parents
        return False


def inner_networks(model: nn.Module) -> list[nn.Module]:
    """What wrappers with no parameters of their own wrap: the host may have meant any of them."""
    holders = [child for child in model.children() if any(True for _ in child.parameters())]
    if len(holders) != 1 or any(True for _ in model.parameters(recurse=False)):
        return []
    if isinstance(model, nn.ModuleList | nn.Sequential) or not any(
        True for _ in holders[0].children()
    ):
        return []
    return [holders[0], *inner_networks(holders[0])]
