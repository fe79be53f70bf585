"""Finds the first value that is not finite, and says where it came from.

To read every gradient at every step would cost a seventh of AdamW's time. But a NaN spreads: one in
a weight or in the loss reaches the gradients of the first layers in the next backward pass. So each
step sums one small gradient, and if that is not finite, the step is watched in full. If a weight is
spoilt by then, the nodes' state shows how far along the chain the values were still good.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optzero.core.errors import warn
from optzero.core.kinds import Container
from optzero.core.node import Node, Trait, walk
from optzero.core.space import Tensors
from optzero.engine.distributed import local
from optzero.engine.engine import Engine
from optzero.engine.norms import squared_norms
from optzero.engine.state.hyperparameters import Site
from optzero.engine.state.params import Param
from optzero.engine.watch import (
    GRADIENT,
    STEP,
    WEIGHT,
    Watch,
    is_clip,
    name_of,
    not_finite,
    order_of,
)
from optzero.optimizer.monitor.places import Places

_PROBED = 4096  # The most entries that are summed at each step.
_BAD_GRADIENT = "This is a bad gradient, not a bad update: check the batch, the loss and the model."
_BAD_UPDATE = "This is a bad update, from a finite gradient: check that node's settings."
_REPEAT = "To tell which, repeat these steps with `monitor: 1`."


class Fault(NamedTuple):
    source: str
    parameter: str
    message: str


class Faults:
    """Warns of the first fault, and then rests. Each rank looks at its own entries."""

    def __init__(self, places: Places) -> None:
        self.first: Fault | None = None
        self._places = places
        self._masks: set[Tensor] | None = None  # Weights that were infinite from the start.
        self._sound = 0  # The last step after which the weights are known to have been finite.
        self._alarmed = False
        self._params: Sequence[Param] = ()
        self._probes: list[int] = []
        self._unread: list[tuple[int, Param, Tensor]] = []  # An accelerator's sums.

    def suspects(self, params: Sequence[Param], grads: Tensors, step: int) -> bool:
        """Whether a step should be watched: the first is, and one whose probe is not finite."""
        if self.first or self._masks is None:
            return not self.first
        if params is not self._params:
            self._params, self._probes = params, _probes(params)
        for index in self._probes if grads else ():
            if (grad := grads[index]) is not None and not grad.is_sparse:
                if (size := grad.numel()) > _PROBED:
                    grad = grad[: max(1, len(grad) * _PROBED // size)]
                total = grad.sum(dtype=params[index].dtype)
                if _is_at_hand(total):
                    self._alarmed = not math.isfinite(total.item())
                    return self._alarmed
                self._unread.append((step, params[index], total))
                break
        return False

    def before(self, engine: Engine, watch: Watch, step: int) -> None:
        """Looks at the weights and the gradients with which a step starts."""
        unread, self._unread = self._unread, []
        if self.first:
            return
        weights = watch.squares[WEIGHT]
        if self._masks is None:
            self._masks = {param.owner for param, own in weights.items() if own == math.inf}
            if spoilt := [param for param, own in weights.items() if math.isnan(own)]:
                self._tell(
                    f"before step {step}", WEIGHT, spoilt, "Check how it was made or loaded."
                )
        spoilt = [
            param
            for param in not_finite(weights)
            if math.isnan(weights[param]) or param.owner not in self._masks
        ]
        if late := _first_alarm(unread, step):
            advice = f"Either it came so, or step {late[0] - 1} had spoilt a weight. {_REPEAT}"
            self._tell(
                f"at step {late[0]}", GRADIENT, [late[1]], advice if spoilt else _BAD_GRADIENT
            )
        elif spoilt:
            self._trace(engine, spoilt, step)
        elif bad := not_finite(watch.squares.get(GRADIENT, {})):
            # The backward pass reaches the last of them first.
            self._tell(f"at step {step}", GRADIENT, self._in_order(bad)[::-1], _BAD_GRADIENT)

    def after(self, watch: Watch, step: int) -> None:
        """Looks at the outputs of the nodes, in the order in which they ran."""
        self._sound = step
        for source, squares in watch.squares.items() if not self.first else ():
            if source not in (WEIGHT, GRADIENT) and (bad := not_finite(squares)):
                self._tell(f"at step {step}", source, self._in_order(bad), _BAD_UPDATE)

    def _trace(self, engine: Engine, spoilt: list[Param], step: int) -> None:
        """Tells of weights that a step which was not watched has spoilt."""
        states = _states(engine)
        # A sum over all parameters spoils them all. The one that caused it also has bad state.
        spoilt = sorted(self._in_order(spoilt), key=lambda p: all(states[id(p.owner)].values()))
        # Any weight but a table's rare rows would have raised the alarm in the next step.
        at_once = self._alarmed and self._places.of[spoilt[0].owner].role != "embedding"
        when = f"between steps {self._sound + 1} and {step - 1}"
        if at_once or self._sound + 1 >= step - 1:
            when = f"at step {step - 1}"
        sources = _suspects(engine, spoilt[0], states[id(spoilt[0].owner)])
        advice = _BAD_GRADIENT if sources == [GRADIENT] else _BAD_UPDATE
        if len(sources) > 1:
            advice = _REPEAT if GRADIENT in sources else f"The gradient was finite. {_REPEAT}"
        self._tell(when, " or ".join(sources), spoilt, advice)

    def _in_order(self, params: list[Param]) -> list[Param]:
        order = {tensor: index for index, tensor in enumerate(self._places.of)}
        return sorted(params, key=lambda param: order[param.owner])

    def _tell(self, when: str, source: str, params: list[Param], advice: str) -> None:
        if self.first:
            return
        name, others = self._places.of[params[0].owner].name, len({p.owner for p in params}) - 1
        more = f" and {others} other parameter{'s' * (others > 1)}" if others else ""
        origin = f"the {source}" if source.startswith((WEIGHT, GRADIENT, STEP)) else source
        message = f"The first value that is not finite came {when} from {origin}, in {name}{more}."
        self.first = Fault(source, name, f"{message} {advice}")
        warn(self.first.message)


def _is_at_hand(tensor: Tensor) -> bool:
    """Whether reading it waits for no device."""
    return tensor.is_cpu


def _probes(params: Sequence[Param]) -> list[int]:
    """The parameters whose gradient is worth summing, best first: early, small, and no table."""

    def rank(index: int) -> tuple[bool, bool]:
        return params[index].info.role == "embedding", params[index].size > _PROBED

    return sorted((index for index, param in enumerate(params) if param.size), key=rank)


def _first_alarm(unread: list[tuple[int, Param, Tensor]], now: int) -> tuple[int, Param] | None:
    """The first earlier step whose probe was not finite, and the parameter."""
    earlier = [probe for probe in unread if probe[0] < now]
    sums = torch.stack([own.to(earlier[0][2]) for *_, own in earlier]).tolist() if earlier else []
    alarms = (probe for probe, own in zip(earlier, sums, strict=True) if not math.isfinite(own))
    return next((probe[:2] for probe in alarms), None)


def _states(engine: Engine) -> dict[int, dict[str, bool]]:
    """For each parameter, by id: whether each of the nodes' buffers is finite, by its key."""
    buffers = [
        (owner, key.removeprefix(param.prefix), local(engine.store.state[param.owner][key]))
        for (owner, key), (param, slot) in engine.store.reserved.items()
        if slot.shape != () and not slot.holds_position
    ]
    buffers = [own for own in buffers if own[2].numel() and own[2].is_floating_point()]
    states: dict[int, dict[str, bool]] = defaultdict(dict)
    for (owner, key, _), square in zip(
        buffers, squared_norms([own[2] for own in buffers]), strict=True
    ):
        states[owner][key] = states[owner].get(key, True) and math.isfinite(square)
    return states


def _suspects(engine: Engine, param: Param, state: dict[str, bool]) -> list[str]:
    """What can have spoilt a weight: from the last node with good state to the first with bad."""
    suspects = [GRADIENT]
    sites = [Site(node, path) for path, node in walk(engine.chain, solvers=False)]
    for site in sorted(sites, key=order_of):
        stage = engine.stages.get(site.path)
        if stage is None or all(own.owner is not param.owner for own in stage.params):
            continue
        finite = [own for key, own in state.items() if key.startswith(site.key(""))]
        if not all(finite):
            # State is made from a node's input, so the first node's has it from the gradient.
            return suspects if GRADIENT in suspects else [*suspects, name_of(site)]
        if finite:
            suspects = []
        if not _is_harmless(site.node):
            suspects.append(name_of(site))
    return suspects or [STEP]


def _is_harmless(node: Node) -> bool:
    """Whether a node's output is finite if its input is, short of an overflow."""
    scales = any(map(node.has, (Trait.SCALES, Trait.HOLDS_LR, Trait.DECAYS, Trait.OBSERVES)))
    return scales or is_clip(node) or isinstance(node, Container)
