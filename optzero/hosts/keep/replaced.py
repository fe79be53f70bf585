"""Recognises the optimizer that a preset replaces. It goes by the name, and imports nothing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optzero.config import torch_optim
from optzero.config.document import Document
from optzero.config.load.presets import preset, preset_names
from optzero.config.resolve.resolver import preset_chain, resolve
from optzero.config.resolve.routes import needs_lr
from optzero.core.errors import ConfigError
from optzero.core.kinds import Pointwise
from optzero.core.node import WORDS, Chain, walk
from optzero.nodes.weight_decay.weight_decay import WeightDecay

_IN_TORCH = {name.lower(): name for name in torch_optim.NODES}
_POINTWISE = ("adabelief", "ademamix", "adopt", "adan", "laprop", "lion")
"""Presets that can stand as the reference for another package's optimizer of the same name."""
_OTHER_UNITS = re.compile("prodigy|dadapt|dog|adadelta|rprop|bfgs|adafactor|muon|lamb|lars")
"""Methods that find their own step size, or whose `lr` is no size for the step of one entry."""
_VARIANT = re.compile(r"^(fused|paged|deepspeedcpu|cpu|hybrid)|(\d+bit|fp8)$")
"""What packages add to the name of a method for another implementation of it."""
_DECOUPLED = ("adam_w_mode", "adamw_mode")
_UNIT_SWITCHES = ("relative_step", "scale_parameter", "warmup_init")
_USUALLY_ON = ("bias_correction", "correct_bias", "set_grad_none")


@dataclass(frozen=True)
class Replaced:
    """An app's own optimizer: its `_target_`, and the other keys of its config.

    >>> Replaced("bitsandbytes.optim.AdamW8bit", {"lr": 3e-4}).preset
    'adamw'
    """

    target: str | None
    written: Mapping[str, Any]

    @cached_property
    def name(self) -> str:
        """The method's name in lower case, without words such as `Fused` and `8bit`."""
        whole = (self.target or "").rpartition(".")[2].replace("_", "").lower()
        name = _VARIANT.sub("", whole)
        by_default = whole in ("fusedadam", "deepspeedcpuadam")
        decoupled = next((self.written[k] for k in _DECOUPLED if k in self.written), by_default)
        return "adamw" if name == "adam" and decoupled else name

    @property
    def in_torch(self) -> str | None:
        """The class of `torch.optim` that takes the same settings and the same steps."""
        if self.name in ("adafactor", "muon") and not self._is_torchs:
            return None  # Other packages have other algorithms under these names.
        return _IN_TORCH.get(self.name)

    @property
    def preset(self) -> str | None:
        """The preset that can take its very steps, if there is one."""
        if self.is_lbfgs or (self.name == "adafactor" and not self._is_torchs):
            return None
        return next((name for name in preset_names() if name.replace("_", "") == self.name), None)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What was written, over the defaults of its class as far as they are known."""
        defaults = self._defaults
        if self._chain is not None:
            base = preset(self.written["preset"]).data if self.written.get("preset") else {}
            defaults = {key: base[key] for key in ("lr", "weight_decay") if key in base}
        elif not self._is_torchs:
            is_adamw = "adamw" in str(self.target).rpartition(".")[2].lower()
            defaults["weight_decay"] = 0.01 if is_adamw or not self.is_known else 0.0
            if self.name in _POINTWISE:
                defaults["lr"] = preset(self.name).data["lr"]
        written = {key: value for key, value in self.written.items() if value is not None}
        return defaults | written

    @property
    def understood(self) -> set[str]:
        """The keys of its config whose meaning is known, so that none is dropped unawares."""
        known = {*WORDS, "lr", *_DECOUPLED, *_UNIT_SWITCHES}
        known |= {key for key in _USUALLY_ON if self.written.get(key)}
        return (known | self._defaults.keys()) - {"capturable", "differentiable"}

    @property
    def is_lbfgs(self) -> bool:
        """Whether it is torch's LBFGS, which takes many iterations in each step."""
        return self._is_torchs and self._class == "LBFGS"

    @property
    def is_known(self) -> bool:
        """Whether anything says what its `lr` means."""
        return self._resembles is not None or self._chain is not None or self._has_other_units

    @property
    def rate(self) -> float | None:
        """Its `lr`, if that is the rate of a pointwise method, and so can carry over."""
        lr = self.settings.get("lr") if self.written.get("lr", ...) is not None else None
        if self._has_other_units or lr is None:
            return None
        # AdamW trains nothing at 1, which is the `lr` of methods that find their own step size.
        return None if not self.is_known and _is_number(lr) and lr >= 1 else lr

    @property
    def lr_is_a_unit(self) -> bool:
        """Whether its `lr` is too large for a rate, as the 1 that Noam's schedule multiplies."""
        lr = self.settings.get("lr", 0)
        takes_large = self._has_other_units or self._resembles in ("sgd", "adagrad")
        return _is_number(lr) and lr >= 1 and not takes_large

    @property
    def decay_is_a_penalty(self) -> bool:
        """Whether its weight decay is added to the gradient, and not taken off the weights."""
        if self.in_torch:
            return "WeightDecay" in torch_optim.route(self.in_torch, self.settings)[:-1]
        return isinstance(self._chain[0], WeightDecay) if self._chain else False

    @cached_property
    def reference(self) -> tuple[str, str | dict[str, Any]]:
        """The name of the pointwise optimizer whose rate `lr` is, and its config for `lr_like`."""
        if self._chain and all(isinstance(node, Pointwise) for _, node in walk(self._chain)):
            return "that chain", self._chain_config
        like = self._resembles or "adamw"
        if like in _POINTWISE:
            taken = {w for node in preset_chain(like) for w in node.words}
            words = {w: self.settings[w] for w in WORDS[1:] if w in taken & self.settings.keys()}
            return like, {"preset": like, **words} if words else like
        name = _IN_TORCH[like]
        usual = torch_optim.defaults(name)
        given = {k: v for k, v in self.settings.items() if k in usual and k != "maximize"}
        if not self.is_known:  # Its `betas` and `eps` may have other forms than AdamW's.
            given = {k: v for k, v in given.items() if _length(v) == _length(usual[k])}
        config, plain = torch_optim.config(name, given), torch_optim.config(name, {})
        # `lr_like` reads neither its reference's rate nor its decay.
        own = [key for key in config if key not in ("lr", "weight_decay")]
        differing = {key: config[key] for key in own if _listed(config[key]) != _listed(plain[key])}
        return name, {"preset": like, **differing} if differing else like

    def __str__(self) -> str:
        shown = [key for key in self.written if key in self.understood or key == "preset"]
        settings = ", ".join(f"{key}={self.written[key]}" for key in shown)
        return f"{self.target or 'an optimizer with no _target_'}({settings})"

    @property
    def _defaults(self) -> dict[str, Any]:
        name = self._class if self._is_torchs else self.in_torch
        return torch_optim.defaults(name) if name else {}

    @property
    def _class(self) -> str:
        return str(self.target).rpartition(".")[2]

    @property
    def _is_torchs(self) -> bool:
        names = (*torch_optim.NODES, "ASGD", "LBFGS")
        return str(self.target).startswith("torch.optim.") and self._class in names

    @property
    def _resembles(self) -> str | None:
        """The pointwise method that its name holds, as `SGDW` holds `sgd`."""
        names = {*_IN_TORCH, *_POINTWISE} - {"sparseadam"}
        held = [name for name in names if name in self.name and not _OTHER_UNITS.match(name)]
        return max(sorted(held), key=len, default=None)

    @property
    def _has_other_units(self) -> bool:
        if self._chain is not None:
            return not needs_lr(self._chain)
        # These two settings give Muon and the Adafactor of transformers steps as large as Adam's.
        like_adam = self.written.get("adjust_lr_fn") == "match_rms_adamw"
        like_adam |= self.written.get("scale_parameter") is False
        return bool(_OTHER_UNITS.search(self.name)) and not like_adam

    @property
    def _chain_config(self) -> dict[str, Any]:
        keys = ("preset", "chain", "nodes", *WORDS[1:])
        return {key: self.written[key] for key in keys if self.written.get(key) is not None}

    @cached_property
    def _chain(self) -> Chain | None:
        """Its nodes, if the app's optimizer is optzero's already."""
        if not {"preset", "chain"} & self._chain_config.keys():
            return None
        try:
            return resolve(Document(self._chain_config)).blueprint.chain
        except ConfigError:
            return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | tuple) else None


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
