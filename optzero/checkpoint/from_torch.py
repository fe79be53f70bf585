"""Reads a checkpoint of a `torch.optim` optimizer as one of the chain that equals it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optzero.checkpoint.header import refusal
from optzero.checkpoint.torch_buffers import NAMES, SLOTS, writer
from optzero.config import torch_optim
from optzero.config.plain import plain
from optzero.core.blueprint import Blueprint
from optzero.core.node import Chain, Node, label, walk, word_fields
from optzero.engine.closure.call import as_real
from optzero.engine.state.hyperparameters import in_group, taken_words
from optzero.model.groups import KEY, note_of, settings_of

Group = Mapping[str, Any]

_NEEDS = {"nesterov": "momentum", "decoupled_weight_decay": "weight_decay"}
"""The setting without which a switch has no effect on a group."""


@dataclass(frozen=True)
class TorchChain:
    """The chain that equals the optimizer of `torch.optim` which wrote a checkpoint."""

    name: str
    kinds: Sequence[str]
    """The types of node that take over its buffers."""
    routes: Sequence[Sequence[str]]
    """Each order of nodes that equals it. There are several if the place of the decay is open."""
    decay_is_unsure: bool

    @classmethod
    def of(cls, state_dict: Mapping[str, Any]) -> "TorchChain":
        """Works out the optimizer and its switches from a state dict, or raises ValueError."""
        groups, name = state_dict["param_groups"], writer(state_dict)
        if name is None:
            raise refusal(
                f"its first group has no `{KEY}` entry, so optzero did not write it, and it is "
                f"not of these in torch.optim: {', '.join(NAMES)}."
            )
        first = dict(groups[0])
        for switch in torch_optim.SWITCHES:
            affected = [g for g in groups if g.get(_NEEDS.get(switch, "params"))]
            if len({bool(group.get(switch)) for group in affected}) > 1:
                raise refusal(f"its groups differ in {switch}. Load the weights alone.")
            if affected and switch in affected[0]:
                first[switch] = affected[0][switch]
        decays = name != "Adafactor" and any(group.get("weight_decay") for group in groups)
        unsure = decays and name == "Adam" and "decoupled_weight_decay" not in first
        routes = [torch_optim.route(name, first)]
        if name != "Adafactor" and (unsure or not decays):
            both = ({"decoupled_weight_decay": after} for after in (True, False))
            routes = [torch_optim.route(name, first | place) for place in both]
            routes.append([kind for kind in routes[0] if kind != "WeightDecay"])
        name = "AdamW" if name == "Adam" and first.get("decoupled_weight_decay") else name
        return cls(name, [kind for kind in routes[0] if kind in SLOTS], routes, unsure)

    def check_equals(self, route: Sequence[Node]) -> None:
        """Refuses unless a parameter meets torch's nodes, in torch's order. Others may be added."""
        types = [type(node).__name__ for node in route]
        deciding = {*self.routes[0], "Negate"}
        if [kind for kind in types if kind in deciding] not in self.routes:
            raise refusal(
                f"it is of torch's {self.name}, which is the chain [{', '.join(self.routes[-1])}], "
                f"and here a parameter meets [{', '.join(types)}]. Use that chain; or to keep this "
                "one and take the buffers that fit it, set `on_load: config`."
            )

    def entries(self, saved: Mapping[str, Any], group: Group, chain: Chain) -> dict[str, Any]:
        """One parameter's state, under the keys of every node in the chain that could take it."""
        saved = {"step": 1, **saved}  # SGD counts none, and to a momentum only 0 would matter.
        found = {}
        for path, node in walk(chain, solvers=False):
            kind = type(node).__name__
            slots = SLOTS[kind] if self.takes(node) else {}
            if "velocity" in slots and saved.get("momentum_buffer") is None:
                continue
            for slot, key in slots.items():
                if saved.get(key) is not None:
                    value = torch.as_tensor(saved[key]).detach()
                    found[f"{path}.{kind}.{slot}"] = self._converted(slot, value, group)
        return found

    def group(
        self, saved: Group, own: Group, blueprint: Blueprint
    ) -> tuple[dict[str, Any], list[str]]:
        """Our group with torch's settings, and words for those that differ from the config's."""
        note, chain, taken = note_of(own), blueprint.chain, taken_words(blueprint.chain)
        words = {k: v for k, v in torch_optim.words(self.name, saved).items() if k in taken}
        fields = torch_optim.fields(self.name, saved)
        rates = {k: v for k, v in saved.items() if k == "lr" or k.endswith(("_lr", "_momentum"))}
        rates = {"lr": 1.0} if self.name == "Rprop" else rates  # Its rate is its first step size.
        if "initial_lr" not in own and settings_of(own, blueprint).schedules.get("lr"):
            # The config's schedule takes over from the host's scheduler.
            rates = {"lr": rates.get("initial_lr", rates["lr"])}
        given = plain({"lr": rates.get("initial_lr", rates["lr"]), **words})
        changes = [
            f"{word} is {value}, not {note['given'].get(word)}"
            for word, value in given.items()
            # A cyclic scheduler has replaced the configured rate and momentum.
            if value != note["given"].get(word) and "max_lr" not in saved
        ]
        overrides = {name: dict(held) for name, held in note.get("nodes", {}).items()}
        for _, node in walk(chain, solvers=False):
            ours = in_group(node, own, overrides)
            for field in (f for word in words for f in word_fields(node, word, words[word])):
                overrides.get(label(node), {}).pop(field, None)
            for field, value in plain(fields.get(type(node).__name__, {})).items():
                if value != (was := plain(getattr(ours, field))):
                    overrides.setdefault(label(node), {})[field] = value
                    changes.append(f"{label(node)}.{field} is {value}, not {was}")
        note |= {"given": given, "nodes": overrides}
        return {**own, **rates, **words, KEY: json.dumps(note)}, changes

    def takes(self, node: Node) -> bool:
        """Whether this node takes over buffers of the checkpoint."""
        return type(node).__name__ in self.kinds

    def _converted(self, slot: str, value: Tensor, group: Group) -> Tensor:
        value = as_real(value)
        if slot == "sign":
            return value.sign()
        if slot in ("rows", "columns"):
            return value.reshape(-1, *value.shape[-2:]).clone()
        if self.name == "Muon" and slot == "velocity":  # Its momentum is an average, ours a sum.
            return value / (1 - float(group["momentum"]))
        return value.clone()
