"""Reads `params` in every form in which hosts pass them, and works out each one's role."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from optzero.config.plain import is_omegaconf, plain
from optzero.core.engine.params import Param
from optzero.core.engine.ranks import local
from optzero.core.selector import ParamInfo, ParamRole

_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_EMBEDDING = re.compile(r"emb(ed(ding)?)?s?(\.weight|_tokens\.weight)?$|\b(wte|wpe)\b|cls_token")
_HEAD = re.compile(r"(^|\.)(lm_head|head|classifier|embed_out|unembed)\.weight$")


def read_groups(params: Any) -> tuple[list[dict[str, Any]], dict[Tensor, ParamInfo]]:
    """Plain group dicts, each with a list of tensors, and what is known of every tensor."""
    if isinstance(params, Tensor) or not isinstance(params, nn.Module | Iterable):
        raise TypeError(
            "params must be a module, or an iterable of tensors, named tensors or group dicts, "
            f"not a {type(params).__name__}. Put a single tensor in a list."
        )
    if isinstance(params, Mapping):
        params = [params] if "params" in params else list(params.items())
    items = [params] if isinstance(params, nn.Module) else _ordered(params)
    given: list[Any] = (
        items if items and all(isinstance(i, Mapping) for i in items) else [{"params": items}]
    )
    infos: dict[Tensor, ParamInfo] = {}
    groups = [_group(group, infos) for group in given]
    return groups, _with_roles(infos)


def batch_norms(params: Any) -> list[nn.Module]:
    """The layers that count each forward pass, in any module that was passed."""
    models = [item for item in tree_leaves(params) if isinstance(item, nn.Module)]
    layers = (layer for model in models for layer in model.modules())
    return [layer for layer in layers if getattr(layer, "track_running_stats", False)]


def refuse_shared_memory(params: Iterable[Param]) -> None:
    """In a bucket, the step of one would overwrite that of the other."""
    owners: dict[tuple[object, int], Param] = {}
    for param in params:
        address = local(param.home).data_ptr() if param.size else 0
        if address and (first := owners.setdefault((param.device, address), param)) is not param:
            raise ValueError(
                f"{first.name} and {param.name} are two parameters on the same memory. Tie "
                "weights by assigning the Parameter itself, and copy them with clone()."
            )


def _ordered(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, set | frozenset):
        raise TypeError("Parameters must come in an order that repeats, and a set has none.")
    return list(items)


def _group(group: Mapping[str, Any], infos: dict[Tensor, ParamInfo]) -> dict[str, Any]:
    if "params" not in group:
        raise ValueError(f"A parameter group needs the key `params`. It has: {list(group)}.")
    source = group["params"]
    items = [source] if isinstance(source, Tensor | nn.Module) else _ordered(source)
    if "param_names" in group:
        items = list(zip(group["param_names"], items, strict=True))
    tensors: dict[Tensor, None] = {}
    for item in items:
        for tensor, name, owner in _entries(item):
            info = infos.get(tensor) or ParamInfo(tensor, "hidden")
            names = (name, _WRAPPERS.sub("", name)) if name else ()
            classes = [cls.__name__ for cls in type(owner).__mro__] if owner is not None else []
            infos[tensor] = replace(
                info,
                names=tuple(dict.fromkeys([*info.names, *names])),
                modules=(*info.modules, *classes),
            )
            tensors[tensor] = None
    others = {k: plain(v) if is_omegaconf(v) else v for k, v in group.items() if k != "params"}
    others.pop("param_names", None)
    return {"params": list(tensors), **others}


def _entries(item: Any) -> list[tuple[Tensor, str, nn.Module | None]]:
    if isinstance(item, nn.Module):
        return [
            (tensor, name, owner)
            for prefix, owner in item.named_modules(remove_duplicate=False)
            for name, tensor in owner.named_parameters(prefix, recurse=False)
        ]
    name, tensor = item if isinstance(item, Sequence) and len(item) == 2 else ("", item)
    if not isinstance(tensor, Tensor) or not isinstance(name, str):
        raise TypeError(f"Only tensors can be optimized, not a {type(item).__name__}.")
    return [(tensor, name, None)]


def _with_roles(infos: dict[Tensor, ParamInfo]) -> dict[Tensor, ParamInfo]:
    """Modules decide where they are known, then names, then shapes and order."""
    matrices = [info for info in infos.values() if info.tensor.ndim > 1]
    tables = _unbiased_leaders(list(infos))

    def is_embedding(info: ParamInfo) -> bool:
        if {"Embedding", "EmbeddingBag"} & set(info.modules):
            return True
        if any(owner in ("Linear", "_ConvNd") for owner in info.modules):
            return False
        if any(map(_EMBEDDING.search, info.names)):
            return True
        shape = info.tensor.shape
        tall = len(shape) == 2 and shape[0] > 8 * shape[1] and shape[0] >= 1000
        return not info.modules and (tall or any(info.tensor is table for table in tables))

    heads = [info for info in matrices if any(map(_HEAD.search, info.names))]
    embeddings = [info for info in matrices[:-1] if is_embedding(info)]
    if not heads and len(matrices) > 1:
        # Where the head is tied to an embedding, the last matrix is a hidden one of its width.
        tied = any("Linear" in table.modules for table in embeddings)
        widths = [table.tensor.shape[-1] for table in embeddings if not table.modules]
        heads = [] if tied or len(matrices[-1].tensor) in widths else matrices[-1:]

    def role(info: ParamInfo) -> ParamRole:
        if info.tensor.ndim < 2:
            return "vector"
        if info in heads and "Embedding" not in info.modules:
            return "head"
        if is_embedding(info):
            return "embedding"
        return "hidden" if sum(size > 1 for size in info.tensor.shape) > 1 else "vector"

    return {
        tensor: replace(info, role=role(info), guessed=not info.modules)
        for tensor, info in infos.items()
    }


def _unbiased_leaders(tensors: list[Tensor]) -> list[Tensor]:
    """The matrices with no bias that open a model whose later matrices have one."""
    biased = [
        weight.ndim > 1 and after.shape == weight.shape[:1] for weight, after in pairwise(tensors)
    ]
    leaders = []
    for tensor, has_bias in zip(tensors, biased if any(biased) else [], strict=False):
        if tensor.ndim != 2 or has_bias:
            break
        leaders.append(tensor)
    return leaders
