"""The line that is logged for each optimizer that is built."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn.parameter import is_lazy

from optzero.config.resolve.lr_like import LABEL
from optzero.core.blueprint import Blueprint
from optzero.core.kinds import Container
from optzero.core.node import Chain, Node, children, label, walk, word_value
from optzero.core.selector import ParamInfo
from optzero.hosts.wrappers import has_lost_logging
from optzero.nodes.norms.grafting import Graft
from optzero.optimizer.binding import Binding

log = logging.getLogger("optzero")


def log_build(binding: Binding) -> None:
    """Logs what will run at level INFO, or prints it in a worker that has lost Hydra's logging."""
    enabled = log.isEnabledFor(logging.INFO)
    if not enabled and not (log.level == logging.NOTSET and has_lost_logging()):
        return
    infos = [binding.roster.infos[p] for p in binding.params() if p in binding.live or is_lazy(p)]
    line = summary(binding.blueprint, infos, binding.optimizer.param_groups)
    if enabled:
        log.info(line)
    else:
        print(f"[optzero] {line}", flush=True)


def summary(
    blueprint: Blueprint, infos: Sequence[ParamInfo], groups: Sequence[Mapping[str, Any]]
) -> str:
    """The chain, how many tensors take each route, the rates and decays, and their origin."""

    def values(word: str) -> str:
        found = [f"{float(group[word]):g}" for group in groups if group.get(word) is not None]
        if not found:  # No node takes the word, or those that do have values of their own.
            takers = [node for _, node in walk(blueprint.chain) if word in node.words]
            found = [f"{word_value(node, word):g}" for node in takers] or ["0"]
        return f"{word}={'/'.join(dict.fromkeys(found))}"

    notes = [values("lr"), values("weight_decay")]
    notes += [f"lr_scale={blueprint.lr_scale:g}"] * (blueprint.lr_scale != 1)
    notes += [f"layer_decay={blueprint.layer_decay.factor:g}"] if blueprint.layer_decay else []
    notes += [f"schedules on {' and '.join(keys)}"] if (keys := blueprint.scheduled()) else []
    line = f"{_chain(blueprint.chain, infos)} on {_tensors(len(infos))}, {', '.join(notes)}"
    return f"{line}. {blueprint.host.note}" if blueprint.host else line


def _chain(chain: Chain, reaching: Sequence[ParamInfo]) -> str:
    """A chain on one line. `reaching` are the parameters that pass through it."""
    return f"[{', '.join(_node(node, reaching) for node in chain)}]"


def _node(node: Node, reaching: Sequence[ParamInfo]) -> str:
    if isinstance(node, Graft) and label(node) == LABEL:
        like = _chain(node.like, reaching).replace(f"{LABEL}.", "")
        return f"{_chain(node.direction, reaching)[1:-1] or 'Identity'} sized like {like}"
    parts = []
    for place, _, child in children(node):
        if isinstance(node, Container) and node.divides_parameters():
            taken = [info for info in reaching if node.routes(place, info)]
            parts.append(f"{_tensors(len(taken))}: {_chain(child, taken)}")
        elif child:
            parts.append(_chain(child, reaching))
    return label(node) + (f"({'; '.join(parts)})" if parts else "")


def _tensors(count: int) -> str:
    return f"{count} tensor{'s' * (count != 1)}"
