"""The object that `optimizer.node(label)` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optzero.core.errors import suggest
from optzero.core.kinds import shares_a_slot
from optzero.core.node import label, walk
from optzero.engine.distributed import sharding_of
from optzero.engine.engine import Engine
from optzero.engine.stages.whole_vector import VectorStage
from optzero.engine.state.codes import SCALE
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import SHARED
from optzero.engine.state.store import Reserved


class NodeView:
    """A read-only view of one node: each slot is an attribute, and each `@action` a method.

    A slot that all parameters share is a number or a copy of its tensor. Any other is a dict by
    parameter; or one vector, if the node couples the parameters and they are not sharded.
    Between steps the dict lacks the sharded ones that another rank owns.
    """

    def __init__(self, engine: Callable[[], Engine], name: str) -> None:
        self._engine = engine
        sites = [Site(node, path) for path, node in walk(engine().chain)]
        found = [site for site in sites if name in (site.path, label(site.node))]
        outside_solvers = {path for path, _ in walk(engine().chain, solvers=False)}
        found = [site for site in found if site.path in outside_solvers] or found
        if not found:
            labels = [label(site.node) for site in sites]
            raise KeyError(f"The chain has no node called {name}.{suggest(name, labels)}")
        if len(found) > 1:
            paths = ", ".join(site.path for site in found)
            raise KeyError(f"{name} is in the chain more than once. Name one by its path: {paths}.")
        self._site = found[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if getattr(getattr(type(self._site.node), name, None), "is_action", False):
            return partial(self._act, name)
        store, wanted = self._engine().store, self._site.key(name)
        values, elsewhere = {}, False
        for (_, key), (param, slot) in store.reserved.items():
            if key == param.prefix + wanted:
                tensor = store.state[param.owner][key]
                if not tensor.numel() and (slot.host or 0 not in (slot.shape or param.whole_shape)):
                    elsewhere = True
                    continue
                if key + SCALE in store.state[param.owner]:
                    tensor = store.opened(Reserved(param, key, slot))[0]
                is_number = slot.host or slot.shared
                values[param.owner] = store.number(param, wanted) if is_number else tensor.clone()
                if key.startswith(SHARED):
                    return values[param.owner]
        if not (values or elsewhere):
            raise AttributeError(f"{label(self._site.node)} has no slot or action called {name}.")
        if shares_a_slot(self._site.node) and not any(map(sharding_of, values)):
            first = next(iter(values.values()))
            is_number = not isinstance(first, Tensor)
            return first if is_number else torch.cat([part.flatten() for part in values.values()])
        return values

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            return super().__setattr__(name, value)
        node = self._site.node
        if name in type(node).model_fields:
            setting = {label(node): {name: value}}
            way = f'set it in each group: `optimizer.param_groups[i]["nodes"] = {setting!r}`'
        else:
            way = f'a slot is `optimizer.state[parameter]["{self._site.key(name)}"]`'
        raise AttributeError(f"This view of {label(node)} is read-only. To change {name}, {way}.")

    @torch.no_grad()
    def _act(self, name: str, *args: Any) -> Any:
        engine = self._engine()
        stage = engine.stages.get(self._site.path)
        if not isinstance(stage, VectorStage) or any(param.prefix for param in stage.params):
            raise RuntimeError(f"{name} needs a whole-vector node that is outside any projection.")

        def assign(vector: Tensor) -> None:
            engine.assign(stage.params, stage.space.unflatten(vector))

        with stage.opened(engine.resting(), {"assign": assign}, advance=False) as (node, state):
            return getattr(node, name)(state, *args)
