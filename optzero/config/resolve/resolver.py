"""From a config's documents to its blueprint, or to everything that is wrong with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any

import torch

import optzero.nodes  # noqa: F401  (Importing the catalogue registers it.)
from optzero.config.document import Document, Findings, Given
from optzero.config.load.presets import preset
from optzero.config.resolve import export
from optzero.config.resolve.chains import ChainBuilder
from optzero.config.resolve.groups import GroupReader
from optzero.config.resolve.labels import Entry, canonical, fields_in, read_table
from optzero.config.resolve.lint import Linter
from optzero.config.resolve.lr_like import with_lr_like
from optzero.config.resolve.options import Options, Words, check_keys, read_values
from optzero.config.resolve.precedence import conflict, strongest
from optzero.config.resolve.routes import needs_lr, with_lr
from optzero.config.resolve.schedules import check_schedules, read_schedules
from optzero.config.resolve.words import check_taken
from optzero.core.blueprint import Blueprint, LayerDecay
from optzero.core.errors import ConfigError, Fault, shown
from optzero.core.node import WORDS, Chain, nodes_taking
from optzero.nodes.step_size.step_size import LR, StepSize

_NOT_OF_A_REFERENCE = ("groups", "schedules", "layer_decay", "lr_like")


@dataclass(frozen=True)
class Resolved:
    """A valid config: ready to run as `blueprint`, and ready to write out as `keywords`."""

    blueprint: Blueprint
    keywords: dict[str, Any]
    warnings: tuple[Fault, ...]
    written: frozenset[str] = field(default=frozenset(), compare=False)
    """The top-level keys that the caller's documents gave, and not a preset."""


def resolve(*documents: Document) -> Resolved:
    """Merges and validates documents. Each overrides those before it, and its own preset.

    Raises:
        ConfigError: With every fault that was found.
    """
    findings = Findings()
    layers = [
        Given(document.data, document.root, document, rank)
        for rank, document in enumerate(_with_presets(documents, findings))
    ]
    top, preset_missing = layers[-1], bool(findings.faults)
    keys = {key: given for layer in layers for key, given in layer.items()}
    options = read_values(Options, keys, findings)
    # It says how to read these documents, and is no setting of the optimizer.
    lenient = "unknown_keys" in options and options.pop("unknown_keys").value == "warn"
    check_keys(keys, lenient, findings)
    if preset_missing:  # The rest may well refer to what it would have held.
        findings.raise_faults()

    faults = len(findings.faults)
    tables = [layer["nodes"] for layer in layers if layer.value.get("nodes") is not None]
    table = read_table(tables, findings)
    words = {word: options[word] for word in WORDS if word in options}
    if lenient:  # These values are the replaced optimizer's, so a node's own field overrides them.
        words = {word: replace(given, rank=given.rank - 0.5) for word, given in words.items()}
    builder = ChainBuilder(table, words, findings)
    chain = _chain(builder, keys, top, findings)
    intact = len(findings.faults) == faults
    options = _lr(options, builder, table, findings) | {k: options[k] for k in options if k != "lr"}
    _check_unused(table, builder, top.rank, findings)
    if intact:
        Linter(builder.place, findings).check_whole(chain)
        _check_options(options, chain, keys["chain"], top, findings)

    values = {name: given.value for name, given in options.items()}
    like = _merged(layers, "lr_like")
    sized = None
    if intact and like is not None and like.value is not None:
        values["lr_like"] = like.value
        sized = findings.attempt(like, lambda value: with_lr_like(chain, _reference(value)))
    finished, lr = with_lr(sized or chain), values.get("lr", 1.0)
    total = values.get("total_steps")
    schedules = read_schedules(_merged(layers, "schedules"), finished, findings) if intact else {}
    check_schedules(schedules, finished, lr, total, findings)
    reader = GroupReader(
        finished if intact else None, lr, table, top.rank, findings, schedules, total
    )
    groups = reader.read(keys.get("groups"))
    layer_decay = _layer_decay(_merged(layers, "layer_decay"), findings)
    findings.raise_faults()
    settings = {own.name: values[own.name] for own in fields(Blueprint) if own.name in values}
    if "state_dtype" in settings:
        settings["state_dtype"] = getattr(torch, settings["state_dtype"])
    if settings.get("state_dtype") is torch.int8:
        settings.setdefault("rounding", "stochastic")
    curves = {key: given.value for key, given in schedules.items() if given.value}
    blueprint = Blueprint(
        finished, groups=groups, layer_decay=layer_decay, schedules=curves, **settings
    )
    warnings = tuple(dict.fromkeys(findings.warnings))
    sources = {key: given.document for key, given in (keys | options).items()}
    written = frozenset(key for key in sources if any(sources[key] is own for own in documents))
    return Resolved(blueprint, export.keywords(values, chain, blueprint), warnings, written)


def preset_chain(name: str) -> Chain:
    """The chain of a preset, as it is shipped."""
    return resolve(preset(name)).blueprint.chain


def _merged(layers: Sequence[Given], key: str) -> Given | None:
    """A key's value, with its mappings merged over all the documents that have it."""

    def merge(below: Any, above: Any) -> Any:
        if not (isinstance(below, dict) and isinstance(above, dict)):
            return above
        return below | {name: merge(below.get(name), value) for name, value in above.items()}

    having = [layer[key] for layer in layers if key in layer.value]
    return having[-1].holding(reduce(merge, (given.value for given in having))) if having else None


def _reference(config: Any) -> Chain:
    """The chain of the optimizer that `lr_like` names."""
    config = {"preset": config} if isinstance(config, str) else config
    if not isinstance(config, dict):
        raise ValueError(f"expected a preset such as adamw, or a config, not {shown(config)}.")
    if extra := [key for key in config if key in _NOT_OF_A_REFERENCE]:
        raise ValueError(f"{extra[0]} belongs beside lr_like, and applies on top of it.")
    blueprint = resolve(Document(config)).blueprint
    scale = () if blueprint.lr_scale == 1 else (StepSize(step_size=blueprint.lr_scale),)
    return (*blueprint.chain, *scale)


def _layer_decay(given: Given | None, findings: Findings) -> LayerDecay | None:
    if given is None or given.value is None:
        return None
    if isinstance(given.value, dict):
        return findings.attempt(given, lambda own: LayerDecay(**own))
    try:
        return LayerDecay(factor=given.value, blocks=None)
    except ConfigError as error:
        findings.refuse(given, error.faults[0].message)
        return None


def _with_presets(documents: Sequence[Document], findings: Findings) -> Iterator[Document]:
    for document in documents:
        if document.data.get("preset") is not None:
            name = Given(document.data, document.root, document)["preset"]
            if base := findings.attempt(name, preset):
                yield from _with_presets([base], findings)
        yield document


def _chain(builder: ChainBuilder, keys: dict[str, Given], top: Given, findings: Findings) -> Chain:
    given = keys.get("chain")
    if given is None or given.value is None:
        findings.refuse(
            given or top, "a config needs a chain or a preset, such as `chain: [Adam]`."
        )
        return ()
    parts = (keys[key] for key in ("prepend", "chain", "append") if key in keys)
    return tuple(node for part in parts for node in builder.chain(part))


def _lr(
    options: dict[str, Given], builder: ChainBuilder, table: dict[str, Entry], findings: Findings
) -> dict[str, Given]:
    """The config's one `lr`, from the top level or from LR's own field. Empty if it has none."""
    written = list(builder.lr_values)
    for name, entry in table.items():
        if entry.node and _is_implied(entry) and name not in builder.used:
            bodies = (fields_in(entry.node, body, findings) for body in entry.bodies)
            written += [each["lr"] for each in bodies if "lr" in each]
    rates = [options["lr"]] if "lr" in options else []
    for given in written:
        rates += [
            given.holding(v.value) for v in read_values(Words, {"lr": given}, findings).values()
        ]
    if not rates:
        return {}
    first, *others = strongest(rates)
    for other in others:
        if other.value != first.value:
            conflict("lr", first, other, findings, " StepSize gives a branch a factor of its own.")
    return {"lr": first}


def _is_implied(entry: Entry) -> bool:
    """Whether an entry of `nodes` is that of the LR which routes get without naming it."""
    return (
        entry.node is LR and canonical(str(entry.place.path[-1])) == LR.__name__ and not entry.off
    )


def _check_unused(
    table: dict[str, Entry], builder: ChainBuilder, rank: float, findings: Findings
) -> None:
    unused = [name for name in table if name not in builder.used and table[name].place.rank == rank]
    for name in unused:
        builder.check_unused(name)
        if not _is_implied(table[name]):
            findings.warn(
                table[name].place, f"the chain does not use {name}, so this does nothing."
            )


def _check_options(
    options: dict[str, Given], chain: Chain, written: Given, top: Given, findings: Findings
) -> None:
    """Reports top-level values that no node takes, and an `lr` that is needed but not given."""
    check_taken(options, chain, top.rank, findings)
    decay = options.get("weight_decay")
    inherited = decay is not None and decay.rank < written.rank and decay.value
    if inherited and not nodes_taking(chain, "weight_decay"):
        findings.warn(
            written,
            f"no node in this chain takes the weight_decay of {inherited} that it inherits. "
            "Add WeightDecay, or set weight_decay to 0.",
        )
    if "lr" not in options and needs_lr(chain):
        findings.warn(
            top, "lr is not given, so it is 1, and nothing else sizes this chain's steps."
        )
