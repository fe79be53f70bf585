"""Reads `params` in every form in which hosts pass them, and finds out what each tensor is."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from optzero.config.plain import is_omegaconf, plain
from optzero.core.blueprint import Blueprint
from optzero.core.errors import warn
from optzero.core.kinds import Container
from optzero.core.node import Trait, any_has, walk
from optzero.core.selector import ParamInfo, Selector
from optzero.engine.distributed import local
from optzero.engine.state.params import Param
from optzero.model.depths import depths
from optzero.model.owners import find_models, hidden_from_search, inner_networks
from optzero.model.roles import Infos, described, guess_roles, owned, record


@dataclass
class Passed:
    """What a host has handed over, before any search for the model."""

    groups: list[dict[str, Any]] = field(default_factory=list)  # Each with a list of tensors.
    infos: Infos = field(default_factory=dict)  # With the roles that these alone suggest.
    modules: list[nn.Module] = field(default_factory=list)


def read_params(params: Any) -> Passed:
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
    passed = Passed()
    passed.groups = [_group(group, passed) for group in given]
    passed.infos = guess_roles(passed.infos)
    return passed


def models_of(passed: Infos, blueprint: Blueprint, known: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that own the tensors. They are searched for only if anything depends on them."""
    held = {tensor for model in known for tensor in model.parameters()}
    lazy = any(map(nn.parameter.is_lazy, passed))
    if held >= passed.keys() or not (lazy or _depends_on_model(blueprint)):
        return list(known)
    return find_models(passed) or list(known)


def identified(passed: Infos, models: Sequence[nn.Module], blueprint: Blueprint) -> Infos:
    """What the models say of each tensor. One that they do not hold keeps its guessed role."""
    known = described(models)
    aliases: Infos = {}
    if not all(info.modules for info in passed.values()):  # Else the host has said which it means.
        for network in (inner for model in models for inner in inner_networks(model)):
            for tensor, name, _ in owned(network):
                record(aliases, tensor, name, None)

    def merged(tensor: Tensor) -> ParamInfo:
        names = [
            n for each in (passed, known, aliases) if tensor in each for n in each[tensor].names
        ]
        return replace(known.get(tensor) or passed[tensor], names=tuple(dict.fromkeys(names)))

    infos = {tensor: merged(tensor) for tensor in passed}
    if blueprint.layer_decay is None:
        return infos
    # The whole model counts, in its own order, though the optimizer may have only a part.
    whole = {tensor: merged(tensor) for tensor in known} | infos
    depth = depths(whole, models, blueprint.layer_decay.blocks)
    return {tensor: replace(info, depth=depth[tensor]) for tensor, info in infos.items()}


def warn_of_guesses(blueprint: Blueprint, infos: Infos) -> None:
    unknown = {
        info.names[0] if info.names else f"parameter {index}": info
        for index, info in enumerate(infos.values())
        if info.guessed and info.tensor.ndim > 1
    }
    if not unknown:
        return
    remedy = "Pass the model itself, or name it with `model=`."
    if any(selector.role for selector in _selectors(blueprint)):
        guesses = [
            f"{name} {tuple(info.tensor.shape)} is {info.role}"
            for name, info in unknown.items()
            if info.role in ("embedding", "head")
        ]
        warn(
            "Roles are guessed, since no module that owns the parameters was found: "
            f"{'; '.join([*guesses, 'other matrices are hidden'])}. {remedy}"
        )
    elif any_has(blueprint.chain, Trait.MATRICES):
        name, info = next(iter(unknown.items()))
        if hidden_from_search(info.tensor):
            warn(
                f"After gc.freeze() the module that owns {name} cannot be found, so each weight is "
                f"taken to be one matrix with its outputs first. {remedy}"
            )


def batch_norms(models: Collection[nn.Module]) -> list[nn.Module]:
    """The layers that count each forward pass."""
    layers = (layer for model in models for layer in model.modules())
    return [layer for layer in layers if getattr(layer, "track_running_stats", False)]


def refuse_shared_memory(params: Iterable[Param]) -> None:
    """In a bucket, the step of one would overwrite that of the other."""
    owners: dict[tuple[object, int], Param] = {}
    for param in params:
        address = local(param.owner).data_ptr() if param.size else 0
        if address and (first := owners.setdefault((param.device, address), param)) is not param:
            raise ValueError(
                f"{first.name} and {param.name} are two parameters on the same memory. Tie "
                "weights by assigning the Parameter itself, and copy them with clone()."
            )


def _ordered(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, set | frozenset):
        raise TypeError("Parameters must come in an order that repeats, and a set has none.")
    return list(items)


def _group(group: Mapping[str, Any], passed: Passed) -> dict[str, Any]:
    if "params" not in group:
        raise ValueError(f"A parameter group needs the key `params`. It has: {list(group)}.")
    source = group["params"]
    items = [source] if isinstance(source, Tensor | nn.Module) else _ordered(source)
    if "param_names" in group:
        items = list(zip(group["param_names"], items, strict=True))
    names: dict[Tensor, str] = {}
    for item in items:
        passed.modules += [item] if isinstance(item, nn.Module) else []
        for tensor, name, owner in owned(item) if isinstance(item, nn.Module) else [_entry(item)]:
            record(passed.infos, tensor, name, owner)
            names.setdefault(tensor, "" if owner is not None else name)
    others = {k: plain(v) if is_omegaconf(v) else v for k, v in group.items() if k != "params"}
    named = {"param_names": list(names.values())} if names and all(names.values()) else {}
    others.pop("param_names", None)
    return {"params": list(names), **named, **others}


def _entry(item: Any) -> tuple[Tensor, str, nn.Module | None]:
    name, tensor = item if isinstance(item, Sequence) and len(item) == 2 else ("", item)
    if not isinstance(tensor, Tensor) or not isinstance(name, str):
        raise TypeError(f"Only tensors can be optimized, not a {type(item).__name__}.")
    return tensor, name, None


def _selectors(blueprint: Blueprint) -> list[Selector]:
    fields = [value for _, node in walk(blueprint.chain) for value in vars(node).values()]
    matches = [*fields, *(rule.match for rule in blueprint.groups)]
    return [match for match in matches if isinstance(match, Selector)]


def _depends_on_model(blueprint: Blueprint) -> bool:
    """On names, roles or layouts; or, if the closure is called again, on running statistics."""
    nodes = [node for _, node in walk(blueprint.chain)]
    return (
        blueprint.layer_decay is not None
        or any(s.name or s.exclude or s.module or s.role for s in _selectors(blueprint))
        or any(node.has(Trait.MATRICES) or node.has(Trait.PROBES) for node in nodes)
        or any(isinstance(n, Container) and n.divides_parameters() for n in nodes)
    )
