"""What an optimizer knows of its parameters: their names, roles and layouts, and their model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optzero.core.blueprint import Blueprint
from optzero.core.errors import ConfigError
from optzero.core.node import Trait, any_has
from optzero.model.groups import rules_of
from optzero.model.params import (
    Passed,
    batch_norms,
    identified,
    models_of,
    read_params,
    warn_of_guesses,
)
from optzero.model.roles import Infos


@dataclass
class Roster:
    """The parameters of one optimizer, kept up to date as the host adds or replaces some."""

    passed: Passed
    """The host's own groups, before the config divided them."""
    infos: Infos = field(default_factory=dict)
    models: list[ref[nn.Module]] = field(default_factory=list)
    norms: list[nn.Module] = field(default_factory=list)
    """The layers whose running statistics a second call of the closure must not change."""

    @classmethod
    def of(cls, passed: Passed, model: object, blueprint: Blueprint) -> "Roster":
        """The roster of a new optimizer. `model` is the owner that the host has named, or None."""
        roster = cls(Passed(passed.groups, passed.infos))
        if isinstance(model, nn.Module) and not passed.infos.keys().isdisjoint(model.parameters()):
            roster.models = [ref(model)]
        elif isinstance(model, nn.Module):
            raise ValueError(
                f"None of the parameters belongs to `model`, a {type(model).__name__}. Pass the "
                "module that they came from, and not a copy of it."
            )
        elif model is not None:
            raise TypeError(f"`model` is the module that owns the parameters, not {type(model)}.")
        roster.infos = roster.identify(blueprint, passed.infos, passed.modules)
        return roster

    def identify(
        self, blueprint: Blueprint, new: Infos, modules: Sequence[nn.Module] = ()
    ) -> Infos:
        """Finds the model of some new tensors, and returns what it says of each."""
        known = [model for weak in self.models if (model := weak()) is not None]
        held = {tensor for model in known for tensor in model.parameters()}
        known += [] if held >= new.keys() else modules
        earlier = {tensor: info for tensor, info in self.infos.items() if not info.guessed}
        models = models_of(earlier | new, blueprint, known)
        self.models = list(map(ref, models))
        if any_has(blueprint.chain, Trait.PROBES):
            self.norms[:] = dict.fromkeys([*self.norms, *batch_norms(models)])
        infos = identified(new, models, blueprint)
        warn_of_guesses(blueprint, infos)
        return infos

    def swap(
        self, blueprint: Blueprint, old: Sequence[Tensor], new: Sequence[Tensor], flat: bool
    ) -> None:
        """Takes in tensors that replace others: one for one, if there are as many of each.

        A copy of a parameter, such as master weights in float32, has the identity of the original.
        No model is searched for if they are `flat` pieces of many parameters.
        """
        moved = dict(zip(old, new, strict=True)) if len(old) == len(new) else {}
        self.infos = {moved.get(param, param): info for param, info in self.infos.items()}
        self.passed.infos = {moved.get(p, p): info for p, info in self.passed.infos.items()}
        for group in self.passed.groups:
            group["params"] = [moved.get(param, param) for param in group["params"]]
        copies = {
            tensor: replace(self.infos[tensor], tensor=tensor)
            for tensor in moved.values()
            if not isinstance(tensor, nn.Parameter)
            and tensor.shape == self.infos[tensor].tensor.shape
        }
        self.infos |= copies
        if others := [tensor for tensor in new if tensor not in copies]:
            found = read_params(others).infos
            self.infos |= found if flat else self.identify(blueprint, found)

    def follow(self, blueprint: Blueprint, params: Sequence[Tensor]) -> None:
        """Identifies those of `params` that are no longer lazy, and forgets all other tensors."""
        infos = self.infos
        if changed := [p for p in params if not is_lazy(p) and infos[p].tensor is not p]:
            for param, info in self.identify(blueprint, read_params(changed).infos).items():
                if rules_of(blueprint, infos[param]) != rules_of(blueprint, info):
                    raise ConfigError(
                        f"{next(iter(info.names), 'A parameter')} was put in a group while it was "
                        "lazy, and its shape now matches another. Run the model once before you "
                        "build the optimizer."
                    )
                infos[param] = info
        if len(infos) > len(params):
            present = set(params)
            self.infos = {param: info for param, info in infos.items() if param in present}
