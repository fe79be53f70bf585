"""Reads a checkpoint of a `torch.optim` optimizer as one of the chain that equals it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optzero.checkpoint.header import refusal
from optzero.checkpoint.torch_twins import NESTEROV, TWINS, Group, Part
from optzero.config.plain import plain
from optzero.core.blueprint import Blueprint
from optzero.core.node import Chain, Node, label, walk, word_fields
from optzero.engine.closure.call import as_real
from optzero.engine.state.hyperparameters import in_group, taken_words
from optzero.model.groups import KEY, note_of, settings_of


@dataclass(frozen=True)
class Twin:
    """The nodes that take the steps of a checkpoint's optimizer."""

    name: str
    parts: Sequence[Part]
    decoupled: bool | None
    """Whether weight decay comes after the parts. None if it is 0, or the checkpoint is silent."""
    decay_is_unsure: bool

    @classmethod
    def of(cls, state_dict: Mapping[str, Any]) -> "Twin":
        groups = state_dict["param_groups"]
        first = groups[0]
        name, _, parts = next((twin for twin in TWINS if twin[1] in first), ("", "", ()))
        known = {key for part in parts for key in part.slots.values()} | {"step"}
        keys = {key for entries in state_dict["state"].values() for key in entries}
        # Every optimizer of torch's but Muon has both these keys, and few others do.
        if (
            not name
            or not keys <= known
            or not (name == "Muon" or {"maximize", "foreach"} <= set(first))
        ):
            raise refusal(
                f"its first group has no `{KEY}` entry, so optzero did not write it, and it is "
                f"not of these in torch.optim: AdamW, {', '.join(twin[0] for twin in TWINS)}."
            )
        if any(group.get("maximize") for group in groups):
            raise refusal(f"its {name} maximizes. Negate the loss, and load the weights alone.")
        nesterov = {bool(group.get("nesterov")) for group in groups if group.get("momentum")}
        if len(nesterov) > 1 or (name == "Muon" and False in nesterov):
            raise refusal("not all its groups have Nesterov momentum. Load the weights alone.")
        if name == "SGD" and True in nesterov:
            parts = [NESTEROV]
        decoupled = first.get("decoupled_weight_decay", None if name == "Adam" else name == "Muon")
        decays = name != "Adafactor" and any(group.get("weight_decay") for group in groups)
        name = "AdamW" if name == "Adam" and decoupled else name
        return cls(name, parts, decoupled if decays else None, decays and decoupled is None)

    def check_equals(self, route: Sequence[Node]) -> None:
        """Refuses unless a parameter meets torch's nodes, in torch's order. Others may be added."""
        types = [type(node).__name__ for node in route]
        own = [part.type for part in self.parts]
        orders = {True: [*own, "WeightDecay"], False: ["WeightDecay", *own]}
        fitting = [*orders.values(), own] if self.decoupled is None else [orders[self.decoupled]]
        if [kind for kind in types if kind in orders[True]] not in fitting:
            raise refusal(
                f"it is of torch's {self.name}, which is the chain [{', '.join(fitting[-1])}], and "
                f"here a parameter meets [{', '.join(types)}]. Use that chain; or to keep this one "
                "and take the buffers that fit it, set `on_load: config`."
            )

    def entries(self, saved: Mapping[str, Any], group: Group, chain: Chain) -> dict[str, Any]:
        """One parameter's state, under the keys of every node in the chain that could take it."""
        saved = {"step": 1, **saved}  # SGD counts none, and to a momentum only 0 would matter.
        found = {}
        for path, node in walk(chain, solvers=False):
            for part in self.parts_for(node):
                if "velocity" in part.slots and saved.get("momentum_buffer") is None:
                    continue
                for slot, key in part.slots.items():
                    if saved.get(key) is not None:
                        value = self._converted(slot, torch.as_tensor(saved[key]).detach(), group)
                        found[f"{path}.{part.type}.{slot}"] = value
        return found

    def group(
        self, saved: Group, own: Group, blueprint: Blueprint
    ) -> tuple[dict[str, Any], list[str]]:
        """Our group with torch's settings, and words for those that differ from the config's."""
        note, chain = note_of(own), blueprint.chain
        words = {word: saved[word] for word in taken_words(chain) & saved.keys()}
        if self.name in ("Muon", "Adafactor"):
            words.pop("eps", None)  # Theirs means something else than other nodes' does.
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
        overrides = {name: dict(fields) for name, fields in note.get("nodes", {}).items()}
        for _, node in walk(chain, solvers=False):
            ours = in_group(node, own, overrides)
            for field in (f for word in words for f in word_fields(node, word, words[word])):
                overrides.get(label(node), {}).pop(field, None)
            for part in self.parts_for(node):
                for field, source in part.fields.items():
                    value = plain(source(saved) if callable(source) else saved[source])
                    if value != (was := getattr(ours, field)):
                        overrides.setdefault(label(node), {})[field] = value
                        changes.append(f"{label(node)}.{field} is {value}, not {was}")
        note |= {"given": given, "nodes": overrides}
        return {**own, **rates, **words, KEY: json.dumps(note)}, changes

    def parts_for(self, node: Node) -> list[Part]:
        return [part for part in self.parts if part.type == type(node).__name__]

    def _converted(self, slot: str, value: Tensor, group: Group) -> Tensor:
        value = as_real(value)
        if slot == "sign":
            return value.sign()
        if slot in ("rows", "columns"):
            return value.reshape(-1, *value.shape[-2:]).clone()
        if self.name == "Muon":  # Its momentum is an average, and NAG's a sum.
            return value / (1 - float(group["momentum"]))
        return value.clone()
