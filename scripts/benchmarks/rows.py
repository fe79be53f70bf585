"""What the speed benchmark compares: each training preset with its peers, and special cases."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

import optzero
from optzero.core.kinds import Search
from optzero.core.node import walk
from scripts.benchmarks.peers import (
    Maker,
    beside_adamw,
    clipped_fused_adamw,
    collected,
    from_torch,
    fused,
    muon_like,
    peer,
    split,
    torchzero,
)

REFRESH = 10
CLIPPED = [{"ClipNorm": 1.0}, "Adam", "Cautious", "WeightDecay"]
DECAY = {"weight_decay": 0.01}


@dataclass(frozen=True)
class Row:
    """The figure is taken against the fastest of `peers`."""

    peers: dict[str, Maker]
    config: dict[str, Any] = field(default_factory=dict)
    model: str = "transformer"
    span: int = 1
    """The steps between two refreshes, which one timing must cover."""
    dtype: torch.dtype = torch.float32
    changing: bool = False
    """Whether another tenth of the tensors has no gradient at each step."""
    less: dict[str, Any] | None = None
    """A config whose time is subtracted, so that the figure is what `config` adds to it."""


def _kronecker(peers: dict[str, Maker], span: int = REFRESH, **nodes: Any) -> Row:
    return Row(peers, {"nodes": nodes}, "matrices", span)


def _heavyball(name: str, **options: Any) -> dict[str, Maker]:
    return {"heavyball": peer(f"heavyball.{name}", **options)}


def _soap(every: int) -> dict[str, Maker]:
    return {
        "pytorch_optimizer": peer("pytorch_optimizer.SOAP", precondition_frequency=every),
        **_heavyball("SOAP", precondition_frequency=every, merge_dims=False),
        **torchzero("SOAP", "WeightDecay", SOAP={"precond_freq": every}),
    }


_MUON = {"torch": beside_adamw("torch.optim.Muon"), **muon_like("Muon", **DECAY)}
_NORMUON = muon_like("NorMuon", **DECAY)
_KL = {"precondition_frequency": REFRESH, "merge_dims": False}

PRESETS: dict[str, Row] = {
    "adabelief": Row(collected("AdaBelief", **DECAY)),
    "adadelta": Row(from_torch("Adadelta")),
    "adafactor": Row(from_torch("Adafactor")),
    "adagrad": Row(from_torch("Adagrad")),
    "adam": Row(from_torch("Adam")),
    "adamax": Row(from_torch("Adamax")),
    "adamuon": Row(muon_like("AdaMuon", **DECAY)),
    "adamw": Row(from_torch("AdamW")),
    "adamw_8bit": Row(
        {
            "torchao": peer("torchao.optim.AdamW8bit"),
            "bitsandbytes": peer("bitsandbytes.optim.AdamW8bit"),
        }
    ),
    "adan": Row(collected("Adan", **DECAY)),
    "ademamix": Row(collected("AdEMAMix", **DECAY)),
    "adopt": Row(collected("ADOPT", **DECAY)),
    "cautious_adamw": Row(
        _heavyball("AdamW", caution=True, **DECAY) | torchzero("Adam", "Cautious", "WeightDecay")
    ),
    "dog": Row({"dog": peer("dog.DoG")}),
    "galore": Row(
        {
            "pytorch_optimizer": peer(
                "pytorch_optimizer.GaLore",
                split(rank=128, update_proj_gap=200, scale=0.25, projection_type="std"),
            )
        }
    ),
    "kl_shampoo": _kronecker(_heavyball("KLShampoo", **_KL), KLShampoo={"precond_freq": REFRESH}),
    "kl_soap": _kronecker(_heavyball("KLSOAP", **_KL), Eigenbasis={"precond_freq": REFRESH}),
    "lamb": Row(collected("Lamb", max_grad_norm=0.0, **DECAY)),
    "laprop": Row(collected("LaProp", **DECAY)),
    "lars": Row(collected("LARS")),
    "lion": Row(collected("Lion")),
    "madgrad": Row(collected("MADGRAD")),
    "mars": Row(collected("MARS", optimize_1d=True, **DECAY)),
    "mezo": Row(torchzero("MeZO", closure=True)),
    "muon": Row(_MUON),
    "nadam": Row(from_torch("NAdam")),
    "normuon": Row(_NORMUON),
    "polar_normuon": Row(muon_like("NorMuon", ns_steps=4, **DECAY)),
    "prodigy": Row({"prodigyopt": peer("prodigyopt.Prodigy"), **collected("Prodigy")}),
    "psgd_kron": _kronecker(
        {"pytorch_optimizer": peer("pytorch_optimizer.Kron"), **_heavyball("PSGDKron")}, span=1
    ),
    "radam": Row(from_torch("RAdam")),
    "rmsprop": Row(from_torch("RMSprop")),
    "rprop": Row(from_torch("Rprop")),
    "sam": Row(torchzero("SAM", "Adam", "WeightDecay", closure=True)),
    "schedule_free_adamw": Row(
        {
            "schedulefree": peer("schedulefree.AdamWScheduleFree", foreach=False),
            "schedulefree foreach": peer("schedulefree.AdamWScheduleFree"),
        }
    ),
    "scion": Row({"pytorch_optimizer": peer("pytorch_optimizer.SCION", **DECAY)}),
    "sgd": Row(from_torch("SGD")),
    "shampoo": _kronecker(
        {
            "pytorch_optimizer": peer(
                "pytorch_optimizer.ScalableShampoo",
                preconditioning_compute_steps=REFRESH,
                start_preconditioning_step=1,
                graft_type=3,
                use_svd=True,
            ),
            **torchzero("Shampoo", Shampoo={"precond_freq": REFRESH}),
        },
        Shampoo={"update_freq": REFRESH},
    ),
    "soap": _kronecker(_soap(REFRESH), SOAP={"precond_freq": REFRESH}),
    "sophia": Row(torchzero("SophiaH", "WeightDecay", closure=True), span=REFRESH),
    "sparse_adam": Row({"torch": peer("torch.optim.SparseAdam")}, model="table"),
    # No package has these four, so each meets the nearest method that does less.
    "dion": Row(_MUON),
    "muon_hyperball": Row(_MUON),
    "schedule_free_soap": _kronecker(_soap(REFRESH), SOAP={"precond_freq": REFRESH}),
    "soap_muon": _kronecker(_soap(5), span=5),
}


def training_presets() -> list[str]:
    """Those that do not search for the length of their steps, as solvers do."""

    def searches(name: str) -> bool:
        chain = optzero.Spec(preset=name)._blueprint.chain
        return any(isinstance(node, Search) for _, node in walk(chain))

    return [name for name in optzero.presets if not searches(name)]


def preset_row(name: str) -> Row:
    return replace(PRESETS[name], config={"preset": name} | PRESETS[name].config)


_ADAMW = Row(fused("AdamW"), {"preset": "adamw"})


def _adamw(row: Row = _ADAMW, **options: Any) -> Row:
    return replace(row, config=_ADAMW.config | options)


_SCHEDULES = {
    "lr": {"warmup": 10, "decay": "cosine"},
    "weight_decay": {"decay": "cosine", "end": 0.4},
    "Adam": {"beta1": {"warmup": 5000, "start": 0.85}},
}
_BFLOAT16 = replace(_ADAMW, dtype=torch.bfloat16)
_MANY, _FEW = replace(_ADAMW, model="500 tensors"), replace(_ADAMW, model="8 tensors")

SPECIAL: dict[str, Row] = {
    "adamw": _ADAMW,
    "sgd": Row(fused("SGD"), {"preset": "sgd"}),
    "sgd with momentum": Row(fused("SGD", momentum=0.9), {"preset": "sgd", "momentum": 0.9}),
    "sgd, bfloat16, stochastic": Row(
        from_torch("SGD"), {"preset": "sgd", "rounding": "stochastic"}, dtype=torch.bfloat16
    ),
    "adagrad": Row(fused("Adagrad"), {"preset": "adagrad"}),
    "adamw, bfloat16 weights": _BFLOAT16,
    "adamw, all bfloat16": _adamw(_BFLOAT16, state_dtype="bfloat16", rounding="stochastic"),
    "adamw_8bit": Row(fused("AdamW"), {"preset": "adamw_8bit"}),
    "adamw, 500 tensors": _MANY,
    "adamw, 500 tensors, compiled": _adamw(_MANY, compile=True),
    "adamw, 400 tensors, changing": _adamw(
        Row({"torch": peer("torch.optim.AdamW")}, model="400 tensors", changing=True)
    ),
    "adamw, 8 tensors": _FEW,
    "adamw, 8 tensors, compiled": _adamw(_FEW, compile=True),
    "adamw, eager": _adamw(Row(from_torch("AdamW")), compile=False),
    "adamw, scheduled": _adamw(
        Row({"no schedules": lambda model: optzero.build(model, preset="adamw").step}),
        total_steps=10_000,
        schedules=_SCHEDULES,
    ),
    "lr_like": Row(fused("AdamW"), {"preset": "lion", "lr_like": "adamw"}, less={"preset": "lion"}),
    **{
        f"muon, side {side}": Row(_MUON, {"preset": "muon"}, f"matrices of side {side}")
        for side in (64, 96, 128)
    },
    "clipped cautious adamw": Row(
        {"torch clip and fused": clipped_fused_adamw}, {"chain": CLIPPED, "lr": 1e-3, **DECAY}
    ),
}
