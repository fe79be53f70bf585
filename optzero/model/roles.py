"""What each parameter is to its model: its names, its role, and whether it should decay."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise

import torch
from torch import Tensor, nn

from optzero.core.selector import ParamInfo, ParamRole
from optzero.model.heads import further_heads
from optzero.model.layouts import channelwise, is_depthwise, layouts

Infos = dict[Tensor, ParamInfo]

_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.|_checkpoint_wrapped_module\.")
_EMBEDDING = re.compile(r"emb(ed(ding)?)?s?(\.weight|_tokens\.weight)?$|\b(wte|wpe)\b|cls_token")
_HEAD = re.compile(r"(^|\.)(lm_head|head|classifier|embed_out|unembed)\.weight$")
_SECOND_HEAD = re.compile(r"(^|\.)(head_dist|(cls|distillation)_classifier|\w+_head)\.weight$")
# Learnt tokens and tables of positions, which belong to no layer.
_TABLE = re.compile(r"(^|[._])(tokens?|pos(itions?)?(_[hw])?|table|latents)$")
_BIAS = re.compile(r"[._]bias(_[uv])?$")
# What PEFT and torch's parametrizations put into the name of a weight that they wrap.
_WRAPPED = re.compile(r"\.(base_layer|original_module|parametrizations|original\d*)(?=\.|$)")
_COPY = re.compile(r"\.modules_to_save\.[^.]+")
BLOCK_LISTS = ("layers", "layer", "h", "blocks", "block")
_LAYERS = {"Linear", "_ConvNd", "Conv1D", "Embedding", "EmbeddingBag"}


def record(infos: Infos, tensor: Tensor, name: str, owner: nn.Module | None) -> None:
    """Adds one more name and owner of a tensor. A tied weight has several."""
    info = infos.get(tensor) or ParamInfo(_with_shape(tensor, name, owner), "hidden")
    names = (name, plain_name(name)) if name else ()
    classes = [cls.__name__ for cls in type(owner).__mro__] if owner is not None else []
    infos[tensor] = replace(
        info, names=tuple(dict.fromkeys([*info.names, *names])), modules=(*info.modules, *classes)
    )


def plain_name(name: str) -> str:
    """A parameter's name without what DDP, `torch.compile` and checkpointing have added."""
    return _WRAPPERS.sub("", name)


def owned(model: nn.Module) -> Iterator[tuple[Tensor, str, nn.Module]]:
    """Each parameter under each of its names, with the module that holds it."""
    for prefix, owner in model.named_modules(remove_duplicate=False):
        for name, tensor in owner.named_parameters(prefix, recurse=False):
            yield tensor, name, owner


def described(models: Sequence[nn.Module]) -> Infos:
    """The names, role and layout of every parameter of some modules that make one model."""
    infos: Infos = {}
    entries = [entry for model in models for entry in owned(model)]
    for tensor, name, owner in entries:
        record(infos, tensor, name, owner)
    for tensor, layout in (pair for model in models for pair in layouts(model)):
        infos[tensor] = replace(infos[tensor], **layout._asdict())
    roles = _roles(models, infos, _adapted({name: tensor for tensor, name, _ in entries}))
    filters = {t for t, name, owner in entries if is_depthwise(owner) and "bias" not in name}
    spared = {tensor for tensor, role in roles.items() if role == "vector"} - filters
    spared |= {tensor for model in models for tensor in _spared_by_model(model)}
    return {t: replace(info, role=roles[t], no_decay=t in spared) for t, info in infos.items()}


def _roles(
    models: Sequence[nn.Module], infos: Infos, adapted: dict[Tensor, Tensor]
) -> dict[Tensor, ParamRole]:
    """Corrects the guesses by what the modules show. `adapted` tensors follow another's role."""
    adapted = adapted | dict(pair for model in models for pair in _frozen_copies(model))
    no_matrices = {tensor for model in models for tensor in channelwise(model)}
    weights = {
        tensor: replace(info, names=tuple(_WRAPPED.sub("", name) for name in info.names))
        for tensor, info in infos.items()
        if tensor not in adapted and tensor not in no_matrices and not _acts_by_entry(info)
    }
    in_blocks = {tensor for model in models for tensor in _in_blocks(model)}
    roles: dict[Tensor, ParamRole] = dict.fromkeys(infos, "vector")
    for tensor, info in guess_roles(weights).items():
        roles[tensor] = _corrected(info, tensor in in_blocks)
    for tensor in list(further_heads(models, weights, roles)):
        if tensor in weights and tensor not in in_blocks and roles[tensor] != "embedding":
            roles[tensor] = "head"
    for adapter, weight in adapted.items():
        role, shape = roles[weight], infos[adapter].tensor.shape
        roles[adapter] = role if _is_matrix(shape) or (role != "hidden" and shape[1:]) else "vector"
    return roles


def _corrected(info: ParamInfo, in_block: bool) -> ParamRole:
    is_inner = in_block or info.stacked
    if info.role == "head" and is_inner and not any(map(_HEAD.search, info.names)):
        return "hidden" if _is_matrix(info.tensor.shape) else "vector"  # The model has no head.
    if info.role == "hidden" and not is_inner and any(map(_SECOND_HEAD.search, info.names)):
        return "head"
    if info.role == "hidden" and _is_loose(info) and any(map(_TABLE.search, info.names)):
        return "embedding"
    return info.role


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _is_loose(info: ParamInfo) -> bool:
    return _LAYERS.isdisjoint(info.modules)


def _acts_by_entry(info: ParamInfo) -> bool:
    """A bias or a normalisation's gain is no matrix, however many axes it has."""
    is_norm = info.modules[0].endswith("Norm")
    return (
        info.tensor.ndim > 1 and _is_loose(info) and (is_norm or bool(_BIAS.search(info.names[0])))
    )


def _adapted(by_name: dict[str, Tensor]) -> dict[Tensor, Tensor]:
    """For each parameter of an adapter, and each trainable copy, the weight that it stands for."""
    found = {}
    for name, tensor in by_name.items():
        parts = name.split(".")
        targets = [_COPY.sub(".original_module", name)]
        for end in reversed(range(len(parts))) if "base_layer" not in parts else ():
            targets.append(".".join([*parts[:end], "base_layer.weight"]))
            if parts[end].lower().startswith("lora_"):
                targets.append(".".join([*parts[:end], "weight"]))
        if target := next((t for t in targets if t != name and t in by_name), None):
            found[tensor] = by_name[target]
    return found


def _frozen_copies(model: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter of an average or a teacher that is held after its network, and its twin."""
    networks: dict[object, list[Tensor]] = {}
    for child in () if isinstance(model, nn.Sequential | nn.ModuleList) else model.children():
        own: list[Tensor] = list(child.parameters())
        shapes = tuple(tensor.data.shape for tensor in own)
        if any(tensor.requires_grad for tensor in own):
            networks[shapes] = own
        elif shapes in networks and sum(map(_is_matrix, shapes)) > 1:
            yield from zip(own, networks[shapes], strict=True)


def _in_blocks(model: nn.Module) -> Iterator[Tensor]:
    """The parameters in a list of like blocks, as of a transformer. None of those is a head."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in BLOCK_LISTS and (blocks := list(module.children())):
            last, *before = (
                [tensor.data.shape for tensor in block.parameters()] for block in blocks[:-3:-1]
            )
            if sum(map(_is_matrix, last)) > 2 - len(before) and before in ([], [last]):
                yield from module.parameters()


def _spared_by_model(model: nn.Module) -> Iterator[Tensor]:
    """What the model says must not decay, in the ways of timm, Swin and Mamba."""
    for module in model.modules():
        globs = _listed(module, "no_weight_decay")
        globs += [f"*{word}*" for word in _listed(module, "no_weight_decay_keywords")]
        for name, tensor in module.named_parameters(remove_duplicate=False) if globs else ():
            name = _WRAPPED.sub("", _WRAPPERS.sub("", _COPY.sub("", name)))
            if any(fnmatchcase(name, glob) for glob in globs):
                yield tensor
    yield from (p for p in model.parameters() if getattr(p, "_no_weight_decay", False))


def _listed(module: nn.Module, method: str) -> list[str]:
    found = getattr(module, method, None)
    return list(found() or ()) if callable(found) else []


def _with_shape(tensor: Tensor, name: str, owner: nn.Module | None) -> Tensor:
    """The tensor; or for a lazy one, which has no shape yet, a stand-in with its number of axes."""
    if not nn.parameter.is_lazy(tensor):
        return tensor
    is_weight = name.endswith("weight") and not hasattr(owner, "num_features")
    ndim = 2 + len(getattr(owner, "kernel_size", ())) if is_weight else 1
    return torch.empty((2,) * ndim, dtype=tensor.dtype, device="meta")


def guess_roles(infos: Infos) -> Infos:
    """Gives each tensor a role by its modules, else by its names, else by its shape and place.

    A checkpoint of format 1 does not record roles, so loading one relies on this function giving
    what it gave then. Corrections belong in `described`.
    """
    matrices = [info for info in infos.values() if info.tensor.ndim > 1]
    tables = _unbiased_leaders([info.tensor for info in infos.values()])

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
