"""Other packages' optimizers, each as a function from a model to its step."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from scripts.benchmarks.models import hidden, loss_of
from scripts.benchmarks.timing import Step

Maker = Callable[[nn.Module], Step]


def _find(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def peer(name: str, groups: Callable[[nn.Module], Any] | None = None, **options: Any) -> Maker:
    def make(model: nn.Module) -> Step:
        # Some optimizers overwrite `.grad`, or take it away. The benchmark puts it back.
        optimizer = _find(name)(groups(model) if groups else list(model.parameters()), **options)
        getattr(optimizer, "train", lambda: None)()
        if name.startswith("heavyball"):  # Compiled, it is a fused kernel, and takes minutes.
            return torch.compiler.set_stance("force_eager")(optimizer.step)
        return optimizer.step

    return make


def from_torch(name: str, **options: Any) -> dict[str, Maker]:
    return {
        "torch": peer(f"torch.optim.{name}", **options),
        "torch foreach": peer(f"torch.optim.{name}", foreach=True, **options),
    }


def fused(name: str, **options: Any) -> dict[str, Maker]:
    return {"torch fused": peer(f"torch.optim.{name}", fused=True, **options)}


def collected(name: str, **options: Any) -> dict[str, Maker]:
    """pytorch_optimizer's, in each of its modes."""
    name = f"pytorch_optimizer.{name}"
    return {
        "pytorch_optimizer": peer(name, foreach=False, **options),
        "pytorch_optimizer foreach": peer(name, foreach=True, **options),
    }


def split(**for_hidden: Any) -> Callable[[nn.Module], Any]:
    """A group for the hidden matrices, with these options, and one for the rest."""

    def groups(model: nn.Module) -> list[dict[str, Any]]:
        matrices, rest = hidden(model)
        both = [{"params": matrices, **for_hidden}, {"params": rest}]
        return [{"use_muon": False} | group for group in both if group["params"]]

    return groups


def muon_like(name: str, **options: Any) -> dict[str, Maker]:
    return {"pytorch_optimizer": peer(f"pytorch_optimizer.{name}", split(use_muon=True), **options)}


def beside_adamw(name: str, **options: Any) -> Maker:
    """An optimizer for the hidden matrices, and torch's AdamW for the rest."""

    def make(model: nn.Module) -> Step:
        first = peer(name, lambda model: hidden(model)[0], **options)(model)
        second = torch.optim.AdamW([{"params": hidden(model)[1]}])
        return lambda: (first(), second.step())

    return make


def torchzero(*names: str, closure: bool = False, **arguments: dict[str, Any]) -> dict[str, Maker]:
    def make(model: nn.Module) -> Step:
        known = {"WeightDecay": {"weight_decay": 0.01}, "LR": {"lr": 1e-3}} | arguments
        package = importlib.import_module("torchzero")
        modules = [getattr(package.m, name)(**known.get(name, {})) for name in (*names, "LR")]
        optimizer = package.Optimizer(list(model.parameters()), *modules)
        return (lambda: optimizer.step(loss_of(model))) if closure else optimizer.step

    return {"torchzero": make}


def clipped_fused_adamw(model: nn.Module) -> Step:
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())
