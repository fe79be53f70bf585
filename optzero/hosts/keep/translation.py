"""Turns a config that `optzero/keep` has composed into an ordinary one.

Its top-level keys are the app's, the preset's and the user's overrides, all merged. `replaces`
has the app's `_target_`, and its `lr`, `betas`, `eps` and `momentum` from before any override.
A value that differs from those was written for the preset.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optzero.config import torch_optim
from optzero.config.document import Document
from optzero.config.load.presets import preset, preset_names
from optzero.config.resolve.options import IGNORED, STRUCTURE, Options
from optzero.config.resolve.resolver import preset_chain
from optzero.core.errors import shown
from optzero.core.node import WORDS, Trait, any_has, label, walk
from optzero.hosts.keep import fitted
from optzero.hosts.keep.replaced import Replaced

Config = dict[str, Any]

_NOTED = ("lr", "betas", "eps", "momentum")
_CHAIN = ("preset", "chain", "nodes")
_OURS = {*Options.model_fields, *STRUCTURE, *IGNORED} - {"lr", *WORDS}
_ADAMS = ("adam", "adamw")
_WRAPPED = ("optimizer_class", "base_optimizer", "optimizer")
_CALL_EVAL = (
    "Outside Lightning and the Trainer, call optimizer.eval() before you validate or save, and "
    "train() after: it trains on other weights than the best."
)
_USUAL_LR = 1e-3
_LEAST_LR = 0.01
"""A preset that finds its own step size stalls at an `lr` below this: it was meant for the app."""


def translated(document: Document) -> Document:
    """The same document without `replaces`, and with what follows from it."""
    if "replaces" not in document.data:
        return document
    config = dict(document.data)
    had = config.pop("replaces")
    if had is None or config.get("preset") is None:
        return replace(document, data=config)
    if isinstance(had, str):  # Written by hand, so every value is the app's.
        had = {"target": had} | {key: config[key] for key in _NOTED if key in config}
        config.setdefault("unknown_keys", "warn")
    if not isinstance(had, dict):
        expected = f"expected a class such as torch.optim.AdamW, not {shown(had)}."
        raise document.error((*document.root, "replaces"), expected)
    _refuse_wrapper(document, had.get("target"))
    if config["preset"] in preset_names():  # Otherwise the resolver lists the presets.
        config = _translate({k: v for k, v in config.items() if k != "host"}, had)
        if "host" in config and any_has(preset_chain(config["preset"]), Trait.MODES):
            config["host"] = config["host"] | {"note": f"{config['host']['note']} {_CALL_EVAL}"}
    return replace(document, data=config)


def kept(host: Mapping[str, Any], name: str, **overrides: Any) -> Config:
    """The config that `+optzero/keep@KEY=name` makes of the optimizer's config `host`.

    `overrides` are top-level keys, as `++KEY.lr=0.01` sets one.

    >>> kept({"_target_": "torch.optim.Adam", "lr": 3e-4}, "muon")["lr_like"]
    {'preset': 'adam', 'lr_scale': 1.5}
    """
    keys = (*_NOTED, *_CHAIN)
    had = {"target": host.get("_target_")} | {key: host[key] for key in keys if key in host}
    own = {key: value for key, value in host.items() if key not in (*IGNORED, "chain", "nodes")}
    config = {"replaces": had} | own | {"preset": name, "unknown_keys": "warn"} | overrides
    return dict(translated(Document(config)).data)


def _translate(config: Config, had: Config) -> Config:
    name = config["preset"]
    overridden = {key for key in _NOTED if key in config and config[key] != had.get(key, ...)}
    written = {key: value for key, value in config.items() if key not in _OURS}
    written |= {key: had[key] for key in _CHAIN if key in had}
    host = Replaced(had.get("target"), written)
    if "lr_like" in config and config["lr_like"] is None:
        return _as_written(config, overridden)
    if host.preset == name or (name in ("adamw", "adamw_8bit") and host.preset in _ADAMS):
        return _same_method(config, host)
    # The app's own betas go on sizing the steps, whatever the user gives the preset.
    before = {key: value for key, value in written.items() if key not in overridden - {"lr"}}
    before |= {key: had[key] for key in _NOTED[1:] if key in had and key in config}
    return _other_method(config, Replaced(host.target, before), overridden)


def _as_written(config: Config, overridden: set[str]) -> Config:
    """Every number goes to the preset as it is, unless it would stall one that sizes its steps."""
    if _sizes_itself(config) and "lr" not in overridden:
        config = config | {"lr": 1.0}
    return _fitted_to_betas(config)


def _same_method(config: Config, host: Replaced) -> Config:
    """The preset with each of the app's settings, under what the user has changed in it."""
    name, base = config["preset"], preset(config["preset"]).data
    if host.in_torch:
        kind = "AdamW" if name.startswith("adamw") else host.in_torch
        given = {k: v for k, v in host.settings.items() if k in torch_optim.defaults(kind)}
        made, used = torch_optim.config(kind, given), host.understood
    else:
        made = {word: host.settings[word] for word in ("lr", *WORDS) if word in host.settings}
        made["nodes"], used = {}, {"lr", *WORDS}
        for _, node in walk(preset_chain(config["preset"])):
            for key in host.written.keys() & type(node).model_fields.keys() - used:
                made["nodes"].setdefault(label(node), {})[key] = host.written[key]
                used.add(key)
    rest = {key: value for key, value in config.items() if key not in used}
    # Rprop's `lr` has become its first step size, and the chain's is 1.
    level = {"lr": host.settings["lr"]} if host.in_torch == "Rprop" else {}
    meaning = "it is the same method, with those settings"
    if name.startswith("adamw") and host.decay_is_a_penalty and host.settings["weight_decay"]:
        meaning += ", but its weight decay is decoupled"
    record = _record(host, meaning, **level)
    return _merged(made, _changes(rest, base)) | record


def _other_method(config: Config, host: Replaced, overridden: set[str]) -> Config:
    """The preset with its own settings, at the app's rate where that can carry over."""
    base = preset(config["preset"]).data
    # A loss that is maximised must be refused, and not dropped.
    dropped = host.understood - overridden - {"weight_decay", "maximize"}
    made = {key: value for key, value in config.items() if key not in dropped}
    if host.rate is not None and not _sizes_itself(config):
        made = _at_hosts_rate(made, host)
    else:
        made = _at_own_rate(made, host)
        if made.get("chain", base["chain"])[0] == "WeightDecay" and not host.decay_is_a_penalty:
            made["chain"] = _with_decay_last(made.get("chain", base["chain"]), made["lr"], host)
    # A solver can only add it to the loss, where AdamW's default would be many times too strong.
    if made.get("weight_decay") is None and base["chain"][0] != "L2Penalty":
        made["weight_decay"] = host.settings.get("weight_decay", 0.0)
    return _fitted_to_betas(made)


def _with_decay_last(chain: list[Any], lr: float, host: Replaced) -> list[Any]:
    """The chain with a decay that shrinks the weights by as much in a step as the app's did."""
    theirs = host.rate if host.rate and not host.lr_is_a_unit else _USUAL_LR
    return [*chain[1:], {"StepSize": lr / theirs}, "WeightDecay", {"StepSize": theirs / lr}]


def _at_hosts_rate(config: Config, host: Replaced) -> Config:
    """`config` has `betas` or `momentum` only if an override gave them."""
    name, (called, reference) = config["preset"], host.reference
    whole = {"preset": reference} if isinstance(reference, str) else reference
    meaning = f"lr is a rate for {called}, whose step sizes each tensor takes"
    if (times := fitted.factor(name, whole)) != 1:
        reference = whole = whole | {"lr_scale": times}
        meaning += f", times {times:g}"
    if head := fitted.for_head(name, whole):
        reference, meaning = whole | head, f"{meaning}, and the head twice that"
    if "lr_like" in config:
        meaning = "lr is a rate for the optimizer that lr_like names"
    elif not host.is_known:
        meaning = f"optzero takes it for AdamW, so {meaning}"
    if own := [word for word in ("betas", "momentum") if word in host.written.keys() - config]:
        meaning += f". The preset keeps its own {' and '.join(own)}"
    if nodes := fitted.settings(name, set(config)):
        changed = _changes(config.get("nodes") or {}, preset(name).data.get("nodes", {}))
        config = config | {"nodes": _merged(nodes, changed)}
    return {"lr_like": reference} | config | {"lr": host.rate} | _record(host, meaning)


def _at_own_rate(config: Config, host: Replaced) -> Config:
    """`config` has an `lr` only if an override gave one."""
    given, usual = config.get("lr"), host.settings.get("lr")
    if given is not None and not (_sizes_itself(config) and _is_rate(given, below=_LEAST_LR)):
        lr, meaning = given, "lr is the one that you gave"
    else:
        lr, meaning = preset(config["preset"]).data["lr"], "lr is the preset's own"
    record: Config = {"lr": usual if _is_rate(usual) else 1.0}
    meaning += ", and a scheduler gives only its shape"
    chain = preset_chain(config["preset"])
    # DoG's steps grow from almost nothing by themselves, and under a warm-up they never get going.
    if host.lr_is_a_unit or config["preset"] == "dog":
        record["warm_up"] = False
    if host.is_lbfgs and any_has(chain, Trait.PROBES):
        record["iterations"] = host.settings["max_iter"]
        meaning += f". A step takes up to {record['iterations']} iterations, each with a search"
        if any(label(node) == "LBFGS" for node in chain):
            history = {"history_size": host.settings["history_size"]}
            config = _merged({"nodes": {"LBFGS": history}}, config)
    return config | {"lr": lr} | _record(host, meaning, **record)


def _record(host: Replaced, meaning: str, **fields: Any) -> Config:
    return {"host": {"note": f"It replaces {host}: {meaning}.", **fields}}


def _is_rate(value: object, below: float = math.inf) -> bool:
    return isinstance(value, int | float) and 0 < value < below


def _sizes_itself(config: Config) -> bool:
    return bool(preset(config["preset"]).data["lr"] == 1)


def _fitted_to_betas(config: Config) -> Config:
    """With the fields that must follow `betas`, or withstand them, where the config has some."""
    name, betas = config["preset"], config.get("betas")
    if not isinstance(betas, list) or not betas:
        return config
    if name == "mars":  # Its correction is scaled by the first beta.
        return _merged({"nodes": {"MARSCorrection": {"beta": betas[0]}}}, config)
    if name.startswith("schedule_free"):  # ScheduleFree is the momentum.
        base = preset(name).data
        inner = base["nodes"]["ScheduleFree"]["inner"][0]
        return _merged({"nodes": {inner: {"beta1": base["betas"][0]}}}, config)
    return config


def _refuse_wrapper(document: Document, target: str | None) -> None:
    """The preset would replace the wrapper too, and with it the sharding or whatever it adds."""
    for key in filter(document.data.get, _WRAPPED):
        raise document.error(
            (*document.root, key),
            f"{target or 'the optimizer'} wraps another, and optzero/keep would replace both. "
            f"Put the preset in the inner one's place: add .{key} to the key in the override, as "
            f"in '+optzero/keep@optimizer.{key}={document.data['preset']}'.",
        )


def _changes(config: Config, base: Mapping[str, Any]) -> Config:
    """The part of a config that differs from `base`."""
    found = {}
    for key, value in config.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            if changed := _changes(value, base[key]):
                found[key] = changed
        elif key not in base or value != base[key] or key == "preset":
            found[key] = value
    return found


def _merged(below: Config, above: Config) -> Config:
    both = (
        key for key in above if isinstance(below.get(key), dict) and isinstance(above[key], dict)
    )
    return below | above | {key: _merged(below[key], above[key]) for key in both}
