"""Finds a model's blocks, and so how far from its output each parameter is, for `layer_decay`."""

import dis
import inspect
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from optzero.core.errors import ConfigError
from optzero.model.roles import BLOCK_LISTS, Infos

_HOW = "Name them with globs, as in `layer_decay: {factor: 0.75, blocks: 'encoder.layers.*'}`."
# Some models, as OPT does, make these before the blocks that they follow.
_FINAL = re.compile(r"(^|\.)(final_\w*norm|ln_f|project_out)\.")
# And these after the blocks that they precede.
_FIRST = re.compile(r"(^|\.)(patch_embed\w*|embed_(?!out)\w+|layernorm_embedding|stem)\.")


def depths(
    infos: Infos, models: Sequence[nn.Module], globs: Sequence[str] | None
) -> dict[Tensor, int]:
    """How many times `layer_decay` multiplies the rate of each parameter.

    With `L` blocks that is `L - i` in block `i`, `L + 1` before the first, and 0 after the last.
    What lies between two blocks goes with the earlier one. `infos` is in the model's order.
    """
    infos = _as_run(infos, models)
    blocks = _named(infos, globs) if globs else _found(models)
    index = {tensor: number for number, block in reversed([*enumerate(blocks)]) for tensor in block}
    last = max((place for place, tensor in enumerate(infos) if tensor in index), default=0)
    found, previous = {}, -1
    for place, (tensor, info) in enumerate(infos.items()):
        previous = index.get(tensor, previous)
        is_final = info.role == "head" or (previous < 0 and any(map(_FINAL.search, info.names)))
        if tensor in index:
            found[tensor] = len(blocks) - previous
        elif info.role == "embedding" or any(map(_FIRST.search, info.names)):
            found[tensor] = len(blocks) + 1
        else:
            found[tensor] = 0 if is_final or place > last else len(blocks) - previous
    return found


def _as_run(infos: Infos, models: Sequence[nn.Module]) -> Infos:
    """Moves each layer that is registered before a list of blocks, but run after it, behind it.

    Only `forward` can tell: Wav2Vec2's encoder has two variants, with the same modules in the same
    order, whose norm runs first in one and last in the other.
    """
    places: dict[Tensor, float] = {tensor: place for place, tensor in enumerate(infos)}
    for module in (module for model in models for module in model.modules()):
        children = list(module.named_children())
        for index, (name, child) in enumerate(children):
            if not (index and _blocks(child, name)):
                continue
            reads, end = _attribute_reads(module), max(places[p] for p in child.parameters())
            for key, layer in children[:index]:
                if key in reads and name in reads and min(reads[key]) > max(reads[name]):
                    places |= dict.fromkeys(layer.parameters(), end + 0.5)
    return {tensor: infos[tensor] for tensor in sorted(infos, key=places.__getitem__)}


def _attribute_reads(module: nn.Module) -> dict[str, list[int]]:
    """For each attribute that `forward` reads, how many assignments come before each reading."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    found: dict[str, list[int]] = {}
    assignments = 0
    for instruction in dis.get_instructions(code) if code else ():
        assignments += instruction.opname.startswith("STORE_")
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.setdefault(instruction.argval, []).append(assignments)
    return found


def _named(infos: Infos, globs: Sequence[str]) -> list[list[Tensor]]:
    """The blocks that the user has named: the outermost modules whose names a glob matches."""
    blocks: dict[str, list[Tensor]] = {}
    unused = set(globs)
    for tensor, info in infos.items():
        starts = (name[: dot.start()] for name in info.names for dot in re.finditer(r"\.", name))
        hits = ((start, glob) for start in starts for glob in globs if fnmatchcase(start, glob))
        if hit := next(hits, None):
            blocks.setdefault(hit[0], []).append(tensor)
            unused.discard(hit[1])
    if unused:
        names = [info.names[0] for info in infos.values() if info.names]
        known = f"One parameter is {names[len(names) // 2]}." if names else "Pass `model=`."
        raise ConfigError(f"layer_decay.blocks: no module is called {min(unused)}. {known}")
    return list(blocks.values())


def _found(models: Sequence[nn.Module]) -> list[list[Tensor]]:
    if not models:
        raise ConfigError(
            "layer_decay needs the model, and no module that owns the parameters was found. Pass "
            f"`model=`, or pass named parameters and say which are the blocks. {_HOW}"
        )
    lists = [found for model in models for found in _block_lists(model, "")]
    if not lists:
        raise ConfigError(f"layer_decay has found no list of blocks in the model. {_HOW}")
    # Lists whose names differ only in numbers are stages of one network. Decoders follow encoders.
    families: dict[str, list[list[Tensor]]] = {}
    for name, blocks in lists:
        family = families.setdefault(re.sub(r"\d+|encoder|decoder", "", name), [])
        family += [list(block.parameters()) for block in blocks]
    sizes = {key: sum(p.data.numel() for b in own for p in b) for key, own in families.items()}
    large = [key for key, size in sizes.items() if size * 10 >= max(sizes.values())]
    if len(large) > 1:  # Blocks of one matrix each, as of a convolution and its norm, are a stem.
        deep = [k for k in large if all(sum(p.data.ndim > 1 for p in b) > 1 for b in families[k])]
        large = deep or large
    if len(large) > 1:
        raise ConfigError(
            f"layer_decay cannot tell how these lists of blocks follow each other: "
            f"{', '.join(name for name, _ in lists)}. {_HOW}"
        )
    return families[large[0]]


def _block_lists(module: nn.Module, name: str) -> Iterator[tuple[str, list[nn.Module]]]:
    """The lists whose entries have several layers. For a list of stages, the lists in those."""
    blocks = _blocks(module, name)
    inner = [
        found
        for key, child in module.named_children()
        for found in _block_lists(child, f"{name}.{key}" if name else key)
    ]
    if blocks:  # Only like blocks under a usual name make a stage: not experts, nor T5's sublayers.
        inner = [(n, own) for n, own in inner if _is_usual(n) and _are_blocks(own)]
        stages = {n.removeprefix(name).lstrip(".").partition(".")[0] for n, _ in inner}
        inner = inner if len(stages) == len(blocks) else [(name, blocks)]
    yield from inner


def _blocks(module: nn.Module, name: str) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    blocks = [child for child in module.children() if any(True for _ in child.parameters())]
    alike = len({*map(type, blocks)}) == 1 and len(blocks) > 1
    compound = all(any(True for _ in block.children()) for block in blocks)
    return blocks if compound and (alike or _is_usual(name)) else []


def _are_blocks(modules: Sequence[nn.Module]) -> bool:
    """Whether they are alike, and each more than a convolution with its norm."""
    matrices = [sum(p.data.ndim > 1 for p in module.parameters()) for module in modules]
    return len({*map(type, modules)}) == 1 and min(matrices) > 1


def _is_usual(name: str) -> bool:
    return name.rpartition(".")[2].rstrip("0123456789") in BLOCK_LISTS
