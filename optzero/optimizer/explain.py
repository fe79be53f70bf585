"""Describes an optimizer as it will run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optzero.config.plain import plain
from optzero.core.blueprint import Blueprint
from optzero.core.node import (
    WORDS,
    Chain,
    Node,
    Role,
    Trait,
    child_fields,
    children,
    label,
)
from optzero.core.selector import ParamInfo
from optzero.engine.engine import Engine
from optzero.engine.fused.stage import FusedStage
from optzero.engine.stages.container import ContainerStage
from optzero.engine.state.hyperparameters import GroupSettings
from optzero.engine.state.params import Param
from optzero.model.groups import overrides_of, settings_of
from optzero.optimizer.trajectories import trajectories

_MOST_NAMES = 100
_COLUMNS = 40
_BARS = "▁▂▃▄▅▆▇█"


def explain(
    blueprint: Blueprint, engine: Engine, groups: Sequence[Mapping[str, Any]], total: int | None
) -> str:
    """The text of `Modular.explain`. `total` is the length of the run, if that is known."""
    runtime, params = engine.runtime, engine.params
    lines = [blueprint.host.note] if blueprint.host else []
    lines += ["chain:", *_tree(engine, blueprint.chain, "", "  "), "groups:"]
    for index, group in enumerate(groups):
        values = {word: group[word] for word in ("lr", *WORDS) if word in group}
        for name, fields in overrides_of(group, blueprint.chain).items():
            values |= {f"{name}.{field}": value for field, value in fields.items()}
        own = settings_of(group, blueprint)
        values |= {"lr_scale": float(f"{own.lr_scale:.6g}")} if own.lr_scale != 1 else {}
        members = [param for param in params if param.groups == (index,)]
        lines += [f"  {index}: {_settings(values)}", f"    {_listed(members)}"]
        lines += (f"    {line}" for line in _plots(own, group, blueprint.chain, total))
    store = engine.store
    size = sum(
        store.get(p, key[len(p.prefix) :]).nbytes for (_, key), (p, _) in store.reserved.items()
    )
    lines += [
        f"parameters: {sum(param.size for param in params):,} in {len(params)} tensors",
        f"state: {size:,} bytes",
        f"fused stages run {'compiled' if runtime.compiled else 'eagerly'}",
        f"seed: {blueprint.seed}",
    ]
    return "\n".join(lines)


def _tree(engine: Engine, chain: Chain, at: str, indent: str) -> Iterator[str]:
    """A line for each node and child chain."""
    fused = [stage for stage in engine.stages.values() if isinstance(stage, FusedStage)]
    numbers = {stage: number for number, stage in enumerate(dict.fromkeys(fused), 1)}
    for index, node in enumerate(chain):
        stage = engine.stages.get(f"{at}{index}")
        notes = [f"fused stage {numbers[stage]}"] if isinstance(stage, FusedStage) else []
        if node.has(Trait.LOSS):
            notes.append("needs a closure" + ", calls it again" * node.has(Trait.PROBES))
        yield indent + _call(node) + (f"  [{'; '.join(notes)}]" if notes else "")
        for place, marker, child in children(node):
            path = f"{at}{index}.{place}"
            if child or marker.role is Role.BRANCH:
                taken = stage.routes.get(place) if isinstance(stage, ContainerStage) else None
                note = "" if taken is None else f" {_listed(taken)}"
                yield f"{indent}  {place}:{note}{'' if child else ' (passed on unchanged)'}"
                yield from _tree(engine, child, f"{path}.", f"{indent}    ")


def _plots(
    settings: GroupSettings, group: Mapping[str, Any], chain: Chain, total: int | None
) -> Iterator[str]:
    """A line for each schedule of a group: its values over the run, as bars."""
    for name, schedule, steps, values in trajectories(settings, group, chain, total, _COLUMNS):
        if not steps:
            yield f"{name}: {_settings(plain(schedule))}, once total_steps is supplied"
            continue
        low, high = min(values), max(values)
        bars = "".join(_BARS[round(7 * (v - low) / (high - low or 1))] for v in values)
        yield f"{name}: {values[0]:.3g} {bars} {values[-1]:.3g} at step {steps[-1]}"


def _call(node: Node) -> str:
    """A node with its settings, as in `fast: EMA(momentum=0.5)`. Child chains are left out."""
    kind, kinds = type(node).__name__, child_fields(type(node))
    fields = {}
    for name, value in vars(node).items():
        if name not in kinds:
            fields[name] = value
        elif kinds[name].many and any(isinstance(item, float) for item in value):
            fields[name] = [item if isinstance(item, float) else "chain" for item in value]
        elif isinstance(value, float):
            fields[name] = value
    if node.has(Trait.USES_LR) and fields.get("lr") is None:
        fields.pop("lr", None)
    name = kind if label(node) == kind else f"{label(node)}: {kind}"
    return f"{name}({_settings(fields)})" if fields else name


def _settings(values: Mapping[str, Any]) -> str:
    shown = plain(values, named=True).items()
    return ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in shown)


def _listed(params: Sequence[Param]) -> str:
    names = [
        f"{param.name} {param.whole_shape}{_layout(param.info)}" for param in params[:_MOST_NAMES]
    ]
    if len(params) > _MOST_NAMES:
        names.append(f"and {len(params) - _MOST_NAMES} more")
    return ", ".join(names) or "no parameters"


def _layout(info: ParamInfo) -> str:
    return " stacked" * info.stacked + " transposed" * info.transposed
